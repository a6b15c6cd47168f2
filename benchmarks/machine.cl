/* The two limits of a device: multiply-adds that never leave the registers, and a plain copy. */
#include "vector.cl"

HOT run_chains(__global dtype *value, const int steps) {
    const vec factor = LOAD(value);
    vec chains[CHAINS], sum = 0;
    UNROLL for (int i = 0; i < CHAINS; i++) chains[i] = factor * i;
    for (int step = 0; step < steps; step++)
        UNROLL for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + factor;
    UNROLL for (int i = 0; i < CHAINS; i++) sum += chains[i];
    STORE(value, sum);
}

__kernel void multiply_add(__global dtype *values, const int steps) {
    run_chains(values + get_global_id(0) * WIDTH, steps);
}

__kernel void copy(__global const dtype *restrict source, __global dtype *restrict target, const int count) {
    FOR_EACH(i, count / WIDTH) STORE(target + i * WIDTH, LOAD(source + i * WIDTH));
}
