/* Convolution in groups of GROUP channels and as many filters on a CPU, line by line. With groups of one, it
 * is depthwise. One kernel is the forward pass, and the other computes all gradients.
 *
 * Layout: images are NHWC. In `rings`, which is local memory, each vector of channels has a ring buffer of
 * the last RING_LINES lines. They are RING_LENGTH long, with their padding of zeros, and are followed by
 * SPARE vectors for running sums and filters. To stage a line is to put it into the ring.
 * Split: an item is one of BANDS bands of channels, over one part of the lines, so sums have a fixed order.
 * Speed: each value is read from memory once, and the next line is prefetched meanwhile. A run of RUN pixels
 * loads each value of the ring once for all taps of a row, checks no bounds, and stays in registers.
 *
 * A neighbouring layer's work can be fused in, through macros that znicz/compute/product/depthwise.py
 * generates:
 * - PARAMETERS and ARGUMENTS list the operands of the fused formulas.
 * - STAGE computes `staged` at `position` and `channel`: the input going forward, and the deltas going
 *   backward.
 * - IMAGE computes the input `images[i]` and the `factors[i]` at `position`, for the backward pass.
 * - FETCH_STAGE and FETCH_IMAGE prefetch the same operands at `upcoming`.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "activation.cl"
#include "moments.cl"

#define DEPTH (KY * KX * GROUP) /* the weights of a filter */
#define CELL(ky, kx, member) (((long)(ky) * KX + (kx)) * GROUP + (member))
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
#define READ __global const dtype *restrict
#define WRITTEN __global dtype *restrict
#define RING_SIZE (RING_LINES * RING_LENGTH + SPARE)
#define RING_OF(vector) (rings + (vector) * RING_SIZE)
#define SUMS_IN(ring) ((ring) + RING_LINES * RING_LENGTH)
#define RING_LINE(ring, y) ((ring) + (uint)(y) % RING_LINES * RING_LENGTH)

#define LANE_OF(p, lane) (((__local dtype *)(p))[lane])

/* A group either lies within one vector, or spans several. MEMBER gives each lane the value of that member of
 * its group. `from` points into the ring of the group's first vector. */
#if GROUP < WIDTH || GROUP == 1
#define SPAN 1
#define EACH_MEMBER(member) EACH(member, GROUP)
#define MEMBER(from, member) spread(*(from), member)
INLINE vec spread(const vec v, const int member) {
#if GROUP == 1
    return v;
#elif defined(__clang__) /* PoCL would call `shuffle` out of line. */
    vec result = v;
    EACH(lane, WIDTH) result[lane] = v[lane / GROUP * GROUP + member];
    return result;
#else
    return shuffle(v, NAME_AT_WIDTH(as_u, mask_lane)(TO_MASK(LANES / GROUP * GROUP + member)));
#endif
}
#else
#define SPAN (GROUP / WIDTH)
#define EACH_MEMBER(member) PLAIN_LOOP for (ulong member = 0; member < GROUP; member++)
#define MEMBER(from, member) ((vec)LANE_OF(from + member / WIDTH * RING_SIZE, member % WIDTH))
#endif
#define GROUP_RING RING_OF(vector - vector % SPAN)
/* A group's first vector stages the lines of the whole group. */
#define EACH_TO_STAGE(each) for (int each = vector; vector % SPAN == 0 && each < vector + SPAN; each++)

/* The vectors of one band. The last band also has the overlapping vector at the end of the channels. */
typedef struct {
    int first, count;
} Band;

INLINE Band band_of(const int index, const int bands, const int channels) {
    const int spans = channels / WIDTH / SPAN, first = spans * index / bands * SPAN;
    const int end = index == bands - 1 ? VECTORS(channels) : spans * (index + 1) / bands * SPAN;
    const Band band = {first, end - first};
    return band;
}

/* The vectors of a band together prefetch a line of `length` pixels. If there is only one band, they divide
 * the line in memory order. Otherwise each prefetches its own channels. */
#define IS_ONE_BAND (BANDS == 1)
#define AHEAD_STEP (IS_ONE_BAND ? WIDTH : CHANNELS)
#define AHEAD(line, length) \
    ((size_t)(line) * (length) * CHANNELS + (IS_ONE_BAND ? channel * (length) : channel))

