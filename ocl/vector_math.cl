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
VECTOR_BUILTIN(asinh)
VECTOR_BUILTIN(sin)
VECTOR_BUILTIN(cos)

INLINE vec vec_abs(const vec x) { return x < 0 ? -x : x; }

#if sizeof_dtype == 8 || GPU_PROFILE
VECTOR_BUILTIN(tanh)
VECTOR_BUILTIN(erfc)
#else
/* PoCL's own is several times slower. Near 0, where the quotient cancels, this is Taylor's series. */
INLINE vec vec_tanh(const vec x) {
    const vec s = x * x;
    const vec series = x + x * s * (-1 / 3.0f + s * (2 / 15.0f + s * (-17 / 315.0f + s * (62 / 2835.0f))));
    return s < 0.09f ? series : 1 - 2 / (vec_exp(2 * x) + 1);
}

/* Likewise. The polynomial interpolates erfc(z) exp(z^2) / t at Chebyshev points, to 2e-7 of its value. */
INLINE vec vec_erfc(const vec x) {
    const vec t = 2 / (2 + vec_abs(x));
    vec sum = -0.493863649f + t * (0.28776831f - t * 0.059714919f);
    sum = 0.204853655f + t * (-0.0318417578f + t * (0.285697711f + t * sum));
    sum = 0.282082674f + t * (0.282445042f + t * (0.242572893f + t * sum));
    const vec tail = t * sum * vec_exp(-x * x);
    return x < 0 ? 2 - tail : tail;
}
#endif
