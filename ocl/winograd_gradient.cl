/* The filters' gradient by Winograd's method on a CPU: the transpose of winograd.cl.
 *
 * Layout: images are NHWC; `parts` is (splits, FILTERS, TAPS, TAPS, CHANNELS), for sum_parts.cl to add.
 * Split: one work-item per core, each with scratch of its own. A task is one split of the tiles, one band
 * of up to BAND filters and one panel of channels.
 * Speed: the sum over tiles is taken between the transforms, where it costs as few multiplications as
 * the forward pass, and a task's sums stay in the core's cache. They are transformed back only once.
 */
#include "winograd_tiles.cl"

#define SUM_ROWS (CEIL_DIV(BAND, ROWS) * ROWS)

#define WINOGRAD_GRADIENT_PARAMETERS \
    __global const dtype *restrict images, __global const dtype *restrict errors, \
    __global dtype *restrict parts, __global dtype *scratch, __global const int *restrict band_edges, \
    __global const int *restrict panel_edges, const int bands, const int panels, const int splits

HOT correlate_tiles(const int worker, const int workers, WINOGRAD_GRADIENT_PARAMETERS SIZES) {
    const int input_plane = PLANE(CHUNK * PANEL), error_plane = PLANE(CHUNK * BAND + ROWS);
    const int sum_plane = PLANE(SUM_ROWS * PANEL);
    __global dtype *inputs = scratch + worker * PLANES * (input_plane + error_plane + sum_plane);
    __global dtype *spread_errors = inputs + PLANES * input_plane, *sums = spread_errors + PLANES * error_plane;

    FOR_SHARE(task, splits * bands * panels, worker, workers) {
        const int split = task / (bands * panels), band = task / panels % bands, panel = task % panels;
        const int first_filter = band_edges[band], filters = band_edges[band + 1] - first_filter;
        const int first_channel = panel_edges[panel], channels = panel_edges[panel + 1] - first_channel;
        const int start = (long)TILES * split / splits, end = (long)TILES * (split + 1) / splits;

        for (int first_tile = start; first_tile < end; first_tile += CHUNK) {
            const int count = MIN(CHUNK, end - first_tile);
            spread_tiles(images, inputs, PANEL, first_tile, count, first_channel, first_channel + channels PASS_SIZES);
            for (int t = 0; t < count; t++) {
                const Tile tile = tile_at(first_tile + t PASS_SIZES);
                for (int v = 0; v < VECTORS(filters); v++) {
                    __global const dtype *from = errors + first_filter + VECTOR_START(v, filters);
                    __global dtype *to = spread_errors + t * BAND + VECTOR_START(v, filters);
                    TRANSFORM_SQUARE(OUTPUTS, POINTS, evaluate(in, OUTPUTS, out),
                                     IN_OUTPUT(tile, row, column) ? LOAD(from + OUTPUT_AT(tile, row, column)) : (vec)0,
                                     STORE(to + (row * POINTS + column) * error_plane, value))
                }
            }

            for (int plane = 0; plane < PLANES; plane++) {
                __global const dtype *a[ROWS], *b[COLUMNS];
                EACH_COLUMN(j) b[j] = inputs + plane * input_plane + COLUMN_START(j, 0, channels);
                /* Rows past the last filter read leftovers, and their sums are never used. */
                for (int filter = 0; filter < filters; filter += ROWS) {
                    __global dtype *to = sums + plane * sum_plane + filter * PANEL;
                    vec block[ROWS][COLUMNS];
                    EACH_ROW(i) EACH_COLUMN(j) block[i][j] = 0;
                    EACH_ROW(i) a[i] = spread_errors + plane * error_plane + filter + i;
                    _Pragma("nounroll") for (long t = 0; t < count; t++) MULTIPLY_STEP(block, a, t * BAND, b, t * PANEL)
                    if (first_tile != start) EACH_ROW(i) EACH_COLUMN(j) block[i][j] += LOAD(to + i * PANEL + j * WIDTH);
                    EACH_ROW(i) EACH_COLUMN(j) STORE(to + i * PANEL + j * WIDTH, block[i][j]);
                }
            }
        }

        for (int filter = 0; filter < filters; filter++)
            for (int j = 0; j < VECTORS(channels); j++) {
                __global const dtype *from = sums + filter * PANEL + j * WIDTH;
                __global dtype *to = parts + (split * FILTERS + first_filter + filter) * TAPS * TAPS * CHANNELS +
                                     first_channel + VECTOR_START(j, channels);
                TRANSFORM_SQUARE(POINTS, TAPS, collect(in, TAPS, out),
                                 LOAD(from + (row * POINTS + column) * sum_plane) * plane_scale(row, column),
                                 STORE(to + (row * TAPS + column) * CHANNELS, value))
            }
    }
}

__kernel void winograd_gradient(WINOGRAD_GRADIENT_PARAMETERS SIZES) {
    correlate_tiles(get_global_id(0), get_global_size(0),
                    images, errors, parts, scratch, band_edges, panel_edges, bands, panels, splits PASS_SIZES);
}
