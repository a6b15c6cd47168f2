/* The matrix product C = A B on a CPU. product_job.cl has its formula.
 *
 * Layout: a tile of B is packed into the workspace as panels, each as wide as a register block; see
 * product_packing.cl. A is read in place, unless its steps lie too far apart.
 * Split: each core has one work-item, which runs one list of jobs. A job multiplies a tile of B by any number
 * of rows of A, in bands of BAND rows.
 * Speed: a block of sums stays in registers (register_block.cl), and gets its bias and activation there. The
 * tile stays in the cache. While a band is multiplied, the next band's A and C and a share of the next tile
 * are prefetched (product_fetching.cl).
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "product_fetching.cl"

#define PREFETCH_STEPS 16 /* the steps between two prefetches */

/* These macros serve DEFINE_MULTIPLY. IN_BAND is the offset of a row in a packed band, and COLUMN that of a
 * vector in the panel. A block may run past the last row. The table repeats that row, so it is stored
 * again. */
#define EACH_VECTOR(j) UNROLL for (int j = 0; j < vectors; j++)
#define EACH_SUM EACH_ROW(i) EACH_VECTOR(j)
#define IN_BAND(i) \
    (row / ROWS * SLOTS_APART + MIN(first_row + row + i, p->packed_rows - 1) - SLOT_START(first_row + row))
#define COLUMN(j) (j < vectors - 1 ? j * WIDTH : last)
#define ADD_STEP                                                        \
    {                                                                   \
        vec right[vectors];                                             \
        EACH_VECTOR(j) right[j] = LOAD(line + j * WIDTH);               \
        EACH_ROW(i) {                                                   \
            const vec left = READ_OPERAND(a_rows[i] + step[0]);         \
            EACH_VECTOR(j) block[i][j] = left * right[j] + block[i][j]; \
        }                                                               \
        step += 2, line += vectors * WIDTH;                             \
    }

/* Defines the product of a band and a panel of `number` vectors. `band` is null, or has the packed rows of
 * A. */
#define DEFINE_MULTIPLY(number)                                                               \
    APART void multiply_##number(JOB, const int first_row, const int count, const int panel,  \
                                 __global const operand *band, PrefetchQueue *shared_queue) { \
        enum { vectors = number };                                                            \
        const long first = p->edges[panel], last = p->edges[panel + 1] - WIDTH - first;       \
        __global dtype *c = p->c + job->c_base + first;                                       \
        __global const dtype *lines = PANEL_AT(panel), *initial = c, *bias = 0;               \
        if (job->starts) initial = p->addend ? p->addend + job->c_base + first : 0;           \
        if (job->starts && p->bias) bias = p->bias + job->bias_base + first;                  \
        PrefetchQueue queue = *shared_queue;                                                  \
        __global const int2 *rows = p->rows + first_row;                                      \
        NO_UNROLL for (int row = 0; row < count; row += ROWS, rows += ROWS) {                 \
            __global const operand *a_rows[ROWS], *a = p->a + job->a_base;                    \
            EACH_ROW(i) a_rows[i] = band ? band + IN_BAND(i) : a + rows[i].x;                 \
            vec block[ROWS][vectors];                                                         \
            EACH_SUM block[i][j] = 0;                                                         \
            if (initial) EACH_SUM block[i][j] = LOAD(initial + rows[i].y + COLUMN(j));        \
            if (bias) EACH_SUM block[i][j] += LOAD(bias + COLUMN(j));                         \
            NO_UNROLL for (int index = job->first_run; index < job->end_run; index++) {       \
                const Run run = p->runs[index];                                               \
                __global const int *step = (__global const int *)(p->steps + run.step);       \
                __global const dtype *line = lines + run.line * vectors * WIDTH;              \
                NO_UNROLL for (int rest = run.count; rest >= 4; rest -= PREFETCH_STEPS) {     \
                    prefetch_some(&queue);                                                    \
                    NO_UNROLL for (int i = MIN(rest, PREFETCH_STEPS) / 4; i > 0; i--) {       \
                        ADD_STEP ADD_STEP ADD_STEP ADD_STEP                                   \
                    }                                                                         \
                }                                                                             \
                NO_UNROLL for (int rest = run.count & 3; rest > 0; rest--) ADD_STEP           \
            }                                                                                 \
            if (job->finishes) EACH_SUM block[i][j] = activate(block[i][j]);                  \
            EACH_ROW(i) {                                                                     \
                __global dtype *to = c + rows[i].y;                                           \
                EACH_VECTOR(j) STORE(to + COLUMN(j), block[i][j]);                            \
            }                                                                                 \
        }                                                                                     \
        *shared_queue = queue;                                                                \
    }

/* Panels differ in width, so there is a function for each number of vectors up to COLUMNS. */
#define UP_TO_1(form) form(1)
#define UP_TO_2(form) UP_TO_1(form) form(2)
#define UP_TO_3(form) UP_TO_2(form) form(3)
#define UP_TO_4(form) UP_TO_3(form) form(4)
#define FOR_EACH_PANEL_SIZE JOIN(UP_TO_, COLUMNS)
FOR_EACH_PANEL_SIZE(DEFINE_MULTIPLY)

#define MULTIPLY(number)                                           \
    if (VECTORS(p->edges[panel + 1] - p->edges[panel]) == number) \
        multiply_##number(p, job, row, end - row, panel, (__global const operand *)band, &queue);

APART void run_job(JOB, const bool is_last) {
    /* The first job of a tile packs it. */
    if (p->packs_b && !job->blocks_before) p->column_stride == 1 ? copy_tile(p, job) : transpose_tile(p, job);
    NO_UNROLL for (int row = job->first_row, done = job->blocks_before; row < job->end_row; row += BAND) {
        const int end = MIN(row + BAND, job->end_row), blocks = CEIL_DIV(end - row, ROWS);
        Range ranges[MOST_RANGES];
        PrefetchQueue queue = {ranges, ranges, {0, 0}, 0, 0};
        if (end < job->end_row)
            queue_band(&queue, p, job, end);
        else if (!is_last)
            queue_band(&queue, p, job + 1, job[1].first_row);
        if (job->next_tile) queue_tile(&queue, p, job + job->next_tile, done, done + blocks, job->blocks);
        done += blocks;
        /* The queued bytes are spread evenly over the band's calls of prefetch_some. */
        const int calls = blocks * (job->end_panel - job->first_panel) *
            MAX(1, (DEPTH + PREFETCH_STEPS - 4) / PREFETCH_STEPS);
        queue.bytes_each = CEIL_DIV((int)(queue.bytes / LINE_BYTES), calls) * (long)LINE_BYTES;

        __global dtype *band = p->packed_rows ? BAND_AT : 0;
        if (band) pack_band(p, job, row, end - row);
        EACH_PANEL(panel) {
            FOR_EACH_PANEL_SIZE(MULTIPLY)
        }
    }
}

__kernel void product_cpu(PRODUCT_PARAMETERS, __global const Run *runs, __global const int *edges,
                          __global dtype *workspace, const int column_stride, const int adjacent_steps,
                          const int packed_rows, const int packs_b) {
    const Product p = {a, b, bias, addend, c, workspace, rows, steps, runs, edges,
                       column_stride, adjacent_steps, packed_rows, packs_b};
    const int end = job_edges[get_global_id(0) + 1];
    for (int job = job_edges[get_global_id(0)]; job < end; job++) run_job(&p, jobs + job, job + 1 == end);
}
