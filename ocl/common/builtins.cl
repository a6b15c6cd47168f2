/* Declares the OpenCL builtins that the package's kernels call. The mathematical ones are declared for all
 * vector widths.
 *
 * PoCL 3, the OpenCL runtime for CPUs that pip installs, spends 0.4 s of every build on parsing its header of
 * all builtins, which is several times what the rest of most builds takes. So the host defines that header's
 * include guard, and adds this file in its place. A program that calls any other builtin still builds, with
 * the full header.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#if OWN_BUILTINS
#define BUILTIN __attribute__((overloadable))
#define CONST_BUILTIN __attribute__((overloadable, const))
#define ALL_WIDTHS(form, type, name)                                                                  \
    form(type, name) form(type##2, name) form(type##3, name) form(type##4, name) form(type##8, name) \
    form(type##16, name)
#define OF_ONE(type, name) type CONST_BUILTIN name(type);
#define OF_TWO(type, name) type CONST_BUILTIN name(type, type);
#if sizeof_dtype == 8
#define REALS(form, name) ALL_WIDTHS(form, float, name) ALL_WIDTHS(form, double, name)
#else
#define REALS(form, name) ALL_WIDTHS(form, float, name)
#endif
#define INTEGERS(form, name)                                                                  \
    ALL_WIDTHS(form, char, name) ALL_WIDTHS(form, uchar, name) ALL_WIDTHS(form, short, name) \
    ALL_WIDTHS(form, ushort, name) ALL_WIDTHS(form, int, name) ALL_WIDTHS(form, uint, name)  \
    ALL_WIDTHS(form, long, name) ALL_WIDTHS(form, ulong, name)
#define HALVES(n) float##n __attribute__((overloadable, pure)) vload_half##n(size_t, const __global half *);

size_t CONST_BUILTIN get_global_id(uint);
size_t CONST_BUILTIN get_global_size(uint);
size_t CONST_BUILTIN get_group_id(uint);
size_t CONST_BUILTIN get_num_groups(uint);
size_t CONST_BUILTIN get_local_id(uint);
size_t CONST_BUILTIN get_local_size(uint);
void BUILTIN __attribute__((convergent)) barrier(cl_mem_fence_flags);

REALS(OF_ONE, sqrt) REALS(OF_ONE, floor) REALS(OF_ONE, rint) REALS(OF_TWO, fmod) REALS(OF_TWO, pow)
REALS(OF_ONE, exp) REALS(OF_ONE, expm1) REALS(OF_ONE, log) REALS(OF_ONE, log1p)
REALS(OF_ONE, erf) REALS(OF_ONE, erfc)
REALS(OF_ONE, sin) REALS(OF_ONE, cos) REALS(OF_ONE, tan)
REALS(OF_ONE, asin) REALS(OF_ONE, acos) REALS(OF_ONE, atan)
REALS(OF_ONE, sinh) REALS(OF_ONE, cosh) REALS(OF_ONE, tanh)
REALS(OF_ONE, asinh) REALS(OF_ONE, acosh) REALS(OF_ONE, atanh)
INTEGERS(OF_TWO, mul_hi)
HALVES() HALVES(2) HALVES(4) HALVES(8)
float4 __attribute__((overloadable, pure)) vloada_half4(size_t, const __global half *);
void BUILTIN vstore_half_rte(dtype, size_t, __global half *);

#undef BUILTIN
#undef CONST_BUILTIN
#undef ALL_WIDTHS
#undef OF_ONE
#undef OF_TWO
#undef REALS
#undef INTEGERS
#undef HALVES
#endif
