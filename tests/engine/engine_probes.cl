/* Small kernels that the engine's tests drive. */
#include "vector.cl"
#include "random.cl"

__kernel void add(__global const dtype *input, __global dtype *output, const dtype amount SIZES) {
    FOR_EACH(i, COUNT) output[i] = input[i] + amount * REAL(0.5) * FACTOR;
}

__kernel void draw(__global float *output, const ulong key, const ulong step, const ulong start SIZES) {
    FOR_EACH(i, COUNT) output[i] = uniform_at(key, step, start + i);
}
