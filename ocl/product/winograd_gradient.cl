/* The filters' gradient by Winograd's method on a CPU: the transpose of winograd.cl.
 *
 * Layout: images are NHWC; `parts` is (splits, FILTERS, TAPS, TAPS, CHANNELS), for sum_parts.cl to add.
 * Split: one work-item per core, each with scratch of its own. An item is one split of the tiles, one band of
 * up to BAND filters and one panel of channels.
 * Speed: the sum over tiles is taken between the transforms, where it costs as few multiplications as the
 * forward pass, and an item's sums stay in the core's cache. They are transformed back only once. If
 * `keeps_errors`, a band's transformed errors are kept for its other panels.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "winograd_tiles.cl"

/* A band's last register block runs past its filters: it reads leftovers, into sums that are never used. */
#define INPUT_PLANE PLANE(CHUNK * PANEL)
#define ERROR_PLANE PLANE(CHUNK * BAND + ROWS)
#define SUM_PLANE PLANE(CEIL_DIV(BAND, ROWS) * ROWS * PANEL)

/* Prefetches only the `wanted` values of each pixel, since an item reads no others. */
INLINE void look_ahead_in_pixels(Lookahead *ahead, const int pixel, const int wanted) {
    if (pixel <= wanted)
        look_ahead(ahead);
    else
        NO_UNROLL for (int i = 0; i < ahead->lines_each * CACHE_LINE; i += pixel, ahead->next += pixel)
            PLAIN_LOOP for (int at = 0; at < wanted; at += CACHE_LINE) PREFETCH(ahead->next + at);
}

/* In each plane, sums (filters, PANEL) = or += errors (tiles, filters)^T x inputs (tiles, channels). */
INLINE void add_up_planes(__global const dtype *errors, __global const dtype *inputs, __global dtype *sums,
                          const bool adds, const int count, const int filters, const int channels,
                          Lookahead *next_input, Lookahead *next_errors, const int error_pixel SIZES) {
    for (int plane = 0; plane < PLANES; plane++) {
        __global const dtype *a[ROWS], *b[COLUMNS];
        EACH_COLUMN(j) b[j] = inputs + plane * INPUT_PLANE + COLUMN_START(j, 0, channels);
        for (int filter = 0; filter < filters; filter += ROWS) {
            look_ahead_in_pixels(next_input, CHANNELS, PANEL);
            look_ahead_in_pixels(next_errors, error_pixel, BAND);
            vec block[ROWS][COLUMNS];
            EACH_ROW(i) EACH_COLUMN(j) block[i][j] = 0;
            EACH_ROW(i) a[i] = errors + plane * ERROR_PLANE + filter + i;
            NO_UNROLL for (long t = 0; t < count; t++) MULTIPLY_STEP(block, a, t * BAND, b, t * PANEL)
            __global dtype *to = sums + plane * SUM_PLANE + filter * PANEL;
            if (adds) EACH_ROW(i) EACH_COLUMN(j) block[i][j] += LOAD(to + i * PANEL + j * WIDTH);
            EACH_ROW(i) EACH_COLUMN(j) STORE(to + i * PANEL + j * WIDTH, block[i][j]);
        }
    }
}

/* Transforms the sums back into the gradient of each filter's taps. */
INLINE void collect_filters(__global const dtype *restrict sums, __global dtype *restrict gradient,
                            const int filters, const int channels SIZES) {
    for (int filter = 0; filter < filters; filter++)
        for (int j = 0; j < VECTORS(channels); j++) {
            __global const dtype *from = sums + filter * PANEL + j * WIDTH;
            __global dtype *to = gradient + filter * TAPS * TAPS * CHANNELS + VECTOR_START(j, channels);
            TRANSFORM_SQUARE(POINTS, TAPS, collect(in, TAPS, out),
                             LOAD(IN_PLANE(from, SUM_PLANE)) * plane_scale(row, column),
                             STORE(to + (row * TAPS + column) * CHANNELS, value))
        }
}

#define PARAMETERS                                                                    \
    __global const dtype *restrict images, __global const dtype *restrict errors,     \
    __global dtype *restrict parts, __global dtype *scratch,                          \
    __global const int *restrict band_edges, __global const int *restrict panel_edges, \
    const int bands, const int panels, const int splits, const int keeps_errors

HOT correlate_tiles(const int worker, const int workers, PARAMETERS SIZES) {
    const int chunks = keeps_errors ? CEIL_DIV(CEIL_DIV(TILES, splits), CHUNK) : 1;
    __global dtype *inputs = scratch + worker * PLANES * (INPUT_PLANE + SUM_PLANE + chunks * ERROR_PLANE);
    __global dtype *sums = inputs + PLANES * INPUT_PLANE, *spread = sums + PLANES * SUM_PLANE;
    const int first_item = SHARE_START(splits * bands * panels, worker, workers);

    FOR_SHARE(item, splits * bands * panels, worker, workers) {
        const int split = item / (bands * panels), band = item / panels % bands, panel = item % panels;
        const int filter = band_edges[band], filters = band_edges[band + 1] - filter;
        const int channel = panel_edges[panel], channels = panel_edges[panel + 1] - channel;
        const int start = SHARE_START(TILES, split, splits), end = SHARE_START(TILES, split + 1, splits);
        const bool has_errors = keeps_errors && panel > 0 && item > first_item;

        for (int first = start; first < end; first += CHUNK) {
            const int count = MIN(CHUNK, end - first), next = first + count;
            const int turns = PLANES * CEIL_DIV(filters, ROWS);
            __global dtype *chunk_errors =
                spread + (first - start) / CHUNK * keeps_errors * PLANES * ERROR_PLANE;
            Lookahead next_input = INPUT_UNDER(images + channel, next, MIN(end, next + CHUNK), turns);
            Lookahead next_errors = {chunk_errors + ERROR_PLANE,
                                     CEIL_DIV(PLANES * ERROR_PLANE, CACHE_LINE * turns)};
            spread_tiles(images, inputs, PANEL, first, count, channel, channels PASS_SIZES);
            if (!has_errors) {
                next_errors = OUTPUT_UNDER(errors + filter, next, MIN(end, next + CHUNK), turns);
                spread_errors(errors + filter, chunk_errors, BAND, ERROR_PLANE, first, count,
                              filters PASS_SIZES);
            }
            add_up_planes(chunk_errors, inputs, sums, first != start, count, filters, channels, &next_input,
                          &next_errors, has_errors ? 0 : FILTERS PASS_SIZES);
        }
        __global dtype *gradient = parts + (split * FILTERS + filter) * TAPS * TAPS * CHANNELS + channel;
        collect_filters(sums, gradient, filters, channels PASS_SIZES);
    }
}

__kernel void winograd_gradient(PARAMETERS SIZES) {
    correlate_tiles(get_global_id(0), get_global_size(0), images, errors, parts, scratch, band_edges,
                    panel_edges, bands, panels, splits, keeps_errors PASS_SIZES);
}
