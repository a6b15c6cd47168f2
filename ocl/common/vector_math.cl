/* Mathematical functions on a vec. Use these, never the builtins themselves.
 *
 * On an AVX-512 processor that its compiler does not know, PoCL 3.0 generates AVX2 code but links the AVX-512
 * library, and a builtin on a 512-bit vector then aborts the process. So such a vector is split in two.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

#if WIDTH * sizeof_dtype > 32
#define VECTOR_BUILTIN(name) INLINE vec vec_##name(const vec x) { return (vec)(name(x.lo), name(x.hi)); }
#define VECTOR_BUILTIN_2(name) \
    INLINE vec vec_##name(const vec x, const vec y) { return (vec)(name(x.lo, y.lo), name(x.hi, y.hi)); }
#else
#define VECTOR_BUILTIN(name) INLINE vec vec_##name(const vec x) { return name(x); }
#define VECTOR_BUILTIN_2(name) INLINE vec vec_##name(const vec x, const vec y) { return name(x, y); }
#endif

VECTOR_BUILTIN(sqrt)
VECTOR_BUILTIN(expm1)
VECTOR_BUILTIN(log)
VECTOR_BUILTIN(log1p)
VECTOR_BUILTIN(sin)
VECTOR_BUILTIN(cos)
VECTOR_BUILTIN(tan)
VECTOR_BUILTIN(asin)
VECTOR_BUILTIN(acos)
VECTOR_BUILTIN(atan)
VECTOR_BUILTIN(sinh)
VECTOR_BUILTIN(cosh)
VECTOR_BUILTIN(asinh)
VECTOR_BUILTIN(acosh)
VECTOR_BUILTIN(atanh)
VECTOR_BUILTIN(floor)
VECTOR_BUILTIN(rint)
VECTOR_BUILTIN_2(pow)
VECTOR_BUILTIN_2(fmod)

#if WIDTH == 1
#define BITS_AS(type, v) JOIN(as_, type)(v)
#else
#define BITS_AS(type, v) NAME_AT_WIDTH(as_, type)(v)
#endif

INLINE vec vec_abs(const vec x) {
    return BITS_AS(dtype, BITS_AS(mask_lane, x) & ~BITS_AS(mask_lane, (vec)REAL(-0.0)));
}

/* NaN passes through. A compiler makes two instructions of the plain form, where AVX needs one. */
INLINE vec vec_relu(const vec x) {
#if IS_AVX2_VECTOR
    return __builtin_ia32_maxps256((vec)0, x);
#else
    return x < 0 ? (vec)0 : x;
#endif
}

/* Rounds to the nearest float16. `power` is the power of two in x, and a float16's last bit is 2^-10 of that.
 * Adding and subtracting `shift` rounds away all lower bits. */
INLINE vec vec_float16(const vec x) {
    const vec size = vec_abs(x);
    const vec power = BITS_AS(dtype, BITS_AS(mask_lane, size) & BITS_AS(mask_lane, (vec)INFINITY));
    const vec least = REAL(0x1p-14);
    const vec shift = (power < least ? least : power) * (sizeof_dtype == 8 ? REAL(0x1p42) : REAL(0x1p13));
    const vec rounded = size >= 65520 ? (vec)INFINITY : (size + shift) - shift;
    return x < 0 ? -rounded : rounded;
}

#if sizeof_dtype == 4
/* Rounds to the nearest bfloat16, which is the upper half of a float. A tie goes to the even neighbour. */
INLINE vec vec_bfloat16(const vec x) {
    const vec rounded = BITS_AS(float, (BITS_AS(uint, x) + 0x7fff + (BITS_AS(uint, x) >> 16 & 1)) & 0xffff0000);
    return x == x ? rounded : (vec)NAN;
}
#endif

#if sizeof_dtype == 8 || GPU_PROFILE
VECTOR_BUILTIN(exp)
VECTOR_BUILTIN(tanh)
VECTOR_BUILTIN(erf)
VECTOR_BUILTIN(erfc)
#else
/* PoCL does not inline its own versions of these, so a call spills every register and is several times
 * slower. */

/* Computes exp(x) as 2^n exp(r), with the whole number n that leaves |r| <= ln(2) / 2. Adding 1.5 * 2^23
 * rounds n into the lowest bits, and a further 126 makes them the exponent of 2^(n - 1). That scale keeps
 * n = 128 finite, and is 0 for n = -126, so results below 2e-38 are 0. The polynomial is the nearest one to
 * 2 exp(r), within 3e-9 of its value. The limits are written so that NaN passes through. */
INLINE vec vec_exp(vec x) {
    const vec least = -87.3f, most = 88.9f;
    x = least > x ? least : x;
    x = most < x ? most : x;
    const vec rounded = x * 1.44269504f + 12583038.0f, n = rounded - 12583038.0f;
    const vec r = x - n * 0.693145752f - n * 1.42860677e-6f, s = r * r;
    const vec tail = (0.083336775f + r * 0.0167374223f) + s * 0.00276292208f;
    const vec twice = (2 + 2 * r) + s * ((0.999999869f + r * 0.333330414f) + s * tail);
    return twice * BITS_AS(float, BITS_AS(uint, rounded) << 23);
}

/* Near 0, where the quotient cancels, this is Taylor's series. */
INLINE vec vec_tanh(const vec x) {
    const vec s = x * x;
    const vec series = x + x * s * (-1 / 3.0f + s * (2 / 15.0f + s * (-17 / 315.0f + s * (62 / 2835.0f))));
    return s < 0.09f ? series : 1 - 2 / (vec_exp(2 * x) + 1);
}

/* The quotient is the nearest one to erfc(z) exp(z^2), within 6e-9 of its value. Beyond z = 9.4, exp gives 0.
 * Its two polynomials and the exponential are three short chains of products, which run side by side. */
INLINE vec vec_erfc(const vec x) {
    const vec most = 9.4f, z = most < vec_abs(x) ? most : vec_abs(x);
    const vec above = 1 + z * (1.23032709f + z * (0.723065564f + z * (0.225118255f + z * 0.0319224824f)));
    const vec below =
        1 + z * (2.35870659f + z * (2.38457418f + z * (1.30941488f + z * (0.399041851f + z * 0.0565802977f))));
    const vec tail = above / below * vec_exp(-(x * x));
    return x < 0 ? 2 - tail : tail;
}

INLINE vec vec_erf(const vec x) {
    const vec s = x * x;
    const vec series = 1 + s * (-1 / 3.0f + s * (0.1f + s * (-1 / 42.0f + s * (1 / 216.0f - s * (1 / 1320.0f)))));
    return s < 0.25f ? 1.12837917f * x * series : 1 - vec_erfc(x);
}
#endif
