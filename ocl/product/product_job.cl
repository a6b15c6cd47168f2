/* The matrix product behind dense layers and all three convolution passes:
 *
 *     C[rows[m].y + n] = activate(bias[n] + sum over k of A[rows[m].x + steps[k].x] * B[steps[k].y + n])
 *
 * The two tables of offsets are the whole geometry. A row sums only over the runs of steps that fall inside
 * the image, so the inner loop has no bounds check and no division, and padding costs no arithmetic.
 * `addend` is null, or lies as C does and joins the sum.
 * The host cuts the product into jobs, and a task is a run of jobs. _convolution/product_*.py write them.
 */
#include "activation.cl"
#include "operand.cl"

/* Told that nothing writes the factors, a GPU's compiler moves their loads before a barrier,
 * which waits for them. */
#if GPU_PROFILE
#define FACTOR __global const operand *
#else
#define FACTOR __global const operand *restrict
#endif
#define PRODUCT_PARAMETERS                                                                                    \
    FACTOR a, FACTOR b, __global const dtype *bias, __global const dtype *addend, __global dtype *restrict c, \
    __global const int2 *restrict rows, __global const int2 *restrict steps, __global const Job *restrict jobs, \
    __global const int *restrict tasks
