/* The inner loops of product_cpu.cl for operands in floating point.
 *
 * Speed: a block of sums stays in registers (register_block.cl), and gets its bias and activation there.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "product_fetching.cl"

#define PREFETCH_STEPS (IN_PAIRS ? 64 : 16) /* the steps between two prefetches */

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

/* Finds the panel's part of C and of the bias, and the `initial` values to which its sums are added. */
#define OPEN_PANEL(number)                                                             \
    enum { vectors = number };                                                         \
    const long first = p->edges[panel], last = p->edges[panel + 1] - WIDTH - first;    \
    __global dtype *c = p->c + job->c_base + first;                                    \
    __global const dtype *initial = c;                                                 \
    if (job->starts) initial = p->addend ? p->addend + job->c_base + first : 0;        \
    vec biases[vectors] = {0};                                                         \
    if (job->starts && p->bias)                                                        \
        EACH_VECTOR(j) biases[j] = LOAD(p->bias + job->bias_base + first + COLUMN(j)); \
    PrefetchQueue queue = *shared_queue;

/* Defines the product of a band and a panel of `number` vectors. `band` is null, or has the packed rows of
 * A. */
#define DEFINE_MULTIPLY(number)                                                               \
    APART void multiply_##number(JOB, const int first_row, const int count, const int panel,  \
                                 __global const operand *band, PrefetchQueue *shared_queue) { \
        OPEN_PANEL(number)                                                                    \
        __global const dtype *lines = PANEL_AT(panel);                                        \
        __global const int2 *rows = p->rows + first_row;                                      \
        NO_UNROLL for (int row = 0; row < count; row += ROWS, rows += ROWS) {                 \
            __global const operand *a_rows[ROWS], *a = p->a + job->a_base;                    \
            EACH_ROW(i) a_rows[i] = band ? band + IN_BAND(i) : a + rows[i].x;                 \
            vec block[ROWS][vectors];                                                         \
            EACH_SUM block[i][j] = biases[j];                                                 \
            if (initial) EACH_SUM block[i][j] += LOAD(initial + rows[i].y + COLUMN(j));       \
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

#define IF_PANEL_HAS(number) if (VECTORS(p->edges[panel + 1] - p->edges[panel]) == number)
#define MULTIPLY(number) \
    IF_PANEL_HAS(number) \
        multiply_##number(p, job, row, end - row, panel, (__global const operand *)band, queue);

/* Multiplies the rows from `row` to `end` by the job's tile. */
INLINE void multiply_band(JOB, const int row, const int end, PrefetchQueue *queue) {
    __global dtype *band = !IN_PAIRS && p->packed_rows ? BAND_AT : 0;
    if (band) pack_band(p, job, row, end - row);
    EACH_PANEL(panel) {
        FOR_EACH_PANEL_SIZE(MULTIPLY)
    }
}
