/* Depthwise convolution, where each channel has one filter of its own. `depthwise_images` is the forward pass
 * or, with TRANSPOSED, the input's gradient. `depthwise_filters` is the filters' gradient.
 *
 * Layout: the input is (BATCH, HEIGHT, LENGTH, CHANNELS), and the output is (BATCH, OUT_HEIGHT, OUT_LENGTH,
 * CHANNELS). So LENGTH is the image's width, whereas WIDTH is that of a vector. The filters are (KY, KX,
 * CHANNELS), so every load runs along the channels.
 * Split: an item of `depthwise_images` computes RUN neighbouring pixels of a line, for WIDTH channels. An
 * item of `depthwise_filters` computes RUN neighbouring taps of a filter's row, for WIDTH channels. It sums
 * over one part of the output's lines, and sum_parts.cl then adds the parts.
 * Speed: a matrix product for each channel would have one column, and fill one lane. Here all lanes work. The
 * RUN sums stay in registers, and do not wait for each other.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "activation.cl"
#include "operand.cl"

#define CHANNEL_VECTORS (CHANNELS / WIDTH)
#define EACH_IN_RUN(i) UNROLL for (int i = 0; i < RUN; i++)
#define IS_BELOW(cell, end) ((uint)(cell) < (uint)(end))
#define LINE_OF(array, n, y, height, length) ((array) + ((n) * (height) + (y)) * (length) * CHANNELS + channel)
#define IMAGE_PARAMETERS                                                               \
    __global const operand *restrict source, __global const operand *restrict filters, \
    __global const dtype *bias, __global dtype *restrict result SIZES
#define GRADIENT_PARAMETERS                                                           \
    __global const operand *restrict images, __global const operand *restrict errors, \
    __global dtype *restrict parts, const int part_count SIZES

#if defined(KX) && KX <= 7
#define UNROLL_TAPS UNROLL
#else
#define UNROLL_TAPS
#endif

/* Along one axis, returns the source's coordinate that the pixel `first + i` reads at a tap. `offset` is the
 * tap's offset less the padding. The coordinate may lie outside the source. It is -1 if the stride skips that
 * tap. `first` is kept apart from `i`, so that the compiler can fold the modulo if the stride divides RUN. */
INLINE int source_coordinate(const int transposed, const uint first, const int i, const int offset,
                             const int slide) {
    if (!transposed) return (first + i) * slide + offset;
    const int distance = first % slide + i - offset;
    return distance % slide ? -1 : (int)(first / slide) + distance / slide;
}

/* Convolves `source` with the filters, and stores `result` with the bias and the activation applied. */
HOT filter_images(const int worker, const int workers, IMAGE_PARAMETERS) {
    const int from_height = TRANSPOSED ? OUT_HEIGHT : HEIGHT, from_length = TRANSPOSED ? OUT_LENGTH : LENGTH;
    const int height = TRANSPOSED ? HEIGHT : OUT_HEIGHT, length = TRANSPOSED ? LENGTH : OUT_LENGTH;
    const uint run_count = CEIL_DIV(length, RUN);
    FOR_SHARE(item, BATCH * height * (int)run_count * CHANNEL_VECTORS, worker, workers) {
        const uint run_index = (uint)item / CHANNEL_VECTORS, line = run_index / run_count;
        const int n = line / height, y = line % height, first_x = run_index % run_count * RUN;
        FOR_OWN_VECTORS(channel, (uint)item % CHANNEL_VECTORS, CHANNELS) {
            vec sums[RUN];
            EACH_IN_RUN(i) sums[i] = bias ? LOAD(bias + channel) : (vec)0;
            for (int ky = 0; ky < KY; ky++) {
                const int from_y = source_coordinate(TRANSPOSED, y, 0, ky * DILATION_Y - TOP, SLIDE_Y);
                if (!IS_BELOW(from_y, from_height)) continue;
                __global const operand *from = LINE_OF(source, n, from_y, from_height, from_length);
                if (!TRANSPOSED && ky >= KY - SLIDE_Y) /* Prefetch what only the next output line reads. */
                    for (int x = first_x * SLIDE_X; x < (first_x + RUN) * SLIDE_X; x++)
                        PREFETCH(from + (SLIDE_Y * LENGTH + x) * CHANNELS);
                UNROLL_TAPS for (int kx = 0; kx < KX; kx++) {
                    const vec filter = LOAD_OPERANDS(filters + (ky * KX + kx) * CHANNELS + channel);
                    EACH_IN_RUN(i) {
                        const int x = source_coordinate(TRANSPOSED, first_x, i, kx * DILATION_X - LEFT,
                                                        SLIDE_X);
                        if (IS_BELOW(x, from_length)) sums[i] += LOAD_OPERANDS(from + x * CHANNELS) * filter;
                    }
                }
            }
            __global dtype *to = LINE_OF(result, n, y, height, length);
            EACH_IN_RUN(i) PREFETCH(to + (length + first_x + i) * CHANNELS); /* the next line */
            EACH_IN_RUN(i) if (first_x + i < length) STORE(to + (first_x + i) * CHANNELS, activate(sums[i]));
        }
    }
}

