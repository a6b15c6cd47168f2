/* Converts the offsets that pooling writes, for veles_lite.functional.
 *
 * Layout: `offsets` and `indices` are flat arrays of `count` values.
 * Split: an item is one value.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

/* Turns offsets into flat NHWC images into PyTorch's indices, y * width + x. */
__kernel void plane_indices(__global const int *restrict offsets, __global long *restrict indices,
                            const int count, const int pixels, const int channels) {
    FOR_EACH(i, count)
        indices[i] = (uint)offsets[i] / channels % pixels;
}
