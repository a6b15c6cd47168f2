/* The matrix product C = A B. It computes the forward pass and both gradients of dense and convolutional
 * layers:
 *
 *     C[rows[m].y + n] = activate(bias[n] + sum over k of A[rows[m].x + steps[k].x] * B[steps[k].y + n])
 *
 * The tables `rows` and `steps` are the whole geometry. Each entry is a pair of offsets: .x into A, and .y
 * into C for a row or into B for a step. A row sums only over the runs of steps that fall inside the image,
 * so the inner loop has no bounds check and no division, and padding costs no arithmetic. `addend` is null,
 * or has the layout of C and is added before the activation.
 *
 * The host cuts the product into jobs. Core or group i runs those from job_edges[i] to job_edges[i + 1].
 * The modules product_cpu.py and product_gpu.py of znicz/compute/product write these tables.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "activation.cl"
#include "operand.cl"

/* The factors are not `restrict` on a GPU. Its compiler would move their loads before a barrier,
 * which would then wait for them. */
#if GPU_PROFILE
#define FACTOR __global const operand *
#else
#define FACTOR __global const operand *restrict
#endif
#define PRODUCT_PARAMETERS                                                                                    \
    FACTOR a, FACTOR b, __global const dtype *bias, __global const dtype *addend, __global dtype *restrict c, \
    __global const int2 *restrict rows, __global const int2 *restrict steps, __global const Job *restrict jobs, \
    __global const int *restrict job_edges
