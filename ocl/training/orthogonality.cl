/* The term that pushes each row of `weights`, which is (rows, columns), away from the others.
 *
 * Work split: an item is a vector of columns, and walks down them twice.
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
