/* Makes a minibatch: gathers samples, converts and normalises them, and draws their random numbers.
 *
 * Layout: a batch is ROWS samples of LENGTH contiguous values, read as SOURCE and written as RESULT.
 * Split: on a CPU an item is a whole sample, and on a GPU a single value; see runs.cl.
 * Speed: the data set stays on the device in its stored type, and `gather` does all that a minibatch without
 * augmentation needs in one launch.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "runs.cl"
#include "random.cl"

/* Computes to = (from - mean) * scale, or converts plainly if `mean` is null. With GIVES_INDICES, NaN gives
 * -1. */
INLINE void convert_run(__global const SOURCE *restrict from, __global const dtype *restrict mean,
                        __global const dtype *restrict scale, __global RESULT *restrict to, int at,
                        const int end) {
    if (GIVES_INDICES) {
        for (; at < end; at++)
            to[at] = from[at] >= 0 ? (RESULT)from[at] : (RESULT)-1;
        return;
    }
    if (!mean) {
        for (; at < end; at++)
            to[at] = sizeof(SOURCE) == sizeof(RESULT) ? (RESULT)from[at] : TO_RESULT((dtype)from[at]);
        return;
    }
    for (; at < end; at++)
        to[at] = TO_RESULT(((dtype)from[at] - mean[at]) * scale[at]);
}

/* Writes the index, label and targets of a row. On a GPU, the row's work-items share the targets. */
INLINE void write_targets(const int row, const int index, const int first, __global const int *all_labels,
                         __global const TARGET *all_targets, __global int *indices, __global int *labels,
                         __global TARGET *targets SIZES) {
    if (first == 0) {
        indices[row] = index;
        labels[row] = index >= 0 && all_labels ? all_labels[index] : -1;
    }
    for (int at = first; at < TARGET_LENGTH; at += GPU_PROFILE ? LENGTH : 1)
        targets[row * TARGET_LENGTH + at] = index >= 0 ? all_targets[index * TARGET_LENGTH + at] : 0;
}

/* Row r is the sample order[start + r]; rows from `count` on are spare. `samples` is the whole data set
 * or, if `staged`, just this minibatch. */
__kernel void gather(const int start, const int count, const int staged, __global const SOURCE *samples,
                     __global const int *order, __global const dtype *mean, __global const dtype *scale,
                     __global const int *all_labels, __global const TARGET *all_targets,
                     __global RESULT *data, __global int *indices, __global int *labels,
                     __global TARGET *targets SIZES) {
    FOR_EACH_RUN(row, first, end, ROWS, LENGTH) {
        const int index = row < count ? order[start + row] : -1;
        __global RESULT *to = data + row * LENGTH;
        if (index >= 0)
            convert_run(samples + (staged ? row : index) * LENGTH, mean, scale, to, first, end);
        else
            for (int at = first; at < end; at++)
                to[at] = 0;
        write_targets(row, index, first, all_labels, all_targets, indices, labels, targets PASS_SIZES);
    }
}

__kernel void convert(__global const SOURCE *batch, __global RESULT *result, __global const dtype *mean,
                      __global const dtype *scale SIZES) {
    FOR_EACH_RUN(row, first, end, ROWS, LENGTH)
        convert_run(batch + row * LENGTH, mean, scale, result + row * LENGTH, first, end);
}

__kernel void clear_spare_rows(const int count, __global RESULT *data SIZES) {
    FOR_EACH_RUN(row, first, end, ROWS, LENGTH)
        for (int at = first; at < end && row >= count; at++)
            data[row * LENGTH + at] = 0;
}

/* A sample's draws depend on its index, not on its position in a minibatch. */
__kernel void draw(const int epoch, const ulong key, __global const int *indices, __global float *draws SIZES) {
    FOR_EACH(row, ROWS) {
        float block[DRAWS_PER_BLOCK];
        uniform_block(key, epoch, MAX(indices[row], 0), block);
        for (int i = 0; i < DRAWS_PER_BLOCK; i++)
            draws[row * DRAWS_PER_BLOCK + i] = block[i];
    }
}

/* These two normalisers need a whole sample, so a work-item takes one on either profile. */
__kernel void stretch_each(__global const SOURCE *batch, __global RESULT *result, const dtype low,
                           const dtype high SIZES) {
    FOR_EACH(row, ROWS) {
        __global const SOURCE *from = batch + row * LENGTH;
        dtype least = from[0], most = from[0];
        for (int at = 1; at < LENGTH; at++) {
            least = MIN(least, (dtype)from[at]);
            most = MAX(most, (dtype)from[at]);
        }
        const dtype scale = most > least ? (high - low) / (most - least) : 0;
        for (int at = 0; at < LENGTH; at++)
            result[row * LENGTH + at] = (from[at] - (least + most) / 2) * scale + (low + high) / 2;
    }
}

__kernel void softmax_each(__global const SOURCE *batch, __global RESULT *result SIZES) {
    FOR_EACH(row, ROWS) {
        __global const SOURCE *from = batch + row * LENGTH;
        __global RESULT *to = result + row * LENGTH;
        dtype most = from[0], sum = 0;
        for (int at = 1; at < LENGTH; at++)
            most = MAX(most, (dtype)from[at]);
        for (int at = 0; at < LENGTH; at++)
            sum += to[at] = exp(from[at] - most);
        for (int at = 0; at < LENGTH; at++)
            to[at] /= sum;
    }
}
