/* Winograd convolution on a CPU: the forward pass and, with flipped filters, the input's gradient.
 *
 * Layout: images are NHWC. Transformed filters are (panels, PLANES, CHANNELS, PANEL); `edges` bounds the
 * filters of each panel.
 * Split: one work-item per core, each with scratch of its own, takes a run of tiles, CHUNK at a time. Where
 * tiles are few, `shares` work-items take the same ones and divide the panels.
 * Speed: 3x3 filters take a quarter of the multiplications at 6 points, 5x5 filters a sixth at 8. A chunk is
 * transformed, multiplied and transformed back while it is in the core's cache. Once transformed, filters of
 * many channels would be larger than the tiles. If BAND is not 0, they are transformed just before use, that
 * many channels at a time, and never leave the cache.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "activation.cl"
#include "winograd_tiles.cl"

#define DEPTH (BAND ? BAND : CHANNELS)
#define INPUT_PLANE PLANE(CHUNK * DEPTH)
#define FILTER_PLANE PLANE(DEPTH * PANEL)

/* `origins` has the offset of the first tap of each vector of filters. A negative `tap_stride` flips them. */
#define LAYOUT \
    __global const int *restrict origins, const int panels, const int tap_stride, const int channel_stride
#define PASS_LAYOUT origins, panels, tap_stride, channel_stride

/* Transforms one channel of the filters of `panel`, and writes it as a `line` of each plane. */
INLINE void transform_channel(__global const dtype *restrict weights, __global dtype *restrict line,
                              const int panel, const int channel, LAYOUT SIZES) {
    NO_UNROLL for (int j = 0; j < COLUMNS; j++) {
        __global const dtype *from = weights + origins[panel * COLUMNS + j] + channel * channel_stride;
        if (BAND) EACH(tap, TAPS * TAPS) PREFETCH(from + tap * tap_stride + BAND * channel_stride);
        TRANSFORM_SQUARE(TAPS, POINTS, evaluate(in, TAPS, out),
                         LOAD(from + (row * TAPS + column) * tap_stride),
                         STORE(IN_PLANE(line + j * WIDTH, FILTER_PLANE), value * plane_scale(row, column)))
    }
}

#if !BAND
#define FILTER_PARAMETERS __global const dtype *restrict weights, __global dtype *restrict planes, LAYOUT

HOT transform_filters(const int worker, const int workers, FILTER_PARAMETERS SIZES) {
    FOR_SHARE(item, panels * CHANNELS, worker, workers) {
        const int panel = item / CHANNELS, channel = item % CHANNELS;
        transform_channel(weights, planes + panel * PLANES * FILTER_PLANE + channel * PANEL, panel, channel,
                          PASS_LAYOUT PASS_SIZES);
    }
}

__kernel void winograd_filters(FILTER_PARAMETERS SIZES) {
    transform_filters(get_global_id(0), get_global_size(0), weights, planes, PASS_LAYOUT PASS_SIZES);
}
#endif

/* Transforms the products for the filters from `first` to `end` back into tiles of the output. */
INLINE void collect_tiles(__global const dtype *restrict products, __global const dtype *bias,
                          __global const dtype *addend, __global dtype *restrict output,
                          const int first_tile, const int count, const int first, const int end SIZES) {
    for (int t = 0; t < count; t++) {
        const Tile tile = tile_at(first_tile + t PASS_SIZES);
        for (int j = 0; j < VECTORS(end - first); j++) {
            const int filter = COLUMN_START(j, first, end);
            const vec shift = bias ? LOAD(bias + filter) : (vec)0;
#define AT(array) (array + OUTPUT_AT(tile) + filter)
#define ADDEND LOAD(AT(addend))
            TRANSFORM_SQUARE(POINTS, OUTPUTS, collect(in, OUTPUTS, out),
                             LOAD(IN_PLANE(products + t * PANEL + j * WIDTH, PRODUCT_PLANE)),
                             if (IN_OUTPUT(tile))
                                 STORE(AT(output), activate(value + (addend ? shift + ADDEND : shift))))
        }
    }
}

#define PARAMETERS                                                                              \
    __global const dtype *restrict images, __global const dtype *restrict filters,              \
    __global const dtype *bias, __global const dtype *addend, __global dtype *restrict output,  \
    __global dtype *scratch, __global const int *restrict edges, const int shares, LAYOUT

HOT convolve_tiles(const int worker, const int workers, PARAMETERS SIZES) {
    const int bands = CHANNELS / DEPTH;
    __global dtype *inputs =
        scratch + worker * PLANES * (bands * INPUT_PLANE + PRODUCT_PLANE + (BAND ? FILTER_PLANE : 0));
    __global dtype *products = inputs + bands * PLANES * INPUT_PLANE;
    __global dtype *band_filters = products + PLANES * PRODUCT_PLANE;
    const int teams = workers / shares, team = worker / shares, share = worker % shares;
    const int start = SHARE_START(CEIL_DIV(TILES, ROWS), team, teams) * ROWS;
    const int end = MIN(TILES, SHARE_START(CEIL_DIV(TILES, ROWS), team + 1, teams) * ROWS);

    for (int first = start; first < end; first += CHUNK) {
        const int count = MIN(CHUNK, end - first), next = first + count;
        const int turns = bands * PLANES * CEIL_DIV(count, ROWS);
        Lookahead next_input = INPUT_UNDER(images, next, MIN(end, next + CHUNK), turns * panels);
        Lookahead this_output = OUTPUT_UNDER(output, first, shares == 1 ? next : first, turns);
        NO_UNROLL for (int band = 0; band < bands; band++)
            spread_tiles(images, inputs + band * PLANES * INPUT_PLANE, DEPTH, first, count, band * DEPTH,
                         DEPTH PASS_SIZES);
        FOR_SHARE(panel, panels, share, shares) {
            NO_UNROLL for (int band = 0; band < bands; band++) {
                NO_UNROLL for (int i = 0; i < BAND; i++)
                    transform_channel(filters, band_filters + i * PANEL, panel, band * BAND + i,
                                      PASS_LAYOUT PASS_SIZES);
                multiply_planes(inputs + band * PLANES * INPUT_PLANE,
                                BAND ? band_filters : filters + panel * PLANES * FILTER_PLANE, products,
                                band > 0, count, DEPTH, &next_input, &this_output PASS_SIZES);
            }
            collect_tiles(products, bias, addend, output, first, count, edges[panel],
                          edges[panel + 1] PASS_SIZES);
            this_output.lines_each = 0;
        }
    }
}

__kernel void winograd(PARAMETERS SIZES) {
    convolve_tiles(get_global_id(0), get_global_size(0), images, filters, bias, addend, output, scratch,
                   edges, shares, PASS_LAYOUT PASS_SIZES);
}
