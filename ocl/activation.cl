/* Activation functions on a vec, twins of those in znicz/activation_functions.py.
 *
 * A program defines ACTIVATION_<NAME>, and ALPHA and BETA where the function has constants.
 * activate(x) is the value. slope(x, y) is the derivative, from the input x or from y = activate(x);
 * the functions that can be fused into a layer use y alone.
 */
#include "vector.cl"

#define FUNCTION(value, derivative)                     \
    INLINE vec activate(const vec x) { return value; }  \
    INLINE vec slope(const vec x, const vec y) { return derivative; }

#if defined(ACTIVATION_RELU)
/* Written so that NaN passes through. */
FUNCTION(x < 0 ? (vec)0 : x, y > 0 ? (vec)1 : (vec)0)
#elif defined(ACTIVATION_TANH)
FUNCTION(ALPHA * tanh(BETA * x), ALPHA * BETA - BETA / ALPHA * y * y)
#elif defined(ACTIVATION_SIGMOID)
FUNCTION(1 / (1 + exp(-x)), y * (1 - y))
#elif defined(ACTIVATION_SOFTPLUS)
FUNCTION((x < 0 ? (vec)0 : x) + log1p(exp(-fabs(x))), -expm1(-y))
#else
FUNCTION(x, (vec)1)
#endif
