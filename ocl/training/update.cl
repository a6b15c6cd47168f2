/* The optimizers' update rule. veles_lite/znicz/compute/update/rule.py has the same rule for NumPy.
 *
 * Layout: see bundles.cl. A member is a tensor's `value`, its `gradient` and `penalty`, and the optimizer's
 * state for it. An array that the tensor's settings do not need is null.
 * Split: see bundles.cl.
 * Speed: one launch serves many tensors. The update is bound by memory, so each array is read once and
 * written once, in whole vectors. The branches on settings go the same way for all values, and cost little.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "bundles.cl"
#include "vector_math.cl"

typedef struct {
    dtype rate, l2, l1, decoupled, moment, nesterov, beta2, epsilon, acc_alpha, acc_beta, gd_alpha, gd_beta;
} Rule;

typedef struct {
    dtype rate_factor, gradient_scale, clip_value, first_correction, second_correction;
} Step;

#define SMALLEST ((vec)(sizeof_dtype == 4 ? FLT_MIN : 0))

/* A moment without gradient decays into subnormal numbers and stays there, and those are slow on many CPUs. */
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

INLINE void apply_rule(const Rule rule, const Step step, const dtype scale, const int at, const int count,
                       __global dtype *value, __global const dtype *gradient, __global const dtype *penalty,
                       __global dtype *first_moment, __global dtype *second_moment, __global dtype *filtered) {
    const dtype rate = rule.rate * step.rate_factor;
    vec x = load(value + at, count), direction = load(gradient + at, count) * scale;
    if (step.clip_value != 0) {
        const vec limit = (vec)(step.clip_value);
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
        direction = first * step.first_correction / (root(second) * step.second_correction + rule.epsilon);
    } else if (first_moment) {
        const vec first = flush(rule.moment * load(first_moment + at, count) + direction);
        store(first_moment + at, count, first);
        direction = rule.nesterov != 0 ? direction + rule.moment * first : first;
    }
    store(value + at, count, x - rate * direction);
}

/* `rules` has a Rule for each member. `clipping` is null, or what measure_norm wrote. */
__kernel void update(const Step step, __global const Rule *rules, __global const dtype *clipping, BUNDLE) {
    const dtype scale = step.gradient_scale * (clipping ? clipping[1] : 1);
    FOR_EACH_PIECE {
        TAKE_PIECE
        const Rule rule = rules[first_member + member];
        FOR_OWN_VALUES(apply_rule(rule, step, scale, at, count, value, gradient, penalty, first_moment,
                                  second_moment, filtered))
    }
}
