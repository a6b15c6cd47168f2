/* Takes an LSTM or a GRU through all steps in one direction, or back again, in one launch.
 *
 * Layout: `gates` and the deltas are (BATCH, STEPS, GATES, UNITS). `memory` and `earlier` are (BATCH, STEPS,
 * UNITS); `Trace` in znicz/compute/recurrence.py says what they hold. The layer's output and initial states
 * have rows of `stride` values, of which this direction has those from `offset` on.
 * Split: samples do not depend on each other, so a group takes SHARE of them, and never waits for another
 * group. At each step it computes one matrix product for all those samples, and then their cells.
 * Speed: the products with the input, and those for the weights' gradients, are done for all steps at once,
 * by other launches. The rest uses only the weights and the `scratch` memory, which stay in the cache.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "recurrent_cells.cl"
#include "recurrent_product.cl"

#if GPU_PROFILE
#define SYNC_GROUP barrier(CLK_GLOBAL_MEM_FENCE)
#define WALKING_KERNEL(name) __kernel void name(name##_PARAMETERS SIZES)
#define FOR_SHARES(share) const int share = get_group_id(0);
#else
#define SYNC_GROUP
#define WALKING_KERNEL HOT_KERNEL
#define FOR_SHARES(share) FOR_SHARE(share, CEIL_DIV(BATCH, SHARE), worker, workers)
#endif

enum { ALL_STEPS, LAST_HIDDEN, LAST_CELL };

#define READ __global const dtype *
#define WRITTEN __global dtype *
/* Rows from `samples` on are spare, and have no steps. Without `lengths`, the `counts` are the lengths. */
#define WALK_PARAMETERS                                                                        \
    const int samples, READ counts, __global const int *lengths, READ packed, WRITTEN scratch, \
    const int scratch_size, const int returns, const int reverses, const int stride, const int offset
#define WALK samples, counts, lengths, packed, scratch, scratch_size, returns, reverses, stride, offset

#define LENGTH(row) length_of(first + (row), samples, counts, lengths, STEPS)
INLINE int length_of(const int sample, const int samples, READ counts, __global const int *lengths,
                     const int steps) {
    if (sample >= samples || !counts) return sample < samples ? steps : 0;
    if (lengths) return lengths[(int)counts[sample]];
    return counts[sample] > 0 ? (int)MIN(counts[sample], (dtype)steps) : 0;
}

/* A group's scratch memory holds the result of its product, SLOTS slots for each vector of units, and the
 * left operand. The last vector may overlap the one before, so whatever is updated in place lies in the
 * slots. */
#define OPEN_SHARE(columns)                                                                              \
    const int first = share * SHARE, rows = MIN(SHARE, BATCH - first);                                   \
    const int panels = CEIL_DIV(columns, PANEL), padded_rows = CEIL_DIV(SHARE, ROWS) * ROWS;             \
    __global dtype *sums = scratch + share * scratch_size, *slots = sums + padded_rows * panels * PANEL; \
    __global dtype *left = slots + SHARE * SLOTS * VECTORS(UNITS) * WIDTH;                               \
    int longest = 0;                                                                                     \
    for (int row = 0; row < rows; row++) longest = MAX(longest, LENGTH(row))
#define SUMS(row) (sums + (row) * panels * PANEL)
#define SLOT(number) (slots + ((row * SLOTS + (number)) * VECTORS(UNITS) + index) * WIDTH)
#define FOR_UNITS                             \
    FOR_IN_GROUP(index, VECTORS(UNITS))       \
        for (int at = VECTOR_START(index, UNITS); at >= 0; at = -1)
/* Returns how many rows the product still needs after `count` steps: all up to the last longer sample. */
INLINE int rows_beyond(const int count, int rows, const int first, const int samples, READ counts,
                       __global const int *lengths, const int steps) {
    while (rows && length_of(first + rows - 1, samples, counts, lengths, steps) <= count) rows--;
    return rows;
}
#define ACTIVE_ROWS(turn) rows_beyond(turn, rows, first, samples, counts, lengths, STEPS)
/* A `turn` counts the steps that have been taken. This is the row of a sample's step in the per-step
 * arrays. */
#define ROW_AT(step) ((long)(first + row) * STEPS + (step))
/* This is the position to prefetch, two rows ahead. A whole step ahead is too early, because rows often lie a
 * power of two apart and then evict each other from the cache. */
#define AHEAD(direction) (step_row + 2 * STEPS + (row + 2 < rows ? 0 : (direction) - (long)rows * STEPS))
#define IN_LAYER(array, step_row) ((array) + (long)(step_row) * stride + offset + at)
#define GATE(array, step_row, g) ((array) + ((step_row) * GATES + (g)) * UNITS + at)
#define UNIT(array, step_row) ((array) + (step_row) * UNITS + at)

