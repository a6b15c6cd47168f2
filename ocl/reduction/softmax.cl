/* Turns logits into probabilities, and finds the index of each row's largest logit.
 *
 * Layout: (rows, classes).
 * Split: a group takes one row.
 * Speed: exponentials, which cost the most, are taken a vector at a time.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"
#include "vector_math.cl"

__kernel void softmax(__global const dtype *restrict logits, __global dtype *restrict output,
                      __global int *restrict max_idx, const int rows, const int classes) {
    SCRATCH(dtype, values);
    SCRATCH(int, indices);
    FOR_GROUP_ITEM(row, rows) {
        __global const dtype *x = logits + row * classes;
        __global dtype *y = output + row * classes;
        int best = 0;
        dtype own_largest = x[0];
        FOR_IN_GROUP(i, classes) if (x[i] > own_largest) best = i, own_largest = x[i];
        dtype largest = own_largest;
        ACROSS_GROUP(values, largest, MAX);
        if (own_largest < largest) best = classes;
        ACROSS_GROUP(indices, best, MIN);
        if (leads_group) max_idx[row] = best;

        FOR_IN_GROUP(v, VECTORS(classes))
            STORE(y + VECTOR_START(v, classes), vec_exp(LOAD(x + VECTOR_START(v, classes)) - largest));
        dtype sum = 0;
        FOR_IN_GROUP(i, classes) sum += y[i];
        ACROSS_GROUP(values, sum, PLUS);
        const dtype reciprocal = 1 / sum;
        FOR_IN_GROUP(i, classes) y[i] *= reciprocal;
    }
}
