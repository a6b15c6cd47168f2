/* Cross-entropy for each pixel, with an optional Dice loss. It gives each image's loss, mass and gradient.
 * The mass is the sum of the class weights of the image's labelled pixels.
 *
 * Layout: `logits` and `errors` are (ROWS, PIXELS, CLASSES), and `labels` is (ROWS, PIXELS). An image has FIELDS
 * sums: its loss, its mass and its number of invalid labels. With Dice, each class adds two: the overlap of the
 * predicted and the true area, and the sum of both areas. `parts` holds these sums for each of an image's PARTS.
 * Work split: the kernels run in the order of this file. A work-item takes one part of an image in the first,
 * which is consecutive pixels on a CPU and interleaved ones on a GPU. In the others it takes one sum, one image
 * and one pixel.
 * Why it is fast: each exponential is taken once, and `errors` keeps the probabilities between the passes.
 */
#include "vector_math.cl"

/* The index of the first Dice field. Without Dice, it equals FIELDS. */
#define FIRST_OF_CLASSES 3
/* The class of a label. It is -1 if the label is ignored, and CLASSES if it is invalid. */
#define CLASS_OF(x) ((x) < 0 || (x) == ignored ? -1 : (x) < CLASSES && (int)(x) == (x) ? (int)(x) : CLASSES)
#define WEIGHT_OF(c) (class_weights ? class_weights[c] : 1)

__kernel void score_pixels(const dtype ignored, __global const dtype *logits, __global const dtype *labels,
                           __global const dtype *class_weights, __global dtype *errors,
                           __global dtype *parts SIZES) {
    FOR_EACH(item, ROWS * PARTS) {
        const int part = item % PARTS, start = item / PARTS * PIXELS, run = CEIL_DIV(PIXELS, PARTS);
        const int end = start + (GPU_PROFILE ? PIXELS : MIN(PIXELS, (part + 1) * run));
        __global dtype *sums = parts + item * FIELDS, *of_classes = sums + FIRST_OF_CLASSES;
        for (int field = FIRST_OF_CLASSES; field < FIELDS; field++) sums[field] = 0;
        dtype loss = 0, mass = 0, invalid = 0;
        for (int pixel = start + part * (GPU_PROFILE ? 1 : run); pixel < end; pixel += GPU_PROFILE ? PARTS : 1) {
            const int label = CLASS_OF(labels[pixel]);
            invalid += label == CLASSES;
            if (label < 0 || label == CLASSES) continue;
            __global const dtype *z = logits + pixel * CLASSES;
            __global dtype *p = errors + pixel * CLASSES;
            dtype largest = z[0], sum = 0;
            for (int c = 1; c < CLASSES; c++) largest = MAX(largest, z[c]);
            for (int c = 0; c < CLASSES; c++) sum += p[c] = vec_exp(z[c] - largest);
            for (int c = 0; c < CLASSES; c++) p[c] /= sum;
            loss += WEIGHT_OF(label) * (largest - z[label] + vec_log(sum));
            mass += WEIGHT_OF(label);
            if (FIELDS == FIRST_OF_CLASSES) continue;
            of_classes[2 * label] += p[label];
            for (int c = 0; c < CLASSES; c++) of_classes[2 * c + 1] += p[c] + (c == label);
        }
        sums[0] = loss, sums[1] = mass, sums[2] = invalid;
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
 * Each class's two totals are replaced by the two parts of the Dice loss's gradient at its probability: the
 * first applies only to pixels of that class, and the second to all pixels. */
__kernel void finish_images(const dtype dice, __global dtype *totals, __global dtype *losses,
                            __global dtype *masses SIZES) {
    FOR_EACH(row, ROWS) {
        __global dtype *sums = totals + row * FIELDS;
        const dtype share = dice * sums[1] / CLASSES;
        dtype loss = sums[0];
        for (int field = FIRST_OF_CLASSES; field < FIELDS; field += 2) {
            const dtype areas = sums[field + 1] + 1, score = (2 * sums[field] + 1) / areas;
            loss += share * (1 - score);
            sums[field] = -2 * share / areas;
            sums[field + 1] = share * score / areas;
        }
        losses[row] = sums[2] > 0 ? -1 : loss;
        masses[row] = sums[1];
    }
}

__kernel void pixel_gradient(const dtype ignored, __global const dtype *labels,
                             __global const dtype *class_weights, __global const dtype *totals,
                             __global dtype *errors SIZES) {
    FOR_EACH(pixel, ROWS * PIXELS) {
        const int label = CLASS_OF(labels[pixel]);
        __global dtype *p = errors + pixel * CLASSES;
        if (label < 0 || label == CLASSES) {
            for (int c = 0; c < CLASSES; c++) p[c] = 0;
            continue;
        }
        __global const dtype *slopes = totals + pixel / PIXELS * FIELDS + FIRST_OF_CLASSES;
#define SLOPE(c) (FIELDS == FIRST_OF_CLASSES ? 0 : slopes[2 * (c) + 1] + ((c) == label ? slopes[2 * (c)] : 0))
        dtype mean_slope = 0;
        for (int c = 0; c < CLASSES; c++) mean_slope += p[c] * SLOPE(c);
        for (int c = 0; c < CLASSES; c++)
            p[c] = WEIGHT_OF(label) * (p[c] - (c == label)) + p[c] * (SLOPE(c) - mean_slope);
    }
}
