/* Conversions for veles_lite.functional. `bits` is an unsigned type as large as the elements.
 *
 * Layout: `transpose` turns (batch, rows, columns) into (batch, columns, rows), which is NCHW to NHWC
 * and back.
 * Work split: on a GPU a group passes a tile through local memory, so that both its loads and its stores
 * are coalesced. On a CPU an item is a strip across the shorter side, a cache line wide.
 * Speed: a CPU transposes tiles in registers, so that it loads and stores whole vectors.
 */
#include "vector.cl"

#if GPU_PROFILE

#define TILE 32

__kernel void transpose(__global const bits *restrict input, __global bits *restrict output, const int batch,
                        const int rows, const int columns) {
    __local bits tile[TILE][TILE + 1]; /* The spare column spreads a column over all banks. */
    const int across = CEIL_DIV(columns, TILE), down = CEIL_DIV(rows, TILE), group = get_group_id(0);
    const int left = group % across * TILE, top = group / across % down * TILE;
    const int matrix = group / across / down * rows * columns;
    for (int i = get_local_id(0); i < TILE * TILE; i += get_local_size(0))
        if (top + i / TILE < rows && left + i % TILE < columns)
            tile[i / TILE][i % TILE] = input[matrix + (top + i / TILE) * columns + left + i % TILE];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = get_local_id(0); i < TILE * TILE; i += get_local_size(0))
        if (left + i / TILE < columns && top + i % TILE < rows)
            output[matrix + (left + i / TILE) * rows + top + i % TILE] = tile[i % TILE][i / TILE];
}

#else

#define TILE 8
#define STRIP (2 * TILE)
typedef JOIN(bits, TILE) line;
#ifdef __clang__
typedef line __attribute__((aligned(sizeof(bits)))) loose_line;
#define LOAD_LINE(p) (*(__global const loose_line *)(p))
#define STORE_LINE(p, v) (*(__global loose_line *)(p) = (v))
#else
#define LOAD_LINE(p) vload8(0, p)
#define STORE_LINE(p, v) vstore8(v, 0, p)
#endif

/* Dealing the elements out to even and odd places three times over transposes 8 x 8. */
INLINE void transpose_tile(__global const bits *from, __global bits *to, const int rows, const int columns) {
    line lines[TILE], dealt[TILE];
    UNROLL for (int i = 0; i < TILE; i++)
        lines[i] = LOAD_LINE(from + i * columns);
    UNROLL for (int pass = 0; pass < 3; pass++) {
        UNROLL for (int i = 0; i < TILE / 2; i++) {
            dealt[i] = (line)(lines[2 * i].even, lines[2 * i + 1].even);
            dealt[i + TILE / 2] = (line)(lines[2 * i].odd, lines[2 * i + 1].odd);
        }
        UNROLL for (int i = 0; i < TILE; i++)
            lines[i] = dealt[i];
    }
    UNROLL for (int i = 0; i < TILE; i++)
        STORE_LINE(to + i * rows, lines[i]);
}

__kernel void transpose(__global const bits *restrict input, __global bits *restrict output, const int batch,
                        const int rows, const int columns) {
    const int wide = columns >= rows, strips = CEIL_DIV(MAX(rows, columns), STRIP);
    FOR_EACH(item, batch * strips) {
        const int matrix = item / strips * rows * columns, start = item % strips * STRIP;
        const int top = wide ? 0 : start, bottom = wide ? rows : MIN(start + STRIP, rows);
        const int left = wide ? start : 0, right = wide ? MIN(start + STRIP, columns) : columns;
        __global const bits *from = input + matrix;
        __global bits *to = output + matrix;
        if (bottom - top < TILE || right - left < TILE) {
            for (int y = top; y < bottom; y++)
                for (int x = left; x < right; x++)
                    to[x * rows + y] = from[y * columns + x];
            continue;
        }
        /* The last tile of a side steps back to end at the edge. */
        for (int tile_y = top; tile_y < bottom; tile_y += TILE)
            for (int tile_x = left; tile_x < right; tile_x += TILE) {
                const int y = MIN(tile_y, bottom - TILE), x = MIN(tile_x, right - TILE);
                transpose_tile(from + y * columns + x, to + x * rows + y, rows, columns);
            }
    }
}

#endif

/* From indices into flat NHWC images to y * width + x. */
__kernel void plane_indices(__global const int *restrict offsets, __global long *restrict indices,
                            const int count, const int pixels, const int channels) {
    FOR_EACH(i, count)
        indices[i] = (uint)offsets[i] / channels % pixels;
}
