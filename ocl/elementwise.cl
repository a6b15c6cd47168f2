/* Standalone activations, and the sum of two arrays.
 *
 * Layout: flat arrays of `length` values, in samples of `sample_size`.
 * Work: FOR_EACH_VECTOR. Each kernel is one pass, bound by memory; an operand that the chosen
 * function does not use is never loaded. Constants are arguments, so layers share their builds.
 */
#include "activation.cl"

#define PLACE ((at + LANES) % sample_size)

__kernel void apply_function(__global const dtype *input, __global dtype *output, const dtype alpha,
                             const dtype beta, const int length, const int sample_size) {
    FOR_EACH_VECTOR(at, length) STORE(output + at, value_at(LOAD(input + at), PLACE, alpha, beta));
}

__kernel void apply_slope(__global const dtype *input, __global const dtype *output,
                          __global const dtype *err_output, __global dtype *err_input, const dtype alpha,
                          const dtype beta, const int length, const int sample_size) {
    FOR_EACH_VECTOR(at, length) {
        const vec derivative = slope_at(LOAD(input + at), LOAD(output + at), PLACE, alpha, beta);
        STORE(err_input + at, LOAD(err_output + at) * derivative);
    }
}

/* A sum of more than two arrays is a chain of these, of which only the last applies the function. */
__kernel void add_pair(__global const dtype *left, __global const dtype *right, __global dtype *output,
                       const int is_last, const dtype alpha, const dtype beta, const int length,
                       const int sample_size) {
    FOR_EACH_VECTOR(at, length) {
        const vec sum = LOAD(left + at) + LOAD(right + at);
        STORE(output + at, is_last ? value_at(sum, PLACE, alpha, beta) : sum);
    }
}
