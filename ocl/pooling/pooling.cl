/* Max and average pooling.
 *
 * Layout: see pooling_windows.cl.
 * Split: see pooling_windows.cl.
 * Speed: both are bound by memory. A window's result stays in registers, a vector of channels at a time, and
 * winners are selected without branches, so the input streams through once and the output is stored once. The
 * next row of windows is prefetched meanwhile.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "pooling_windows.cl"

#define MAX_POOLING_PARAMETERS \
    __global const dtype *restrict input, __global dtype *restrict output, __global int *restrict offsets, \
    const int batch SIZES

HOT find_maxima(const int worker, const int workers, MAX_POOLING_PARAMETERS) {
    FOR_EACH_OUTPUT(n, out_y, out_x, c) {
        const int first = INPUT_AT(n, FIRST_INSIDE(Y, out_y), FIRST_INSIDE(X, out_x), c);
        vec best = LOAD(input + first);
        ivec winner = first;
        FOR_EACH_CELL(y, x, out_y, out_x) {
            const int at = INPUT_AT(n, y, x, c);
            const vec value = LOAD(input + at);
            FETCH_BELOW(input + at, SLIDE_Y);
            const mask wins = ABS_VALUES ? BEATS(MAGNITUDE(value), MAGNITUDE(best)) : BEATS(value, best);
            best = wins ? value : best;
            winner = TO_IVEC(wins) ? (ivec)at : winner;
        }
        STORE(output + OUTPUT_AT(n, out_y, out_x, c), best);
        if (KEEP_OFFSETS)
            STORE_INTS(offsets + OUTPUT_AT(n, out_y, out_x, c), winner + LANES);
    }
}

__kernel void max_pooling(MAX_POOLING_PARAMETERS) {
    find_maxima(get_global_id(0), get_global_size(0), input, output, offsets, batch PASS_SIZES);
}

/* `divisors` has a number for each window, as (OUT_SY, OUT_SX). */
#define AVG_POOLING_PARAMETERS \
    __global const dtype *restrict input, __global const dtype *restrict divisors, \
    __global dtype *restrict output, const int batch SIZES

HOT find_means(const int worker, const int workers, AVG_POOLING_PARAMETERS) {
    FOR_EACH_OUTPUT(n, out_y, out_x, c) {
        vec sum = 0;
        FOR_EACH_CELL(y, x, out_y, out_x) {
            sum += LOAD(input + INPUT_AT(n, y, x, c));
            FETCH_BELOW(input + INPUT_AT(n, y, x, c), SLIDE_Y);
        }
        STORE(output + OUTPUT_AT(n, out_y, out_x, c), sum / divisors[out_y * OUT_SX + out_x]);
    }
}

__kernel void avg_pooling(AVG_POOLING_PARAMETERS) {
    find_means(get_global_id(0), get_global_size(0), input, divisors, output, batch PASS_SIZES);
}
