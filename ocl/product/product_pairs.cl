/* The inner loops of product_cpu.cl for operands of 16 bits: int16 if IS_INT16, and otherwise bfloat16.
 *
 * Layout: both operands are narrowed into strips; see pair_strips.cl. A band's strips lie in the workspace
 * just before the tile in float32, which is packed only if some row does not suit 16 bits.
 * Speed: one instruction multiplies two steps, and adds both products. ADD_PAIRS is that instruction, or
 * else its portable twin, which gives the same bits in int16.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "pair_strips.cl"
#include "product_floats.cl"

#if IS_INT16
typedef ivec sum_vec;
#define LOW_HALF(x) (BITS_AS(int, BITS_AS(uint, x) << 16) >> 16)
#define HIGH_HALF(x) (BITS_AS(int, x) >> 16)
#else
typedef vec sum_vec;
#define LOW_HALF(x) BITS_AS(float, BITS_AS(uint, x) << 16)
#define HIGH_HALF(x) BITS_AS(float, BITS_AS(uint, x) & 0xffff0000)
#endif

#if defined(USE_VPMADDWD)
#define ADD_PAIRS(sum, x, y)                                            \
    {                                                                   \
        ivec products;                                                  \
        __asm__("vpmaddwd %2,%1,%0" : "=x"(products) : "x"(x), "x"(y)); \
        __asm__("vpaddd %1,%0,%0" : "+x"(sum) : "x"(products));         \
    }
#elif defined(USE_VPDPWSSD) && WIDTH == 8
#define ADD_PAIRS(sum, x, y) __asm__("%{vex%} vpdpwssd %2,%1,%0" : "+x"(sum) : "x"(x), "x"(y));
#elif defined(USE_VPDPWSSD)
#define ADD_PAIRS(sum, x, y) __asm__("vpdpwssd %2,%1,%0" : "+v"(sum) : "v"(x), "v"(y));
#elif defined(USE_VDPBF16PS)
#define ADD_PAIRS(sum, x, y) __asm__("vdpbf16ps %2,%1,%0" : "+v"(sum) : "v"(x), "v"(y));
#else
#define ADD_PAIRS(sum, x, y) sum = LOW_HALF(x) * LOW_HALF(y) + (HIGH_HALF(x) * HIGH_HALF(y) + sum);
#endif

#define BAND_STRIPS (p->workspace + job->tile_offset - BAND / WIDTH * STRIP_SIZE)

/* A row of a band's strips: where it lies in C, and whether its result in 16 bits is wanted. */
typedef struct {
    int offset, is_stored;
} Target;

/* Adds the pair of steps `at` lines further on. */
#define ADD_LINE(at)                                                                  \
    {                                                                                 \
        ivec right[vectors];                                                          \
        EACH_VECTOR(j) right[j] = LOAD_INTS(columns + j * strip_size + (at) * WIDTH); \
        EACH_ROW(i) {                                                                 \
            const ivec left = rows[(at) * WIDTH + i];                                 \
            EACH_VECTOR(j) ADD_PAIRS(sums[i][j], left, right[j])                      \
        }                                                                             \
    }

