/* Defines `operand`, the type of a product's factors: `dtype`, or float16 values that widen as they are
 * loaded. vload_half is part of core OpenCL, so this works on devices without float16 arithmetic too.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

#if HALF_OPERANDS
#define operand half
#define READ_OPERAND(p) vload_half(0, p)
#define WRITE_OPERAND(p, v) vstore_half_rte(v, 0, p)
#if WIDTH == 1
#define LOAD_OPERANDS(p) vload_half(0, p)
#elif WIDTH == 16 /* No builtin takes a 512-bit vector; vector_math.cl says why. */
#define LOAD_OPERANDS(p) ((vec)(vload_half8(0, p), vload_half8(1, p)))
#else
#define LOAD_OPERANDS(p) JOIN(vload_half, WIDTH)(0, p)
#endif
#else
#define operand dtype
#define READ_OPERAND(p) (*(p))
#define WRITE_OPERAND(p, v) (*(p) = (v))
#define LOAD_OPERANDS(p) LOAD(p)
#endif
