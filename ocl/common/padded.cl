/* Works on the ends of padded sequences, in place, so that layers can run as if there were no padding.
 *
 * Layout: `values` is (BATCH, STEPS, CHANNELS).
 * Split: a group takes a sample.
 * Speed: the kernels touch only the padding and the last few real steps.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"
#include "lengths.cl"

#define STEP(sample, step) (values + ((sample) * STEPS + (step)) * CHANNELS)

/* Finds the length of each sample. The loader marks the padding with NaN, which is unequal to itself. */
__kernel void count_steps(__global const dtype *restrict values, __global dtype *restrict counts SIZES) {
    FOR_EACH(sample, BATCH) {
        int count = STEPS;
        while (count && *STEP(sample, count - 1) != *STEP(sample, count - 1)) count--;
        counts[sample] = count;
    }
}

__kernel void fill_padding(__global dtype *restrict values, const dtype filling, LENGTHS SIZES) {
    FOR_GROUP_ITEM(sample, BATCH) {
        const int length = LENGTH_OF(sample);
        FOR_IN_GROUP(at, (STEPS - length) * CHANNELS) STEP(sample, length)[at] = filling;
    }
}

__kernel void repeat_last_step(__global dtype *restrict values, LENGTHS SIZES) {
    FOR_GROUP_ITEM(sample, BATCH) {
        const int length = LENGTH_OF(sample);
        for (int step = length ? length : STEPS; step < STEPS; step++)
            FOR_IN_GROUP(at, CHANNELS) STEP(sample, step)[at] = STEP(sample, length - 1)[at];
    }
}

/* The gradient of repeat_last_step. */
__kernel void fold_into_last_step(__global dtype *restrict values, LENGTHS SIZES) {
    FOR_GROUP_ITEM(sample, BATCH) {
        const int length = LENGTH_OF(sample);
        for (int step = length; step < STEPS; step++) {
            FOR_IN_GROUP(at, CHANNELS) {
                if (length) STEP(sample, length - 1)[at] += STEP(sample, step)[at];
                STEP(sample, step)[at] = 0;
            }
        }
    }
}

/* Multiplies the `last` real steps of each sample by `factors`, and first copies them to `saved`. If
 * `factors` is null, it restores them from `saved` instead. `factors` is (counts, last), from the final step
 * backwards. */
__kernel void scale_last_steps(__global dtype *restrict values, __global const dtype *restrict factors,
                               __global dtype *restrict saved, const int last, LENGTHS SIZES) {
    FOR_GROUP_ITEM(sample, BATCH) {
        const int length = LENGTH_OF(sample);
        for (int back = 0; back < MIN(last, length); back++) {
            __global dtype *step = STEP(sample, length - 1 - back);
            __global dtype *copy = saved + (sample * last + back) * CHANNELS;
            FOR_IN_GROUP(at, CHANNELS) {
                if (factors) copy[at] = step[at];
                step[at] = factors ? copy[at] * factors[(int)counts[sample] * last + back] : copy[at];
            }
        }
    }
}
