/* What Winograd's passes share: where tiles lie, and how they are fetched, transformed and multiplied.
 *
 * The output is cut into squares of OUTPUTS a side, numbered through the whole batch. Each reads a square of
 * POINTS a side from the input. Transformed, a chunk of tiles is PLANES matrices of (tiles, channels).
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "register_block.cl"
#include "winograd_transforms.cl"

#define ACROSS CEIL_DIV(OUT_LENGTH, OUTPUTS)
#define DOWN CEIL_DIV(OUT_HEIGHT, OUTPUTS)
#define TILES (BATCH * DOWN * ACROSS)

/* The stride of planes. An odd number of cache lines keeps them out of each other's cache sets. */
#define PLANE(values) (((values) + 15) / 32 * 32 + 16)
#define PRODUCT_PLANE PLANE(CHUNK * PANEL)
#define IN_PLANE(start, stride) ((start) + (row * POINTS + column) * (stride))

typedef struct {
    int image, y, x;
} Tile;

INLINE Tile tile_at(const int index SIZES) {
    const int line = index / ACROSS;
    const Tile tile = {line / DOWN, line % DOWN * OUTPUTS, index % ACROSS * OUTPUTS};
    return tile;
}

/* Whether the cell (row, column) of a tile lies inside the input or the output, and where it starts. */
#define IN_INPUT(tile) ((uint)(tile.y - TOP + row) < HEIGHT && (uint)(tile.x - LEFT + column) < LENGTH)
#define INPUT_AT(tile) \
    ((long)(((tile.image * HEIGHT + tile.y - TOP) * LENGTH + tile.x - LEFT) * CHANNELS) + \
     (row * LENGTH + column) * CHANNELS)
#define IN_OUTPUT(tile) (tile.y + row < OUT_HEIGHT && tile.x + column < OUT_LENGTH)
#define OUTPUT_AT(tile) (((tile.image * OUT_HEIGHT + tile.y + row) * OUT_LENGTH + tile.x + column) * FILTERS)

/* The transforms wait for memory and the products do not, so the products prefetch for them, a few
 * cache lines at each of `turns` register blocks. */
typedef struct {
    __global const dtype *next;
    int lines_each;
} Lookahead;

/* Plans the prefetch of the rows of `images` that the tiles from `first` to `end` reach into. */
INLINE Lookahead rows_under(__global const dtype *images, const int height, const int row, const int above,
                            const int reach, const int first, const int end, const int turns SIZES) {
    const Tile top = tile_at(first PASS_SIZES), bottom = tile_at(MAX(first, end - 1) PASS_SIZES);
    const long from = top.image * height + MAX(top.y - above, 0);
    const long to = first < end ? bottom.image * height + MIN(bottom.y - above + reach, height) : from;
    const Lookahead ahead = {images + from * row, CEIL_DIV((to - from) * row, CACHE_LINE * turns)};
    return ahead;
}
#define INPUT_UNDER(images, first, end, turns) \
    rows_under(images, HEIGHT, LENGTH * CHANNELS, TOP, POINTS, first, end, turns PASS_SIZES)
#define OUTPUT_UNDER(output, first, end, turns) \
    rows_under(output, OUT_HEIGHT, OUT_LENGTH * FILTERS, 0, OUTPUTS, first, end, turns PASS_SIZES)

INLINE void look_ahead(Lookahead *ahead) {
    NO_UNROLL for (int i = 0; i < ahead->lines_each; i++, ahead->next += CACHE_LINE) PREFETCH(ahead->next);
}

/* Transforms some channels of `count` input tiles into `planes`, each tile into one `line` of values. */
INLINE void spread_tiles(__global const dtype *restrict images, __global dtype *restrict planes,
                         const int line, const int first_tile, const int count, const int first_channel,
                         const int channels SIZES) {
    for (int t = 0; t < count; t++) {
        const Tile tile = tile_at(first_tile + t PASS_SIZES);
        for (int v = 0; v < VECTORS(channels); v++) {
            __global const dtype *from = images + first_channel + VECTOR_START(v, channels);
            __global dtype *to = planes + t * line + VECTOR_START(v, channels);
            TRANSFORM_SQUARE(POINTS, POINTS, spread_input(in, out),
                             IN_INPUT(tile) ? LOAD(from + INPUT_AT(tile)) : (vec)0,
                             STORE(IN_PLANE(to, PLANE(CHUNK * line)), value))
        }
    }
}

/* Transforms tiles of the output's errors into planes that lie `plane` values apart. */
INLINE void spread_errors(__global const dtype *restrict errors, __global dtype *restrict planes,
                          const int line, const int plane, const int first_tile, const int count,
                          const int filters SIZES) {
    for (int t = 0; t < count; t++) {
        const Tile tile = tile_at(first_tile + t PASS_SIZES);
        for (int v = 0; v < VECTORS(filters); v++) {
            const int filter = VECTOR_START(v, filters);
            TRANSFORM_SQUARE(OUTPUTS, POINTS, evaluate(in, OUTPUTS, out),
                             IN_OUTPUT(tile) ? LOAD(errors + OUTPUT_AT(tile) + filter) : (vec)0,
                             STORE(IN_PLANE(planes + t * line + filter, plane), value))
        }
    }
}

/* In each plane, products (tiles, PANEL) = or += inputs (tiles, depth) x filters (depth, PANEL). */
INLINE void multiply_planes(__global const dtype *inputs, __global const dtype *filters,
                            __global dtype *products, const bool adds, const int count, const int depth,
                            Lookahead *next_input, Lookahead *output SIZES) {
    for (int plane = 0; plane < PLANES; plane++) {
        __global const dtype *a[ROWS], *b[COLUMNS];
        EACH_COLUMN(j) b[j] = filters + plane * PLANE(depth * PANEL) + j * WIDTH;
        for (int t = 0; t < count; t += ROWS) {
            look_ahead(next_input);
            look_ahead(output);
            vec block[ROWS][COLUMNS];
            __global dtype *to = products + plane * PRODUCT_PLANE + t * PANEL;
            EACH_ROW(i) EACH_COLUMN(j) block[i][j] = 0;
            if (adds) EACH_ROW(i) EACH_COLUMN(j) block[i][j] = LOAD(to + i * PANEL + j * WIDTH);
            EACH_ROW(i) a[i] = inputs + plane * PLANE(CHUNK * depth) + MIN(t + i, count - 1) * depth;
            NO_UNROLL for (long k = 0; k < depth; k++) MULTIPLY_STEP(block, a, k, b, k * PANEL)
            EACH_ROW(i) EACH_COLUMN(j) STORE(to + i * PANEL + j * WIDTH, block[i][j]);
        }
    }
}
