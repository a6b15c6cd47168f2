/* Running sums along an axis.
 *
 * Layout: see lines.cl.
 * Split: each lane of a vector sums a line of its own.
 * Speed: one pass, in vectors unless the axis is the last.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "lines.cl"

__kernel void sum_so_far(__global const dtype *source, __global dtype *target, const int exclusive,
                         const int reverse, const int count SIZES) {
    FOR_EACH_LINE(outer, inner, count) {
        /* Summing in runs keeps the rounding error of a long line small. */
        vec earlier_total = 0, run_total = 0;
        for (int step = 0; step < LENGTH; step++) {
            const int offset = (outer * LENGTH + (reverse ? LENGTH - 1 - step : step)) * INNER + inner;
            if (step % RUN == 0) earlier_total += run_total, run_total = 0;
            const vec before = run_total;
            run_total += LOAD(source + offset);
            STORE(target + offset, earlier_total + (exclusive ? before : run_total));
        }
    }
}
