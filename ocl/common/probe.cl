/* Tests whether a device can build and run a kernel. It uses the features of OpenCL C 1.2 that the other
 * kernels rely on: inlined functions, vectors, local memory, barriers and null pointers.
 *
 * Layout: `out` is a flat array.
 * Split: a work-item writes one value.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
static inline __attribute__((always_inline)) float4 squared(const float4 x) { return x * x; }

__kernel void squares(__global float *restrict out, __global const float *absent) {
    __local float4 held[1];
    const int i = get_global_id(0);
    held[0] = squared((float4)(i));
    barrier(CLK_LOCAL_MEM_FENCE);
    out[i] = absent ? *absent : held[0].w;
}
