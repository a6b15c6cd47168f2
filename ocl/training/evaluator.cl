/* Losses and their gradients.
 *
 * Layout: `output` and `err_output` are (rows, values), of which the first `batch_size` rows hold samples.
 * `records` is (steps, rows, fields). A launch fills step `slot` with a record for each row. Its fields are
 * the mass, the sample weight and the loss, as evaluator_base.py explains. The weight is 1 until weighing.cl
 * sets it.
 * Split: for the softmax loss, a group takes one row. For the mean squared error, a work-item takes a whole
 * row on a CPU, and interleaved values of one on a GPU.
 * Speed: loss and gradient share one launch, and the host fetches the records of many steps at once.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"

/* The fields of a record. They match the constants in evaluator_base.py and evaluator.py. */
enum { MASS, WEIGHT, LOSS, LABEL, PREDICTION, SOFTMAX_FIELDS };

#define SMALLEST ((dtype)FLT_MIN)

#define WEIGHT_OF(c) (class_weights ? class_weights[c] : 1)
/* With logits, -log p[c] = z[best] - z[c] - log p[best], and p[best] is never too small for a dtype. */
#define LOG_LOSS(c) (logits ? z[best] - z[c] - log_best : -log(MAX(SMALLEST, p[c])))

/* Records the label and the prediction too. `logits` and `class_weights` may be null. */
__kernel void evaluate_softmax(const int slot, const int batch_size, const dtype scale, const dtype smoothing,
                               __global const int *labels, const int rows, const int classes,
                               __global const dtype *output, __global const dtype *logits,
                               __global const int *max_idx, __global const dtype *class_weights,
                               const dtype mean_weight, __global dtype *err_output, __global dtype *records) {
    SCRATCH(dtype, scratch);
    FOR_GROUP_ITEM(row, rows) {
        const int label = row < batch_size ? labels[row] : -1, is_class = label >= 0 && label < classes;
        const int best = MIN(MAX(max_idx[row], 0), classes - 1);
        __global const dtype *p = output + row * classes, *z = (logits ? logits : output) + row * classes;
        FOR_IN_GROUP(c, classes) {
            const dtype wanted = smoothing / classes + (c == label ? 1 - smoothing : 0);
            dtype error = 0;
            if (is_class && class_weights)
                error = p[c] * ((1 - smoothing) * class_weights[label] + smoothing * mean_weight) -
                        wanted * class_weights[c];
            else if (label >= 0)
                error = p[c] - wanted;
            err_output[row * classes + c] = error * scale;
        }
        const dtype log_best = log(p[best]);
        dtype sum_over_classes = 0, loss = 0, mass = label < 0 ? -1 : 0;
        FOR_IN_GROUP(c, is_class && smoothing != 0 ? classes : 0) sum_over_classes += WEIGHT_OF(c) * LOG_LOSS(c);
        ACROSS_GROUP(scratch, sum_over_classes, PLUS);
        if (is_class) {
            mass = WEIGHT_OF(label);
            loss = (1 - smoothing) * mass * LOG_LOSS(label) + smoothing * sum_over_classes / classes;
        }
        __global dtype *record = records + (slot * rows + row) * SOFTMAX_FIELDS;
        if (leads_group) {
            record[MASS] = mass, record[WEIGHT] = 1, record[LOSS] = loss;
            record[LABEL] = label, record[PREDICTION] = best;
        }
    }
}

/* A record has a sum of squared errors for each of the row's `parts`, which the host adds up. `units` is null,
 * or has a factor for each value of a row that undoes the targets' normalisation. */
__kernel void evaluate_mse(const int slot, const int batch_size, const dtype scale,
                           __global const dtype *target, const int rows, const int length, const int parts,
                           __global const dtype *output, __global const dtype *units,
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
        __global dtype *record = records + (slot * rows + row) * (LOSS + parts);
        record[LOSS + part] = sum;
        if (part == 0) record[MASS] = counts ? 1 : -1, record[WEIGHT] = 1;
    }
}
