/* Softmax along an axis, or with LOGARITHM its logarithm, forward and backward.
 *
 * Layout: see lines.cl.
 * Split: see lines.cl.
 * Speed: a line comes from memory once, and its later passes find it in the cache. Each value costs one
 * exponential.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "lines.cl"

#define SHIFTED (LOAD(x + at) - largest)

INLINE vec store_and_return(__global dtype *target, const vec value) {
    STORE(target, value);
    return value;
}

/* MAX may drop a NaN, but that still reaches every result through the sum. */
__kernel void softmax_lines(__global const dtype *input, __global dtype *output, const int count SIZES) {
    FOR_EACH_LINE(outer, inner, count) {
        __global const dtype *x = input + outer * LENGTH * INNER + inner;
        __global dtype *y = output + outer * LENGTH * INNER + inner;
        FOLD(largest, MAX, -INFINITY, 0, LENGTH, LOAD(x + at));
#if LOGARITHM
        /* The largest value adds exp(0) = 1 to the sum, which would round a tiny rest away. So log1p adds
         * it. */
        SUM(winners, SHIFTED == 0 ? (vec)1 : (vec)0);
        SUM(others, SHIFTED == 0 ? (vec)0 : vec_exp(SHIFTED));
        const vec logarithm = vec_log1p(others + (winners - 1));
        FOR_PLACES(0, LENGTH) STORE(y + at, SHIFTED - logarithm);
#else
        SUM(sum, (ASK_AHEAD(x + at), ASK_AHEAD(y + at), store_and_return(y + at, vec_exp(SHIFTED))));
        const vec reciprocal = 1 / sum;
        /* FRESH keeps the lanes in which the last vector overlaps from being scaled twice. */
        FOR_PLACES(0, LENGTH) STORE(y + at, LOAD(y + at) * FRESH(reciprocal, 1));
#endif
    }
}

__kernel void softmax_gradient(__global const dtype *output, __global const dtype *err_output,
                               __global dtype *err_input, const int count SIZES) {
    FOR_EACH_LINE(outer, inner, count) {
        const int first = outer * LENGTH * INNER + inner;
        __global const dtype *y = output + first, *error = err_output + first;
#if LOGARITHM
        SUM(sum, LOAD(error + at));
        FOR_PLACES(0, LENGTH) STORE(err_input + first + at, LOAD(error + at) - vec_exp(LOAD(y + at)) * sum);
#else
        SUM(sum, (ASK_AHEAD(error + at), ASK_AHEAD(y + at), LOAD(error + at) * LOAD(y + at)));
        FOR_PLACES(0, LENGTH) {
            ASK_AHEAD(err_input + first + at);
            STORE(err_input + first + at, LOAD(y + at) * (LOAD(error + at) - sum));
        }
#endif
    }
}
