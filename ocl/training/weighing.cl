/* Turns each row's own loss and gradient into those of the minibatch's weighted mean.
 *
 * Layout: `records` is (steps, rows, fields), as in evaluator.cl.
 * Split: one work-group sums the rows' weights. Then a second launch scales all values of the gradient.
 * Speed: the total stays on the device, so a step need not wait for it.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"
#include "runs.cl"

enum { MASS, WEIGHT, LOSS };

/* Any array but `records` and `total` may be null. Without `losses`, the records hold losses and masses already. */
__kernel void weigh_rows(const int slot, const int batch_size, const int rows, const int fields,
                         __global const dtype *losses, __global const dtype *masses,
                         __global const dtype *sample_weights, __global const int *indices,
                         __global dtype *records, __global dtype *total) {
    SCRATCH(dtype, scratch);
    dtype sum = 0;
    FOR_IN_GROUP(row, rows) {
        __global dtype *record = records + (slot * rows + row) * fields;
        if (losses) {
            record[MASS] = row >= batch_size ? -1 : masses ? masses[row] : 1;
            record[LOSS] = row < batch_size ? losses[row] : 0;
        }
        record[WEIGHT] = record[MASS] < 0 ? 0 : sample_weights ? sample_weights[indices ? indices[row] : row] : 1;
        sum += record[MASS] * record[WEIGHT];
    }
    ACROSS_GROUP(scratch, sum, PLUS);
    if (leads_group) total[0] = sum;
}

/* Multiplies each row by its weight, and divides it by `total`. If that is null, it multiplies by `scale`. */
__kernel void scale_errors(const int slot, const dtype scale, const int rows, const int fields, const int length,
                           __global const dtype *records, __global const dtype *total,
                           __global dtype *err_output) {
    FOR_EACH_RUN(row, first, end, rows, length) {
        const dtype weight = records[(slot * rows + row) * fields + WEIGHT];
        const dtype factor = !total ? weight * scale : total[0] > 0 ? weight / total[0] : 0;
        for (int at = row * length + first; at < row * length + end; at++)
            err_output[at] = factor == 0 ? 0 : err_output[at] * factor;
    }
}
