/* Prefetching for product_cpu.cl. `Wishes` is a queue of the stretches of memory that it will need soon,
 * and its inner loop prefetches a little of that queue at a time.
 *
 * A core waits for only a dozen cache lines at once, so a burst of requests stalls it as loads would.
 * Spread evenly through the inner loop, they arrive while it multiplies.
 */
#include "cpu_only.cl"
#include "product_packing.cl"

#define LINE_BYTES 64
#define MOST_WISHES 768
/* An A with adjacent rows is fetched in the order of memory up to this size, and else band by band. */
#define IS_A_SMALL ((long)(job->end_row - job->first_row) * DEPTH * sizeof_dtype <= 128 * 1024)

typedef struct {
    size_t start, end;
} Stretch;

typedef struct {
    Stretch *next, *last, current;
    long bytes, bytes_each;
} Wishes;

INLINE void fetch_some(Wishes *wishes) {
    Stretch *now = &wishes->current;
    PLAIN_LOOP for (long rest = wishes->bytes_each;; *now = *wishes->next++) {
        const size_t end = MIN(now->start + rest, now->end);
        rest -= end - now->start;
        PLAIN_LOOP for (; now->start < end; now->start += LINE_BYTES) PREFETCH(now->start);
        if (!rest || wishes->next == wishes->last) break;
    }
}

INLINE void wish_for_bytes(Wishes *wishes, const size_t address, const size_t bytes) {
    if (wishes->last - wishes->next == MOST_WISHES) return;
    const Stretch stretch = {address & -LINE_BYTES, (address + bytes + LINE_BYTES - 1) & -LINE_BYTES};
    *wishes->last++ = stretch;
    wishes->bytes += stretch.end - stretch.start;
}

APART void wish_for_places(Wishes *wishes, const size_t address, const long size, __global const int *offsets,
                           const int count, const long length) {
    if (count <= 0) return;
    Wishes own = *wishes;
    const long first = offsets[0], reach = offsets[2 * count - 2] - first;
    if (reach >= 0 && reach <= count * (length + CACHE_LINE))
        wish_for_bytes(&own, address + first * size, (reach + length) * size);
    else
        PLAIN_LOOP for (long i = 0; i < count; i++)
            wish_for_bytes(&own, address + offsets[2 * i] * size, length * size);
    *wishes = own;
}

/* WISH_FOR queues `length` values from `start` on. WISH_FOR_EACH does so at `count` offsets from `start`,
 * which are one `field` of the entries of `table`. */
#define WISH_FOR(start, length) wish_for_bytes(wishes, (size_t)(start), (length) * sizeof *(start))
#define WISH_FOR_EACH(start, table, field, count, length)                                            \
    wish_for_places(wishes, (size_t)(start), sizeof *(start), (__global const int *)(table) + field, \
                    count, length)

/* Queues what the band that starts at `row` reads of A, and its part of C. */
APART void wish_for_band(Wishes *wishes, JOB, const int row) {
    __global const operand *a = p->a + job->a_base;
    const int count = MIN(BAND, job->end_row - row);
    if (!p->a_run && !IS_A_SMALL) WISH_FOR_EACH(a + p->rows[row].x, OWN_STEPS, 0, DEPTH, count);
    PLAIN_LOOP for (int index = job->first_run; p->a_run >= CACHE_LINE && index < job->end_run; index++) {
        const Run run = p->runs[index];
        PLAIN_LOOP for (int k = run.step, length; k < run.step + run.count; k += length) {
            length = MIN(run.step + run.count - k, p->a_run - k % p->a_run);
            WISH_FOR_EACH(a + p->steps[k].x, p->rows + row, 0, count, length);
        }
    }
    const int first = p->edges[job->first_panel], columns = p->edges[job->end_panel] - first;
    WISH_FOR_EACH(p->c + job->c_base + first, p->rows + row, 1, count, columns);
    if (p->addend && job->starts)
        WISH_FOR_EACH(p->addend + job->c_base + first, p->rows + row, 1, count, columns);
}

/* Queues the parts `share` to `end`, out of `shares`, of the job's tile. It does the same for a small A,
 * unless the job before has that A too. */
APART void wish_for_tile(Wishes *wishes, JOB, const long share, const long end, const long shares) {
    const int first = p->edges[job->first_panel], columns = p->edges[job->end_panel] - first;
    const int step = DEPTH * share / shares, steps = DEPTH * end / shares - step;
    __global const operand *b = p->b + job->b_base + (long)first * p->column_stride;
    if (!p->a_run && IS_A_SMALL && (job[-1].first_step != job->first_step || job[-1].a_base != job->a_base))
        WISH_FOR_EACH(p->a + job->a_base + p->rows[job->first_row].x, OWN_STEPS + step, 0, steps,
                      job->end_row - job->first_row);
    if (!p->packs_b)
        WISH_FOR(p->room + job->tile_at + step * columns, steps * columns);
    else if (p->column_stride == 1)
        WISH_FOR_EACH(b, OWN_STEPS + step, 1, steps, columns);
    else
        PLAIN_LOOP for (long i = columns * share / shares; i < columns * end / shares; i++)
            WISH_FOR(b + OWN_STEPS[0].y + i * p->column_stride, DEPTH);
}