#define CLEAR_PADDING(before, length)                                                         \
    for (int vector = 0; vector <= CEIL_DIV(CHANNELS / WIDTH / SPAN, BANDS) * SPAN; vector++) \
        PLAIN_LOOP for (int y = 0; y < RING_LINES; y++) {                                     \
            __local vec *line = RING_LINE(RING_OF(vector), y);                                \
            EACH(x, before) line[x] = 0;                                                      \
            PLAIN_LOOP for (int x = (before) + (length); x < RING_LENGTH; x++) line[x] = 0;   \
        }

#if !BACKWARD

#define FILTER(cell) LOAD(filters + ((long)(band.first + vector) * DEPTH + (cell)) * WIDTH)

/* `filters` is (vectors, DEPTH, WIDTH). Samples from `samples` on are staged as zeros. `moments` is null, or
 * receives the result's mean and sum of squared deviations for a batch normalisation, as (parts, 2,
 * CHANNELS). */
#define depthwise_lines_PARAMETERS                                                           \
    PARAMETERS, READ filters, READ bias, WRITTEN result, WRITTEN moments, const int samples, \
    __local vec *restrict rings
#define depthwise_lines_ARGUMENTS ARGUMENTS, filters, bias, result, moments, samples, rings
HOT_KERNEL(depthwise_lines) {
    const int lines = BATCH * OUT_HEIGHT, parts = CEIL_DIV(lines, PART_LINES);
    int is_first = 1;
    CLEAR_PADDING(LEFT, LENGTH)
    FOR_SHARE(item, BANDS * parts, worker, workers) {
        const Band band = band_of(item / parts, BANDS, CHANNELS);
        const int part = item % parts, first_line = part * PART_LINES;
        for (int line = first_line; line < MIN(first_line + PART_LINES, lines); line++, is_first = 0) {
            const int n = line / OUT_HEIGHT, out_y = line % OUT_HEIGHT, top = out_y * SLIDE_Y - TOP;
            const int first_y = MAX(top, 0), end_y = MIN(top + KY, HEIGHT);
            /* The lines before `fresh_y` are still in the ring from the previous output line. */
            const int fresh_y = is_first || !out_y ? first_y : MAX(top + KY - SLIDE_Y, 0);
            for (int vector = 0; vector < band.count; vector++) {
                const int channel = VECTOR_START(band.first + vector, CHANNELS);
                EACH_TO_STAGE(each) for (int y = fresh_y; y < end_y; y++) {
                    const int channel = VECTOR_START(band.first + each, CHANNELS);
                    __local vec *to = RING_LINE(RING_OF(each), y) + LEFT;
                    size_t position = (size_t)(n * HEIGHT + y) * LENGTH * CHANNELS + channel;
                    size_t upcoming = AHEAD(n * HEIGHT + y + SLIDE_Y, LENGTH);
                    for (int x = 0; x < LENGTH; x++, position += CHANNELS, upcoming += AHEAD_STEP) {
                        FETCH_STAGE;
                        STAGE
                        to[x] = n < samples ? staged : (vec)0;
                    }
                }
                __global dtype *column = result + line * OUT_LENGTH * CHANNELS + channel;
                const vec start = bias ? LOAD(bias + channel) : (vec)0;
                for (int first = 0; first < OUT_LENGTH; first += RUN) {
                    EACH(i, RUN) PREFETCH(result + AHEAD(line + 1, OUT_LENGTH) + (first + i) * AHEAD_STEP);
                    vec sums[RUN];
                    EACH(i, RUN) sums[i] = start;
                    PLAIN_LOOP for (int y = first_y; y < end_y; y++) EACH_MEMBER(member) {
                        __local const vec *from = RING_LINE(GROUP_RING, y) + first * SLIDE_X;
                        EACH(x, (RUN - 1) * SLIDE_X + KX) EACH(kx, KX) {
                            const int i = (x - kx) / SLIDE_X;
                            if (x >= kx && (x - kx) % SLIDE_X == 0 && i < RUN)
                                sums[i] += MEMBER(from + x, member) * FILTER(CELL(y - top, kx, member));
                        }
                    }
                    EACH(i, RUN) if (first + i < OUT_LENGTH)
                        STORE(column + (first + i) * CHANNELS, activate(sums[i]));
                }
                if (moments && n < samples) {
                    __local vec *kept = SUMS_IN(RING_OF(vector));
                    Moments found = {0, 0};
                    if (line > first_line) found.mean = kept[0], found.squares = kept[1];
                    const int before = (line - first_line) * OUT_LENGTH;
                    found = with_rows(found, before, column, OUT_LENGTH, CHANNELS, 0);
                    STORE(moments + 2 * part * CHANNELS + channel, kept[0] = found.mean);
                    STORE(moments + (2 * part + 1) * CHANNELS + channel, kept[1] = found.squares);
                }
            }
        }
    }
}

