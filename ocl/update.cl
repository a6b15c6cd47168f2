/* The update rule, the twin of veles_lite/znicz/_update/rule.py, and what prepares gradients for it.
 *
 * Layout: every tensor is a flat array, and its gradient and optimizer slots lie like it. A slot that the
 * settings do not need is a null pointer.
 * Work split: one launch takes a layer's weights and its bias. Work-items share each one's vectors, and
 * work-item 0 takes the values that do not fill a vector.
 * Why it is fast: the update is bound by memory, so each array is read once and written once, in whole
 * vectors. The branches on settings are the same for all values and hide behind the loads, which lets one
 * build serve every optimizer and every shape.
 */
#include "vector.cl"
#include "vector_math.cl"

typedef struct {
    dtype rate, l2, l1, decoupled, moment, nesterov, beta2, epsilon, acc_alpha, acc_beta, gd_alpha, gd_beta;
    dtype rate_factor, gradient_scale, clip_value, first_correction, second_correction;
} Rule;

typedef union {
    vec whole;
    dtype lane[WIDTH];
} Lanes;

#define ZERO ((vec)(0))
#define SMALLEST ((vec)(sizeof_dtype == 4 ? FLT_MIN : 0))

/* The first `count` values at `from`, then zeros. */
INLINE vec load(__global const dtype *from, const int count) {
    if (count == WIDTH) return LOAD(from);
    Lanes some = {ZERO};
    for (int i = 0; i < count; i++) some.lane[i] = from[i];
    return some.whole;
}

INLINE void store(__global dtype *to, const int count, const vec value) {
    if (count == WIDTH) {
        STORE(to, value);
        return;
    }
    Lanes some = {value};
    for (int i = 0; i < count; i++) to[i] = some.lane[i];
}

/* A moment without gradient decays into subnormal numbers and stays there, which many CPUs crawl through. */
INLINE vec flush(const vec x) { return ((x < SMALLEST) & (x > -SMALLEST)) ? ZERO : x; }

/* PoCL calls sqrt out of line, which spills every register. Clang joins these lanes into one instruction. */
INLINE vec root(const vec x) {
#if defined(__clang__) && !defined(__SPIR__) && !GPU_PROFILE && sizeof_dtype == 4
    vec y = x;
    UNROLL for (int i = 0; i < WIDTH; i++) y[i] = __builtin_sqrtf(x[i]);
    return y;
#else
    return vec_sqrt(x);
#endif
}

/* Runs `call`, an expression of `at` and `count`, on this work-item's part of `length` values. */
#define FOR_EACH_PIECE(length, call)                                  \
    FOR_EACH(piece, (length) / WIDTH) {                               \
        const int at = piece * WIDTH, count = WIDTH;                  \
        call;                                                         \
    }                                                                 \
    if ((length) % WIDTH && get_global_id(0) == 0) {                  \
        const int count = (length) % WIDTH, at = (length) - count;    \
        call;                                                         \
    }

INLINE void apply_rule(const Rule rule, const dtype scale, const int at, const int count,
                       __global dtype *value, __global const dtype *gradient, __global const dtype *penalty,
                       __global dtype *first_moment, __global dtype *second_moment, __global dtype *filtered) {
    const dtype rate = rule.rate * rule.rate_factor;
    vec x = load(value + at, count), direction = load(gradient + at, count) * scale;
    if (rule.clip_value != 0) {
        const vec limit = (vec)(rule.clip_value);
        direction = direction > limit ? limit : direction < -limit ? -limit : direction;
    }
    if (rule.l2 != 0 || rule.l1 != 0) {
        const vec decay = rule.l2 * x + (x > ZERO ? (vec)(rule.l1) : x < ZERO ? (vec)(-rule.l1) : ZERO);
        if (rule.decoupled != 0) x -= rate * decay;
        else direction += decay;
    }
    if (penalty) direction += load(penalty + at, count);
    if (filtered) {
        const vec mean = flush(rule.acc_alpha * direction + rule.acc_beta * load(filtered + at, count));
        store(filtered + at, count, mean);
        direction = rule.gd_beta * direction + rule.gd_alpha * mean;
    }
    if (second_moment) {
        vec first = load(first_moment + at, count), second = load(second_moment + at, count);
        first = flush(first + (1 - rule.moment) * (direction - first));
        second = flush(second + (1 - rule.beta2) * (direction * direction - second));
        store(first_moment + at, count, first);
        store(second_moment + at, count, second);
        direction = first * rule.first_correction / (root(second) * rule.second_correction + rule.epsilon);
    } else if (first_moment) {
        const vec first = flush(rule.moment * load(first_moment + at, count) + direction);
        store(first_moment + at, count, first);
        direction = rule.nesterov != 0 ? direction + rule.moment * first : first;
    }
    store(value + at, count, x - rate * direction);
}

