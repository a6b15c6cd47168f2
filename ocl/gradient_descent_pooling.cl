/* The gradients of max and average pooling. pooling_windows.cl has the layout and the work split.
 *
 * Each input cell gathers from the windows that hold it, in a fixed order. So err_input is written once
 * and in sequence, with no clearing pass and no atomics, and every run gives the same bits.
 */
#include "pooling_windows.cl"

__kernel void gd_max_pooling(__global const dtype *restrict err_output, __global const int *restrict offsets,
                             __global dtype *restrict err_input, const int batch SIZES) {
    FOR_EACH_PLACE(n, y, x, c, SY, SX) {
        const int at = INPUT_AT(n, y, x, c);
        vec sum = 0;
        FOR_EACH_WINDOW(out_y, out_x, y, x) {
            const int window = OUTPUT_AT(n, out_y, out_x, c);
            const vec error = LOAD(err_output + window);
            sum += TO_MASK(LOAD_INTS(offsets + window) == at + LANES) ? error : (vec)0;
        }
        STORE(err_input + at, sum);
    }
}

/* `shares` is (OUT_SY, OUT_SX): the part of a window's error that goes to each of its cells. */
__kernel void gd_avg_pooling(__global const dtype *restrict err_output, __global const dtype *restrict shares,
                             __global dtype *restrict err_input, const int batch SIZES) {
    FOR_EACH_PLACE(n, y, x, c, SY, SX) {
        vec sum = 0;
        FOR_EACH_WINDOW(out_y, out_x, y, x)
            sum += LOAD(err_output + OUTPUT_AT(n, out_y, out_x, c)) * shares[out_y * OUT_SX + out_x];
        STORE(err_input + INPUT_AT(n, y, x, c), sum);
    }
}
