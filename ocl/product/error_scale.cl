/* Scales errors by a power of two that brings them into the range of float16, and unscales the results again.
 *
 * Layout: flat arrays. A peak is the largest magnitude of some floats, kept as its bits. As unsigned integers
 * those sort as the magnitudes do, with NaN last.
 * Split: an item of `find_peaks` takes RUN values, and launches repeat until one peak is left. On a CPU the
 * values are neighbours; on a GPU they lie a stride apart, so that neighbouring items read along memory.
 * Speed: each launch reads its array once, and the scale never leaves the device.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

__kernel void find_peaks(__global const uint *restrict values, __global uint *restrict peaks, const int size) {
    const int parts = (size - 1) / RUN + 1, stride = GPU_PROFILE ? parts : 1;
    FOR_EACH(part, parts) {
        const int first = GPU_PROFILE ? part : part * RUN, count = MIN(RUN, (size - 1 - first) / stride + 1);
        uint peak = 0;
        for (int i = 0; i < count; i++) {
            const uint magnitude = values[first + i * stride] & 0x7fffffff;
            peak = MAX(peak, magnitude);
        }
        peaks[part] = peak;
    }
}

/* `direction` is 1 to scale and -1 to undo that. `result` may be `values`. */
__kernel void rescale(__global const float *values, __global float *result, __global const uint *restrict peak,
                      const int direction, const int size) {
    const int shift = MIN(TOP_EXPONENT + 127 - (int)(*peak >> 23), MOST_SHIFT);
    const float factor = as_float((127 + direction * shift) << 23);
    FOR_EACH(at, size) result[at] = values[at] * factor;
}
