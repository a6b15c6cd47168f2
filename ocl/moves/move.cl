/* Copies a strided block of one array into one of another: transposes, slices, joins and fills. `bits` is an
 * unsigned type as large as the elements, or on a GPU a vector of them. All sizes are arguments, so one build
 * serves all.
 *
 * Layout: the block is a matrix of `rows` x `columns` for each index along some outer axes, and is cut into
 * tiles. `axes` counts the tiles, the fastest axis first: across a matrix, down it, then the outer ones.
 * Split: on a CPU an item takes a run of tiles. On a GPU a tile is one value, unless the copy transposes:
 * then a work-group takes a square tile.
 * Speed: a CPU steps from one tile to the next without dividing, and transposes 8 x 8 blocks in registers. A
 * GPU passes its tile through local memory, so that both its loads and its stores are coalesced.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

/* Aligned, so that a GPU reads it in two loads and not in five. */
typedef struct __attribute__((aligned(16))) {
    int size, source_step, target_step;
    uint reciprocal, shift; /* Dividing by `size` is a multiplication and a shift. */
} Axis;

#define BLOCK                                                                                        \
    __global const bits *restrict source, __global bits *restrict target,                            \
        __global const Axis *restrict axes, const int rank, const int tiles, int from, int to,       \
        const int rows, const int columns, const int tile_rows, const int tile_columns,              \
        const int source_row, const int source_column, const int target_row, const int target_column

/* Splits the index along `axis` off the flat index `*tile`, and advances both offsets to it. */
INLINE int split_index(const Axis axis, uint *tile, int *from, int *to) {
    const uint rest = ((uint)((ulong)*tile * axis.reciprocal >> 32) + *tile) >> axis.shift;
    const int index = *tile - rest * axis.size;
    *tile = rest;
    *from += index * axis.source_step;
    *to += index * axis.target_step;
    return index;
}

#if GPU_PROFILE

#define TILE 32

__kernel void move_values(BLOCK) {
    uint value = get_global_id(0);
    if (value >= tiles) return;
    for (int k = 0; k < rank; k++) split_index(axes[k], &value, &from, &to);
    target[to] = source[from];
}

__kernel void move_tiles(BLOCK) {
    __local bits buffer[TILE][TILE + 1]; /* The spare column spreads a column over all banks. */
    uint tile = get_group_id(0);
    const int width = columns - split_index(axes[0], &tile, &from, &to) * TILE;
    const int height = rows - split_index(axes[1], &tile, &from, &to) * TILE;
    for (int k = 2; k < rank; k++) split_index(axes[k], &tile, &from, &to);
    for (int i = get_local_id(0); i < TILE * TILE; i += get_local_size(0))
        if (i % TILE < height && i / TILE < width)
            buffer[i % TILE][i / TILE] = source[from + i % TILE * source_row + i / TILE * source_column];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = get_local_id(0); i < TILE * TILE; i += get_local_size(0))
        if (i / TILE < height && i % TILE < width)
            target[to + i / TILE * target_row + i % TILE * target_column] = buffer[i / TILE][i % TILE];
}

#else

#define LINE 8
#define MOST_AXES 34 /* An array has under 2^31 values, and each axis but the first two at least doubles them. */
typedef JOIN(bits, LINE) line;
#ifdef __clang__
typedef line __attribute__((aligned(sizeof(bits)))) loose_line;
#define LOAD_LINE(p) (*(__global const loose_line *)(p))
#define STORE_LINE(p, v) (*(__global loose_line *)(p) = (v))
#else
#define LOAD_LINE(p) vload8(0, p)
#define STORE_LINE(p, v) vstore8(v, 0, p)
#endif

