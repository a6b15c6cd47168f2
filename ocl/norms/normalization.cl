/* Local response normalisation across channels.
 *
 * Layout: flat arrays of LENGTH values, in pixels of CHANNELS. A window reaches REACH channels each way.
 * Split: an item is one vector of the flat array. A window sum adds shifted loads of the flat array, masking
 * the lanes that fall into another pixel, so vectors are full at any number of channels.
 * Speed: the forward pass keeps the bases of the powers, so the backward pass sums one window, not a window
 * of windows. The default exponent of 3/4 takes two square roots instead of a power.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector_math.cl"

/* Loads the vector at `at`, with `outside` in lanes beyond either end of the array. */
INLINE vec load_padded(__global const dtype *values, const int at, const int length, const dtype outside) {
    if (at >= 0 && at <= length - WIDTH) return LOAD(values + at);
    union {
        vec whole;
        dtype lanes[WIDTH];
    } padded;
    for (int i = 0; i < WIDTH; i++)
        padded.lanes[i] = at + i >= 0 && at + i < length ? values[at + i] : outside;
    return padded.whole;
}

#define NEAR(values, outside) load_padded(values, at + shift, LENGTH, outside)
#define WINDOW_SUM(sum, term)                                                                   \
    const ivec channel = (at + LANES) % CHANNELS;                                               \
    vec sum = 0;                                                                                \
    for (int shift = -REACH; shift <= REACH; shift++) {                                         \
        const vec value = term;                                                                 \
        sum += TO_MASK(channel + shift >= 0 && channel + shift < CHANNELS) ? value : (vec)0;    \
    }

INLINE vec inverse_power(const vec base, const dtype beta) {
    if (beta != REAL(0.75)) return vec_exp(-beta * vec_log(base));
    const vec root = vec_sqrt(base);
    return 1 / (root * vec_sqrt(root));
}

__kernel void lrn_forward(__global const dtype *input, __global dtype *bases, __global dtype *output,
                          const dtype alpha, const dtype beta, const dtype k SIZES) {
    FOR_EACH_VECTOR(at, LENGTH) {
        WINDOW_SUM(squares, NEAR(input, 0) * NEAR(input, 0))
        const vec base = k + alpha * squares;
        STORE(bases + at, base);
        STORE(output + at, LOAD(input + at) * inverse_power(base, beta));
    }
}

__kernel void lrn_backward(__global const dtype *input, __global const dtype *bases,
                           __global const dtype *output, __global const dtype *err_output,
                           __global dtype *err_input, const dtype alpha, const dtype beta SIZES) {
    FOR_EACH_VECTOR(at, LENGTH) {
        WINDOW_SUM(through_bases, NEAR(err_output, 0) * NEAR(output, 0) / NEAR(bases, 1))
        const vec direct = LOAD(err_output + at) * inverse_power(LOAD(bases + at), beta);
        STORE(err_input + at, direct - 2 * alpha * beta * LOAD(input + at) * through_bases);
    }
}
