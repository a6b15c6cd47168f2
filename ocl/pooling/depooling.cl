/* Depooling, which puts each value back at the cell that a pooling layer picked, and its gradient. These
 * kernels need only the offsets of those cells. If the pooling's windows are known, the forward pass uses
 * gd_max_pooling of gradient_descent_pooling.cl instead.
 *
 * Layout: `offsets` has WINDOWS x N_CHANNELS indices for each image, into a flat batch of images of PIXELS x
 * N_CHANNELS values. An offset outside its own image and channel is ignored.
 * Split: a work-item of the forward pass owns all that its offsets can reach, so it needs no atomics. That is
 * a whole image on a CPU, and one channel of an image on a GPU.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

#define IMAGE (PIXELS * N_CHANNELS)
#define OWNERS (GPU_PROFILE ? N_CHANNELS : 1)

INLINE int is_own(const int offset, const int window, const int n SIZES) {
    return offset >= n * IMAGE && offset < (n + 1) * IMAGE && offset % N_CHANNELS == window % N_CHANNELS;
}

__kernel void depooling(__global const dtype *restrict input, __global const int *restrict offsets,
                        __global dtype *restrict output, const int batch SIZES) {
    FOR_EACH(item, batch * OWNERS) {
        const int n = item / OWNERS, pooled = WINDOWS * N_CHANNELS;
        for (uint i = item % OWNERS; i < IMAGE; i += OWNERS)
            output[n * IMAGE + i] = 0;
        for (uint i = item % OWNERS; i < pooled; i += OWNERS) {
            const int window = n * pooled + i, offset = offsets[window];
            if (is_own(offset, window, n PASS_SIZES))
                output[offset] += input[window];
        }
    }
}

__kernel void gd_depooling(__global const dtype *restrict err_output, __global const int *restrict offsets,
                           __global dtype *restrict err_input, const int batch SIZES) {
    FOR_EACH(window, batch * WINDOWS * N_CHANNELS) {
        const int offset = offsets[window], n = window / (WINDOWS * N_CHANNELS);
        err_input[window] = is_own(offset, window, n PASS_SIZES) ? err_output[offset] : 0;
    }
}
