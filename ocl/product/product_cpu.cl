/* The matrix product C = A B on a CPU. product_job.cl has its formula.
 *
 * Layout: a tile of B is packed into the workspace as panels, each as wide as a register block; see
 * product_packing.cl. A is read in place, unless its steps lie too far apart.
 * Split: each core has one work-item, which runs one list of jobs. A job multiplies a tile of B by any number
 * of rows of A, in bands of BAND rows.
 * Speed: the tile stays in the cache. While a band is multiplied, the next band's A and C and a share of the
 * next tile are prefetched (product_fetching.cl). The inner loops are in product_floats.cl, or with IN_PAIRS
 * in product_pairs.cl.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "product_floats.cl"
#if IN_PAIRS
#include "product_pairs.cl"
#endif

/* `has_floats` says whether a narrowed tile has been packed in float32 too. */
APART void run_job(JOB, const bool is_last, bool *has_floats) {
    if (!job->blocks_before) { /* The first job of a tile packs it. */
        *has_floats = false;
#if IN_PAIRS
        if (p->packs_b) narrow_tile(p, job);
#else
        if (p->packs_b) pack_tile(p, job);
#endif
    }
    NO_UNROLL for (int row = job->first_row, done = job->blocks_before; row < job->end_row; row += BAND) {
        const int end = MIN(row + BAND, job->end_row), blocks = CEIL_DIV(end - row, ROWS);
        Range ranges[MOST_RANGES];
        PrefetchQueue queue = {ranges, ranges, {0, 0}, 0, 0};
        if (end < job->end_row)
            queue_band(&queue, p, job, end);
        else if (!is_last)
            queue_band(&queue, p, job + 1, job[1].first_row);
        if (job->next_tile) queue_tile(&queue, p, job + job->next_tile, done, done + blocks, job->blocks);
        done += blocks;
        /* The queued bytes are spread evenly over the band's calls of prefetch_some. */
        const int calls = blocks * (job->end_panel - job->first_panel) *
            MAX(1, (DEPTH + PREFETCH_STEPS - 4) / PREFETCH_STEPS);
        queue.bytes_each = CEIL_DIV((int)(queue.bytes / LINE_BYTES), calls) * (long)LINE_BYTES;

#if IN_PAIRS
        multiply_band_in_pairs(p, job, row, end, &queue, has_floats);
#else
        multiply_band(p, job, row, end, &queue);
#endif
    }
}

__kernel void product_cpu(PRODUCT_PARAMETERS, __global const Run *runs, __global const int *edges,
                          __global dtype *workspace, __global dtype *strips, const int column_stride,
                          const int adjacent_steps, const int packed_rows, const int packs_b) {
    const Product p = {a, b, bias, addend, c, workspace, strips, rows, steps, runs, edges,
                       column_stride, adjacent_steps, packed_rows, packs_b};
    const int end = job_edges[get_global_id(0) + 1];
    bool has_floats = false;
    for (int job = job_edges[get_global_id(0)]; job < end; job++)
        run_job(&p, jobs + job, job + 1 == end, &has_floats);
}
