/* Losses and their gradients.
 *
 * Layout: `output` and `err_output` are (rows, values), of which the first `batch_size` rows hold samples.
 * `records` is (steps, rows, fields). A launch fills step `slot` with a record for each row, whose first
 * field is negative where the row does not count.
 * Work split: softmax gives work-items values of the gradient, and then whole rows to record. MSE gives
 * each a part of a row: all of it on a CPU, interleaved values on a GPU.
 * Why it is fast: loss and gradient share one launch, every work-item writes to places of its own, so
 * nothing needs a barrier or an atomic, and the host fetches the records of many steps at once.
 */
#include "vector.cl"

#define SMALLEST ((dtype)FLT_MIN)

/* Records label, prediction and loss. `logits` may be null. */
__kernel void evaluate_softmax(const int slot, const int batch_size, const dtype scale, const dtype smoothing,
                               const int rows, const int classes, __global const dtype *output,
                               __global const dtype *logits, __global const int *max_idx,
                               __global const int *labels, __global dtype *err_output, __global dtype *records) {
    FOR_EACH(i, rows * classes) {
        const int row = i / classes, label = row < batch_size ? labels[row] : -1;
        const dtype wanted = smoothing / classes + (i - row * classes == label ? 1 - smoothing : 0);
        err_output[i] = label < 0 ? 0 : (output[i] - wanted) * scale;
    }
    FOR_EACH(row, rows) {
        const int label = row < batch_size ? labels[row] : -1;
        const int best = MIN(MAX(max_idx[row], 0), classes - 1);
        dtype loss = 0;
        if (label >= 0 && label < classes) {
            __global const dtype *p = output + row * classes;
            dtype spread = 0;
            if (logits) {
                /* -log p[c] = z[best] - z[c] - log p[best], and p[best] is never too small for a dtype. */
                __global const dtype *z = logits + row * classes;
                if (smoothing != 0)
                    for (int c = 0; c < classes; c++) spread += z[best] - z[c];
                loss = (1 - smoothing) * (z[best] - z[label]) - log(p[best]);
            } else {
                if (smoothing != 0)
                    for (int c = 0; c < classes; c++) spread -= log(MAX(SMALLEST, p[c]));
                loss = (smoothing - 1) * log(MAX(SMALLEST, p[label]));
            }
            loss += smoothing * spread / classes;
        }
        __global dtype *record = records + (slot * rows + row) * 3;
        record[0] = label;
        record[1] = best;
        record[2] = loss;
    }
}

/* Records 0, and then the sum of squared errors in each of the row's `parts`. `units` is null, or
 * what one unit of each of a row's values was before normalisation. */
__kernel void evaluate_mse(const int slot, const int batch_size, const dtype scale, const int rows,
                           const int length, const int parts, __global const dtype *output,
                           __global const dtype *target, __global const dtype *units,
                           __global dtype *err_output, __global dtype *records) {
    FOR_EACH(item, rows * parts) {
        const int row = item / parts, part = item - row * parts, start = row * length, end = start + length;
        const bool counts = row < batch_size;
        union {
            vec whole;
            dtype lane[WIDTH];
        } squares = {(vec)(0)};
        int at = start + part * WIDTH;
        for (; at + WIDTH <= end; at += parts * WIDTH) {
            vec error = counts ? LOAD(output + at) - LOAD(target + at) : (vec)(0);
            STORE(err_output + at, error * scale);
            if (units) error *= LOAD(units + at - start);
            squares.whole += error * error;
        }
        dtype sum = 0;
        for (; at < end; at++) {
            dtype error = counts ? output[at] - target[at] : 0;
            err_output[at] = error * scale;
            if (units) error *= units[at - start];
            sum += error * error;
        }
        for (int i = 0; i < WIDTH; i++) sum += squares.lane[i];
        __global dtype *record = records + (slot * rows + row) * (1 + parts);
        record[1 + part] = sum;
        if (part == 0) record[0] = counts ? REAL(0.0) : REAL(-1.0);
    }
}
