/* Transposes filters, so that a product finds output channels side by side.
 *
 * Layout: `weights` is (filters, depth). `packed` is (panels, depth, panel); `filters` names the filter
 * behind each packed column.
 * Split: an item is a square of WIDTH columns by WIDTH steps. The last square along the depth overlaps.
 * Speed: a square is transposed in registers.
 */
#include "operand.cl"
#include "square.cl"

#define PARAMETERS \
    __global const operand *restrict weights, __global operand *restrict packed, \
    __global const int *restrict filters, const int panels, const int panel, const int depth

HOT transpose_squares(const int worker, const int workers, PARAMETERS) {
    const int across = panel / WIDTH, down = depth / WIDTH;
    FOR_SHARE(item, panels * down * across, worker, workers) {
        const int column = item % across * WIDTH, row = item / across % down, index = item / (across * down);
        FOR_OWN_VECTORS(step, row, depth) {
            vec square[WIDTH];
            UNROLL for (int i = 0; i < WIDTH; i++) {
                __global const operand *from = weights + filters[index * panel + column + i] * depth + step;
                square[i] = LOAD_OPERANDS(from);
                PREFETCH(from + 2 * CACHE_LINE); /* The hardware cannot prefetch so many rows at once. */
            }
#if WIDTH == 1
            WRITE_OPERAND(packed + (index * depth + step) * panel + column, square[0]);
#else
            transpose_square(square);
            UNROLL for (int i = 0; i < WIDTH; i++)
                STORE(packed + (index * depth + step + i) * panel + column, square[i]);
#endif
        }
    }
}

__kernel void pack_filters(PARAMETERS) {
    transpose_squares(get_global_id(0), get_global_size(0), weights, packed, filters, panels, panel, depth);
}
