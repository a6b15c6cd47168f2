/* Stochastic pooling. In training, each window draws one of its cells, with a probability that is
 * proportional to the cell's weight. The weight is max(x, 0), or with ABS_VALUES |x|, and is not a learned
 * parameter.
 *
 * - `stochastic_pooling` is the whole forward pass of the plain layers.
 * - The pool_depool layers keep the input's shape. After `stochastic_pooling`, they run `keep_drawn` in
 *   training, and `weigh_by_chance` outside it.
 *
 * Layout: see pooling_windows.cl.
 * Split: see pooling_windows.cl.
 * Speed: a window is read twice while it is in the cache: to add up its weights, and to find the cell that
 * was drawn. One call of the Philox generator gives the random numbers for 8 lanes.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "pooling_windows.cl"
#include "random.cl"

#define WEIGHT(v) (ABS_VALUES ? MAGNITUDE(v) : (v) < 0 ? (vec)0 : (v))

/* Returns WIDTH consecutive random numbers, starting with the draw number `first_draw`. */
INLINE vec uniform_vector(const ulong key, const ulong step, const ulong first_draw) {
    union {
        vec whole;
        dtype lanes[WIDTH];
    } result;
    float block[DRAWS_PER_BLOCK];
    for (int lane = 0; lane < WIDTH; lane++) {
        const int within = (first_draw + lane) % DRAWS_PER_BLOCK;
        if (lane == 0 || within == 0)
            uniform_block(key, step, (first_draw + lane) / DRAWS_PER_BLOCK, block);
        result.lanes[lane] = draw_among(block, within);
    }
    return result.whole;
}

/* Writes to `offsets` the flat index in `input` of the cell that each window has drawn. It also writes
 * `output` and the windows' total weights `totals`, unless they are null. Its sums run in the same order as
 * NumPy's, so both backends draw the same cell. */
__kernel void stochastic_pooling(__global const dtype *restrict input, __global dtype *restrict output,
                                 __global dtype *restrict totals, __global int *restrict offsets,
                                 const ulong key, const ulong step, const ulong first_draw,
                                 const int training, const int batch SIZES) {
    const int worker = get_global_id(0), workers = get_global_size(0);
    FOR_EACH_OUTPUT(n, out_y, out_x, c) {
        const int out_at = OUTPUT_AT(n, out_y, out_x, c);
        const int first = INPUT_AT(n, FIRST_INSIDE(Y, out_y), FIRST_INSIDE(X, out_x), c);
        vec total = 0, count = 0, result = 0;
        ivec winner = first;
        FOR_EACH_CELL(y, x, out_y, out_x) {
            const vec value = LOAD(input + INPUT_AT(n, y, x, c));
            total += WEIGHT(value);
            count += 1;
        }
        if (training) {
            /* The weights are laid end to end, and the cell whose stretch holds a random point is drawn.
             * If all weights are 0, each counts as 1. */
            const vec point = uniform_vector(key, step, first_draw + out_at) * (total == 0 ? count : total);
            vec weight_before = 0;
            result = LOAD(input + first);
            FOR_EACH_CELL(y, x, out_y, out_x) {
                const int at = INPUT_AT(n, y, x, c);
                const vec value = LOAD(input + at), weight = total == 0 ? (vec)1 : WEIGHT(value);
                /* Each cell up to the point displaces the one before. So does a cell whose weight is NaN. */
                const mask wins = ((weight > 0) & (weight_before <= point)) | (weight != weight);
                result = wins ? value : result;
                winner = TO_IVEC(wins) ? (ivec)at : winner;
                weight_before += weight;
            }
        } else {
            /* Outside training, the result is the weighted mean, and the offset is the heaviest cell's. */
            vec heaviest = 0;
            FOR_EACH_CELL(y, x, out_y, out_x) {
                const int at = INPUT_AT(n, y, x, c);
                const vec value = LOAD(input + at), weight = WEIGHT(value);
                const mask wins = BEATS(weight, heaviest);
                heaviest = wins ? weight : heaviest;
                winner = TO_IVEC(wins) ? (ivec)at : winner;
                result += weight == 0 ? (vec)0 : weight * value;
            }
            result /= total == 0 ? (vec)1 : total;
        }
        STORE_INTS(offsets + out_at, winner + LANES);
        if (output)
            STORE(output + out_at, result);
        if (totals)
            STORE(totals + out_at, total);
    }
}

/* Keeps `values` in the cells that a window drew, and writes 0 elsewhere.
 * It serves the forward and the backward pass. */
__kernel void keep_drawn(__global const dtype *restrict values, __global const int *restrict offsets,
                         __global dtype *restrict kept, const int batch SIZES) {
    const int worker = get_global_id(0), workers = get_global_size(0);
    FOR_EACH_INPUT(n, y, x, c) {
        const int at = INPUT_AT(n, y, x, c);
        const vec value = LOAD(values + at);
        ivec drawn = 0;
        FOR_EACH_WINDOW(out_y, out_x, y, x)
            drawn |= LOAD_INTS(offsets + OUTPUT_AT(n, out_y, out_x, c)) == at + LANES;
        STORE(kept + at, TO_MASK(drawn) ? value : (vec)0);
    }
}

/* Multiplies each value by the probability that at least one window draws it. */
__kernel void weigh_by_chance(__global const dtype *restrict input, __global const dtype *restrict totals,
                              __global dtype *restrict output, const int batch SIZES) {
    const int worker = get_global_id(0), workers = get_global_size(0);
    FOR_EACH_INPUT(n, y, x, c) {
        const int at = INPUT_AT(n, y, x, c);
        const vec value = LOAD(input + at), weight = WEIGHT(value);
        vec chance = 0;
        FOR_EACH_WINDOW(out_y, out_x, y, x) {
            const vec total = LOAD(totals + OUTPUT_AT(n, out_y, out_x, c));
            chance += (1 - chance) * (weight / (total == 0 ? (vec)1 : total));
        }
        STORE(output + at, chance == 0 ? (vec)0 : value * chance);
    }
}
