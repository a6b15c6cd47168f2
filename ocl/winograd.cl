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
__kernel void winograd_filters(__global const dtype *restrict weights, __global dtype *restrict planes,
                               __global const int *restrict origins, const int panels, const int channels,
                               const int tap_stride, const int channel_stride SIZES) {
    FOR_EACH(item, panels * channels) {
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

/* `edges` bounds the panels' columns. The panels are cut into `shares`, so that few tiles fill many cores. */
__kernel void winograd(__global const dtype *restrict images, __global const dtype *restrict filters,
                       __global const dtype *bias, __global dtype *restrict output, __global dtype *scratch,
                       __global const int *restrict edges, const int panels, const int shares SIZES) {
    const int input_plane = PLANE(CHUNK * CHANNELS), product_plane = PLANE(CHUNK * PANEL);
    __global dtype *inputs = scratch + get_global_id(0) * PLANES * (input_plane + product_plane);
    __global dtype *products = inputs + PLANES * input_plane;
    const int workers = get_global_size(0) / shares, worker = get_global_id(0) / shares;
    const int share = get_global_id(0) % shares, blocks = CEIL_DIV(TILES, ROWS);
    const int end_tile = MIN(TILES, (int)((long)blocks * (worker + 1) / workers) * ROWS);

    for (int first_tile = (long)blocks * worker / workers * ROWS; first_tile < end_tile; first_tile += CHUNK) {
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
