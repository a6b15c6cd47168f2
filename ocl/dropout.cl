/* Dropout's mask, and multiplying by it.
 *
 * Layout: flat arrays of `length` values, whose first is draw number `start` of the layer's stream.
 * Work: an item of draw_mask is one Philox block, so no draw is computed twice; `multiply` is one
 * vector pass, which serves both directions.
 */
#include "random.cl"
#include "vector.cl"

__kernel void draw_mask(__global dtype *keep, const ulong key, const ulong step, const ulong start,
                        const float ratio, const dtype scale, const int length) {
    const int skipped = start % DRAWS_PER_BLOCK;
    FOR_EACH(block, CEIL_DIV(skipped + length, DRAWS_PER_BLOCK)) {
        float draws[DRAWS_PER_BLOCK];
        uniform_block(key, step, start / DRAWS_PER_BLOCK + block, draws);
        UNROLL for (int i = 0; i < DRAWS_PER_BLOCK; i++) {
            const int at = block * DRAWS_PER_BLOCK + i - skipped;
            /* A product, since a branch on a random draw is mispredicted half the time. */
            if (at >= 0 && at < length) keep[at] = scale * (draws[i] >= ratio);
        }
    }
}

/* Copies, where `keep` is null. */
__kernel void multiply(__global const dtype *source, __global const dtype *keep, __global dtype *target,
                       const int length) {
    FOR_EACH_VECTOR(at, length)
        STORE(target + at, keep ? LOAD(source + at) * LOAD(keep + at) : LOAD(source + at));
}