#define TENSOR(t)                                                                                        \
    const int t##_length, __global dtype *t, __global const dtype *t##_gradient,                         \
        __global const dtype *t##_penalty, __global dtype *t##_first, __global dtype *t##_second,        \
        __global dtype *t##_filtered
#define UPDATE(t)                                                                                        \
    FOR_EACH_PIECE(t##_length, apply_rule(t##_rule, t##_rule.gradient_scale * clip, at, count, t,        \
                                          t##_gradient, t##_penalty, t##_first, t##_second, t##_filtered))

/* `clipping` is null, or what measure_norm wrote. */
__kernel void update(const Rule weights_rule, const Rule bias_rule, __global const dtype *clipping,
                     TENSOR(weights), TENSOR(bias)) {
    const dtype clip = clipping ? clipping[1] : 1;
    UPDATE(weights)
    UPDATE(bias)
}

INLINE void add_piece(const int fresh, const dtype share, const int count, __global const dtype *gradient,
                      __global dtype *total) {
    store(total, count, (fresh ? ZERO : load(total, count)) + share * load(gradient, count));
}

/* Sums the gradients of tied layers, or of several minibatches. */
__kernel void add_gradient(const int fresh, const dtype share, const int length,
                           __global const dtype *gradient, __global dtype *total) {
    FOR_EACH_PIECE(length, add_piece(fresh, share, count, gradient + at, total + at))
}

/* Work-items share the vectors of columns, and walk down each twice. */
__kernel void orthogonality(const dtype factor, const int rows, const int columns,
                            __global const dtype *weights, __global dtype *penalty) {
    FOR_EACH(piece, VECTORS(columns)) {
        const int at = piece * WIDTH, count = MIN(WIDTH, columns - at);
        vec sum = ZERO;
        for (int row = 0; row < rows; row++) sum += load(weights + row * columns + at, count);
        for (int row = 0, i = at; row < rows; row++, i += columns)
            store(penalty + i, count, (sum - load(weights + i, count)) * (factor / rows));
    }
}

/* Each work-item adds its share of the squares to a partial sum of its own, so the order is fixed. */
__kernel void add_squares(const int length, __global const dtype *gradient, __global dtype *partial) {
    Lanes sum = {ZERO};
#if GPU_PROFILE
    for (size_t i = get_global_id(0); i < length; i += get_global_size(0)) sum.whole += gradient[i] * gradient[i];
#else
    vec x;
    FOR_EACH_PIECE(length, (x = load(gradient + at, count), sum.whole += x * x))
#endif
    dtype total = partial[get_global_id(0)];
    for (int i = 0; i < WIDTH; i++) total += sum.lane[i];
    partial[get_global_id(0)] = total;
}

/* One work-group empties the partial sums into `clipping`: the norm, and the factor that caps it. */
__kernel void measure_norm(const dtype scale, const dtype limit, const int parts, __global dtype *partial,
                           __global dtype *clipping) {
    __local dtype sums[NORM_GROUP];
    dtype sum = 0;
    for (int i = get_local_id(0); i < parts; i += get_local_size(0)) {
        sum += partial[i];
        partial[i] = 0;
    }
    sums[get_local_id(0)] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0) {
        for (int i = 1; i < get_local_size(0); i++) sum += sums[i];
        const dtype norm = sqrt(sum) * scale, factor = limit / (norm + REAL(1e-6));
        clipping[0] = norm;
        clipping[1] = factor > 1 ? 1 : factor;
    }
}
