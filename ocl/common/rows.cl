/* A loop over a matrix whose vectors must not cross the end of a row.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

/* Loops over each `row` of `rows`, and over the start `at` of each vector in its `length` >= WIDTH values.
 * Launch it with spread_rows. A GPU work-item takes one vector, and a CPU work-item takes whole rows. The
 * last two vectors of a row may overlap, so a kernel that uses this must not update an array in place. */
#define FOR_EACH_IN_ROWS(row, at, rows, length) \
    FOR_SHARE_IN_ROWS(row, at, rows, length, get_global_id(0), get_global_size(0))
#if GPU_PROFILE
#define FOR_SHARE_IN_ROWS(row, at, rows, length, worker, workers) \
    FOR_SHARE(at##_item, (rows) * ((length) / WIDTH), worker, workers) \
        for (int row = at##_item / ((length) / WIDTH), at = at##_item % ((length) / WIDTH) * WIDTH; at >= 0; at = -1)
#else
#define FOR_SHARE_IN_ROWS(row, at, rows, length, worker, workers)       \
    FOR_SHARE(row, rows, worker, workers)                               \
        for (int at##_index = 0, at = 0; at##_index < VECTORS(length);  \
             at##_index++, at = VECTOR_START(at##_index, length))
#endif