#if !BACKWARD

enum { HIDDEN, CELL, SLOTS };

/* On entry, `gates` holds the input's part of the gates. If `memory` is null, nothing is saved. */
#define walk_forward_PARAMETERS                                                                    \
    WRITTEN gates, WRITTEN memory, WRITTEN earlier, READ bias, READ first_hidden, READ first_cell, \
    WRITTEN output, WALK_PARAMETERS
#define walk_forward_ARGUMENTS gates, memory, earlier, bias, first_hidden, first_cell, output, WALK
WALKING_KERNEL(walk_forward) {
    FOR_SHARES(share) {
        OPEN_SHARE(GATES * UNITS);
        for (int row = 0; row < padded_rows; row++) FOR_UNITS {
            const bool starts = row < rows && first + row < samples;
            const vec hidden = first_hidden && starts ? LOAD(IN_LAYER(first_hidden, first + row)) : (vec)0;
            STORE(UNIT(left, row), hidden);
            if (row >= rows) continue;
            STORE(SLOT(HIDDEN), hidden);
            STORE(SLOT(CELL), first_cell && starts ? LOAD(IN_LAYER(first_cell, first + row)) : (vec)0);
            for (int step = LENGTH(row); step < STEPS; step++) {
                if (returns == ALL_STEPS) STORE(IN_LAYER(output, ROW_AT(step)), (vec)0);
                if (memory) STORE(UNIT(earlier, ROW_AT(step)), (vec)0);
            }
        }
        for (int turn = 0; turn < longest; turn++) {
            SYNC_GROUP;
            multiply(left, ACTIVE_ROWS(turn), UNITS, packed, panels, sums);
            SYNC_GROUP;
            for (int row = 0; row < rows; row++) {
                const int length = LENGTH(row), at = UNITS - WIDTH;
                if (turn >= length) continue;
                const long step_row = ROW_AT(reverses ? length - 1 - turn : turn),
                    next = AHEAD(reverses ? -1 : 1);
                Gates last; /* The last vector is read first, because the one before overwrites a part of it. */
                if (UNITS % WIDTH) EACH_GATE(g) last.of[g] = LOAD(GATE(gates, step_row, g));
                FOR_UNITS {
                    Gates own_gates, recurrent;
                    EACH_GATE(g) {
                        own_gates.of[g] = at % WIDTH ? last.of[g] : LOAD(GATE(gates, step_row, g));
                        recurrent.of[g] = LOAD(GATE(SUMS(row), 0, g));
                        if (bias) recurrent.of[g] += LOAD(GATE(bias, 0, g));
                        PREFETCH(GATE(gates, next, g));
                    }
                    const vec before = LOAD(SLOT(HIDDEN));
                    State state = {before, LOAD(SLOT(CELL))};
                    const vec saved = cell_forward(&own_gates, &recurrent, &state);
                    STORE(UNIT(left, row), state.hidden), STORE(SLOT(HIDDEN), state.hidden);
                    STORE(SLOT(CELL), state.cell);
                    if (returns == ALL_STEPS)
                        STORE(IN_LAYER(output, step_row), state.hidden), PREFETCH(IN_LAYER(output, next));
                    if (!memory) continue;
                    EACH_GATE(g) STORE(GATE(gates, step_row, g), own_gates.of[g]);
                    STORE(UNIT(memory, step_row), saved), PREFETCH(UNIT(memory, next));
                    STORE(UNIT(earlier, step_row), before), PREFETCH(UNIT(earlier, next));
                }
            }
        }
        for (int row = 0; row < rows && returns != ALL_STEPS; row++)
            FOR_UNITS STORE(IN_LAYER(output, first + row), LOAD(SLOT(returns == LAST_CELL ? CELL : HIDDEN)));
    }
}

#else

enum { HIDDEN, CELL, TOTALS, LAST_TOTAL = TOTALS + GATES, SLOTS };

/* Gradients shrink from step to step. Tiny ones become 0, since subnormals slow some CPUs down a
 * hundredfold. */
#if sizeof_dtype == 8
#define TINY 1e-290
#else
#define TINY 1e-30f
#endif
INLINE vec flush_tiny(const vec x) { return vec_abs(x) < TINY ? (vec)0 : x; }

/* An LSTM's recurrent deltas are its `deltas`. `totals` gets each sample's sums of both kinds, for the
 * biases, as (BATCH, GATES, UNITS) each. The gradients of the first state and of the counts may be null. */
