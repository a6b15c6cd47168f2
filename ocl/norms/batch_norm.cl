/* Batch normalisation, forward and backward.
 *
 * Layout: a matrix of ROWS x CHANNELS, a row for each pixel or sample, of which the first `rows` are valid.
 * `statistics` holds each channel's mean, variance and 1 / deviation, one after another.
 * Split: vectors lie along channels, so no sum crosses lanes. The forward and the backward pass take three
 * launches each. The first sums parts of `part_rows` rows, the second merges the parts in a fixed order, and
 * the third writes the result. A neighbouring layer may take over the first and the third. A GPU needs one or
 * two launches; see batch_norm_teams.cl.
 * Speed: every kernel is bound by memory. Mean and variance come from one read, the activation is applied in
 * the store, and the backward pass recomputes the output from the input instead of reading it. The loops over
 * the columns of one part together prefetch the next part, in memory order.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "activation.cl"
#include "moments.cl"
#include "rows.cl"

#define MEAN 0
#define VARIANCE CHANNELS
#define INVERSE (2 * CHANNELS)
#define PART_SIZE(part) MIN(part_rows, rows - (part) * part_rows)
/* A part has two rows of sums. Going forward, they are its mean and its squared deviations. Going backward,
 * they are its gradients of the shift and of the scale, called `of_shift` and `of_scale`. */
#define FIRST_OF(part) (parts + 2 * (part) * CHANNELS + at)
#define SECOND_OF(part) (FIRST_OF(part) + CHANNELS)
/* Where the column at `at` starts to prefetch in the next part, and how far a pass over rows prefetches. */
#define NEXT_PART(part) ((size_t)((part) + 1) * part_rows * CHANNELS + (size_t)at * part_rows)
#define AHEAD (32 * CACHE_LINE)

#define FOR_PARTS(part, at) FOR_SHARE_IN_ROWS(part, at, CEIL_DIV(rows, part_rows), CHANNELS, worker, workers)
#define FOR_ROWS(row, at) FOR_SHARE_IN_ROWS(row, at, ROWS, CHANNELS, worker, workers)
#define FOR_CHANNELS(at) \
    FOR_SHARE(item, CHANNELS / WIDTH, worker, workers) FOR_OWN_VECTORS(at, item, CHANNELS)

#define READ __global const dtype *restrict
#define WRITTEN __global dtype *restrict
#define LAYER_PARAMETERS READ input, READ statistics, READ weights, READ bias
#define LAYER input, statistics, weights, bias

/* The constants of one vector of channels. `inverse` is 1 / deviation, and `scale` that times the weights. */
typedef struct {
    vec mean, inverse, scale, shift;
} Affine;

INLINE Affine affine_of(const vec mean, const vec inverse, READ weights, READ bias, const int at) {
    const Affine affine = {mean, inverse, weights ? inverse * LOAD(weights + at) : inverse,
                           bias ? LOAD(bias + at) : (vec)0};
    return affine;
}

#define AFFINE(name) \
    const Affine name = affine_of(LOAD(statistics + MEAN + at), LOAD(statistics + INVERSE + at), weights, bias, at)
#define FOLLOWING(running, latest) ((running) + momentum * ((latest) - (running)))
#define UNBIASED(variance, count) ((variance) * ((dtype)(count) / (dtype)((count) - 1)))
#define NORMALISED(x, affine) (((x) - affine.mean) * affine.scale + affine.shift)

/* Returns the gradient before the activation, given the `error` after it. */
INLINE vec before_activation(const vec error, const vec normalised) {
    return error * slope(normalised, activate(normalised));
}

/* Returns the gradient with respect to the input `x`. `inverse_count` is 1 over the number of values that the
 * statistics were measured on, or 0 if they do not depend on the input. */
INLINE vec at_input(const vec x, const vec at_output, const Affine affine, const dtype inverse_count,
                    const vec of_shift, const vec of_scale) {
    vec error = before_activation(at_output, NORMALISED(x, affine));
    if (inverse_count != 0)
        error -= inverse_count * (of_shift + (x - affine.mean) * affine.inverse * of_scale);
    return error * affine.scale;
}

INLINE void store_sums(const vec of_shift, const vec of_scale, const int at, const int channels, WRITTEN sums,
                       WRITTEN gradient_weights, WRITTEN gradient_bias) {
    STORE(sums + at, of_shift);
    STORE(sums + channels + at, of_scale);
    if (gradient_bias) STORE(gradient_bias + at, of_shift);
    if (gradient_weights) STORE(gradient_weights + at, of_scale);
}

#if GPU_PROFILE
#include "batch_norm_teams.cl"
#elif !BACKWARD

#define part_moments_PARAMETERS READ input, WRITTEN parts, const int rows, const int part_rows
#define part_moments_ARGUMENTS input, parts, rows, part_rows
HOT_KERNEL(part_moments) {
    FOR_PARTS(part, at) {
        measure_columns(input + part * part_rows * CHANNELS + at, PART_SIZE(part), CHANNELS,
                        input + NEXT_PART(part), FIRST_OF(part), SECOND_OF(part));
    }
}

#define merge_moments_PARAMETERS \
    READ parts, WRITTEN statistics, const dtype epsilon, const int rows, const int part_rows