/* Defines the product of a band's strips and a panel of `number` vectors. There are `count` `targets`. */
#define DEFINE_MULTIPLY_PAIRS(number)                                                                   \
    APART void multiply_pairs_##number(JOB, const Target *targets, const int count, const int panel,    \
                                       PrefetchQueue *shared_queue) {                                   \
        OPEN_PANEL(number)                                                                              \
        const long strip_size = STRIP_SIZE;                                                             \
        __global const dtype *band = BAND_STRIPS, *b_strips =                                           \
            p->strips + job->strips_offset + (first - p->edges[job->first_panel]) / WIDTH * strip_size; \
        NO_UNROLL for (uint row = 0; row < count; row += ROWS, targets += ROWS) {                       \
            __global const dtype *a_strip = band + row / WIDTH * strip_size + row % WIDTH;              \
            if (initial) EACH_ROW(i) PREFETCH(initial + targets[i].offset);                             \
            sum_vec sums[ROWS][vectors];                                                                \
            EACH_SUM sums[i][j] = 0;                                                                    \
            NO_UNROLL for (int index = job->first_run; index < job->end_run; index++) {                 \
                const Run run = p->runs[index];                                                         \
                const long start = ((run.line >> 1) + 1) * WIDTH;                                       \
                __global const int *rows = (__global const int *)a_strip + start;                       \
                __global const int *columns = (__global const int *)b_strips + start;                   \
                const int pairs = ((run.line + run.count + 1) >> 1) - (run.line >> 1);                  \
                NO_UNROLL for (int rest = pairs; rest >= 2; rest -= PREFETCH_STEPS / 2) {               \
                    prefetch_some(&queue);                                                              \
                    NO_UNROLL for (int n = MIN(rest, PREFETCH_STEPS / 2) >> 1; n > 0; n--) {            \
                        ADD_LINE(0) ADD_LINE(1)                                                         \
                        rows += 2 * WIDTH, columns += 2 * WIDTH;                                        \
                    }                                                                                   \
                }                                                                                       \
                if (pairs & 1) ADD_LINE(0)                                                              \
            }                                                                                           \
            vec block[ROWS][vectors];                                                                   \
            EACH_SUM block[i][j] = TO_VEC(sums[i][j]) * LOAD(b_strips + j * strip_size);                \
            EACH_SUM block[i][j] = block[i][j] * a_strip[i] + biases[j];                                \
            if (initial) EACH_SUM block[i][j] += LOAD(initial + targets[i].offset + COLUMN(j));         \
            if (job->finishes) EACH_SUM block[i][j] = activate(block[i][j]);                            \
            EACH_ROW(i) if (targets[i].is_stored) {                                                     \
                __global dtype *to = c + targets[i].offset;                                             \
                EACH_VECTOR(j) STORE(to + COLUMN(j), block[i][j]);                                      \
            }                                                                                           \
        }                                                                                               \
        *shared_queue = queue;                                                                          \
    }
FOR_EACH_PANEL_SIZE(DEFINE_MULTIPLY_PAIRS)

#define MULTIPLY_PAIRS(number) \
    IF_PANEL_HAS(number) multiply_pairs_##number(p, job, targets, count, panel, queue);

/* Multiplies the rows from `row` to `end`. Each one that does not suit 16 bits is computed in float32, so
 * no row's result depends on another row. */
APART void multiply_band_in_pairs(JOB, const int row, const int end, PrefetchQueue *queue, bool *has_floats) {
    /* The table of those rows lies before the band's strips. */
    __global int2 *others = (__global int2 *)BAND_STRIPS - (BAND + ROWS);
    Target targets[BAND];
    int count = 0, other_count = 0;
    PLAIN_LOOP for (int lane = 0; row + lane < end; lane += WIDTH) {
        /* Adjacent rows are loaded as a vector, which must not run past the last one. */
        const int first = p->adjacent_steps ? row + lane : MAX(job->first_row, MIN(row + lane, end - WIDTH));
        mask suits = narrow_rows(p, job, BAND_STRIPS + lane / WIDTH * STRIP_SIZE, first);
        PLAIN_LOOP for (int i = 0; i < WIDTH; i++) {
            const int2 place = p->rows[MIN(first + i, end - 1)];
            const bool is_new = first + i >= row + lane && first + i < end, is_narrow = ((int *)&suits)[i];
            const Target target = {place.y, is_new && is_narrow};
            targets[lane + i] = target;
            if (target.is_stored) count = lane + i + 1;
            if (is_new && !is_narrow) others[other_count++] = place;
        }
    }
    EACH_PANEL(panel) {
        FOR_EACH_PANEL_SIZE(MULTIPLY_PAIRS)
    }
    if (!other_count) return;
    if (!*has_floats) pack_tile(p, job), *has_floats = true;
    EACH_ROW(i) others[other_count + i] = others[other_count - 1];
    Product in_floats = *p;
    in_floats.rows = others;
    multiply_band(&in_floats, job, 0, other_count, queue);
}
