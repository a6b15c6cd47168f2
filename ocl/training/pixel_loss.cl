/* Cross-entropy for each pixel, with an optional Dice loss. It gives each image's loss, mass and gradient.
 * The mass is the sum of the class weights of the image's labelled pixels.
 *
 * Layout: ROWS is the number of images. `logits` and their gradient `err_output` are (ROWS, PIXELS, CLASSES),
 * and `labels` is (ROWS, PIXELS). An image has FIELDS sums: its loss, its mass and its number of invalid
 * labels. With Dice, each class adds two: the overlap of the predicted and the true area, and the sum of both
 * areas. `parts` holds these sums for each of an image's PARTS, and `totals` for the whole image.
 * Split: the kernels run in this order, and an item of each is:
 * - score_pixels: one part of an image. Its pixels are consecutive on a CPU, and interleaved on a GPU.
 * - add_pixel_parts: one sum of one image.
 * - finish_images: one image.
 * - pixel_gradient: one pixel.
 * Speed: each exponential is taken once. `err_output` holds the probabilities until the last kernel.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector_math.cl"

/* The indices of an image's sums. The pairs of sums for Dice come last. */
#define LOSS 0
#define MASS 1
#define INVALID 2
#define FIRST_DICE_FIELD 3
#define WITHOUT_DICE (FIELDS == FIRST_DICE_FIELD)
/* The class of a label. It is -1 if the label is ignored, and CLASSES if it is invalid. */
#define CLASS_OF(x) ((x) < 0 || (x) == ignored ? -1 : (x) < CLASSES && (int)(x) == (x) ? (int)(x) : CLASSES)
#define WEIGHT_OF(c) (class_weights ? class_weights[c] : 1)

/* Writes the probabilities to `err_output`, and each part's sums to `parts`. */
__kernel void score_pixels(const dtype ignored, __global const dtype *logits, __global const dtype *labels,
                           __global const dtype *class_weights, __global dtype *err_output,
                           __global dtype *parts SIZES) {
    FOR_EACH(item, ROWS * PARTS) {
        const int part = item % PARTS, start = item / PARTS * PIXELS, part_length = CEIL_DIV(PIXELS, PARTS);
        const int end = start + (GPU_PROFILE ? PIXELS : MIN(PIXELS, (part + 1) * part_length));
        __global dtype *sums = parts + item * FIELDS, *dice_sums = sums + FIRST_DICE_FIELD;
        for (int field = FIRST_DICE_FIELD; field < FIELDS; field++) sums[field] = 0;
        dtype loss = 0, mass = 0, invalid = 0;
        for (int pixel = start + part * (GPU_PROFILE ? 1 : part_length); pixel < end;
             pixel += GPU_PROFILE ? PARTS : 1) {
            const int label = CLASS_OF(labels[pixel]);
            invalid += label == CLASSES;
            if (label < 0 || label == CLASSES) continue;
            __global const dtype *z = logits + pixel * CLASSES;
            __global dtype *p = err_output + pixel * CLASSES;
            dtype largest = z[0], sum = 0;
            for (int c = 1; c < CLASSES; c++) largest = MAX(largest, z[c]);
            for (int c = 0; c < CLASSES; c++) sum += p[c] = vec_exp(z[c] - largest);
            for (int c = 0; c < CLASSES; c++) p[c] /= sum;
            loss += WEIGHT_OF(label) * (largest - z[label] + vec_log(sum));
            mass += WEIGHT_OF(label);
            if (WITHOUT_DICE) continue;
            dice_sums[2 * label] += p[label];
            for (int c = 0; c < CLASSES; c++) dice_sums[2 * c + 1] += p[c] + (c == label);
        }
        sums[LOSS] = loss, sums[MASS] = mass, sums[INVALID] = invalid;
    }
}

__kernel void add_pixel_parts(__global const dtype *parts, __global dtype *totals SIZES) {
    FOR_EACH(item, ROWS * FIELDS) {
        dtype sum = 0;
        for (int part = 0; part < PARTS; part++)
            sum += parts[(item / FIELDS * PARTS + part) * FIELDS + item % FIELDS];
        totals[item] = sum;
    }
}

/* Writes each image's loss and mass. An image with invalid labels gets the loss -1, which the host reports.
 * The two totals of each class c are replaced by two terms of d(Dice loss)/d(p[c]), where p is a pixel's
 * probabilities. The first term applies only to the pixels of that class, and the second to all pixels. */
__kernel void finish_images(const dtype dice_weight, __global dtype *totals, __global dtype *losses,
                            __global dtype *masses SIZES) {
    FOR_EACH(image, ROWS) {
        __global dtype *sums = totals + image * FIELDS;
        const dtype weight_per_class = dice_weight * sums[MASS] / CLASSES;
        dtype loss = sums[LOSS];
        for (int field = FIRST_DICE_FIELD; field < FIELDS; field += 2) {
            /* Each + 1 smooths the score, so that a class that is absent does not give 0 / 0. */
            const dtype areas = sums[field + 1] + 1, score = (2 * sums[field] + 1) / areas;
            loss += weight_per_class * (1 - score);
            sums[field] = -2 * weight_per_class / areas;
            sums[field + 1] = weight_per_class * score / areas;
        }
        losses[image] = sums[INVALID] > 0 ? -1 : loss;
        masses[image] = sums[MASS];
    }
}

/* Replaces the probabilities in `err_output` by the gradient with respect to the logits. */
__kernel void pixel_gradient(const dtype ignored, __global const dtype *labels,
                             __global const dtype *class_weights, __global const dtype *totals,
                             __global dtype *err_output SIZES) {
    FOR_EACH(pixel, ROWS * PIXELS) {
        const int label = CLASS_OF(labels[pixel]);
        __global dtype *p = err_output + pixel * CLASSES;
        if (label < 0 || label == CLASSES) {
            for (int c = 0; c < CLASSES; c++) p[c] = 0;
            continue;
        }
        __global const dtype *slopes = totals + pixel / PIXELS * FIELDS + FIRST_DICE_FIELD;
#define SLOPE(c) (WITHOUT_DICE ? 0 : slopes[2 * (c) + 1] + ((c) == label ? slopes[2 * (c)] : 0))
        /* The first term is the cross-entropy's gradient. The second is Dice's, through the softmax. */
        dtype mean_slope = 0;
        for (int c = 0; c < CLASSES; c++) mean_slope += p[c] * SLOPE(c);
        for (int c = 0; c < CLASSES; c++)
            p[c] = WEIGHT_OF(label) * (p[c] - (c == label)) + p[c] * (SLOPE(c) - mean_slope);
    }
}
