/* The inner loop of the matrix products on a CPU: a block of ROWS x COLUMNS vectors that stays in registers.
 *
 * One step loads COLUMNS vectors of B and ROWS single values of A for ROWS * COLUMNS multiply-adds, so
 * the arithmetic units, not the loads, set the pace. A panel is the columns that one block spans.
 */
#include "vector.cl"

#define NO_UNROLL _Pragma("nounroll")
#define PANEL (COLUMNS * WIDTH)
#define EACH_ROW(i) UNROLL for (int i = 0; i < ROWS; i++)
#define EACH_COLUMN(j) UNROLL for (int j = 0; j < COLUMNS; j++)

/* Where vector j of the panel from column `first` to `end` starts. One that would pass the end starts
 * early. */
#define COLUMN_START(j, first, end) MIN((first) + (j) * WIDTH, (end) - WIDTH)

/* block[i][j] += a[i][a_at] * (the vector at b[j] + b_at) */
#define MULTIPLY_STEP(block, a, a_at, b, b_at)                          \
    {                                                                   \
        vec right[COLUMNS];                                             \
        EACH_COLUMN(j) right[j] = LOAD(b[j] + (b_at));                  \
        EACH_ROW(i) {                                                   \
            const vec left = a[i][a_at];                                \
            EACH_COLUMN(j) block[i][j] = left * right[j] + block[i][j]; \
        }                                                               \
    }
