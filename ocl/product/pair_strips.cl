/* Narrows the operands of product_pairs.cl to 16 bits, and judges whether that is exact enough.
 *
 * Layout: a strip is WIDTH rows of A or WIDTH columns of B, one in each lane, over the steps of a tile.
 * Narrowed, it is a line of units and then a line for each pair of steps. A lane of such a line holds both
 * of its values, the earlier one in the low half. A value stands for itself times the lane's unit.
 *
 * In int16, each lane is scaled to the norm NORM. By the Cauchy-Schwarz inequality, no sum of products then
 * overflows 32 bits, and the error of a sum is about 1.3e-5 |a| |b|, whatever outliers there are. In
 * bfloat16 it is about 2.3e-3 sqrt(sum of a^2 b^2). So int16 is the more exact, unless the large values of a
 * row meet only small ones in B. `shares` tell that: they are each step's part in the sum of B's squares.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "product_packing.cl"

#define NORM 32000.0f /* This leaves room for the rounding below 32767. */
/* A row that overlaps B's shares by this much is expected to have half of bfloat16's error. */
#define LEAST_OVERLAP 0x1p-13f
/* Outside these bounds, the squares may have underflowed or overflowed. */
#define LEAST_SQUARES 0x1p-100f
#define MOST_SQUARES 0x1p100f
/* Adjacent columns are copied this many strips at a time, since B's steps may lie a page apart. */
#define GROUP 4
#define PAIRS CEIL_DIV(DEPTH, 2)
#define STRIP_SIZE ((PAIRS + 1) * WIDTH)

INLINE dtype sum_of_lanes(const vec v) {
    dtype sum;
    JOIN(NARROW_, WIDTH)(PLUS, v, sum)
    return sum;
}

/* Copies `count` steps into `lines`. The offset of a step is every second int of `steps`. */
APART void gather_strip(vec *restrict lines, __global const dtype *source, const int *lanes,
                        __global const int *steps, const long count) {
    bool are_adjacent = true;
    EACH_LANE(i) are_adjacent &= lanes[i] == lanes[0] + i;
    if (are_adjacent) {
        source += lanes[0];
        _Pragma("unroll 4") for (long k = 0; k < count; k++) lines[k] = LOAD(source + steps[2 * k]);
        return;
    }
    __global const dtype *from[WIDTH];
    EACH_LANE(i) from[i] = source + lanes[i];
    PLAIN_LOOP for (long k = 0; k < count;) {
        const long at = MIN(k, count - WIDTH);
        if (at >= 0 && steps[2 * (at + WIDTH - 1)] - steps[2 * at] == WIDTH - 1) {
            vec square[WIDTH];
            EACH_LANE(i) square[i] = LOAD(from[i] + steps[2 * at]);
            transpose_square(square);
            EACH_LANE(i) lines[at + i] = square[i];
            k += WIDTH;
        } else {
            dtype *line = (dtype *)(lines + k);
            PLAIN_LOOP for (int i = 0; i < WIDTH; i++) line[i] = source[lanes[i] + steps[2 * k]];
            k++;
        }
    }
}

/* Narrows `depth` lines, which zeros must follow up to a multiple of 4. It returns which lanes may be used.
 * `shares` is null for a strip of B. */
INLINE mask narrow_strip(__global dtype *restrict strip, const vec *restrict lines, const long depth,
                         __global const dtype *shares) {
    vec sums[4] = {0}, overlaps[4] = {0};
    ivec bits = 0;
    PLAIN_LOOP for (long k = 0; k < depth; k += 4) UNROLL for (int i = 0; i < 4; i++) {
        const vec x = lines[k + i], square = x * x;
        sums[i] += square, bits |= BITS_AS(int, x);
        if (shares) overlaps[i] = square * shares[k + i] + overlaps[i];
    }
    const vec squares = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    const vec overlap = (overlaps[0] + overlaps[1]) + (overlaps[2] + overlaps[3]);
    /* All these comparisons fail for NaN. */
    const mask is_in_range = (squares >= LEAST_SQUARES) & (squares <= MOST_SQUARES);
    mask suits = is_in_range | (bits << 1 == 0);
    if (shares) suits &= overlap >= (IS_INT16 ? LEAST_OVERLAP : 0) * squares;

#if IS_INT16
    const vec unit = vec_sqrt(is_in_range ? squares : (vec)1) * (1 / NORM), scale = 1 / unit;
/* Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits. */
#define LOW_BITS(x) BITS_AS(uint, x * scale + 12582912.0f)
#else
    const vec unit = 1;
#define LOW_BITS(x) (BITS_AS(uint, vec_bfloat16(x)) >> 16)
#endif
    STORE(strip, unit);
    _Pragma("unroll 2") for (long k = 0; k < depth; k += 2) {
        strip += WIDTH;
        STORE(strip, BITS_AS(float, (LOW_BITS(lines[k]) & 0xffff) | LOW_BITS(lines[k + 1]) << 16));
    }
    return suits;
}

