/* Batch normalisation, forward and backward.
 *
 * Layout: a matrix of ROWS x CHANNELS, a row for each pixel or sample, of which the first `rows` are
 * valid. `statistics` holds each channel's mean, variance and 1 / deviation, one after another.
 * Work: vectors lie along channels, so no sum crosses lanes. Each direction takes three launches: sums
 * over parts of PART_ROWS rows, a small one that merges the parts in a fixed order, and one pass that
 * writes the result.
 * Speed: all is bound by memory. Mean and variance come from one read, the activation is applied in the
 * store, and the backward pass works the output out again from the input instead of reading it.
 */
#include "activation.cl"
#include "moments.cl"
#include "rows.cl"

#define MEAN 0
#define VARIANCE CHANNELS
#define INVERSE (2 * CHANNELS)
#define PART_SIZE(part) MIN(PART_ROWS, rows - (part) * PART_ROWS)
#define FIRST_OF(part) (parts + 2 * (part) * CHANNELS + at)
#define SECOND_OF(part) (FIRST_OF(part) + CHANNELS)

/* The constants of one vector of channels. */
typedef struct {
    vec mean, inverse, scale, shift;
} Affine;

#define AFFINE(name)                                                                     \
    Affine name;                                                                         \
    name.mean = LOAD(statistics + MEAN + at);                                            \
    name.inverse = LOAD(statistics + INVERSE + at);                                      \
    name.scale = weights ? name.inverse * LOAD(weights + at) : name.inverse;             \
    name.shift = bias ? LOAD(bias + at) : (vec)0
#define NORMALISED(x, affine) (((x) - affine.mean) * affine.scale + affine.shift)

/* `error` at the output, taken back through the activation. */
INLINE vec before_activation(const vec error, const vec normalised) {
    return error * slope(normalised, activate(normalised));
}

__kernel void part_moments(__global const dtype *input, __global dtype *parts, const int rows SIZES) {
    FOR_EACH_IN_ROWS(part, at, CEIL_DIV(rows, PART_ROWS), CHANNELS) {
        __global const dtype *column = input + part * PART_ROWS * CHANNELS + at;
        measure_columns(column, PART_SIZE(part), CHANNELS, FIRST_OF(part), SECOND_OF(part));
    }
}

__kernel void merge_moments(__global const dtype *parts, __global dtype *statistics, const dtype epsilon,
                            const int rows SIZES) {
    FOR_EACH_IN_ROWS(only, at, 1, CHANNELS) {
        __global dtype *own = statistics + at;
        merge_columns(FIRST_OF(0), rows, PART_ROWS, CHANNELS, own + MEAN, own + VARIANCE);
        STORE(own + INVERSE, 1 / vec_sqrt(LOAD(own + VARIANCE) + epsilon));
    }
}

__kernel void recall_moments(__global const dtype *running_mean, __global const dtype *running_var,
                             __global dtype *statistics, const dtype epsilon SIZES) {
    FOR_EACH_IN_ROWS(only, at, 1, CHANNELS) {
        STORE(statistics + MEAN + at, LOAD(running_mean + at));
        STORE(statistics + VARIANCE + at, LOAD(running_var + at));
        STORE(statistics + INVERSE + at, 1 / vec_sqrt(LOAD(running_var + at) + epsilon));
    }
}

/* `count` is the number of values behind `statistics`; at 0 the running statistics are left alone. */
__kernel void normalise(__global const dtype *input, __global const dtype *statistics,
                        __global const dtype *weights, __global const dtype *bias, __global dtype *output,
                        __global dtype *running_mean, __global dtype *running_var, const dtype momentum,
                        const long count, const int rows SIZES) {
    if (count) {
        FOR_EACH(at, CHANNELS) {
            const dtype unbiased = statistics[VARIANCE + at] * ((dtype)count / (dtype)(count - 1));
            running_mean[at] += momentum * (statistics[MEAN + at] - running_mean[at]);
            running_var[at] += momentum * (unbiased - running_var[at]);
        }
    }
    FOR_EACH_IN_ROWS(row, at, ROWS, CHANNELS) {
        const int place = row * CHANNELS + at;
        AFFINE(affine);
        STORE(output + place, row < rows ? activate(NORMALISED(LOAD(input + place), affine)) : (vec)0);
    }
}

/* Each part's share of the gradients of the shift and of the scale. */
__kernel void part_gradients(__global const dtype *input, __global const dtype *statistics,
                             __global const dtype *weights, __global const dtype *bias,
                             __global const dtype *err_output, __global dtype *parts, const int rows SIZES) {
    FOR_EACH_IN_ROWS(part, at, CEIL_DIV(rows, PART_ROWS), CHANNELS) {
        const int first = part * PART_ROWS * CHANNELS + at, size = PART_SIZE(part);
        AFFINE(affine);
        vec of_shift = 0, of_scale = 0;
        for (int row = 0; row < size; row++) {
            const int place = first + row * CHANNELS;
            const vec x = LOAD(input + place);
            const vec error = before_activation(LOAD(err_output + place), NORMALISED(x, affine));
            of_shift += error;
            of_scale += error * (x - affine.mean);
        }
        STORE(FIRST_OF(part), of_shift);
        STORE(SECOND_OF(part), of_scale * affine.inverse);
    }
}

__kernel void merge_gradients(__global const dtype *parts, __global dtype *sums,
                              __global dtype *gradient_weights, __global dtype *gradient_bias,
                              const int rows SIZES) {
    FOR_EACH_IN_ROWS(only, at, 1, CHANNELS) {
        vec of_shift = 0, of_scale = 0;
        for (int part = 0; part < CEIL_DIV(rows, PART_ROWS); part++) {
            of_shift += LOAD(FIRST_OF(part));
            of_scale += LOAD(SECOND_OF(part));
        }
        STORE(sums + at, of_shift);
        STORE(sums + CHANNELS + at, of_scale);
        if (gradient_bias) STORE(gradient_bias + at, of_shift);
        if (gradient_weights) STORE(gradient_weights + at, of_scale);
    }
}

/* `share` is 1 over the number of values behind `statistics`, or 0 if they do not depend on the input. */
__kernel void input_gradient(__global const dtype *input, __global const dtype *statistics,
                             __global const dtype *weights, __global const dtype *bias,
                             __global const dtype *err_output, __global const dtype *sums,
                             __global dtype *err_input, const dtype share, const int rows SIZES) {
    FOR_EACH_IN_ROWS(row, at, ROWS, CHANNELS) {
        const int place = row * CHANNELS + at;
        AFFINE(affine);
        const vec x = LOAD(input + place);
        vec error = before_activation(LOAD(err_output + place), NORMALISED(x, affine));
        const vec standard = (x - affine.mean) * affine.inverse;
        if (share != 0) error -= share * (LOAD(sums + at) + standard * LOAD(sums + CHANNELS + at));
        STORE(err_input + place, row < rows ? error * affine.scale : (vec)0);
    }
}
