/* Prefetching for product_cpu.cl. A `PrefetchQueue` holds the ranges of memory that the product will need
 * soon, and the product's inner loop prefetches a little of that queue at a time.
 *
 * A core can wait for only about a dozen cache lines at once, so a burst of prefetches stalls it just as
 * loads would. Spread evenly through the inner loop, the lines arrive while it multiplies.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "product_packing.cl"

#define LINE_BYTES 64
#define MOST_RANGES 768
/* An A with adjacent rows is fetched in the order of memory up to this size, and else band by band. */
#define IS_A_SMALL ((long)(job->end_row - job->first_row) * DEPTH * sizeof_dtype <= 128 * 1024)

typedef struct {
    size_t start, end;
} Range;

/* The ranges from `next` to before `last` are waiting. A call of prefetch_some takes `bytes_each` of all
 * `bytes`. */
typedef struct {
    Range *next, *last, current;
    long bytes, bytes_each;
} PrefetchQueue;

INLINE void prefetch_some(PrefetchQueue *queue) {
    Range *now = &queue->current;
    PLAIN_LOOP for (long rest = queue->bytes_each;; *now = *queue->next++) {
        const size_t end = MIN(now->start + rest, now->end);
        rest -= end - now->start;
        PLAIN_LOOP for (; now->start < end; now->start += LINE_BYTES) PREFETCH(now->start);
        if (!rest || queue->next == queue->last) break;
    }
}

INLINE void queue_bytes(PrefetchQueue *queue, const size_t address, const size_t bytes) {
    if (queue->last - queue->next == MOST_RANGES) return;
    const Range range = {address & -LINE_BYTES, (address + bytes + LINE_BYTES - 1) & -LINE_BYTES};
    *queue->last++ = range;
    queue->bytes += range.end - range.start;
}

/* Queues `length` values of `size` bytes at each of `count` offsets, which are every second int of `offsets`.
 * If they lie close together, they become a single range. */
APART void queue_offsets(PrefetchQueue *queue, const size_t address, const long size,
                         __global const int *offsets, const int count, const long length) {
    if (count <= 0) return;
    PrefetchQueue copy = *queue;
    const long first = offsets[0], reach = offsets[2 * count - 2] - first;
    if (reach >= 0 && reach <= count * (length + CACHE_LINE))
        queue_bytes(&copy, address + first * size, (reach + length) * size);
    else
        PLAIN_LOOP for (long i = 0; i < count; i++)
            queue_bytes(&copy, address + offsets[2 * i] * size, length * size);
    *queue = copy;
}

/* QUEUE queues `length` values from `start` on. QUEUE_EACH does so at `count` offsets from `start`,
 * which are one `field` of the entries of `table`. */
#define QUEUE(start, length) queue_bytes(queue, (size_t)(start), (length) * sizeof *(start))
#define QUEUE_EACH(start, table, field, count, length)                                            \
    queue_offsets(queue, (size_t)(start), sizeof *(start), (__global const int *)(table) + field, \
                    count, length)

/* Queues what the band that starts at `row` reads of A, and its part of C. */
APART void queue_band(PrefetchQueue *queue, JOB, const int row) {
    __global const operand *a = p->a + job->a_base;
    const int count = MIN(BAND, job->end_row - row);
    if (!p->adjacent_steps && !IS_A_SMALL) QUEUE_EACH(a + p->rows[row].x, JOB_STEPS, 0, DEPTH, count);
    PLAIN_LOOP for (int index = job->first_run;
                    p->adjacent_steps >= CACHE_LINE && index < job->end_run; index++) {
        const Run run = p->runs[index];
        PLAIN_LOOP for (int k = run.step, length; k < run.step + run.count; k += length) {
            length = MIN(run.step + run.count - k, p->adjacent_steps - k % p->adjacent_steps);
            QUEUE_EACH(a + p->steps[k].x, p->rows + row, 0, count, length);
        }
    }
    const int first = p->edges[job->first_panel], columns = p->edges[job->end_panel] - first;
    QUEUE_EACH(p->c + job->c_base + first, p->rows + row, 1, count, columns);
    if (p->addend && job->starts)
        QUEUE_EACH(p->addend + job->c_base + first, p->rows + row, 1, count, columns);
}

/* Queues the parts `share` to `end`, out of `shares`, of the job's tile. It does the same for a small A,
 * unless the job before has that A too. */
APART void queue_tile(PrefetchQueue *queue, JOB, const long share, const long end, const long shares) {
    const int first = p->edges[job->first_panel], columns = p->edges[job->end_panel] - first;
    const int step = DEPTH * share / shares, steps = DEPTH * end / shares - step;
    __global const operand *b = p->b + job->b_base + (long)first * p->column_stride;
    if (!p->adjacent_steps && IS_A_SMALL &&
        (job[-1].first_step != job->first_step || job[-1].a_base != job->a_base))
        QUEUE_EACH(p->a + job->a_base + p->rows[job->first_row].x, JOB_STEPS + step, 0, steps,
                      job->end_row - job->first_row);
    if (!p->packs_b && IN_PAIRS)
        QUEUE(p->strips + job->strips_offset + step * columns / 2, steps * columns / 2);
    else if (!p->packs_b)
        QUEUE(p->workspace + job->tile_offset + step * columns, steps * columns);
    else if (p->column_stride == 1)
        QUEUE_EACH(b, JOB_STEPS + step, 1, steps, columns);
    else
        PLAIN_LOOP for (long i = columns * share / shares; i < columns * end / shares; i++)
            QUEUE(b + JOB_STEPS[0].y + i * p->column_stride, DEPTH);
}
