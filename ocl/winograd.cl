/* Winograd convolution on a CPU: the forward pass and, with flipped filters, the input's gradient.
 *
 * Layout: images are NHWC. Transformed filters are (panels, PLANES, CHANNELS, PANEL).
 * Split: one work-item per core, each with scratch of its own. A task is CHUNK tiles and a run of panels.
 * Speed: 3x3 filters take a quarter of the multiplications at 6 points, 5x5 filters a sixth at 8. A
 * chunk is transformed, multiplied and transformed back while it is in the core's cache.
 */
#include "activation.cl"
#include "winograd_tiles.cl"

/* `origin` is where a panel's first tap lies, and the strides lead on from there, backwards to flip. */
#define WINOGRAD_FILTERS_PARAMETERS \
    __global const dtype *restrict weights, __global dtype *restrict planes, \
    __global const int *restrict origins, const int panels, const int channels, const int tap_stride, \
    const int channel_stride

HOT transform_filters(const int worker, const int workers, WINOGRAD_FILTERS_PARAMETERS SIZES) {
    FOR_SHARE(item, panels * channels, worker, workers) {
        const int panel = item / channels, channel = item % channels;
        _Pragma("nounroll") for (int j = 0; j < COLUMNS; j++) {
            __global const dtype *from = weights + origins[panel * COLUMNS + j] + channel * channel_stride;
            __global dtype *to = planes + panel * PLANES * PLANE(channels * PANEL) + channel * PANEL + j * WIDTH;
            TRANSFORM_SQUARE(TAPS, POINTS, evaluate(in, TAPS, out), LOAD(from + (row * TAPS + column) * tap_stride),
                             STORE(to + (row * POINTS + column) * PLANE(channels * PANEL),
                                   value * plane_scale(row, column)))
        }
    }
}

__kernel void winograd_filters(WINOGRAD_FILTERS_PARAMETERS SIZES) {
    transform_filters(get_global_id(0), get_global_size(0),
                      weights, planes, origins, panels, channels, tap_stride, channel_stride PASS_SIZES);
}

/* `edges` bounds the panels' columns. The panels are cut into `shares`, so that few tiles fill many cores. */
#define WINOGRAD_PARAMETERS \
    __global const dtype *restrict images, __global const dtype *restrict filters, \
    __global const dtype *bias, __global dtype *restrict output, __global dtype *scratch, \
    __global const int *restrict edges, const int panels, const int shares

HOT convolve_tiles(const int worker, const int workers, WINOGRAD_PARAMETERS SIZES) {
    const int input_plane = PLANE(CHUNK * CHANNELS), product_plane = PLANE(CHUNK * PANEL);
    __global dtype *inputs = scratch + worker * PLANES * (input_plane + product_plane);
    __global dtype *products = inputs + PLANES * input_plane;
    const int teams = workers / shares, team = worker / shares, share = worker % shares;
    const int start = SHARE_START(CEIL_DIV(TILES, ROWS), team, teams) * ROWS;
    const int end_tile = MIN(TILES, SHARE_START(CEIL_DIV(TILES, ROWS), team + 1, teams) * ROWS);

    for (int first_tile = start; first_tile < end_tile; first_tile += CHUNK) {
        const int count = MIN(CHUNK, end_tile - first_tile);
        spread_tiles(images, inputs, CHANNELS, first_tile, count, 0, CHANNELS PASS_SIZES);

        for (int panel = panels * share / shares; panel < panels * (share + 1) / shares; panel++) {
            for (int plane = 0; plane < PLANES; plane++) {
                __global const dtype *a[ROWS], *b[COLUMNS];
                EACH_COLUMN(j) b[j] = filters + (panel * PLANES + plane) * PLANE(CHANNELS * PANEL) + j * WIDTH;
                for (int t = 0; t < count; t += ROWS) {
                    vec block[ROWS][COLUMNS];
                    EACH_ROW(i) EACH_COLUMN(j) block[i][j] = 0;
                    EACH_ROW(i) a[i] = inputs + plane * input_plane + MIN(t + i, count - 1) * CHANNELS;
                    _Pragma("nounroll") for (long k = 0; k < CHANNELS; k++) MULTIPLY_STEP(block, a, k, b, k * PANEL)
                    __global dtype *to = products + plane * product_plane + t * PANEL;
                    EACH_ROW(i) EACH_COLUMN(j) STORE(to + i * PANEL + j * WIDTH, block[i][j]);
                }
            }

            for (int t = 0; t < count; t++) {
                const Tile tile = tile_at(first_tile + t PASS_SIZES);
                for (int j = 0; j < VECTORS(edges[panel + 1] - edges[panel]); j++) {
                    const int filter = COLUMN_START(j, edges[panel], edges[panel + 1]);
                    const vec shift = bias ? LOAD(bias + filter) : (vec)0;
                    __global const dtype *from = products + t * PANEL + j * WIDTH;
                    TRANSFORM_SQUARE(POINTS, OUTPUTS, collect(in, OUTPUTS, out),
                                     LOAD(from + (row * POINTS + column) * product_plane),
                                     if (IN_OUTPUT(tile, row, column))
                                         STORE(output + OUTPUT_AT(tile, row, column) + filter, activate(value + shift)))
                }
            }
        }
    }
}

__kernel void winograd(WINOGRAD_PARAMETERS SIZES) {
    convolve_tiles(get_global_id(0), get_global_size(0),
                   images, filters, bias, output, scratch, edges, panels, shares PASS_SIZES);
}
