/* Probabilities from logits, and the place of each row's largest.
 *
 * Layout: (rows, classes). Split: an item is one row.
 * Speed: exponentials, which cost the most, are taken a vector at a time.
 */
#include "vector_math.cl"

__kernel void softmax(__global const dtype *restrict logits, __global dtype *restrict output,
                      __global int *restrict max_idx, const int rows, const int classes) {
    FOR_EACH(row, rows) {
        __global const dtype *x = logits + row * classes;
        __global dtype *y = output + row * classes;
        int best = 0;
        dtype largest = x[0];
        for (int i = 1; i < classes; i++)
            if (x[i] > largest) best = i, largest = x[i];
        max_idx[row] = best;

        for (int v = 0; v < VECTORS(classes); v++)
            STORE(y + VECTOR_START(v, classes), vec_exp(LOAD(x + VECTOR_START(v, classes)) - largest));
        dtype sum = 0;
        for (int i = 0; i < classes; i++) sum += y[i];
        const dtype share = 1 / sum;
        for (int i = 0; i < classes; i++) y[i] *= share;
    }
}
