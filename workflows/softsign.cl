/* The kernels of own_layer.py. Arrays are flat, and each work-item handles one value: the plainest split,
 * and enough for a layer that only passes through memory once. `dtype` is float or double. */

__kernel void softsign(__global const dtype *input, __global dtype *output) {
    const int i = get_global_id(0);
    output[i] = input[i] / (1 + fabs(input[i]));
}

__kernel void softsign_gradient(__global const dtype *input, __global const dtype *err_output,
                                __global dtype *err_input) {
    const int i = get_global_id(0);
    const dtype denominator = 1 + fabs(input[i]);
    err_input[i] = err_output[i] / (denominator * denominator);
}
