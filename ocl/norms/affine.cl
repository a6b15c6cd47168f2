/* The learned scale (`weights`) and shift (`bias`) of layer and group normalisation. Either may be null.
 *
 * Layout: both are flat arrays of `length` values.
 * Split: in `merge_affine_gradients`, a team takes one vector of them.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"

#define SCALE(at) (weights ? LOAD(weights + (at)) : (vec)1)
#define SHIFT(at) (bias ? LOAD(bias + (at)) : (vec)0)

/* Adds up `parts`, which is (count, 2, length): partial gradients of the shift and of the scale. */
__kernel void merge_affine_gradients(__global const dtype *parts, __global dtype *gradient_weights,
                                     __global dtype *gradient_bias, const int count, const int length SIZES) {
    SCRATCH(vec, scratch);
    FOR_TEAM_VECTOR(at, length) {
        vec of_shift = 0, of_scale = 0;
        FOR_IN_TEAM(part, count) {
            of_shift += LOAD(parts + 2 * part * length + at);
            of_scale += LOAD(parts + (2 * part + 1) * length + at);
        }
        ACROSS_TEAM(scratch, of_shift, PLUS);
        ACROSS_TEAM(scratch, of_scale, PLUS);
        if (leads_team && gradient_bias) STORE(gradient_bias + at, of_shift);
        if (leads_team && gradient_weights) STORE(gradient_weights + at, of_scale);
    }
}
