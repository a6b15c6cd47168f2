/* The gradient of the `factor_ortho` penalty, which pushes each row of `weights` away from the other rows.
 *
 * Layout: `weights` and `penalty` are (rows, columns).
 * Split: a work-item takes a vector of columns. It sums them over the rows, and then writes the penalty.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

__kernel void orthogonality(const dtype factor, const int rows, const int columns,
                            __global const dtype *weights, __global dtype *penalty) {
    FOR_EACH_VECTOR(at, columns) {
        vec sum = 0;
        for (int row = 0; row < rows; row++) sum += LOAD(weights + row * columns + at);
        for (int row = 0, i = at; row < rows; row++, i += columns)
            STORE(penalty + i, (sum - LOAD(weights + i)) * (factor / rows));
    }
}