#define walk_backward_PARAMETERS                                                                        \
    READ gates, READ memory, READ earlier, READ err_output, WRITTEN deltas, WRITTEN recurrent_deltas,   \
    WRITTEN totals, WRITTEN recurrent_totals, WRITTEN err_hidden, WRITTEN err_cell, WRITTEN err_counts, \
    WALK_PARAMETERS
#define walk_backward_ARGUMENTS                                                                         \
    gates, memory, earlier, err_output, deltas, recurrent_deltas, totals, recurrent_totals, err_hidden, \
    err_cell, err_counts, WALK
WALKING_KERNEL(walk_backward) {
    FOR_SHARES(share) {
        OPEN_SHARE(UNITS);
        for (int row = 0; row < padded_rows; row++) FOR_UNITS {
            EACH_GATE(g) STORE(GATE(left, row, g), (vec)0);
            STORE(SUMS(row) + at, (vec)0);
            if (row >= rows) continue;
            for (int slot = 0; slot < SLOTS; slot++) STORE(SLOT(slot), (vec)0);
            if (returns != ALL_STEPS && first + row < samples)
                STORE(SLOT(returns == LAST_CELL ? CELL : HIDDEN), LOAD(IN_LAYER(err_output, first + row)));
            for (int step = LENGTH(row); step < STEPS; step++) EACH_GATE(g) {
                STORE(GATE(deltas, ROW_AT(step), g), (vec)0);
                if (GATES == 3) STORE(GATE(recurrent_deltas, ROW_AT(step), g), (vec)0);
            }
        }
        for (int turn = longest - 1; turn >= 0; turn--) {
            for (int row = 0; row < rows; row++) {
                const int length = LENGTH(row);
                if (turn >= length) continue;
                const long step_row = ROW_AT(reverses ? length - 1 - turn : turn),
                    next = AHEAD(reverses ? 1 : -1);
                FOR_UNITS {
                    State errors = {LOAD(SLOT(HIDDEN)) + LOAD(SUMS(row) + at), LOAD(SLOT(CELL))};
                    if (returns == ALL_STEPS)
                        errors.hidden += LOAD(IN_LAYER(err_output, step_row)),
                            PREFETCH(IN_LAYER(err_output, next));
                    errors.hidden = flush_tiny(errors.hidden), errors.cell = flush_tiny(errors.cell);
                    Gates own_gates, recurrent;
                    EACH_GATE(g) own_gates.of[g] = LOAD(GATE(gates, step_row, g)),
                        PREFETCH(GATE(gates, next, g));
                    PREFETCH(UNIT(memory, next));
                    if (GATES == 3) PREFETCH(UNIT(earlier, next));
                    cell_backward(&own_gates, &recurrent, &errors, LOAD(UNIT(memory, step_row)),
                                  LOAD(UNIT(earlier, step_row)));
                    STORE(SLOT(HIDDEN), errors.hidden), STORE(SLOT(CELL), errors.cell);
                    EACH_GATE(g) {
                        STORE(GATE(left, row, g), recurrent.of[g]);
                        STORE(GATE(deltas, step_row, g), own_gates.of[g]), PREFETCH(GATE(deltas, next, g));
                        STORE(SLOT(TOTALS + g), LOAD(SLOT(TOTALS + g)) + own_gates.of[g]);
                        if (GATES == 4) continue;
                        STORE(GATE(recurrent_deltas, step_row, g), recurrent.of[g]);
                        PREFETCH(GATE(recurrent_deltas, next, g));
                    }
                    STORE(SLOT(LAST_TOTAL), LOAD(SLOT(LAST_TOTAL)) + recurrent.of[GATES - 1]);
                }
            }
            SYNC_GROUP;
            multiply(left, ACTIVE_ROWS(turn), GATES * UNITS, packed, panels, sums);
            SYNC_GROUP;
        }
        for (int row = 0; row < rows; row++) FOR_UNITS {
            EACH_GATE(g) { /* The deltas and the recurrent deltas can differ only in the last gate. */
                STORE(GATE(totals, first + row, g), LOAD(SLOT(TOTALS + g)));
                const int slot = g < GATES - 1 ? TOTALS + g : LAST_TOTAL;
                STORE(GATE(recurrent_totals, first + row, g), LOAD(SLOT(slot)));
            }
            if (err_hidden) STORE(IN_LAYER(err_hidden, first + row),
                                  LOAD(SLOT(HIDDEN)) + LOAD(SUMS(row) + at));
            if (err_cell) STORE(IN_LAYER(err_cell, first + row), LOAD(SLOT(CELL)));
            if (err_counts && !index) err_counts[first + row] = 0;
        }
    }
}

#endif