#else

/* There is a running sum for each cell, one for the bias, and one for each of at most two FACTORS. The weights
 * follow. Going backward, a lane is an input channel, and a member is one of its group's filters. */
#define BIAS_SUM DEPTH
#define FACTOR_SUMS (DEPTH + 1)
#define SUMS (DEPTH + 3)
#define EACH_WEIGHT(cell, lane) PLAIN_LOOP for (uint cell = 0; cell < DEPTH; cell++) EACH(lane, WIDTH)

/* Returns where a weight lies in the layer's (filters, DEPTH). `channel` is the first of its vector. */
INLINE long weight_index(const int channel, const uint cell, const int lane) {
    const int in_group = SPAN == 1 ? 0 : channel % GROUP, member = cell % GROUP;
    const long filter = channel - in_group + member;
    return filter * DEPTH + (cell - member) + in_group + (lane / GROUP * GROUP * DEPTH + lane % GROUP);
}

/* Loops over each cell `x` of a ring's line, with each pixel `i` of a run that meets it at the tap `kx`. */
#define REACH(i, kx) ((i) + LEFT - (kx) + PADDING * SLIDE_X)
#define EACH_PAIRING(x, i, kx) \
    EACH(x, REACH(RUN - 1, 0) / SLIDE_X + 1) EACH(kx, KX) EACH(i, RUN) if (REACH(i, kx) == x * SLIDE_X)

/* `result` is the input's gradient. `filter_sums` is (parts, CHANNELS, DEPTH), and `bias_sums` (parts,
 * CHANNELS). `factor_sums` is (parts, FACTORS, CHANNELS), with the sums of `result` times each factor, for
 * the gradient unit of the layer before. With factors, `result` is stored times the first. Any of the four
 * may be null. One pass serves the input's and the filters' gradient, since both pair an input pixel with the
 * same deltas. */
#define depthwise_lines_back_PARAMETERS                                                                    \
    PARAMETERS, READ filters, WRITTEN result, WRITTEN filter_sums, WRITTEN bias_sums, WRITTEN factor_sums, \
    const int samples, __local vec *restrict rings
#define depthwise_lines_back_ARGUMENTS \
    ARGUMENTS, filters, result, filter_sums, bias_sums, factor_sums, samples, rings
