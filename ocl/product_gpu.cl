/* The product of product_job.cl on a GPU.
 *
 * Layout: columns of B and C are adjacent in memory. In A it is the steps that are adjacent (channels,
 * in the forward pass) or, with ROWS_ADJACENT, the rows (in a weight gradient).
 * Split: a work-group of SIDE x SIDE work-items runs one task, which is one tile of C; its jobs are the
 * runs of steps that the tile sums over. Each work-item holds ROWS x COLUMNS of the tile in registers.
 * Speed: slices of DEPTH steps pass through local memory, so a global value is read once per tile, by
 * neighbouring work-items along whichever axis is adjacent. The next slice is fetched into registers
 * while this one is multiplied. A work-item's rows and columns come in runs of RUN, which load from
 * local memory as one vector without bank conflicts, and store to C coalesced.
 */
#include "product_job.cl"

typedef struct {
    int first_row, end_row, first_step, end_step, first_column, end_column;
    int a_base, b_base, c_base, bias_base;
} Job;

#define ITEMS (SIDE * SIDE)
#define TILE_ROWS (SIDE * ROWS)
#define TILE_COLUMNS (SIDE * COLUMNS)
#define A_LOADS CEIL_DIV(TILE_ROWS * DEPTH, ITEMS)
#define B_LOADS CEIL_DIV(TILE_COLUMNS * DEPTH, ITEMS)
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

/* The place in the tile of a work-item's i-th row or column, out of `count`. */
#define RUN(count) MIN(count, 4)
#define PLACE(i, count, id) (((i) / RUN(count) * SIDE + (id)) * RUN(count) + (i) % RUN(count))

/* The element of each slice that this work-item moves in its i-th load. */
#define ELEMENT(i) (item + (i) * ITEMS)
#if ROWS_ADJACENT
#define A_ROW(i) (ELEMENT(i) % TILE_ROWS)
#define A_STEP(i) (ELEMENT(i) / TILE_ROWS)
#else
#define A_ROW(i) (ELEMENT(i) / DEPTH)
#define A_STEP(i) (ELEMENT(i) % DEPTH)
#endif
#define B_COLUMN(i) (ELEMENT(i) % TILE_COLUMNS)
#define B_STEP(i) (ELEMENT(i) / TILE_COLUMNS)

/* Steps past the end of the job add zero. Rows and columns past the end repeat the last one. */
#define FETCH(first, end)                                                                              \
    {                                                                                                  \
        EACH(i, A_LOADS) {                                                                             \
            const int k = (first) + A_STEP(i);                                                         \
            a_next[i] = k < (end) ? READ_OPERAND(a + a_offsets[i] + steps[k].x) : 0;                   \
        }                                                                                              \
        EACH(i, B_LOADS) {                                                                             \
            const int k = (first) + B_STEP(i), n = MIN(tile.first_column + B_COLUMN(i), tile.end_column - 1); \
            b_next[i] = k < (end) ? READ_OPERAND(b + tile.b_base + steps[k].y + n) : 0;                \
        }                                                                                              \
    }

__kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void product_gpu(PRODUCT_PARAMETERS) {
    /* The padding spreads a transposing store over the banks, and keeps rows aligned. */
    __local dtype a_slice[DEPTH][TILE_ROWS + 4] __attribute__((aligned(16)));
    __local dtype b_slice[DEPTH][TILE_COLUMNS] __attribute__((aligned(16)));
    const int item = get_local_id(0), across = item % SIDE, down = item / SIDE;
    const int first_job = tasks[get_group_id(0)], end_job = tasks[get_group_id(0) + 1];
    const Job tile = jobs[first_job];

    int a_offsets[A_LOADS];
    EACH(i, A_LOADS) a_offsets[i] = tile.a_base + rows[MIN(tile.first_row + A_ROW(i), tile.end_row - 1)].x;
    dtype block[ROWS][COLUMNS], a_next[A_LOADS], b_next[B_LOADS];
    EACH(i, ROWS) EACH(j, COLUMNS) block[i][j] = 0;

    int job = first_job, step = tile.first_step, end = tile.end_step;
    FETCH(step, end)
    do {
        EACH(i, A_LOADS) if (ELEMENT(i) < TILE_ROWS * DEPTH) a_slice[A_STEP(i)][A_ROW(i)] = a_next[i];
        EACH(i, B_LOADS) if (ELEMENT(i) < TILE_COLUMNS * DEPTH) b_slice[B_STEP(i)][B_COLUMN(i)] = b_next[i];
        barrier(CLK_LOCAL_MEM_FENCE);

        step += DEPTH;
        if (step >= end && ++job < end_job) {
            step = jobs[job].first_step;
            end = jobs[job].end_step;
        }
        FETCH(step, end)

        _Pragma("unroll 4") for (int k = 0; k < DEPTH; k++) {
            dtype left[ROWS], right[COLUMNS];
            EACH(i, ROWS) left[i] = a_slice[k][PLACE(i, ROWS, down)];
            EACH(j, COLUMNS) right[j] = b_slice[k][PLACE(j, COLUMNS, across)];
            EACH(i, ROWS) EACH(j, COLUMNS) block[i][j] = left[i] * right[j] + block[i][j];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    } while (job < end_job);

    EACH(i, ROWS) {
        const int m = tile.first_row + PLACE(i, ROWS, down);
        EACH(j, COLUMNS) {
            const int n = tile.first_column + PLACE(j, COLUMNS, across);
            if (m < tile.end_row && n < tile.end_column) {
                const int at = tile.c_base + rows[m].y + n;
                const dtype sum = block[i][j] + (bias ? bias[tile.bias_base + n] : 0);
                c[at] = activate(addend ? sum + addend[at] : sum);
            }
        }
    }
}
