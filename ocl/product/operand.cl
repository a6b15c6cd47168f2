/* The factors of a product: `dtype` values, or halves that widen to float as they load.
 * vload_half is core OpenCL, so halves work on devices without half arithmetic too. */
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
