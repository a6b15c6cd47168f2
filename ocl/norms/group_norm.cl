/* Group normalisation, forward and backward.
 *
 * Layout: (SAMPLES, PIXELS, CHANNELS), where GROUP neighbouring channels go together. `statistics`, `sums`
 * and `slopes` are (SAMPLES, 2, CHANNELS). What belongs to a group is repeated for each of its channels, so
 * that vectors lie along channels however small the groups are.
 * Split: the first launch sums parts of PART_ROWS pixels. Small launches merge the parts for each channel,
 * and then for each group of channels. The last launch writes the result.
 * Speed: the kernels are bound by memory. The forward pass reads the input twice, as batch normalisation
 * does.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "affine.cl"
#include "moments.cl"
#include "rows.cl"

#define PARTS CEIL_DIV(PIXELS, PART_ROWS)
#define PART_SIZE(part) MIN(PART_ROWS, PIXELS - (part) * PART_ROWS)
#define PART_START(item) (((item) / PARTS * PIXELS + (item) % PARTS * PART_ROWS) * CHANNELS + at)
/* The two rows of a sample or a part in `parts`, `statistics`, `sums` or `slopes`, at the channel `at`. */
#define FIRST_OF(pairs, row) (pairs + 2 * (row) * CHANNELS + at)
#define SECOND_OF(pairs, row) (FIRST_OF(pairs, row) + CHANNELS)
#define FOR_EACH_GROUP(group) FOR_EACH(group, SAMPLES * (CHANNELS / GROUP))
#define FOR_CHANNELS_OF(group)                                                                               \
    for (int sample = group / (CHANNELS / GROUP), at = group % (CHANNELS / GROUP) * GROUP, end = at + GROUP; \
         at < end; at++)

__kernel void sample_part_moments(__global const dtype *input, __global dtype *parts SIZES) {
    FOR_EACH_IN_ROWS(item, at, SAMPLES * PARTS, CHANNELS) {
        __global const dtype *column = input + PART_START(item);
        measure_columns(column, PART_SIZE(item % PARTS), CHANNELS, 0, FIRST_OF(parts, item),
                        SECOND_OF(parts, item));
    }
}

/* Merges the parts into each channel's mean and variance. */
__kernel void channel_moments(__global const dtype *parts, __global dtype *statistics SIZES) {
    FOR_EACH_IN_ROWS(sample, at, SAMPLES, CHANNELS) {
        __global dtype *means = FIRST_OF(statistics, sample);
        merge_columns(FIRST_OF(parts, sample * PARTS), PIXELS, PART_ROWS, CHANNELS, means, means + CHANNELS);
    }
}

/* Updates the running statistics with the average over the first `samples`. Their variances are unbiased. */
__kernel void track_moments(__global const dtype *statistics, __global dtype *running_mean,
                            __global dtype *running_var, const dtype momentum, const int samples SIZES) {
    FOR_EACH(at, CHANNELS) {
        dtype mean = 0, variance = 0;
        for (int sample = 0; sample < samples; sample++) {
            mean += *FIRST_OF(statistics, sample);
            variance += *SECOND_OF(statistics, sample);
        }
        running_mean[at] += momentum * (mean / samples - running_mean[at]);
        running_var[at] += momentum * (variance / samples * PIXELS / MAX(PIXELS - 1, 1) - running_var[at]);
    }
}

/* Fills each sample's statistics from the running statistics. */
__kernel void recall_sample_moments(__global const dtype *running_mean, __global const dtype *running_var,
                                    __global dtype *statistics SIZES) {
    FOR_EACH(item, SAMPLES * CHANNELS) {
        const int sample = item / CHANNELS, at = item % CHANNELS;
        *FIRST_OF(statistics, sample) = running_mean[at];
        *SECOND_OF(statistics, sample) = running_var[at];
    }
}

/* Replaces each channel's mean and variance by its group's mean and 1 / deviation. The sum is taken relative
 * to the first channel's mean, `pivot`, so that a large mean loses no precision. */
__kernel void group_moments(__global dtype *statistics, const dtype epsilon SIZES) {
    FOR_EACH_GROUP(group) {
        const int first = group * GROUP;
        const dtype pivot = statistics[2 * (first / CHANNELS) * CHANNELS + first % CHANNELS];
        dtype sum = 0, squares = 0;
        FOR_CHANNELS_OF(group) sum += *FIRST_OF(statistics, sample) - pivot;
        const dtype mean = pivot + sum / GROUP;
        FOR_CHANNELS_OF(group) {
            const dtype deviation = *FIRST_OF(statistics, sample) - mean;
            squares += *SECOND_OF(statistics, sample) + deviation * deviation;
        }
        const dtype inverse = 1 / sqrt(squares / GROUP + epsilon);
        FOR_CHANNELS_OF(group) {
            *FIRST_OF(statistics, sample) = mean;
            *SECOND_OF(statistics, sample) = inverse;
        }
    }
}

