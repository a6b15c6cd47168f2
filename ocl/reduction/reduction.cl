/* Sums, products and extremes over any axes, forward and backward.
 *
 * Layout: the lines (see lines.cl) lie along the last run of consecutive reduced axes. If earlier axes are
 * reduced too, SEGMENTS lines make one result, and `order` sorts the lines by the result that they make.
 * Split: an item reduces a part of a line to a value. Further launches reduce those values in a fixed order.
 * Beside each value goes an `extra`, which the gradient needs. For an extreme it is the number of winners, or
 * the index of one, as TIES says. For a product it is the number of zeros, which the value itself leaves out.
 * Speed: one pass over the input in each direction.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "lines.cl"

#define SUMS 0
#define PRODUCTS 1
#define MAXIMA 2
#define MINIMA 3
#define SHARE 0
#define FIRST 1
#define LAST 2

#define TIMES(a, b) ((a) * (b))
/* x != x tests for NaN. As in PyTorch, a NaN counts as the extreme. */
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define SMALLER(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define WINS(x, extreme) ((x) == (extreme) || (x) != (x))
#define FLAT_INDICES TO_VEC(rank % SEGMENTS * LENGTH + PLACES)
#define EXTRA_SO_FAR(at_first) (earlier ? LOAD(earlier + first + at) : (at_first))

#if TIES == SHARE
#define FOLD_EXTRA(total, term) FOLD(total, PLUS, 0, from, to, term)
#define WINNER_EXTRA (vec)1
#define LOSER_EXTRA (vec)0
#elif TIES == FIRST
#define FOLD_EXTRA(total, term) FOLD(total, MIN, INFINITY, from, to, term)
#define WINNER_EXTRA FLAT_INDICES
#define LOSER_EXTRA (vec)INFINITY
#else
#define FOLD_EXTRA(total, term) FOLD(total, MAX, -1, from, to, term)
#define WINNER_EXTRA FLAT_INDICES
#define LOSER_EXTRA (vec)(-1)
#endif

/* `earlier` has the extras of the stage before, or is null. `results` is null until the last stage. */
__kernel void fold_lines(__global const dtype *input, __global const dtype *earlier,
                         __global const int *order, __global dtype *values, __global dtype *extras,
                         __global dtype *results, const dtype divisor, const int part_length,
                         const int count SIZES) {
    const int parts = CEIL_DIV(LENGTH, part_length);
    FOR_EACH_LINE(item, inner, count * parts) {
        const int outer = item / parts, part = item - outer * parts, rank = order ? order[outer] : outer;
        const int from = part * part_length, to = MIN(from + part_length, LENGTH);
        const int first = outer * LENGTH * INNER + inner, slot = (rank * parts + part) * INNER + inner;
        __global const dtype *x = input + first;
#if OPERATION == SUMS
        FOLD(value, PLUS, 0, from, to, LOAD(x + at));
        const vec result = value / divisor;
#elif OPERATION == PRODUCTS
        FOLD(value, TIMES, 1, from, to, earlier ? LOAD(x + at) : LOAD(x + at) == 0 ? (vec)1 : LOAD(x + at));
        FOLD_EXTRA(extra, EXTRA_SO_FAR(LOAD(x + at) == 0 ? (vec)1 : (vec)0));
        const vec result = extra == 0 ? value : value * 0;
#else
#if OPERATION == MAXIMA
        FOLD(value, LARGER, -INFINITY, from, to, LOAD(x + at));
#else
        FOLD(value, SMALLER, INFINITY, from, to, LOAD(x + at));
#endif
        FOLD_EXTRA(extra, WINS(LOAD(x + at), value) ? EXTRA_SO_FAR(WINNER_EXTRA) : LOSER_EXTRA);
        const vec result = GIVES_INDICES ? extra : value;
#endif
        if (results) PUT(results + slot, result);
        PUT(values + slot, value);
#if OPERATION != SUMS
        PUT(extras + slot, extra);
#endif
    }
}

/* Computes the gradient. `values` and `extras` come from the last stage of the forward pass. */
__kernel void spread_errors(__global const dtype *input, __global const int *order,
                            __global const dtype *values, __global const dtype *extras,
                            __global const dtype *err_output, __global dtype *err_input,
                            const dtype divisor, const int part_length, const int count SIZES) {
    const int parts = CEIL_DIV(LENGTH, part_length);
    FOR_EACH_LINE(item, inner, count * parts) {
        const int outer = item / parts, from = (item - outer * parts) * part_length;
        const int rank = order ? order[outer] : outer, slot = rank / SEGMENTS * INNER + inner;
        const vec error = GET(err_output + slot) / divisor;
#if OPERATION != SUMS
        const vec value = GET(values + slot), extra = GET(extras + slot);
#endif
        /* A remainder shorter than a vector joins the part before it, so that no two items write one
         * value. */
        const int to = from + part_length + WIDTH > LENGTH ? LENGTH : from + part_length;
        if (from == 0 || from + WIDTH <= LENGTH) FOR_PLACES(from, to) {
            const int offset = outer * LENGTH * INNER + inner + at;
#if OPERATION == SUMS || GIVES_INDICES
            const vec gradient = GIVES_INDICES ? (vec)0 : error;
#elif OPERATION == PRODUCTS
            const vec x = LOAD(input + offset), others = x == 0 ? value : value / x;
            const vec gradient = extra == (x == 0 ? (vec)1 : (vec)0) ? error * others : (vec)0;
#elif TIES == SHARE
            const vec gradient = WINS(LOAD(input + offset), value) ? error / extra : (vec)0;
#else
            const vec gradient = FLAT_INDICES == extra ? error : (vec)0;
#endif
            STORE(err_input + offset, gradient);
        }
    }
}
