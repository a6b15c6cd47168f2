/* Shows that a device can build and run a kernel at all. */
__kernel void squares(__global float *out) {
    const int i = get_global_id(0);
    out[i] = i * i;
}
