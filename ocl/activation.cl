/* Activation functions on a vec, twins of those in znicz/activation_functions.py.
 *
 * A program defines ACTIVATION_<NAME>, and ALPHA and BETA where the function has constants.
 * activate(x) is the value. slope(x, y) is the derivative, from the input x or from y = activate(x);
 * the functions that can be fused into a layer use y alone. value_at and slope_at are the general
 * forms, which take the constants, and each lane's place in its sample, as arguments.
 */
#include "vector_math.cl"

#define SETTINGS const ivec place, const dtype alpha, const dtype beta
#define FUNCTION(value, derivative)                               \
    INLINE vec value_at(const vec x, SETTINGS) { return value; }  \
    INLINE vec slope_at(const vec x, const vec y, SETTINGS) { return derivative; }

#define LOGISTIC(x) (1 / (1 + vec_exp(-(x))))

#if defined(ACTIVATION_RELU)
/* Written so that NaN passes through. */
FUNCTION(x < 0 ? (vec)0 : x, y > 0 ? (vec)1 : (vec)0)
#elif defined(ACTIVATION_LEAKY_RELU)
FUNCTION(x < 0 ? alpha * x : x, y > 0 ? (vec)1 : (vec)alpha)
#elif defined(ACTIVATION_TANH)
FUNCTION(alpha * vec_tanh(beta * x), alpha * beta - beta / alpha * y * y)
#elif defined(ACTIVATION_SIGMOID)
FUNCTION(LOGISTIC(x), y * (1 - y))
#elif defined(ACTIVATION_SOFTPLUS)
FUNCTION((x < 0 ? (vec)0 : x) + vec_log1p(vec_exp(-vec_abs(x))), -vec_expm1(-y))
#elif defined(ACTIVATION_SILU)
FUNCTION(x * LOGISTIC(x), y + LOGISTIC(x) * (1 - y))
#elif defined(ACTIVATION_GELU)
#define NORMAL_CDF(x) (vec_erfc((x) * REAL(-0.7071067811865476)) / 2)
FUNCTION(x * NORMAL_CDF(x), NORMAL_CDF(x) + x * vec_exp(-x * x / 2) * REAL(0.3989422804014327))
#elif defined(ACTIVATION_LOG)
FUNCTION(vec_asinh(x), 1 / vec_sqrt(x * x + 1))
#elif defined(ACTIVATION_TANHLOG)
#define TANH_HEIGHT REAL(1.7159)
#define TANH_RATE REAL(0.6666)
#define TAIL_HEIGHT REAL(0.242528761112)
#define TAIL_RATE REAL(305.459953195)
FUNCTION(vec_abs(x) > 3 ? x / vec_abs(x) * TAIL_HEIGHT * vec_log(TAIL_RATE * vec_abs(x))
                        : TANH_HEIGHT * vec_tanh(TANH_RATE * x),
         vec_abs(x) > 3 ? TAIL_HEIGHT / vec_abs(x)
                        : TANH_HEIGHT * TANH_RATE - TANH_RATE / TANH_HEIGHT * y * y)
#elif defined(ACTIVATION_SINCOS)
#define IS_ODD (TO_MASK(place & 1) != 0)
FUNCTION(IS_ODD ? vec_sin(x) : vec_cos(x), IS_ODD ? vec_cos(x) : -vec_sin(x))
#elif defined(ACTIVATION_MUL)
FUNCTION(alpha * x, (vec)alpha)
#else
FUNCTION(x, (vec)1)
#endif

#ifndef ALPHA
#define ALPHA 0
#endif
#ifndef BETA
#define BETA 0
#endif
INLINE vec activate(const vec x) { return value_at(x, (ivec)0, ALPHA, BETA); }
INLINE vec slope(const vec x, const vec y) { return slope_at(x, y, (ivec)0, ALPHA, BETA); }

#undef SETTINGS
#undef FUNCTION
