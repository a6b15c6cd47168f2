/* The loader's operations on images: shifting, flipping, cutting out, resizing and transposing.
 *
 * Layout: a batch is (ROWS, IN_HEIGHT, IN_WIDTH, CHANNELS), in its stored type SOURCE. `draws` has DRAWS
 * random numbers for each image.
 * Split: on a CPU an item is a line of the result, and on a GPU one value or one pixel; see runs.cl.
 * Speed: a CPU copies lines in pieces of 16 values. The random numbers are drawn on the device, so the host
 * sends nothing for a batch.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "runs.cl"

#define DRAWS 8
#define IN_LINE (IN_WIDTH * CHANNELS)
#define OUT_LINE (OUT_WIDTH * CHANNELS)
/* Turns a uniform random number into an integer from 0 to below `count`. */
#define PICK(draw, count) ((int)((draw) * (float)(count)))
#define CLAMP(v, low, high) MIN(MAX(v, low), high)

#if !GPU_PROFILE && defined(__clang__)
#define USES_PIECES 1
typedef JOIN(SOURCE, 16) __attribute__((aligned(1))) piece;
#endif

/* Copies to[at] = from[at + shift]. Lines are too short for the vector loops that the compiler would
 * write. */
INLINE void copy_run(__global const SOURCE *from, const int shift, __global SOURCE *to, int at,
                     const int end) {
#if USES_PIECES
    if (end - at >= 16)
        for (; at < end; at += 16) {
            const int start = MIN(at, end - 16);
            *(__global piece *)(to + start) = *(__global const piece *)(from + start + shift);
        }
#endif
    for (; at < end; at++)
        to[at] = from[at + shift];
}

INLINE void flip_line(__global const SOURCE *restrict in, __global SOURCE *restrict out, const int first,
                      const int end SIZES) {
    int x = first;
#if USES_PIECES && defined(CHANNELS) /* With constant channels, reversing a piece's pixels is one shuffle. */
    for (; CHANNELS <= 16 && x * CHANNELS + 16 <= end * CHANNELS; x += 16 / CHANNELS) {
        const piece pixels = *(__global const piece *)(in + (IN_WIDTH - x) * CHANNELS - 16);
        piece reversed;
        UNROLL for (int i = 0; i < 16; i++)
            reversed[i] = pixels[MAX(16 - (i / CHANNELS + 1) * CHANNELS + i % CHANNELS, 0)];
        *(__global piece *)(out + x * CHANNELS) = reversed;
    }
#endif
    for (; x < end; x++)
        for (int c = 0; c < CHANNELS; c++)
            out[x * CHANNELS + c] = in[(IN_WIDTH - 1 - x) * CHANNELS + c];
}

/* Copies the window at (top, left), moved at random by up to `reach` pixels unless `draws` is null.
 * `fill` is a row of pixels in the colour outside the image. */
__kernel void shift(__global const SOURCE *batch, __global SOURCE *result, __global const float *draws,
                    __global const SOURCE *fill, const int top, const int left, const int reach SIZES) {
    FOR_EACH_RUN(line, first, end, ROWS * OUT_HEIGHT, OUT_LINE) {
        const int row = line / OUT_HEIGHT;
        const int dy = draws ? PICK(draws[row * DRAWS], 2 * reach + 1) - reach : 0;
        const int dx = draws ? PICK(draws[row * DRAWS + 1], 2 * reach + 1) - reach : 0;
        const int y = line % OUT_HEIGHT + top + dy, offset = (left + dx) * CHANNELS;
        const int inside = y >= 0 && y < IN_HEIGHT;
        const int from = CLAMP(-offset, first, end), to = inside ? CLAMP(IN_LINE - offset, from, end) : from;
        __global SOURCE *out = result + line * OUT_LINE;
        if (from > first || to < end)
            copy_run(fill, 0, out, first, end);
        copy_run(batch, inside ? (row * IN_HEIGHT + y) * IN_LINE + offset : 0, out, from, to);
    }
}

__kernel void flip(__global const SOURCE *restrict batch, __global SOURCE *restrict result,
                   __global const float *draws, const float probability SIZES) {
    FOR_EACH_RUN(line, first, end, ROWS * IN_HEIGHT, IN_WIDTH) {
        __global const SOURCE *in = batch + line * IN_LINE;
        __global SOURCE *out = result + line * IN_LINE;
        if (draws[line / IN_HEIGHT * DRAWS] >= probability)
            copy_run(in, 0, out, first * CHANNELS, end * CHANNELS);
        else
            flip_line(in, out, first, end PASS_SIZES);
    }
}

