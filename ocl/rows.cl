/* A loop over a matrix whose vectors must not cross the end of a row. */
#include "vector.cl"

/* Gives each `row` of `rows`, and the start `at` of each vector in its `length` >= WIDTH values; launch it
 * with spread_rows. A CPU work-item takes whole rows, since the last two vectors of a row may overlap,
 * so a kernel that uses this must not update an array in place. A GPU work-item takes one value. */
#if GPU_PROFILE
#define FOR_EACH_IN_ROWS(row, at, rows, length) \
    FOR_EACH(at##_item, (rows) * (length))      \
        for (int row = at##_item / (length), at = at##_item % (length); at >= 0; at = -1)
#else
#define FOR_EACH_IN_ROWS(row, at, rows, length)                         \
    FOR_EACH(row, rows)                                                 \
        for (int at##_index = 0, at = 0; at##_index < VECTORS(length);  \
             at##_index++, at = VECTOR_START(at##_index, length))
#endif
