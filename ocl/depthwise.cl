/* Depthwise convolution, where each channel has one filter of its own, in all three passes.
 *
 * Layout: images are NHWC and filters are (taps, channels), so every load runs along the channels.
 * Split: an item is one vector of channels, of one pixel; for the filters' gradient, of one tap over one
 * part of the output rows. sum_parts.cl adds the parts.
 * Speed: with nothing to sum over channels a matrix product would fill one lane; here all lanes work.
 */
#include "activation.cl"
#include "operand.cl"

#define CHANNEL_VECTORS (CHANNELS / WIDTH)
#define INPUT_AT(n, y, x) ((((n) * HEIGHT + (y)) * LENGTH + (x)) * CHANNELS + channel)
#define OUTPUT_AT(n, y, x) ((((n) * OUT_HEIGHT + (y)) * OUT_LENGTH + (x)) * CHANNELS + channel)
#define FILTER(ky, kx) LOAD_OPERANDS(filters + ((ky) * KX + (kx)) * CHANNELS + channel)
#define IMAGE_PARAMETERS                                                             \
    __global const operand *restrict source, __global const operand *restrict filters, \
    __global const dtype *bias, __global dtype *restrict result

__kernel void depthwise_forward(IMAGE_PARAMETERS SIZES) {
    FOR_EACH(item, BATCH * OUT_HEIGHT * OUT_LENGTH * CHANNEL_VECTORS) {
        const int pixel = item / CHANNEL_VECTORS, line = pixel / OUT_LENGTH;
        const int n = line / OUT_HEIGHT, oy = line % OUT_HEIGHT, ox = pixel % OUT_LENGTH;
        FOR_OWN_VECTORS(channel, item % CHANNEL_VECTORS, CHANNELS) {
            vec sum = bias ? LOAD(bias + channel) : (vec)0;
            for (int ky = 0; ky < KY; ky++) {
                const int y = oy * SLIDE_Y - TOP + ky * DILATION_Y;
                if (y < 0 || y >= HEIGHT) continue;
                for (int kx = 0; kx < KX; kx++) {
                    const int x = ox * SLIDE_X - LEFT + kx * DILATION_X;
                    if (x >= 0 && x < LENGTH)
                        sum += LOAD_OPERANDS(source + INPUT_AT(n, y, x)) * FILTER(ky, kx);
                }
            }
            STORE(result + OUTPUT_AT(n, oy, ox), activate(sum));
        }
    }
}

__kernel void depthwise_transposed(IMAGE_PARAMETERS SIZES) {
    FOR_EACH(item, BATCH * HEIGHT * LENGTH * CHANNEL_VECTORS) {
        const int pixel = item / CHANNEL_VECTORS, line = pixel / LENGTH;
        const int n = line / HEIGHT, y = line % HEIGHT, x = pixel % LENGTH;
        FOR_OWN_VECTORS(channel, item % CHANNEL_VECTORS, CHANNELS) {
            vec sum = bias ? LOAD(bias + channel) : (vec)0;
            for (int ky = 0; ky < KY; ky++) {
                const int top = y + TOP - ky * DILATION_Y, oy = top / SLIDE_Y;
                if (top < 0 || top % SLIDE_Y || oy >= OUT_HEIGHT) continue;
                for (int kx = 0; kx < KX; kx++) {
                    const int left = x + LEFT - kx * DILATION_X, ox = left / SLIDE_X;
                    if (left >= 0 && left % SLIDE_X == 0 && ox < OUT_LENGTH)
                        sum += LOAD_OPERANDS(source + OUTPUT_AT(n, oy, ox)) * FILTER(ky, kx);
                }
            }
            STORE(result + INPUT_AT(n, y, x), activate(sum));
        }
    }
}

__kernel void depthwise_filters(__global const operand *restrict images,
                                __global const operand *restrict errors,
                                __global dtype *restrict parts, const int count SIZES) {
    const int part_lines = CEIL_DIV(BATCH * OUT_HEIGHT, count);
    FOR_EACH(item, count * KY * KX * CHANNEL_VECTORS) {
        const int tap = item / CHANNEL_VECTORS % (KY * KX), part = item / (CHANNEL_VECTORS * KY * KX);
        const int end_line = MIN((part + 1) * part_lines, BATCH * OUT_HEIGHT);
        const int dy = tap / KX * DILATION_Y - TOP, dx = tap % KX * DILATION_X - LEFT;
        const int first = CEIL_DIV(MAX(-dx, 0), SLIDE_X);
        const int end = MIN(CEIL_DIV(LENGTH - dx, SLIDE_X), OUT_LENGTH);
        FOR_OWN_VECTORS(channel, item % CHANNEL_VECTORS, CHANNELS) {
            vec sum = 0;
            for (int line = part * part_lines; line < end_line; line++) {
                const int n = line / OUT_HEIGHT, oy = line % OUT_HEIGHT, y = oy * SLIDE_Y + dy;
                if (y < 0 || y >= HEIGHT) continue;
                for (int ox = first; ox < end; ox++)
                    sum += LOAD_OPERANDS(images + INPUT_AT(n, y, ox * SLIDE_X + dx)) *
                           LOAD_OPERANDS(errors + OUTPUT_AT(n, oy, ox));
            }
            STORE(parts + (part * KY * KX + tap) * CHANNELS + channel, sum);
        }
    }
}
