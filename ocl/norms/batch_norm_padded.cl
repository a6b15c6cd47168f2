/* The statistics of batch normalisation over the real steps of padded sequences, whose number only the device
 * knows. The other stages are those of batch_norm.cl, which need no change since errors are 0 in the padding.
 *
 * Layout: `input` is (BATCH, STEPS, STEP_ROWS, CHANNELS), and `parts` has two moments for each sample.
 * Split: `sample_moments` computes the moments of each sample. In `merge_samples`, an item merges those of
 * one channel.
 * Speed: the real steps are read once, and the padding is not read.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "lengths.cl"
#include "moments.cl"
#include "rows.cl"

#define ROWS_OF(sample) (LENGTH_OF(sample) * STEP_ROWS)
#define MEAN_OF(sample) parts[2 * (sample) * CHANNELS + at]
#define SQUARES_OF(sample) parts[(2 * (sample) + 1) * CHANNELS + at]
#define COUNT_ROWS \
    int count = 0; \
    for (int sample = 0; sample < samples; sample++) count += ROWS_OF(sample)

__kernel void sample_moments(__global const dtype *restrict input, const int samples,
                             __global dtype *restrict parts, LENGTHS SIZES) {
    FOR_EACH_IN_ROWS(sample, at, samples, CHANNELS)
        measure_columns(input + sample * STEPS * STEP_ROWS * CHANNELS + at, ROWS_OF(sample), CHANNELS, 0,
                        &MEAN_OF(sample), &SQUARES_OF(sample));
}

/* Merges the samples' moments into `statistics`. Unless the running statistics are null, it updates them,
 * or uses them instead if there is only one value. */
__kernel void merge_samples(__global dtype *restrict statistics, const dtype epsilon, const int samples,
                            __global dtype *restrict running_mean, __global dtype *restrict running_var,
                            const dtype momentum, __global const dtype *restrict parts, LENGTHS SIZES) {
    FOR_EACH(at, CHANNELS) {
        COUNT_ROWS;
        dtype sum = 0, squares = 0;
        for (int sample = 0; sample < samples; sample++) sum += (MEAN_OF(sample) - MEAN_OF(0)) * ROWS_OF(sample);
        dtype mean = MEAN_OF(0) + sum / MAX(count, 1);
        for (int sample = 0; sample < samples; sample++) {
            const dtype distance = MEAN_OF(sample) - mean;
            squares += SQUARES_OF(sample) + distance * distance * ROWS_OF(sample);
        }
        dtype variance = squares / MAX(count, 1);
        if (running_mean && count > 1) {
            running_mean[at] += momentum * (mean - running_mean[at]);
            running_var[at] += momentum * (squares / (count - 1) - running_var[at]);
        } else if (running_mean) {
            mean = running_mean[at], variance = running_var[at];
        }
        statistics[at] = mean;
        statistics[CHANNELS + at] = variance;
        statistics[2 * CHANNELS + at] = 1 / sqrt(variance + epsilon);
    }
}

/* Rescales the two `sums`, because the input's gradient will divide them by `assumed`, which counts padding. */
__kernel void correct_sums(__global dtype *restrict sums, const int samples, const int assumed, LENGTHS SIZES) {
    FOR_EACH(at, 2 * CHANNELS) {
        COUNT_ROWS;
        sums[at] *= count > 1 ? (dtype)assumed / count : 0;
    }
}
