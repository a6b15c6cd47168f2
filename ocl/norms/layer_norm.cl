/* Layer normalisation, forward and backward. If CENTRES is 0, it is RMS normalisation.
 *
 * Layout: rows of LENGTH values, which are the lines of lines.cl. `statistics` has each row's mean and 1 /
 * deviation.
 * Split: in the forward pass, a work-item or a GPU's team takes one row. In the backward pass it takes
 * `part_rows` rows, and sums their gradients of the parameters into its entry of `parts`.
 * Speed: one pass over memory in each direction; the later passes over a row find it in the cache.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "affine.cl"
#include "lines.cl"

#define CENTRED(at) (LOAD(x + (at)) - mean)
#define SUM_IF_CENTRING(total, term) FOLD(total, PLUS, 0, 0, CENTRES * LENGTH, term)

/* The mean is summed relative to the first value, and the variance relative to the mean. So a large mean
 * loses no precision. */
__kernel void normalise_rows(__global const dtype *input, __global const dtype *weights,
                             __global const dtype *bias, __global dtype *output, __global dtype *statistics,
                             const dtype epsilon, const int rows SIZES) {
    FOR_EACH_LINE(row, inner, rows) {
        __global const dtype *x = input + row * LENGTH;
        __global dtype *y = output + row * LENGTH;
        const dtype share = 1 / (dtype)LENGTH;
        SUM_IF_CENTRING(sum, LOAD(x + at) - x[0]);
        const dtype mean = CENTRES ? x[0] + FIRST_LANE(sum) * share : 0;
        SUM(squares, (ASK_AHEAD(x + at), ASK_AHEAD(y + at), CENTRED(at) * CENTRED(at)));
        const dtype inverse = 1 / sqrt(FIRST_LANE(squares) * share + epsilon);
        FOR_PLACES(0, LENGTH) STORE(y + at, CENTRED(at) * inverse * SCALE(at) + SHIFT(at));
        if (MEMBER == 0) statistics[2 * row] = mean, statistics[2 * row + 1] = inverse;
    }
}

/* Only the first `valid` rows count for the parameters' gradients. `parts` or `err_input` may be null. */
__kernel void row_gradients(__global const dtype *input, __global const dtype *statistics,
                            __global const dtype *weights, __global const dtype *err_output,
                            __global dtype *err_input, __global dtype *parts, const int valid,
                            const int part_rows, const int rows SIZES) {
    FOR_EACH_LINE(part, inner, CEIL_DIV(rows, part_rows)) {
        const int of_shift = 2 * part * LENGTH, of_scale = of_shift + LENGTH;
        const dtype share = 1 / (dtype)LENGTH;
        if (parts) FOR_PLACES(0, LENGTH) {
            STORE(parts + of_shift + at, (vec)0);
            STORE(parts + of_scale + at, (vec)0);
        }
        for (int row = part * part_rows; row < MIN(rows, (part + 1) * part_rows); row++) {
            __global const dtype *x = input + row * LENGTH, *errors = err_output + row * LENGTH;
            const dtype mean = statistics[2 * row], inverse = statistics[2 * row + 1];
            SUM(moment, LOAD(errors + at) * SCALE(at) * CENTRED(at));
            SUM_IF_CENTRING(sum, LOAD(errors + at) * SCALE(at));
            const vec offset = sum * share, slope = moment * (inverse * share);
            FOR_PLACES(0, LENGTH) {
                const vec error = LOAD(errors + at), standard = CENTRED(at) * inverse;
                ASK_AHEAD(x + at), ASK_AHEAD(errors + at);
                if (err_input) {
                    __global dtype *target = err_input + row * LENGTH + at;
                    ASK_AHEAD(target);
                    STORE(target, (error * SCALE(at) - offset - standard * slope) * inverse);
                }
                if (parts && row < valid) {
                    const vec fresh = FRESH(error, 0);
                    STORE(parts + of_shift + at, LOAD(parts + of_shift + at) + fresh);
                    STORE(parts + of_scale + at, LOAD(parts + of_scale + at) + fresh * standard);
                }
            }
        }
    }
}
