/* Converts results of pooling for veles_lite.functional. Each value is an item of its own. */
#include "vector.cl"

/* Turns offsets into flat NHWC images into PyTorch's indices, y * width + x. */
__kernel void plane_indices(__global const int *restrict offsets, __global long *restrict indices,
                            const int count, const int pixels, const int channels) {
    FOR_EACH(i, count)
        indices[i] = (uint)offsets[i] / channels % pixels;
}