__kernel void normalise_groups(__global const dtype *input, __global const dtype *statistics,
                               __global const dtype *weights, __global const dtype *bias,
                               __global dtype *output SIZES) {
    FOR_EACH_IN_ROWS(row, at, SAMPLES * PIXELS, CHANNELS) {
        const int sample = row / PIXELS, index = row * CHANNELS + at;
        const vec centred = LOAD(input + index) - LOAD(FIRST_OF(statistics, sample));
        STORE(output + index, centred * LOAD(SECOND_OF(statistics, sample)) * SCALE(at) + SHIFT(at));
    }
}

/* Writes each part's share of the gradients of the shift and of the scale. */
__kernel void sample_part_gradients(__global const dtype *input, __global const dtype *statistics,
                                    __global const dtype *err_output, __global dtype *parts SIZES) {
    FOR_EACH_IN_ROWS(item, at, SAMPLES * PARTS, CHANNELS) {
        const int first = PART_START(item), size = PART_SIZE(item % PARTS);
        const vec mean = LOAD(FIRST_OF(statistics, item / PARTS));
        vec of_shift = 0, of_scale = 0;
        for (int row = 0; row < size; row++) {
            const vec error = LOAD(err_output + first + row * CHANNELS);
            of_shift += error;
            of_scale += error * (LOAD(input + first + row * CHANNELS) - mean);
        }
        STORE(FIRST_OF(parts, item), of_shift);
        STORE(SECOND_OF(parts, item), of_scale * LOAD(SECOND_OF(statistics, item / PARTS)));
    }
}

/* Adds the parts up into each sample's share of those two gradients. */
__kernel void channel_gradients(__global const dtype *parts, __global dtype *sums SIZES) {
    FOR_EACH_IN_ROWS(sample, at, SAMPLES, CHANNELS) {
        vec of_shift = 0, of_scale = 0;
        for (int item = sample * PARTS; item < (sample + 1) * PARTS; item++) {
            of_shift += LOAD(FIRST_OF(parts, item));
            of_scale += LOAD(SECOND_OF(parts, item));
        }
        STORE(FIRST_OF(sums, sample), of_shift);
        STORE(SECOND_OF(sums, sample), of_scale);
    }
}

/* Fits a straight line to a group's scaled errors, as a function of the standardised input, and writes its
 * offset and its slope. The input's gradient is the errors minus that line, divided by the deviation.
 * Both are 0 where the statistics were not measured, and so do not depend on the input. */
__kernel void group_slopes(__global const dtype *sums, __global const dtype *weights,
                           __global dtype *slopes, const int is_measured SIZES) {
    FOR_EACH_GROUP(group) {
        const dtype share = is_measured / (dtype)(GROUP * PIXELS);
        dtype offset = 0, slope = 0;
        FOR_CHANNELS_OF(group) {
            const dtype scale = weights ? weights[at] : 1;
            offset += scale * *FIRST_OF(sums, sample);
            slope += scale * *SECOND_OF(sums, sample);
        }
        FOR_CHANNELS_OF(group) {
            *FIRST_OF(slopes, sample) = offset * share;
            *SECOND_OF(slopes, sample) = slope * share;
        }
    }
}

__kernel void group_input_gradient(__global const dtype *input, __global const dtype *statistics,
                                   __global const dtype *weights, __global const dtype *err_output,
                                   __global const dtype *slopes, __global dtype *err_input SIZES) {
    FOR_EACH_IN_ROWS(row, at, SAMPLES * PIXELS, CHANNELS) {
        const int sample = row / PIXELS, index = row * CHANNELS + at;
        const vec inverse = LOAD(SECOND_OF(statistics, sample));
        const vec standard = (LOAD(input + index) - LOAD(FIRST_OF(statistics, sample))) * inverse;
        const vec fitted = LOAD(FIRST_OF(slopes, sample)) + standard * LOAD(SECOND_OF(slopes, sample));
        STORE(err_input + index, (LOAD(err_output + index) * SCALE(at) - fitted) * inverse);
    }
}
