/* Looks up a row of `table` for each token, and adds the gradients back into the rows.
 *
 * Layout: `table` is (TOKENS, SIZE). A TOKEN is an integer, or a float that is a whole number.
 * Split: a group of group.cl takes one token, and going backward a range of the table's rows. It goes through
 * all tokens in turn, so each row's sum has one order, which is the same on every device.
 * Speed: skipping a token of another range costs one load, which the whole group shares.
 */
#include "group.cl"

INLINE bool is_row(const TOKEN index, const int tokens) {
    return index >= 0 && index < tokens && index == (int)index;
}

/* An invalid token gives NaN, so that it is noticed. Tokens from `real` on lie in a short batch's spare rows. */
__kernel void look_up(__global const TOKEN *restrict indices, __global const dtype *restrict table,
                      __global dtype *restrict output, const int real SIZES) {
    FOR_GROUP_ITEM(place, COUNT) {
        __global dtype *to = output + place * SIZE;
        if (place < real && is_row(indices[place], TOKENS))
            FOR_IN_GROUP(at, SIZE) to[at] = table[(int)indices[place] * SIZE + at];
        else
            FOR_IN_GROUP(at, SIZE) to[at] = place < real ? NAN : 0;
    }
}

__kernel void clear_indices(__global dtype *restrict err_input SIZES) {
    FOR_EACH(place, COUNT) err_input[place] = 0;
}

__kernel void sum_into_rows(__global const TOKEN *restrict indices, __global const dtype *restrict errors,
                            __global dtype *restrict gradient, const int real, const int fixed_row,
                            const int rows_each SIZES) {
    FOR_GROUP_ITEM(range, CEIL_DIV(TOKENS, rows_each)) {
        const int first = range * rows_each, end = MIN(first + rows_each, TOKENS);
        for (int row = first; row < end; row++) FOR_IN_GROUP(at, SIZE) gradient[row * SIZE + at] = 0;
        for (int place = 0; place < real; place++) {
            const TOKEN index = indices[place];
            if (index >= first && is_row(index, end) && index != fixed_row)
                FOR_IN_GROUP(at, SIZE) gradient[(int)index * SIZE + at] += errors[place * SIZE + at];
        }
    }
}
