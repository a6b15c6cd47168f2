/* Draws dropout's mask, and multiplies by it.
 *
 * Layout: flat arrays of `length` values. The first value gets the random number with the index `start` in
 * the layer's stream.
 * Split: an item of `draw_mask` is the 8 numbers that one call of the Philox generator gives, so none is
 * computed twice. An item of `multiply` is one vector. That kernel serves the forward and the backward pass.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "random.cl"
#include "rows.cl"

#define EACH_DRAW(i) UNROLL for (int i = 0; i < DRAWS_PER_BLOCK; i++)

__kernel void draw_mask(__global dtype *keep, const ulong key, const ulong step, const ulong start,
                        const float ratio, const dtype scale, const int length) {
    const int skipped = start % DRAWS_PER_BLOCK;
    FOR_EACH(block, CEIL_DIV(skipped + length, DRAWS_PER_BLOCK)) {
        float draws[DRAWS_PER_BLOCK];
        uniform_block(key, step, start / DRAWS_PER_BLOCK + block, draws);
        dtype factors[DRAWS_PER_BLOCK];
        /* This is a product because a branch on a random number is often mispredicted. */
        EACH_DRAW(i) factors[i] = scale * (draws[i] >= ratio);
        const long first = block * DRAWS_PER_BLOCK - skipped;
        if (first >= 0 && first + DRAWS_PER_BLOCK <= length) {
            EACH_DRAW(i) keep[first + i] = factors[i];
        } else {
            EACH_DRAW(i) if (first + i >= 0 && first + i < length) keep[first + i] = factors[i];
        }
    }
}

/* Multiplies by the mask `keep`, or only copies if that is null. */
__kernel void multiply(__global const dtype *source, __global const dtype *keep, __global dtype *target,
                       const int length) {
    FOR_EACH_VECTOR(at, length)
        STORE(target + at, keep ? LOAD(source + at) * LOAD(keep + at) : LOAD(source + at));
}

/* Here `rows_each` rows share a row of the mask, which has `length` values if `by_channel`, or else one. */
__kernel void multiply_rows(__global const dtype *source, __global const dtype *keep, __global dtype *target,
                            const int rows, const int length, const int rows_each, const int by_channel) {
    FOR_EACH_IN_ROWS(row, at, rows, length) {
        const int mask_row = row / rows_each;
        const vec factor =
            !keep ? (vec)1 : by_channel ? LOAD(keep + mask_row * length + at) : (vec)keep[mask_row];
        STORE(target + row * length + at, LOAD(source + row * length + at) * factor);
    }
}
