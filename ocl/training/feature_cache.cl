/* Moves a minibatch's rows to and from a table that has a row for each sample.
 *
 * Layout: `indices` numbers the sample in each row of `batch`, or is negative for a spare row. The table's
 * first row is that of the sample `first_sample`.
 * Work: FOR_EACH_RUN, so a CPU work-item copies whole rows.
 */
#include "runs.cl"

__kernel void keep_rows(__global const dtype *restrict batch, __global dtype *restrict table,
                        __global const int *indices, const int first_sample, const int rows, const int length) {
    FOR_EACH_RUN(row, first, end, rows, length) {
        const int place = indices[row] - first_sample;
        for (int at = first; at < end && place >= 0; at++) table[place * length + at] = batch[row * length + at];
    }
}

__kernel void recall_rows(__global dtype *restrict batch, __global const dtype *restrict table,
                          __global const int *indices, const int first_sample, const int rows, const int length) {
    FOR_EACH_RUN(row, first, end, rows, length) {
        const int place = indices[row] - first_sample;
        for (int at = first; at < end; at++) batch[row * length + at] = place < 0 ? 0 : table[place * length + at];
    }
}
