/* The matrix product C = A B on a GPU. product_job.cl has its formula.
 *
 * Layout: the rows of A and the columns of B are their lines. In each, either the steps are adjacent in
 * memory (A_BY_STEPS, B_BY_STEPS) or the lines are, and A_WIDTH and B_WIDTH say how many of them lie in
 * aligned runs. WIDTH says the same of the columns of C.
 * Split: a work-group of SIDE x SIDE work-items computes one tile of C. It has a job for each run of steps
 * that the tile sums over. Each work-item holds ROWS x COLUMNS of the tile in registers.
 * Speed: slices of DEPTH steps pass through local memory, so a global value is read once per tile. While one
 * slice is multiplied, the next is on its way to the other buffer, and so is the table's entry for the one
 * after: no load waits for another, and a slice costs one barrier. All that a work-item fetches of an operand
 * belongs to one entry. Past an edge it reads the last value again, so fetching needs no branch.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "product_job.cl"

typedef struct {
    int first_row, end_row, first_step, end_step, first_column, end_column;
    int a_base, b_base, c_base, bias_base, slices;
} Job;

#define ITEMS (SIDE * SIDE)
#define A_LINES (SIDE * ROWS)
#define B_LINES (SIDE * COLUMNS)
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

typedef JOIN(dtype, 2) dtype2;
typedef JOIN(dtype, 4) dtype4;
#if HALF_OPERANDS
#define READ_FOUR(p) vloada_half4(0, p)
#else
#define READ_FOUR(p) (*(__global const dtype4 *)(p))
#endif

/* How the work-items share a slice of the operand X, which is A or B. They form a grid of DEEP along the
 * steps by WIDE along the lines, and each makes LOADS loads. */
