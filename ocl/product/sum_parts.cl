/* Adds up the parts of a split sum, always in the same order, so that results repeat to the bit. It then adds
 * `bias` and `addend`, which may be null, and applies the activation, as product_job.cl would.
 *
 * Layout: `parts` is (count, size), in rows of `columns`. With `transposes`, the sum is stored transposed.
 * Split: an item is one vector of the sum. The work-items of a team divide its parts among them.
 * Speed: it is one pass, whose reads run along memory.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "activation.cl"
#include "group.cl"

__kernel void sum_parts(__global const dtype *restrict parts, __global dtype *restrict total,
                        __global const dtype *bias, __global const dtype *addend, const int count,
                        const int size, const int columns, const int transposes) {
    SCRATCH(vec, scratch);
    FOR_TEAM_VECTOR(at, size) {
        vec sum = 0;
        FOR_IN_TEAM(part, count) sum += LOAD(parts + part * size + at);
        ACROSS_TEAM(scratch, sum, PLUS);
        if (leads_team && !transposes) {
            if (bias) sum += LOAD(bias + at % columns);
            STORE(total + at, activate(addend ? sum + LOAD(addend + at) : sum));
        } else if (leads_team) {
            int row = at / columns, column = at % columns;
            for (int lane = 0; lane < WIDTH; lane++) {
                total[column * (size / columns) + row] = ((dtype *)&sum)[lane];
                if (++column == columns) column = 0, row++;
            }
        }
    }
}
