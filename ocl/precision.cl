/* Opens every program: `dtype` is the unit's floating-point type. */
#if sizeof_dtype == 8
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define dtype double
#else
#define dtype float
#endif
