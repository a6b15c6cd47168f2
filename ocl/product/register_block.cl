/* The inner loop of the matrix product C = A B on a CPU. It sums a block of ROWS x COLUMNS vectors of C in
 * registers. A panel is the columns that one block spans.
 *
 * Speed: one step loads COLUMNS vectors of B and ROWS single values of A for ROWS * COLUMNS multiply-adds, so
 * the arithmetic units, not the loads, set the pace.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

#define NO_UNROLL _Pragma("nounroll")
#define PANEL (COLUMNS * WIDTH)
#define EACH_ROW(i) UNROLL for (int i = 0; i < ROWS; i++)
#define EACH_COLUMN(j) UNROLL for (int j = 0; j < COLUMNS; j++)

/* The first column of vector j, in a panel that covers the columns `first` to `end`. A vector that would run
 * past `end` is moved back, and overlaps the one before. */
#define COLUMN_START(j, first, end) MIN((first) + (j) * WIDTH, (end) - WIDTH)

/* block[i][j] += a[i][a_at] * (the vector at b[j] + b_at). `a` is an array with a pointer for each row of
 * the block, and `b` is one with a pointer for each column of vectors. */
#define MULTIPLY_STEP(block, a, a_at, b, b_at)                          \
    {                                                                   \
        vec right[COLUMNS];                                             \
        EACH_COLUMN(j) right[j] = LOAD(b[j] + (b_at));                  \
        EACH_ROW(i) {                                                   \
            const vec left = a[i][a_at];                                \
            EACH_COLUMN(j) block[i][j] = left * right[j] + block[i][j]; \
        }                                                               \
    }
