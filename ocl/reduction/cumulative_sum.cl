/* Running sums along an axis.
 *
 * Layout and work: see lines.cl. Each lane of a vector sums a line of its own.
 * Speed: one pass, in vectors unless the axis is the last.
 */
#include "lines.cl"

__kernel void sum_so_far(__global const dtype *source, __global dtype *target, const int exclusive,
                         const int reverse, const int count SIZES) {
    FOR_EACH_LINE(outer, inner, count) {
        vec of_earlier_runs = 0, of_run = 0;
        for (int step = 0; step < LENGTH; step++) {
            const int place = (outer * LENGTH + (reverse ? LENGTH - 1 - step : step)) * INNER + inner;
            if (step % RUN == 0) of_earlier_runs += of_run, of_run = 0;
            const vec before = of_run;
            of_run += LOAD(source + place);
            STORE(target + place, of_earlier_runs + (exclusive ? before : of_run));
        }
    }
}
