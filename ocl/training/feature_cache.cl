/* Copies a minibatch's rows to and from the feature cache, a table that has a row for each sample.
 *
 * Layout: `indices` has the index of the sample in each row of `batch`, or a negative number for a row that
 * is not in use. The table's first row belongs to the sample `first_sample`.
 * Split: see FOR_EACH_RUN in runs.cl. On a CPU, a work-item copies whole rows.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "runs.cl"

__kernel void store_rows(__global const dtype *restrict batch, __global dtype *restrict table,
                         __global const int *indices, const int first_sample, const int rows, const int length) {
    FOR_EACH_RUN(row, first, end, rows, length) {
        const int entry = indices[row] - first_sample;
        for (int at = first; at < end && entry >= 0; at++) table[entry * length + at] = batch[row * length + at];
    }
}

__kernel void load_rows(__global dtype *restrict batch, __global const dtype *restrict table,
                        __global const int *indices, const int first_sample, const int rows, const int length) {
    FOR_EACH_RUN(row, first, end, rows, length) {
        const int entry = indices[row] - first_sample;
        for (int at = first; at < end; at++) batch[row * length + at] = entry < 0 ? 0 : table[entry * length + at];
    }
}
