/* Helpers for batch normalisation that compute the moments of each column of a matrix: its mean, and its sum
 * of squared deviations. Each lane of a vector has one column, and the rows lie `row_step` values apart.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

#define RUN_ROWS 64

typedef struct {
    vec mean, squares;
} Moments;

/* Returns `moments`, which cover `before` rows, updated with `rows` more. Unless `ahead` is null, it
 * prefetches one vector from there for each row. The deviations are taken from the mean so far, which is
 * updated after each run of rows. A plain sum of squares would lose the variance of data that lies far from
 * zero. */
INLINE Moments with_rows(Moments moments, const int before, __global const dtype *column, const int rows,
                         const int row_step, __global const dtype *ahead) {
    if (!before) moments.mean = LOAD(column), moments.squares = 0;
    for (int start = 0; start < rows; start += RUN_ROWS) {
        const int end = MIN(start + RUN_ROWS, rows);
        vec sum = 0, sum_of_squares = 0;
        for (int row = start; row < end; row++) {
            if (ahead) PREFETCH(ahead + row * WIDTH);
            const vec deviation = LOAD(column + row * row_step) - moments.mean;
            sum += deviation;
            sum_of_squares += deviation * deviation;
        }
        const vec step = sum / (dtype)(before + end);
        moments.mean += step;
        moments.squares += sum_of_squares - sum * step;
    }
    return moments;
}

INLINE void measure_columns(__global const dtype *column, const int rows, const int row_step,
                            __global const dtype *ahead, __global dtype *means,
                            __global dtype *sums_of_squares) {
    const Moments none = {0, 0}, moments = with_rows(none, 0, column, rows, row_step, ahead);
    STORE(means, moments.mean);
    STORE(sums_of_squares, moments.squares);
}

/* Merges the moments of parts of `part_rows` rows, stored as (parts, 2, row_step), into mean and variance. */
INLINE void merge_columns(__global const dtype *parts, const int rows, const int part_rows, const int row_step,
                          __global dtype *means, __global dtype *variances) {
    const int count = CEIL_DIV(rows, part_rows);
    const vec pivot = LOAD(parts);
    vec sum = 0, squares = 0;
    for (int part = 0; part < count; part++)
        sum += (LOAD(parts + 2 * part * row_step) - pivot) * (dtype)MIN(part_rows, rows - part * part_rows);
    const vec mean = pivot + sum / (dtype)rows;
    for (int part = 0; part < count; part++) {
        const vec deviation = LOAD(parts + 2 * part * row_step) - mean;
        const dtype size = MIN(part_rows, rows - part * part_rows);
        squares += LOAD(parts + (2 * part + 1) * row_step) + deviation * deviation * size;
    }
    STORE(means, mean);
    STORE(variances, squares / (dtype)rows);
}
