/* Mistakes that the Oclgrind check must catch, and one sound kernel that it must pass. */
__kernel void sound(__global int *values) { values[get_global_id(0)] = get_global_id(0); }

__kernel void racy(__global int *values) { values[0] = get_global_id(0); }

__kernel void out_of_bounds(__global int *values) { values[get_global_id(0) + 1] = 1; }