#define STEPS_IN_LOAD(X) (X##_BY_STEPS ? X##_WIDTH : 1)
#define LINES_IN_LOAD(X) (X##_BY_STEPS ? 1 : X##_WIDTH)
#define DEEP(X) (DEPTH / STEPS_IN_LOAD(X))
#define WIDE(X) (ITEMS / DEEP(X))
#define LOADS(X) CEIL_DIV(X##_LINES, WIDE(X) * LINES_IN_LOAD(X))
#define OWN_STEP(X) (int)((X##_BY_STEPS ? item % DEEP(X) : item / WIDE(X)) * STEPS_IN_LOAD(X))
#define OWN_LINE(X, i) \
    (int)(((X##_BY_STEPS ? item / DEEP(X) : item % WIDE(X)) + (i) * WIDE(X)) * LINES_IN_LOAD(X))

/* The three stages of a slice: its entry in the table, its values in registers, and in local memory. */
#define LOOK_UP(X, field)                                                 \
    X##_entry = steps[(uint)MIN(step + OWN_STEP(X), end - STEPS_IN_LOAD(X))].field; \
    X##_entry_is_real = step + OWN_STEP(X) < end
#define FETCH(X, values)                                                               \
    X##_is_real = X##_entry_is_real;                                                   \
    EACH(i, LOADS(X)) {                                                                \
        __global const operand *from = values + (uint)(X##_lines[i] + X##_entry);      \
        X##_held[i] = X##_WIDTH == 4 ? READ_FOUR(from) : (dtype4)(READ_OPERAND(from)); \
    }
#define STASH(X, slice)                                                                                 \
    EACH(i, LOADS(X)) if (X##_LINES % (WIDE(X) * LINES_IN_LOAD(X)) == 0 || OWN_LINE(X, i) < X##_LINES) \
        stash(&slice[OWN_STEP(X)][OWN_LINE(X, i)], X##_is_real ? X##_held[i] : (dtype4)0, X##_WIDTH,    \
              X##_BY_STEPS ? X##_LINES + PADDING : 1)
/* The padding of a slice's rows spreads a transposing store over the banks, and keeps the rows aligned. */
#define PADDING 4

INLINE void stash(__local dtype *to, const dtype4 value, const int width, const int stride) {
    if (width == 1) *to = value.x;
    else if (stride == 1) *(__local dtype4 *)to = value;
    else to[0] = value.x, to[stride] = value.y, to[2 * stride] = value.z, to[3 * stride] = value.w;
}

/* A work-item's rows and columns come in runs, which load from local memory as one vector without bank
 * conflicts, and store to C coalesced. This is the position in the tile of the i-th out of `count`. */
#define RUN(count) MIN(count, 4)
#define POSITION(i, count, id) (((i) / RUN(count) * SIDE + (id)) * RUN(count) + (i) % RUN(count))

INLINE void take_runs(dtype *to, __local const dtype *step, const int count, const int id) {
    if (count == 2) {
        const dtype2 run = *(__local const dtype2 *)(step + POSITION(0, count, id));
        to[0] = run.x, to[1] = run.y;
        return;
    }
    UNROLL for (int i = 0; i < 8; i += 4) if (i < count) {
        const dtype4 run = *(__local const dtype4 *)(step + POSITION(i, count, id));
        to[i] = run.x, to[i + 1] = run.y, to[i + 2] = run.z, to[i + 3] = run.w;
    }
}

#if WIDTH == 4
#define SUMS_AT(i, j) ((vec)(block[i][j], block[i][j + 1], block[i][j + 2], block[i][j + 3]))
#else
#define SUMS_AT(i, j) block[i][j]
#endif

/* Moves on to the next slice. After the last job it stays past that job's end, where all steps give 0. */
#define NEXT_SLICE                                               \
    step += DEPTH;                                               \
    if (step >= end && job < last_job) {                         \
        job++;                                                   \
        step = jobs[job].first_step, end = jobs[job].end_step;   \
    }                                                            \
    LOOK_UP(A, x);                                               \
    LOOK_UP(B, y)

__kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void product_gpu(PRODUCT_PARAMETERS,
                                                                             const int column_stride) {
    __local dtype a_slices[2][DEPTH][A_LINES + PADDING] __attribute__((aligned(4 * sizeof_dtype)));
    __local dtype b_slices[2][DEPTH][B_LINES + PADDING] __attribute__((aligned(4 * sizeof_dtype)));
    const uint item = get_local_id(0);
    const int across = item % SIDE, down = item / SIDE, last_job = job_edges[get_group_id(0) + 1] - 1;
    int job = job_edges[get_group_id(0)];
    __global const Job *tile = jobs + job;

    int A_lines[LOADS(A)], B_lines[LOADS(B)], A_entry, B_entry;
    bool A_entry_is_real, B_entry_is_real, A_is_real, B_is_real;
    dtype4 A_held[LOADS(A)], B_held[LOADS(B)];
    EACH(i, LOADS(A))
        A_lines[i] = tile->a_base + rows[MIN(tile->first_row + OWN_LINE(A, i), tile->end_row - LINES_IN_LOAD(A))].x;
    EACH(i, LOADS(B))
        B_lines[i] = tile->b_base +
                     MIN(tile->first_column + OWN_LINE(B, i), tile->end_column - LINES_IN_LOAD(B)) * column_stride;
    dtype block[ROWS][COLUMNS];
    EACH(i, ROWS) EACH(j, COLUMNS) block[i][j] = 0;

    int slices = tile->slices, step = tile->first_step - DEPTH, end = tile->end_step;
    if (slices) {
        NEXT_SLICE;
        FETCH(A, a) FETCH(B, b)
        NEXT_SLICE;
        STASH(A, a_slices[slices & 1]);
        STASH(B, b_slices[slices & 1]);
    }
    for (; slices; slices--) {
        const int buffer = slices & 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(A, a) FETCH(B, b)
        NEXT_SLICE;
        _Pragma("unroll 2") for (int k = 0; k < DEPTH; k++) {
            dtype left[ROWS], right[COLUMNS];
            take_runs(left, a_slices[buffer][k], ROWS, down);
            take_runs(right, b_slices[buffer][k], COLUMNS, across);
            EACH(i, ROWS) EACH(j, COLUMNS) block[i][j] = left[i] * right[j] + block[i][j];
        }
        STASH(A, a_slices[1 - buffer]);
        STASH(B, b_slices[1 - buffer]);
    }

    EACH(i, ROWS) {
        const int m = tile->first_row + POSITION(i, ROWS, down);
        if (m >= tile->end_row) continue;
        const int row = tile->c_base + rows[m].y;
        UNROLL for (int j = 0; j < COLUMNS; j += WIDTH) {
            const int n = tile->first_column + POSITION(j, COLUMNS, across);
            if (n >= tile->end_column) continue;
            const vec sum = SUMS_AT(i, j) + (bias ? LOAD(bias + tile->bias_base + n) : (vec)0);
            STORE(c + row + n, activate(addend ? sum + LOAD(addend + row + n) : sum));
        }
    }
}
