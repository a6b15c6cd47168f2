/* An elementwise formula, and its sum over the axes along which one of its operands is broadcast.
 *
 * znicz/compute/formula/kernels.py defines these macros:
 * - PARAMETERS and ARGUMENTS list the operands and results.
 * - INDICES splits the counters of the loops into an index for each axis but the last.
 * - COMPUTE loads the operands at those indices and at the index `at` of the last axis, and gives each result
 *   to YIELD.
 *
 * There are three forms. With CHANNEL_SUMS, the kernel stores the formula and also computes that many sums
 * over each channel, for a fused neighbour. With SUMS, it only sums the formula. Otherwise it only stores it.
 *
 * Layout: axes that all operands treat alike are merged. The last one has LENGTH values.
 * Split: it differs between the forms, and the comment above each kernel gives it.
 * Speed: one pass over memory, with all terms in vector registers.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"
#include "vector_math.cl"

/* FETCH prefetches, since a core cannot run far enough ahead of a long formula to hide the wait for memory. */
#define AHEAD (32 * CACHE_LINE)
#define FETCH(p) (PREFETCH((p) + AHEAD), LOAD(p))

#if CHANNEL_SUMS

/* The first result is stored. The others are added up for each index of the last axis, which holds whole
 * vectors, over parts of the rows: `result1` is (parts, CHANNEL_SUMS, LENGTH). An item is a part. */
#define YIELD(result, value) YIELD_##result(value)
#define YIELD_result0(value) PREFETCH(result0 + place + AHEAD), STORE(result0 + place, value)
#define YIELD_result1(value) STORE(sums + at, LOAD(sums + at) + value)
#define YIELD_result2(value) STORE(sums + LENGTH + at, LOAD(sums + LENGTH + at) + value)

#define map_and_sum_PARAMETERS PARAMETERS, const int valid
#define map_and_sum_ARGUMENTS ARGUMENTS, valid
HOT_KERNEL(map_and_sum) {
    FOR_SHARE(part, CEIL_DIV(ROWS, PART_ROWS), worker, workers) {
        __global dtype *sums = result1 + part * CHANNEL_SUMS * LENGTH;
        for (int at = 0; at < CHANNEL_SUMS * LENGTH; at += WIDTH) STORE(sums + at, (vec)0);
        for (int row = part * PART_ROWS; row < MIN(ROWS, (part + 1) * PART_ROWS); row++) {
            INDICES
            for (int at = 0, place = row * LENGTH; at < LENGTH; at += WIDTH, place += WIDTH) {
                if (place < valid) {
                    COMPUTE
                } else {
                    STORE(result0 + place, (vec)0);
                }
            }
        }
    }
}

#elif !SUMS

/* The elements from `valid` on are in the unused rows of a short batch, and are cleared. */
#define YIELD(result, value)          \
    PREFETCH(result + place + AHEAD); \
    STORE(result + place, place + WIDTH <= valid ? value : TO_MASK(place + LANES < valid) ? value : (vec)0)

/* An item is a segment of a row. The last segment takes the rest of the row, with its final, overlapping vector. */
HOT map_share(const int worker, const int workers, PARAMETERS, const int valid SIZES) {
    FOR_SHARE(item, ROWS * SEGMENTS, worker, workers) {
        const int row = ROWS == 1 ? 0 : SEGMENTS == 1 ? item : item / SEGMENTS;
        const int segment = item - row * SEGMENTS;
        const int end = segment == SEGMENTS - 1 ? LENGTH : (segment + 1) * SEGMENT;
        INDICES
        for (int start = segment * SEGMENT; start < end; start += WIDTH) {
            const int at = MIN(start, LENGTH - WIDTH), place = row * LENGTH + at;
            COMPUTE
        }
    }
}

__kernel void map_formula(PARAMETERS, const int valid SIZES) {
    map_share(get_global_id(0), get_global_size(0), ARGUMENTS, valid PASS_SIZES);
}

#else

#define YIELD(result, value) sum += value

/* `row` runs over the axes that are summed, and `line` over those that stay. `result0` is (PARTS, LINES, LENGTH).
 * An item is one vector of a line over one part of the rows, so every sum has a fixed order. */
HOT sum_share(const int worker, const int workers, PARAMETERS, const int valid_rows SIZES) {
    const int vectors = LENGTH / WIDTH;
    FOR_SHARE(item, PARTS * LINES * vectors, worker, workers) {
        const int line = item / vectors % LINES, part = item / vectors / LINES;
        FOR_OWN_VECTORS(at, item % vectors, LENGTH) {
            vec sum = 0;
            for (int row = part * PART_ROWS; row < MIN(valid_rows, (part + 1) * PART_ROWS); row++) {
                INDICES
                COMPUTE
            }
            STORE(result0 + (part * LINES + line) * LENGTH + at, sum);
        }
    }
}

__kernel void sum_formula(PARAMETERS, const int valid_rows SIZES) {
    sum_share(get_global_id(0), get_global_size(0), ARGUMENTS, valid_rows PASS_SIZES);
}

/* RUN is LENGTH where the last axis is summed too, and else 1. */
__kernel void finish_sum(__global const dtype *parts, __global dtype *total, const int valid SIZES) {
    SCRATCH(dtype, scratch);
    FOR_TEAM_ITEM(i, LINES * LENGTH / RUN) {
        dtype sum = 0;
        FOR_IN_TEAM(part, PARTS) {
            dtype of_part = 0;
            for (int k = 0; k < RUN; k++) of_part += parts[part * LINES * LENGTH + i * RUN + k];
            sum += of_part;
        }
        ACROSS_TEAM(scratch, sum, PLUS);
        if (leads_team) total[i] = i < valid ? sum : 0;
    }
}

#endif
