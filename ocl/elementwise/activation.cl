/* An activation function on a vec, for kernels that apply it as they store or load.
 *
 * Activation.defines defines ACTIVATION_VALUE, ACTIVATION_SLOPE, ALPHA and BETA from the function's formula.
 * - activate(x) is the function's value.
 * - slope(x, y) is its derivative, from the input x or from y = activate(x). The functions that can be fused
 *   into a layer use only y, so such a layer passes 0 for x.
 * - value_at and slope_at are the general forms. They take the constants, and each lane's index in its
 *   sample, as arguments.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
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
