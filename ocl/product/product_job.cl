/* The matrix product behind dense layers and all three convolution passes:
 *
 *     C[rows[m].y + n] = activate(bias[n] + sum over k of A[rows[m].x + steps[k].x] * B[steps[k].y + n])
 *
 * The two tables of offsets are the whole geometry. A row sums only over the runs of steps that fall inside
 * the image, so the inner loop has no bounds check and no division, and padding costs no arithmetic.
 * `addend` is null, or has the layout of C and is added before the activation.
 * The host cuts the product into jobs, and core or work-group i runs those from tasks[i] to tasks[i + 1].
 * The modules product_cpu.py and product_gpu.py of znicz/compute/product write these tables.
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
    __global const int *restrict tasks
