/* The host puts this file first in each program. It defines `dtype`, the unit's floating-point type.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#if sizeof_dtype == 8
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define dtype double
#else
#define dtype float
#endif

/* The built-in CPU kernels use explicit vectors, and have one work-item in a group. Without this hint,
 * Intel's CPU runtime would spend nine tenths of a build on vectorising across work-items. */
#if ALL_BUILT_IN && !GPU_PROFILE && defined(cl_intel_vec_len_hint)
#define __kernel __kernel __attribute__((intel_vec_len_hint(1)))
#endif
