/* Computes a layer's deltas, which are its `errors` (err_output) times the slope of its fused activation. It
 * also computes their column sums, which are the bias's gradient.
 *
 * Layout: `errors`, `outputs` and `deltas` are (rows, channels), and `sums` is (parts, channels). The rows
 * from `valid_rows` on are the spare rows of a short batch, and give zero. `deltas` is null if it would equal
 * `errors`, and `sums` is null if there is no bias.
 * Split: the rows are cut into parts of `part_rows`. An item is one vector of channels over one part. If
 * WIDTH does not divide the channels, the last item of a part takes the overlapping last vector too.
 * Speed: a single pass over memory serves both results. A part is small enough to stay in the cache, and is
 * prefetched while the one before it is summed.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "activation.cl"

__kernel void layer_deltas(__global const dtype *restrict errors, __global const dtype *restrict outputs,
                           __global dtype *restrict deltas, __global dtype *restrict sums,
                           const int valid_rows, const int rows, const int part_rows, const int channels) {
    const int vectors = channels / WIDTH;
    FOR_EACH(item, CEIL_DIV(rows, part_rows) * vectors) {
        const int part = item / vectors, end = MIN(rows, (part + 1) * part_rows);
        /* The items of a part together prefetch the next part, in memory order. */
        size_t ahead = (size_t)end * channels + item % vectors * part_rows * WIDTH;
        FOR_OWN_VECTORS(channel, item % vectors, channels) {
            vec sum = 0;
            int row = part * part_rows;
            for (; row < MIN(end, valid_rows); row++, ahead += WIDTH) {
                const int at = row * channels + channel;
                PREFETCH(errors + ahead), PREFETCH(outputs + ahead);
                /* A fused activation's slope needs only its output, so the input is a dummy 0. */
                const vec delta = LOAD(errors + at) * slope(0, LOAD(outputs + at));
                if (deltas) PREFETCH(deltas + ahead), STORE(deltas + at, delta);
                sum += delta;
            }
            /* If there are spare rows, `deltas` is never null. */
            for (; row < end; row++) STORE(deltas + row * channels + channel, (vec)0);
            if (sums) STORE(sums + part * channels + channel, sum);
        }
    }
}
