/* An activation function on a vec, for kernels that apply it as they store or load.
 *
 * Activation.defines defines ACTIVATION_VALUE, ACTIVATION_SLOPE, ALPHA and BETA from the function's formula.
 * activate(x) is the value. slope(x, y) is the derivative, from the input x or from y = activate(x);
 * the functions that can be fused into a layer use y alone. value_at and slope_at are the general
 * forms, which take the constants, and each lane's index in its sample, as arguments.
 */
#include "vector_math.cl"

#ifndef ACTIVATION_VALUE
#define ACTIVATION_VALUE return x;
#define ACTIVATION_SLOPE return 1;
#endif
#ifndef ALPHA
#define ALPHA 0
#endif
#ifndef BETA
#define BETA 0
#endif

INLINE vec value_at(const vec x, const ivec index, const dtype alpha, const dtype beta) { ACTIVATION_VALUE }
INLINE vec slope_at(const vec x, const vec y, const ivec index, const dtype alpha, const dtype beta) {
    ACTIVATION_SLOPE
}
INLINE vec activate(const vec x) { return value_at(x, (ivec)0, ALPHA, BETA); }
INLINE vec slope(const vec x, const vec y) { return slope_at(x, y, (ivec)0, ALPHA, BETA); }