/* Narrows the job's tile of B, and works out its shares. If any column does not suit, they are NaN. */
APART void narrow_tile(JOB) {
    const int depth = DEPTH, first = p->edges[job->first_panel], end = p->edges[job->end_panel];
    __global const dtype *b = p->b + job->b_base;
    vec group[GROUP][MOST_DEPTH + 4], squares[MOST_DEPTH];
    UNROLL for (int j = 0; j < GROUP; j++) UNROLL for (int i = 0; i < 4; i++) group[j][depth + i] = 0;
    PLAIN_LOOP for (int k = 0; k < depth; k++) squares[k] = 0;
    mask suits = -1;
    PLAIN_LOOP for (int j = 0; j < VECTORS(end - first); j++) {
        vec *lines = group[j % GROUP];
        if (p->column_stride != 1) {
            int lanes[WIDTH];
            EACH_LANE(i) lanes[i] = (COLUMN_START(j, first, end) + i) * p->column_stride;
            gather_strip(lines, b, lanes, (__global const int *)JOB_STEPS + 1, depth);
        } else if (j % GROUP == 0) {
            __global const int2 *steps = JOB_STEPS;
            PLAIN_LOOP for (long k = 0; k < depth; k++) {
                __global const dtype *from = b + steps[k].y;
                UNROLL for (int i = 0; i < GROUP; i++)
                    group[i][k] = LOAD(from + COLUMN_START(j + i, first, end));
            }
        }
        suits &= narrow_strip(p->strips + job->strips_offset + j * STRIP_SIZE, lines, depth, 0);
        _Pragma("unroll 4") for (long k = 0; k < depth; k++) squares[k] = lines[k] * lines[k] + squares[k];
    }
    __global dtype *shares = p->strips + job->shares_offset;
    vec total = 0;
    PLAIN_LOOP for (int k = 0; k < depth; k++) shares[k] = sum_of_lanes(squares[k]), total += squares[k];
    const dtype sum = sum_of_lanes(suits ? total : (vec)NAN);
    for (int k = 0; k < depth; k++) shares[k] = sum == 0 ? 1 : shares[k] / sum;
    UNROLL for (int i = 0; i < 4; i++) shares[depth + i] = 0;
}

/* Narrows the rows of A from `row` on into `strip`, and returns which of them may be used. */
APART mask narrow_rows(JOB, __global dtype *strip, const int row) {
    const int depth = DEPTH;
    int lanes[WIDTH], done = 0;
    vec lines[MOST_DEPTH + 4];
    EACH_LANE(i) lanes[i] = p->rows[MIN(row + i, job->end_row - 1)].x;
    /* The steps between the runs lie in the padding, and must not be read. */
    PLAIN_LOOP for (int index = job->first_run; index < job->end_run; index++) {
        const Run run = p->runs[index];
        PLAIN_LOOP for (; done < run.line; done++) lines[done] = 0;
        __global const int *steps = (__global const int *)(p->steps + run.step);
        gather_strip(lines + done, p->a + job->a_base, lanes, steps, run.count);
        done += run.count;
    }
    PLAIN_LOOP for (; done < depth + 4; done++) lines[done] = 0;
    return narrow_strip(strip, lines, depth, p->strips + job->shares_offset);
}
