/* Each output is a weighted sum of a few inputs, which two tables name. That serves resize, gather and pad.
 * With the transposed tables the same kernel gives their gradient, so every sum has a fixed order.
 *
 * Layout: the target is (planes, rows, columns, depth). The entries of row i are starts[i] to starts[i + 1],
 * and those of the columns follow those of the rows. Each has a weight, and an offset in the source's plane.
 * A cell whose row or column has no entries gets `fill`.
 * Split: on a CPU an item takes a run of cells, and on a GPU one vector.
 * Speed: vectors run along the depth, up to four for each look into the tables.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

#define TABLES __global const int *restrict offsets, __global const dtype *restrict weights
#define LOAD_ONE(p) (*(p))
#define STORE_ONE(p, v) (*(p) = (v))

/* Integers are only ever picked, one for each output. They pass as the bits of floats, without arithmetic. */
#if ONLY_COPIES
#define ADD_TERM(sum, weight, value) sum = (value)
#else
#define ADD_TERM(sum, weight, value) sum += (weight) * (value)
#endif

/* Computes `count` neighbouring outputs of a `type` with `lanes`. `spans` has the first and the end of the
 * row's entries, and then those of the column's. */
#define DEFINE_SUM(name, type, lanes, load, store)                                                          \
    INLINE void name(__global const dtype *restrict from, __global dtype *restrict to, const int count,     \
                     const int4 spans, const dtype start, TABLES) {                                         \
        type sums[4] = {(type)start, (type)start, (type)start, (type)start};                                \
        PLAIN_LOOP for (int i = spans.x; i < spans.y; i++)                                                  \
            PLAIN_LOOP for (int j = spans.z; j < spans.w; j++) {                                            \
                __global const dtype *cell = from + offsets[i] + offsets[j];                                \
                const dtype weight = weights[i] * weights[j];                                               \
                UNROLL for (int k = 0; k < 4; k++)                                                          \
                    if (k < count) ADD_TERM(sums[k], weight, load(cell + k * lanes));                       \
            }                                                                                               \
        UNROLL for (int k = 0; k < 4; k++)                                                                  \
            if (k < count) store(to + k * lanes, sums[k]);                                                  \
    }
DEFINE_SUM(sum_vectors, vec, WIDTH, LOAD, STORE)
DEFINE_SUM(sum_values, dtype, 1, LOAD_ONE, STORE_ONE)

__kernel void mix_places(__global const dtype *restrict source, __global dtype *restrict target,
                         __global const int *restrict starts, TABLES, const int cells, const int rows,
                         const int columns, const int depth, const int source_plane, const dtype fill) {
#if GPU_PROFILE
    if (get_global_id(0) >= cells * (depth / WIDTH)) return;
    const int first = (int)get_global_id(0) / (depth / WIDTH), end = first + 1;
#else
    const int first = SHARE_START(cells, get_global_id(0), get_global_size(0));
    const int end = SHARE_START(cells, get_global_id(0) + 1, get_global_size(0));
#endif
    int column = first % columns, row = first / columns % rows, plane = first / columns / rows;
    for (int cell = first; cell < end; cell++) {
        const int across = rows + column;
        const int4 spans = (int4)(starts[row], starts[row + 1], starts[across], starts[across + 1]);
        /* A sum starts at minus zero, so that a value that is only copied keeps even the sign of a zero. */
        const dtype start = spans.x < spans.y && spans.z < spans.w ? REAL(-0.0) : fill;
        __global const dtype *from = source + plane * source_plane;
        __global dtype *to = target + cell * depth;
#define SUM(function, count, at) function(from + (at), to + (at), count, spans, start, offsets, weights)
#if GPU_PROFILE
        SUM(sum_vectors, 1, (int)get_global_id(0) * WIDTH - cell * depth);
#else
        int at = 0;
        if (depth >= WIDTH) {
            PLAIN_LOOP for (; at + 4 * WIDTH <= depth; at += 4 * WIDTH) SUM(sum_vectors, 4, at);
            PLAIN_LOOP for (; at < depth; at += WIDTH) SUM(sum_vectors, 1, MIN(at, depth - WIDTH));
        } else {
            PLAIN_LOOP for (; at + 3 <= depth; at += 3) SUM(sum_values, 3, at);
            PLAIN_LOOP for (; at < depth; at++) SUM(sum_values, 1, at);
        }
#endif
        if (++column == columns) column = 0, row++;
        if (row == rows) row = 0, plane++;
    }
}
