/* Adds up the parts of a split sum, always in the same order, so that results repeat to the bit.
 *
 * Layout: `parts` is (count, size). With `columns` above 1 a part is (size / columns, columns), and its
 * sum is stored transposed.
 * Split: an item is one vector of the sum. Speed: one pass, with reads along memory.
 */
#include "vector.cl"

__kernel void sum_parts(__global const dtype *restrict parts, __global dtype *restrict total, const int count,
                        const int size, const int columns) {
    FOR_EACH_VECTOR(at, size) {
        vec sum = 0;
        for (int part = 0; part < count; part++) sum += LOAD(parts + part * size + at);
        if (columns == 1) {
            STORE(total + at, sum);
            continue;
        }
        int row = at / columns, column = at % columns;
        for (int lane = 0; lane < WIDTH; lane++) {
            total[column * (size / columns) + row] = ((dtype *)&sum)[lane];
            if (++column == columns) column = 0, row++;
        }
    }
}