/* Fills a rectangle that lies within the image, in place. */
__kernel void cut_out(__global SOURCE *batch, __global const float *draws, __global const SOURCE *fill,
                      const int height, const int width SIZES) {
    FOR_EACH_RUN(line, first, end, ROWS * height, width * CHANNELS) {
        const int row = line / height;
        const int y = PICK(draws[row * DRAWS], IN_HEIGHT - height + 1) + line % height;
        const int x = PICK(draws[row * DRAWS + 1], IN_WIDTH - width + 1);
        copy_run(fill, 0, batch + (row * IN_HEIGHT + y) * IN_LINE + x * CHANNELS, first, end);
    }
}

/* The pixels that a triangle filter covers along one axis. It widens when shrinking, against aliasing. */
typedef struct {
    dtype centre, slope;
    int first, end;
} Taps;

INLINE Taps taps_of(const int out_index, const dtype start, const dtype step, const int length,
                    const int nearest) {
    const dtype centre = start + (out_index + REAL(0.5)) * step - REAL(0.5), radius = MAX(step, 1);
    if (nearest) {
        const int cell = MIN((int)(centre + REAL(0.5) + REAL(0x1p-10)), length - 1);
        const Taps one = {cell, 0, cell, cell + 1};
        return one;
    }
    const Taps taps = {centre, 1 / radius, MAX((int)(centre - radius + 1), 0),
                       MIN((int)(centre + radius + 1), length)};
    return taps;
}

INLINE dtype weight_of(const Taps taps, const int cell) {
    const dtype distance = (cell - taps.centre) * taps.slope;
    return MAX(1 - MAX(distance, -distance), 0);
}

/* Resizes the whole image or, if there are draws, a box of random area, aspect ratio and position. */
__kernel void resample(__global const SOURCE *batch, __global SOURCE *result, __global const float *draws,
                       const dtype least_area, const dtype most_area, const dtype least_log_ratio,
                       const dtype most_log_ratio, const int nearest SIZES) {
    FOR_EACH_RUN(line, first, end, ROWS * OUT_HEIGHT, OUT_WIDTH) {
        const int row = line / OUT_HEIGHT;
        dtype top = 0, left = 0, height = IN_HEIGHT, width = IN_WIDTH;
        if (draws) {
            __global const float *draw = draws + row * DRAWS;
            const dtype area = (least_area + draw[0] * (most_area - least_area)) * IN_HEIGHT * IN_WIDTH;
            const dtype wanted = sqrt(area * exp(least_log_ratio + draw[1] * (most_log_ratio - least_log_ratio)));
            width = CLAMP(wanted, area / IN_HEIGHT, IN_WIDTH);
            height = area / width;
            top = draw[2] * (IN_HEIGHT - height);
            left = draw[3] * (IN_WIDTH - width);
        }
        const Taps ys = taps_of(line % OUT_HEIGHT, top, height / OUT_HEIGHT, IN_HEIGHT, nearest);
        for (int out_index = first; out_index < end; out_index++) {
            const Taps xs = taps_of(out_index, left, width / OUT_WIDTH, IN_WIDTH, nearest);
            for (int c = 0; c < CHANNELS; c++) {
                dtype sum = 0, weights = 0;
                for (int y = ys.first; y < ys.end; y++)
                    for (int x = xs.first; x < xs.end; x++) {
                        const dtype weight = weight_of(ys, y) * weight_of(xs, x);
                        sum += weight * batch[(row * IN_HEIGHT + y) * IN_LINE + x * CHANNELS + c];
                        weights += weight;
                    }
                result[line * OUT_LINE + out_index * CHANNELS + c] = TO_RESULT(sum / weights);
            }
        }
    }
}

/* Transposes each sample, as a matrix of IN_HEIGHT x IN_WIDTH. */
__kernel void transpose(__global const SOURCE *batch, __global SOURCE *result SIZES) {
    FOR_EACH_RUN(line, first, end, ROWS * IN_WIDTH, IN_HEIGHT)
        for (int y = first; y < end; y++)
            result[line * IN_HEIGHT + y] = batch[(line / IN_WIDTH * IN_HEIGHT + y) * IN_WIDTH + line % IN_WIDTH];
}
