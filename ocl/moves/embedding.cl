/* Looks up a row of `table` for each token, and adds the gradients back into the rows.
 *
 * Layout: `table` is (TOKENS, SIZE). A TOKEN is an integer, or a float that is a whole number.
 * Split: in the forward pass, a group takes one token. In the backward pass, it takes a range of the table's
 * rows and goes through all tokens in turn, so each row's sum has one order, which is the same on every
 * device.
 * Speed: skipping a token of another range costs one load, which the whole group shares.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"

INLINE bool is_row(const TOKEN index, const int tokens) {
    return index >= 0 && index < tokens && index == (int)index;
}

/* An invalid token gives NaN, so that it is noticed. Tokens from `valid` on are a short batch's spare
 * rows. */
__kernel void look_up(__global const TOKEN *restrict indices, __global const dtype *restrict table,
                      __global dtype *restrict output, const int valid SIZES) {
    FOR_GROUP_ITEM(position, COUNT) {
        __global dtype *to = output + position * SIZE;
        if (position < valid && is_row(indices[position], TOKENS))
            FOR_IN_GROUP(at, SIZE) to[at] = table[(int)indices[position] * SIZE + at];
        else
            FOR_IN_GROUP(at, SIZE) to[at] = position < valid ? NAN : 0;
    }
}

/* Tokens have no gradient, so the layer's err_input is zero. */
__kernel void clear_indices(__global dtype *restrict err_input SIZES) {
    FOR_EACH(position, COUNT) err_input[position] = 0;
}

/* The row `fixed_row` gets no gradient, like PyTorch's padding_idx. */
__kernel void sum_into_rows(__global const TOKEN *restrict indices, __global const dtype *restrict errors,
                            __global dtype *restrict gradient, const int valid, const int fixed_row,
                            const int rows_each SIZES) {
    FOR_GROUP_ITEM(range, CEIL_DIV(TOKENS, rows_each)) {
        const int first = range * rows_each, end = MIN(first + rows_each, TOKENS);
        for (int row = first; row < end; row++) FOR_IN_GROUP(at, SIZE) gradient[row * SIZE + at] = 0;
        for (int position = 0; position < valid; position++) {
            const TOKEN index = indices[position];
            if (index >= first && is_row(index, end) && index != fixed_row)
                FOR_IN_GROUP(at, SIZE) gradient[(int)index * SIZE + at] += errors[position * SIZE + at];
        }
    }
}
