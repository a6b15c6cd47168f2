/* What Winograd's passes share: where tiles lie, and the products between their transforms.
 *
 * The output is cut into squares of OUTPUTS a side, numbered through the whole batch. Each reads a square
 * of POINTS a side from the input. Transformed, a chunk of tiles is PLANES matrices of (tiles, channels).
 */
#include "register_block.cl"
#include "winograd_transforms.cl"

#define ACROSS CEIL_DIV(OUT_LENGTH, OUTPUTS)
#define DOWN CEIL_DIV(OUT_HEIGHT, OUTPUTS)
#define TILES (BATCH * DOWN * ACROSS)

/* The stride of planes. An odd number of cache lines keeps them out of each other's cache sets. */
#define PLANE(values) (((values) + 15) / 32 * 32 + 16)

typedef struct {
    int image, y, x;
} Tile;

INLINE Tile tile_at(const int index SIZES) {
    const int line = index / ACROSS;
    const Tile tile = {line / DOWN, line % DOWN * OUTPUTS, index % ACROSS * OUTPUTS};
    return tile;
}

/* Whether a cell of the tile lies inside the output, and where its first channel is. */
#define IN_OUTPUT(tile, row, column) (tile.y + (row) < OUT_HEIGHT && tile.x + (column) < OUT_LENGTH)
#define OUTPUT_AT(tile, row, column) \
    (((tile.image * OUT_HEIGHT + tile.y + (row)) * OUT_LENGTH + tile.x + (column)) * FILTERS)

/* Transforms the channels from `first` to `end` of `count` input tiles into `planes`, a tile to a line. */
INLINE void spread_tiles(__global const dtype *restrict images, __global dtype *restrict planes, const int line,
                         const int first_tile, const int count, const int first, const int end SIZES) {
    for (int t = 0; t < count; t++) {
        const Tile tile = tile_at(first_tile + t PASS_SIZES);
        const int y = tile.y - TOP, x = tile.x - LEFT;
        for (int v = 0; v < VECTORS(end - first); v++) {
            const int channel = VECTOR_START(v, end - first);
            const long corner = ((tile.image * HEIGHT + y) * LENGTH + x) * CHANNELS + first + channel;
            __global dtype *to = planes + t * line + channel;
            TRANSFORM_SQUARE(POINTS, POINTS, spread_input(in, out),
                             (uint)(y + row) < HEIGHT && (uint)(x + column) < LENGTH
                                 ? LOAD(images + corner + (row * LENGTH + column) * CHANNELS) : (vec)0,
                             STORE(to + (row * POINTS + column) * PLANE(CHUNK * line), value))
        }
    }
}
