/* Mathematical functions on a vec. Use these, never the builtins themselves.
 *
 * On an AVX-512 processor that its compiler does not know, PoCL 3.0 generates AVX2 code but links the
 * AVX-512 library, and a builtin on a 512-bit vector then aborts the process. So those go by halves.
 */
#include "vector.cl"

#if WIDTH * sizeof_dtype > 32
#define VECTOR_BUILTIN(name) INLINE vec vec_##name(const vec x) { return (vec)(name(x.lo), name(x.hi)); }
#else
#define VECTOR_BUILTIN(name) INLINE vec vec_##name(const vec x) { return name(x); }
#endif

VECTOR_BUILTIN(sqrt)
VECTOR_BUILTIN(exp)
VECTOR_BUILTIN(expm1)
VECTOR_BUILTIN(log)
VECTOR_BUILTIN(log1p)
VECTOR_BUILTIN(erfc)
VECTOR_BUILTIN(asinh)
VECTOR_BUILTIN(sin)
VECTOR_BUILTIN(cos)

INLINE vec vec_abs(const vec x) { return x < 0 ? -x : x; }

#if sizeof_dtype == 8 || GPU_PROFILE
VECTOR_BUILTIN(tanh)
#else
/* PoCL's own takes ten times as long. Near 0, where the quotient cancels, this is Taylor's series. */
INLINE vec vec_tanh(const vec x) {
    const vec s = x * x;
    const vec series = x + x * s * (-1 / 3.0f + s * (2 / 15.0f + s * (-17 / 315.0f + s * (62 / 2835.0f))));
    return s < 0.09f ? series : 1 - 2 / (vec_exp(2 * x) + 1);
}
#endif
