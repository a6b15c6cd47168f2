/* Does the work of the kernels `gather`, `shift`, `flip` and `convert` in one launch, on a CPU.
 *
 * Layout: as in minibatch.cl and augment.cl. `scratch` holds two images for each work-item.
 * Split: an item is a whole sample. It computes the same random numbers as the kernel `draw` would.
 * Speed: each launch on a CPU has to wake threads, and a batch does not stay in the cache between launches.
 * Here a sample stays in the cache through all four operations.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "minibatch.cl"
#include "augment.cl"

#define SOURCE_LINE (64 / (int)sizeof(SOURCE)) /* the stored values in a cache line */

/* Shifts the image as one flat array. That leaves only the margins wrong, which then get the colour
 * `fill`. */
INLINE void shift_image(__global const SOURCE *image, const int dy, const int dx, __global const SOURCE *fill,
                        __global SOURCE *out SIZES) {
    const int offset = dy * IN_LINE + dx * CHANNELS, margin = MIN(MAX(dx, -dx), IN_WIDTH) * CHANNELS;
    copy_run(image, offset, out, MAX(-offset, 0), MIN(LENGTH - offset, LENGTH));
    for (int y = 0; y < IN_HEIGHT; y++)
        if (y + dy < 0 || y + dy >= IN_HEIGHT)
            copy_run(fill, 0, out + y * IN_LINE, 0, IN_LINE);
    __global SOURCE *side = out + (dx > 0 ? IN_LINE - margin : 0);
    for (int at = 0; at < margin; at++) {
        const SOURCE colour = fill[at];
        for (int y = 0; y < IN_HEIGHT; y++)
            side[y * IN_LINE + at] = colour;
    }
}

__kernel void gather_moved(const int start, const int count, const int staged, __global const SOURCE *samples,
                           __global const int *order, __global const dtype *mean, __global const dtype *scale,
                           __global const int *all_labels, __global const TARGET *all_targets,
                           __global RESULT *data, __global int *indices, __global int *labels,
                           __global TARGET *targets, const int epoch, const ulong shift_key, const int reach,
                           __global const SOURCE *fill, const ulong flip_key, const float probability,
                           const int flips_first, __global SOURCE *scratch SIZES) {
    __global SOURCE *shifted = scratch + get_global_id(0) * 2 * LENGTH, *flipped = shifted + LENGTH;
    FOR_EACH(row, ROWS) {
        const int index = row < count ? order[start + row] : -1;
        write_targets(row, index, 0, all_labels, all_targets, indices, labels, targets PASS_SIZES);
        if (index < 0) {
            for (int at = 0; at < LENGTH; at++)
                data[row * LENGTH + at] = 0;
            continue;
        }
        __global const SOURCE *image = samples + (staged ? row : index) * LENGTH;
        float draws[DRAWS_PER_BLOCK];
        uniform_block(flip_key, epoch, index, draws);
        const int mirrored = draws[0] < probability;
        if (reach) {
            uniform_block(shift_key, epoch, index, draws);
            const int dy = PICK(draws[0], 2 * reach + 1) - reach, dx = PICK(draws[1], 2 * reach + 1) - reach;
            shift_image(image, dy, mirrored && flips_first ? -dx : dx, fill, shifted PASS_SIZES);
            image = shifted;
        }
        for (int y = 0; y < IN_HEIGHT && mirrored; y++)
            flip_line(image + y * IN_LINE, flipped + y * IN_LINE, 0, IN_WIDTH PASS_SIZES);
        /* Shuffled samples lie far apart, so the next one is prefetched while this one is converted. */
        const int following = staged || row + 1 == count ? row : order[start + row + 1];
        __global const SOURCE *from = mirrored ? flipped : image, *next = samples + following * LENGTH;
        int at = 0;
        for (; at + SOURCE_LINE <= LENGTH; at += SOURCE_LINE) {
            PREFETCH(next + at);
            convert_run(from, mean, scale, data + row * LENGTH, at, at + SOURCE_LINE);
        }
        convert_run(from, mean, scale, data + row * LENGTH, at, LENGTH);
    }
}
