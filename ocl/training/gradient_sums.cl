/* Prepares gradients for update.cl. With ADDS it sums them over layers or minibatches, and otherwise it
 * computes their norm, for clipping.
 *
 * Layout: see bundles.cl.
 * Split: see bundles.cl. Every sum has a fixed order.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "bundles.cl"

#if ADDS

/* A member is a `gradient` and its `total`. With `fresh`, the total starts again from zero. */
__kernel void add_gradients(const int fresh, const dtype weight, BUNDLE) {
    FOR_EACH_PIECE {
        TAKE_PIECE
        FOR_OWN_VALUES(store(total + at, count,
                             (fresh ? ZERO : load(total + at, count)) + weight * load(gradient + at, count)))
    }
}

#else

/* Writes each piece's sum of squares to `squares`. */
__kernel void sum_squares(__global dtype *squares, BUNDLE) {
    SCRATCH(dtype, scratch);
    FOR_EACH_PIECE {
        TAKE_PIECE
        Lanes sums = {ZERO};
        FOR_OWN_VALUES(sums.whole += load(gradient + at, count) * load(gradient + at, count))
        dtype sum = 0;
        for (int i = 0; i < WIDTH; i++) sum += sums.lane[i];
        ACROSS_GROUP(scratch, sum, PLUS);
        if (leads_group) squares[first_piece + piece] = sum;
    }
}

/* One work-group adds up `squares`. It writes the norm, and the factor that clips it to `limit`, to `clipping`. */
__kernel void measure_norm(const dtype scale, const dtype limit, const int count, __global const dtype *squares,
                           __global dtype *clipping) {
    SCRATCH(dtype, scratch);
    dtype sum = 0;
    FOR_IN_GROUP(i, count) sum += squares[i];
    ACROSS_GROUP(scratch, sum, PLUS);
    const dtype norm = sqrt(sum) * scale, factor = limit / (norm + REAL(1e-6));
    if (leads_group) clipping[0] = norm, clipping[1] = factor > 1 ? 1 : factor;
}

#endif
