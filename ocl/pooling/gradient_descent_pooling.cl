/* The gradients of max and average pooling.
 *
 * Layout: see pooling_windows.cl.
 * Split: see pooling_windows.cl. Each input cell gathers from the windows that hold it, in a fixed order.
 * Speed: err_input is written once and in sequence, with no clearing pass and no atomics. Every run gives the
 * same bits.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "pooling_windows.cl"

#define GD_MAX_POOLING_PARAMETERS \
    __global const dtype *restrict err_output, __global const int *restrict offsets, \
    __global dtype *restrict err_input, const int batch SIZES

HOT gather_won_errors(const int worker, const int workers, GD_MAX_POOLING_PARAMETERS) {
    FOR_EACH_INPUT(n, y, x, c) {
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

__kernel void gd_max_pooling(GD_MAX_POOLING_PARAMETERS) {
    gather_won_errors(get_global_id(0), get_global_size(0), err_output, offsets, err_input, batch PASS_SIZES);
}

/* `shares` is (OUT_SY, OUT_SX): the fraction of a window's gradient that goes to each of its cells. */
#define GD_AVG_POOLING_PARAMETERS \
    __global const dtype *restrict err_output, __global const dtype *restrict shares, \
    __global dtype *restrict err_input, const int batch SIZES

HOT gather_shares(const int worker, const int workers, GD_AVG_POOLING_PARAMETERS) {
    FOR_EACH_INPUT(n, y, x, c) {
        vec sum = 0;
        FOR_EACH_WINDOW(out_y, out_x, y, x)
            sum += LOAD(err_output + OUTPUT_AT(n, out_y, out_x, c)) * shares[out_y * OUT_SX + out_x];
        FETCH_BELOW(err_input + INPUT_AT(n, y, x, c), 1);
        STORE(err_input + INPUT_AT(n, y, x, c), sum);
    }
}

__kernel void gd_avg_pooling(GD_AVG_POOLING_PARAMETERS) {
    gather_shares(get_global_id(0), get_global_size(0), err_output, shares, err_input, batch PASS_SIZES);
}