HOT_KERNEL(depthwise_lines_back) {
    const int lines = BATCH * HEIGHT, parts = CEIL_DIV(lines, PART_LINES);
    int is_first = 1;
    CLEAR_PADDING(PADDING, OUT_LENGTH)
    FOR_SHARE(item, BANDS * parts, worker, workers) {
        const Band band = band_of(item / parts, BANDS, CHANNELS);
        const int part = item % parts, first_line = part * PART_LINES;
        for (int vector = 0; vector < band.count; vector++) {
            const int channel = VECTOR_START(band.first + vector, CHANNELS);
            __local vec *totals = SUMS_IN(RING_OF(vector));
            PLAIN_LOOP for (int sum = 0; sum < SUMS; sum++) totals[sum] = 0;
            /* A band's later parts find its weights in place. */
            if (result && (is_first || !part)) EACH_WEIGHT(cell, lane)
                LANE_OF(totals + SUMS + cell, lane) = filters[weight_index(channel, cell, lane)];
        }
        for (int line = first_line; line < MIN(first_line + PART_LINES, lines); line++, is_first = 0) {
            const int n = line / HEIGHT, y = line % HEIGHT, is_spare = n >= samples;
            const int first_y = MAX(y + TOP - KY + SLIDE_Y, 0) / SLIDE_Y;
            const int end_y = is_spare ? 0 : MIN((y + TOP) / SLIDE_Y + 1, OUT_HEIGHT);
            const int fresh_y = is_first || !y ? first_y : CEIL_DIV(y + TOP, SLIDE_Y);
            for (int vector = 0; vector < band.count; vector++) {
                const int channel = VECTOR_START(band.first + vector, CHANNELS);
                __local vec *totals = SUMS_IN(RING_OF(vector));
                EACH_TO_STAGE(each) for (int out_y = fresh_y; out_y < end_y; out_y++) {
                    const int channel = VECTOR_START(band.first + each, CHANNELS);
                    __local vec *to = RING_LINE(RING_OF(each), out_y) + PADDING;
                    size_t position = (size_t)(n * OUT_HEIGHT + out_y) * OUT_LENGTH * CHANNELS + channel;
                    size_t upcoming = AHEAD(n * OUT_HEIGHT + out_y + 1, OUT_LENGTH);
                    vec sum = 0;
                    for (int x = 0; x < OUT_LENGTH; x++, position += CHANNELS, upcoming += AHEAD_STEP) {
                        FETCH_STAGE;
                        STAGE
                        sum += to[x] = staged;
                    }
                    /* Two parts may stage this line. Only the one where its window begins counts it. */
                    if (y == MAX(out_y * SLIDE_Y - TOP, 0)) SUMS_IN(RING_OF(each))[BIAS_SUM] += sum;
                }
                for (int first = 0; first < LENGTH; first += RUN) {
                    const size_t ahead = AHEAD(line + 1, LENGTH) + first * AHEAD_STEP;
                    const size_t start = (size_t)(line * LENGTH + first) * CHANNELS + channel;
                    vec images[RUN], factors[RUN][2];
                    EACH(i, RUN) {
                        images[i] = factors[i][0] = factors[i][1] = 0;
                        if ((filter_sums || factor_sums) && first + i < LENGTH && !is_spare) {
                            const size_t position = start + i * CHANNELS, upcoming = ahead + i * AHEAD_STEP;
                            FETCH_IMAGE;
                            IMAGE
                        }
                    }
                    if (result) EACH(i, RUN) PREFETCH(result + ahead + i * AHEAD_STEP);
                    if (filter_sums) PLAIN_LOOP for (int out_y = first_y; out_y < end_y; out_y++) EACH_MEMBER(member) {
                        __local const vec *from = RING_LINE(GROUP_RING, out_y) + first / SLIDE_X;
                        vec sums[KX] = {0};
                        EACH_PAIRING(x, i, kx) sums[kx] += MEMBER(from + x, member) * images[i];
                        EACH(kx, KX) totals[CELL(y + TOP - out_y * SLIDE_Y, kx, member)] += sums[kx];
                    }
                    if (!result) continue;
                    vec sums[RUN] = {0};
                    PLAIN_LOOP for (int out_y = first_y; out_y < end_y; out_y++) EACH_MEMBER(member) {
                        __local const vec *from = RING_LINE(GROUP_RING, out_y) + first / SLIDE_X;
                        const int ky = y + TOP - out_y * SLIDE_Y;
                        EACH_PAIRING(x, i, kx)
                            sums[i] += MEMBER(from + x, member) * totals[SUMS + CELL(ky, kx, member)];
                    }
                    EACH(i, RUN) if (first + i < LENGTH)
                        STORE(result + start + i * CHANNELS, FACTORS ? sums[i] * factors[i][0] : sums[i]);
                    EACH(k, FACTORS) {
                        vec sum = 0;
                        EACH(i, RUN) sum += sums[i] * factors[i][k];
                        totals[FACTOR_SUMS + k] += sum;
                    }
                }
            }
        }
        for (int vector = 0; vector < band.count; vector++) {
            const int channel = VECTOR_START(band.first + vector, CHANNELS);
            __local const vec *totals = SUMS_IN(RING_OF(vector));
            if (filter_sums) EACH_WEIGHT(cell, lane)
                filter_sums[part * CHANNELS * DEPTH + weight_index(channel, cell, lane)] =
                    LANE_OF(totals + cell, lane);
            if (bias_sums) STORE(bias_sums + part * CHANNELS + channel, totals[BIAS_SUM]);
            if (factor_sums) EACH(k, FACTORS)
                STORE(factor_sums + (FACTORS * part + k) * CHANNELS + channel, totals[FACTOR_SUMS + k]);
        }
    }
}

#endif