#define merge_moments_ARGUMENTS parts, statistics, epsilon, rows, part_rows
HOT_KERNEL(merge_moments) {
    FOR_CHANNELS(at) {
        __global dtype *own = statistics + at;
        merge_columns(FIRST_OF(0), rows, part_rows, CHANNELS, own + MEAN, own + VARIANCE);
        STORE(own + INVERSE, 1 / vec_sqrt(LOAD(own + VARIANCE) + epsilon));
    }
}

#else

/* Writes each part's share of the gradients of the shift and of the scale. */
#define part_gradients_PARAMETERS \
    LAYER_PARAMETERS, READ err_output, WRITTEN parts, const int rows, const int part_rows
#define part_gradients_ARGUMENTS LAYER, err_output, parts, rows, part_rows
HOT_KERNEL(part_gradients) {
    FOR_PARTS(part, at) {
        const int first = part * part_rows * CHANNELS + at, size = PART_SIZE(part);
        size_t ahead = NEXT_PART(part);
        AFFINE(affine);
        vec of_shift = 0, of_scale = 0;
        for (int row = 0; row < size; row++, ahead += WIDTH) {
            const int index = first + row * CHANNELS;
            PREFETCH(input + ahead), PREFETCH(err_output + ahead);
            const vec x = LOAD(input + index);
            const vec error = before_activation(LOAD(err_output + index), NORMALISED(x, affine));
            of_shift += error;
            of_scale += error * (x - affine.mean);
        }
        STORE(FIRST_OF(part), of_shift);
        STORE(SECOND_OF(part), of_scale * affine.inverse);
    }
}

#define merge_gradients_PARAMETERS                                                             \
    READ parts, WRITTEN sums, WRITTEN gradient_weights, WRITTEN gradient_bias, const int rows, \
    const int part_rows
#define merge_gradients_ARGUMENTS parts, sums, gradient_weights, gradient_bias, rows, part_rows
HOT_KERNEL(merge_gradients) {
    FOR_CHANNELS(at) {
        vec of_shift = 0, of_scale = 0;
        for (int part = 0; part < CEIL_DIV(rows, part_rows); part++) {
            of_shift += LOAD(FIRST_OF(part));
            of_scale += LOAD(SECOND_OF(part));
        }
        store_sums(of_shift, of_scale, at, CHANNELS, sums, gradient_weights, gradient_bias);
    }
}

#endif

#if !BACKWARD

/* Fills `statistics` from the running statistics. */
#define recall_moments_PARAMETERS READ running_mean, READ running_var, WRITTEN statistics, const dtype epsilon
#define recall_moments_ARGUMENTS running_mean, running_var, statistics, epsilon
HOT_KERNEL(recall_moments) {
    FOR_CHANNELS(at) {
        STORE(statistics + MEAN + at, LOAD(running_mean + at));
        STORE(statistics + VARIANCE + at, LOAD(running_var + at));
        STORE(statistics + INVERSE + at, 1 / vec_sqrt(LOAD(running_var + at) + epsilon));
    }
}

/* Writes `output` unless it is null, and updates the running statistics unless `count` is 0.
 * `count` is the number of values that `statistics` was measured on. */
#define normalise_PARAMETERS                                                                           \
    LAYER_PARAMETERS, WRITTEN output, WRITTEN running_mean, WRITTEN running_var, const dtype momentum, \
    const long count, const int rows
#define normalise_ARGUMENTS LAYER, output, running_mean, running_var, momentum, count, rows
HOT_KERNEL(normalise) {
    if (count) {
        FOR_SHARE(item, VECTORS(CHANNELS), worker, workers)
        for (int at = item * WIDTH; at < MIN(CHANNELS, (item + 1) * WIDTH); at++) {
            running_mean[at] = FOLLOWING(running_mean[at], statistics[MEAN + at]);
            running_var[at] = FOLLOWING(running_var[at], UNBIASED(statistics[VARIANCE + at], count));
        }
    }
    if (!output) return;
    FOR_ROWS(row, at) {
        const int index = row * CHANNELS + at;
        PREFETCH(input + index + AHEAD), PREFETCH(output + index + AHEAD);
        AFFINE(affine);
        STORE(output + index, row < rows ? activate(NORMALISED(LOAD(input + index), affine)) : (vec)0);
    }
}

#else

#define input_gradient_PARAMETERS                                                             \
    LAYER_PARAMETERS, __global const dtype *err_output, READ sums, __global dtype *err_input, \
    const dtype inverse_count, const int rows
#define input_gradient_ARGUMENTS LAYER, err_output, sums, err_input, inverse_count, rows
HOT_KERNEL(input_gradient) {
    FOR_ROWS(row, at) {
        const int index = row * CHANNELS + at;
        PREFETCH(input + index + AHEAD), PREFETCH(err_output + index + AHEAD);
        PREFETCH(err_input + index + AHEAD);
        AFFINE(affine);
        const vec error = at_input(LOAD(input + index), LOAD(err_output + index), affine, inverse_count,
                                   LOAD(sums + at), LOAD(sums + CHANNELS + at));
        STORE(err_input + index, row < rows ? error : (vec)0);
    }
}

#endif