__kernel void depthwise_images(IMAGE_PARAMETERS) {
    filter_images(get_global_id(0), get_global_size(0), source, filters, bias, result PASS_SIZES);
}

/* Writes the filters' gradient as partial sums. `parts` is (part_count, KY, KX, CHANNELS). */
HOT sum_taps(const int worker, const int workers, GRADIENT_PARAMETERS) {
    const int part_lines = CEIL_DIV(BATCH * OUT_HEIGHT, part_count), run_count = CEIL_DIV(KX, RUN);
    FOR_SHARE(item, part_count * KY * run_count * CHANNEL_VECTORS, worker, workers) {
        const int run_index = item / CHANNEL_VECTORS, first_kx = run_index % run_count * RUN;
        const int ky = run_index / run_count % KY, part = run_index / run_count / KY;
        const int end_line = MIN((part + 1) * part_lines, BATCH * OUT_HEIGHT);
        FOR_OWN_VECTORS(channel, item % CHANNEL_VECTORS, CHANNELS) {
            vec sums[RUN] = {0};
            for (int line = part * part_lines; line < end_line; line++) {
                const int n = line / OUT_HEIGHT, out_y = line % OUT_HEIGHT;
                const int y = source_coordinate(0, out_y, 0, ky * DILATION_Y - TOP, SLIDE_Y);
                if (!IS_BELOW(y, HEIGHT)) continue;
                __global const operand *image_line = LINE_OF(images, n, y, HEIGHT, LENGTH);
                __global const operand *error_line = LINE_OF(errors, n, out_y, OUT_HEIGHT, OUT_LENGTH);
                for (int out_x = 0; out_x < OUT_LENGTH; out_x++) {
                    const vec error = LOAD_OPERANDS(error_line + out_x * CHANNELS);
                    EACH_IN_RUN(i) {
                        const int x = source_coordinate(0, out_x, 0, (first_kx + i) * DILATION_X - LEFT,
                                                        SLIDE_X);
                        if (first_kx + i < KX && IS_BELOW(x, LENGTH))
                            sums[i] += LOAD_OPERANDS(image_line + x * CHANNELS) * error;
                    }
                }
            }
            __global dtype *to = parts + ((part * KY + ky) * KX + first_kx) * CHANNELS + channel;
            EACH_IN_RUN(i) if (first_kx + i < KX) STORE(to + i * CHANNELS, sums[i]);
        }
    }
}

__kernel void depthwise_filters(GRADIENT_PARAMETERS) {
    sum_taps(get_global_id(0), get_global_size(0), images, errors, parts, part_count PASS_SIZES);
}
