/* Transposes the weights, so that the matrix product finds neighbouring filters side by side in memory.
 *
 * Layout: `weights` has a row of `depth` values for each filter. `packed` is (panel_count, depth,
 * panel_width), and has a column for each filter. `filter_of_column` is (panel_count, panel_width), and holds
 * the index of each column's filter.
 * Split: an item is a square of WIDTH filters by WIDTH weights. If WIDTH does not divide `depth`, the last
 * square overlaps the one before.
 * Speed: a square is transposed in registers.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "operand.cl"
#include "square.cl"

#define PARAMETERS \
    __global const operand *restrict weights, __global operand *restrict packed, \
    __global const int *restrict filter_of_column, const int panel_count, const int panel_width, \
    const int depth

HOT transpose_squares(const int worker, const int workers, PARAMETERS) {
    const int across = panel_width / WIDTH, down = depth / WIDTH; /* the squares of one panel */
    FOR_SHARE(item, panel_count * down * across, worker, workers) {
        const int column = item % across * WIDTH, square_row = item / across % down,
                  panel = item / (across * down);
        FOR_OWN_VECTORS(step, square_row, depth) {
            vec square[WIDTH];
            UNROLL for (int i = 0; i < WIDTH; i++) {
                __global const operand *from =
                    weights + filter_of_column[panel * panel_width + column + i] * depth + step;
                square[i] = LOAD_OPERANDS(from);
                PREFETCH(from + 2 * CACHE_LINE); /* The hardware cannot prefetch so many rows at once. */
            }
#if WIDTH == 1
            WRITE_OPERAND(packed + (panel * depth + step) * panel_width + column, square[0]);
#else
            /* For float16 the host sets WIDTH to 1, so here `operand` is dtype and a plain STORE will do. */
            transpose_square(square);
            UNROLL for (int i = 0; i < WIDTH; i++)
                STORE(packed + (panel * depth + step + i) * panel_width + column, square[i]);
#endif
        }
    }
}

__kernel void pack_filters(PARAMETERS) {
    transpose_squares(get_global_id(0), get_global_size(0), weights, packed, filter_of_column, panel_count,
                      panel_width, depth);
}
