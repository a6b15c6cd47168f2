/* The input's gradient as the exact transpose of winograd.cl. Each tile of errors gives a larger tile of the
 * result. Those tiles overlap, and are added up.
 *
 * Layout: as in winograd.cl, but the filters are not flipped, and their panels run along the channels.
 * Split: one work-item per core takes whole images, so the tiles that overlap are added in a fixed order.
 * Speed: this kernel tiles the layer's output, where winograd.cl would tile its input. Without padding that
 * is far fewer tiles: 4 in place of 9 for 5x5 filters on 12x12 images.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "winograd_tiles.cl"

#define ERROR_PLANE PLANE(CHUNK * FILTERS)

/* Sets the images from `first` to `end` to the bias, or to zero, before tiles are added to them. */
INLINE void initialise_images(__global const dtype *bias, __global dtype *images, const int first,
                         const int end SIZES) {
    for (int pixel = first * HEIGHT * LENGTH; pixel < end * HEIGHT * LENGTH; pixel++)
        for (int v = 0; v < VECTORS(CHANNELS); v++) {
            const int channel = VECTOR_START(v, CHANNELS);
            STORE(images + pixel * CHANNELS + channel, bias ? LOAD(bias + channel) : (vec)0);
        }
}

INLINE void add_tiles(__global const dtype *restrict products, __global dtype *restrict images,
                      const int first_tile, const int count, const int first, const int end SIZES) {
    for (int t = 0; t < count; t++) {
        const Tile tile = tile_at(first_tile + t PASS_SIZES);
        for (int j = 0; j < VECTORS(end - first); j++) {
            const int channel = COLUMN_START(j, first, end);
            /* The last vector may overlap the one before it, and must not add those lanes again. */
            const mask is_new = TO_MASK(channel + LANES >= first + j * WIDTH);
            __global dtype *to = images + channel;
            TRANSFORM_SQUARE(POINTS, POINTS, collect_input(in, out),
                             LOAD(IN_PLANE(products + t * PANEL + j * WIDTH, PRODUCT_PLANE)),
                             if (IN_INPUT(tile))
                                 STORE(to + INPUT_AT(tile), LOAD(to + INPUT_AT(tile)) + (is_new ? value : 0)))
        }
    }
}

#define PARAMETERS                                                                        \
    __global const dtype *restrict errors, __global const dtype *restrict filters,        \
    __global const dtype *bias, __global dtype *restrict images, __global dtype *scratch, \
    __global const int *restrict edges, const int panels

HOT overlap_tiles(const int worker, const int workers, PARAMETERS SIZES) {
    __global dtype *spread = scratch + worker * PLANES * (ERROR_PLANE + PRODUCT_PLANE);
    __global dtype *products = spread + PLANES * ERROR_PLANE;
    const int tiles_per_image = DOWN * ACROSS,
              end = SHARE_START(BATCH, worker + 1, workers) * tiles_per_image;
    Lookahead no_prefetch = {errors, 0};

    for (int first = SHARE_START(BATCH, worker, workers) * tiles_per_image; first < end; first += CHUNK) {
        const int count = MIN(CHUNK, end - first), next = first + count;
        const int turns = PLANES * CEIL_DIV(count, ROWS) * panels;
        Lookahead next_errors = OUTPUT_UNDER(errors, next, MIN(end, next + CHUNK), turns);
        initialise_images(bias, images, CEIL_DIV(first, tiles_per_image),
                          CEIL_DIV(next, tiles_per_image) PASS_SIZES);
        spread_errors(errors, spread, FILTERS, ERROR_PLANE, first, count, FILTERS PASS_SIZES);
        for (int panel = 0; panel < panels; panel++) {
            __global const dtype *panel_filters = filters + panel * PLANES * PLANE(FILTERS * PANEL);
            multiply_planes(spread, panel_filters, products, false, count, FILTERS, &next_errors,
                            &no_prefetch PASS_SIZES);
            add_tiles(products, images, first, count, edges[panel], edges[panel + 1] PASS_SIZES);
        }
    }
}

__kernel void winograd_overlap(PARAMETERS SIZES) {
    overlap_tiles(get_global_id(0), get_global_size(0), errors, filters, bias, images, scratch, edges,
                  panels PASS_SIZES);
}