/* Loops over vectors that cover `length` >= LINE values. The last one steps back to end at the edge. */
#define FOR_LINES(at, length)                                        \
    PLAIN_LOOP for (int at##_next = 0, at = 0; at##_next < (length); \
                    at##_next += LINE, at = MIN(at##_next, (length) - LINE))

/* Moves the even values to the first half of `count` vectors, and the odd ones to the second.
 * Doing that three times transposes an 8 x 8 block. */
INLINE void unzip(line *lines, const int count) {
    line unzipped[LINE];
    UNROLL for (int i = 0; i < LINE / 2; i++)
        if (i < count / 2) {
            unzipped[i] = (line)(lines[2 * i].even, lines[2 * i + 1].even);
            unzipped[i + count / 2] = (line)(lines[2 * i].odd, lines[2 * i + 1].odd);
        }
    UNROLL for (int i = 0; i < LINE; i++)
        if (i < count) lines[i] = unzipped[i];
}

/* Reads `count` lines, unzips them `passes` times, and writes them. */
INLINE void shuffle_lines(__global const bits *from, const int source_step, __global bits *to,
                          const int target_step, const int count, const int passes) {
    line lines[LINE];
    UNROLL for (int i = 0; i < LINE; i++)
        if (i < count) lines[i] = LOAD_LINE(from + i * source_step);
    UNROLL for (int pass = 0; pass < 3; pass++)
        if (pass < passes) unzip(lines, count);
    UNROLL for (int i = 0; i < LINE; i++)
        if (i < count) STORE_LINE(to + i * target_step, lines[i]);
}

INLINE void move_tile(__global const bits *restrict from, __global bits *restrict to, const int height,
                      const int width, const int source_row, const int source_column, const int target_row,
                      const int target_column) {
    const bool is_wide = width >= LINE && target_column == 1, is_tall = height >= LINE && source_row == 1;
    /* These are transposes with a side shorter than a vector, where one of the arrays is still contiguous. */
    const bool interleaves = is_tall && target_column == 1 && target_row == width;
    const bool deinterleaves = is_wide && source_row == 1 && source_column == height;
    if (is_wide && source_column == 1) {
        for (int y = 0; y < height; y++)
            FOR_LINES(x, width) STORE_LINE(to + y * target_row + x, LOAD_LINE(from + y * source_row + x));
    } else if (is_wide && source_column == 0) {
        for (int y = 0; y < height; y++) {
            const line repeated = (line)from[y * source_row];
            FOR_LINES(x, width) STORE_LINE(to + y * target_row + x, repeated);
        }
    } else if (is_wide && is_tall) {
        FOR_LINES(x, width) FOR_LINES(y, height)
            shuffle_lines(from + x * source_column + y, source_column, to + y * target_row + x, target_row,
                          LINE, 3);
    } else if (interleaves && width == 2) { /* These cases serve channel shuffles and their gradients. */
        FOR_LINES(y, height) shuffle_lines(from + y, source_column, to + y * 2, LINE, 2, 3);
    } else if (interleaves && width == 4) {
        FOR_LINES(y, height) shuffle_lines(from + y, source_column, to + y * 4, LINE, 4, 3);
    } else if (deinterleaves && height == 2) {
        FOR_LINES(x, width) shuffle_lines(from + x * 2, LINE, to + x, target_row, 2, 1);
    } else if (deinterleaves && height == 4) {
        FOR_LINES(x, width) shuffle_lines(from + x * 4, LINE, to + x, target_row, 4, 2);
    } else { /* Otherwise copy value by value, with the longer side innermost. */
        const bool is_flat = width >= height;
        const int2 steps = is_flat ? (int2)(source_column, target_column) : (int2)(source_row, target_row);
        const int2 outer_steps =
            is_flat ? (int2)(source_row, target_row) : (int2)(source_column, target_column);
        for (int i = 0; i < MIN(width, height); i++, from += outer_steps.x, to += outer_steps.y)
            PLAIN_LOOP for (long j = 0; j < MAX(width, height); j++) to[j * steps.y] = from[j * steps.x];
    }
}

__kernel void move_tiles(BLOCK) {
    const int first = SHARE_START(tiles, get_global_id(0), get_global_size(0));
    const int end = SHARE_START(tiles, get_global_id(0) + 1, get_global_size(0));
    int indices[MOST_AXES];
    uint rest = first;
    for (int k = 0; k < rank; k++) indices[k] = split_index(axes[k], &rest, &from, &to);
    for (int tile = first; tile < end; tile++) {
        move_tile(source + from, target + to, MIN(tile_rows, rows - indices[1] * tile_rows),
                  MIN(tile_columns, columns - indices[0] * tile_columns), source_row, source_column,
                  target_row, target_column);
        /* Go on to the next tile: an axis that has reached its end wraps around, and carries into the
         * next. */
        for (int k = 0; k < rank; k++) {
            const int steps = indices[k] + 1 < axes[k].size ? 1 : -indices[k];
            indices[k] += steps;
            from += steps * axes[k].source_step;
            to += steps * axes[k].target_step;
            if (steps == 1) break;
        }
    }
}

#endif
