/* The matrix product behind dense layers and all three convolution passes:
 *
 *     C[rows[m].y + n] = activate(bias[n] + sum over k of A[rows[m].x + steps[k].x] * B[steps[k].y + n])
 *
 * The two tables of offsets are the whole geometry. They hold only taps that fall inside the image, so
 * the inner loop has no bounds check and no division, and padding costs no arithmetic.
 * The host cuts the product into jobs, and a task is a run of jobs. _convolution/product.py writes them.
 */
#include "activation.cl"
#include "operand.cl"

typedef struct {
    int first_row, end_row, first_step, end_step, first_column, end_column;
    int a_base, b_base, c_base, bias_base;
    int starts, finishes; /* whether this is the first job, and the last, to add to its part of C */
} Job;

#define PRODUCT_PARAMETERS                                                                              \
    __global const operand *restrict a, __global const operand *restrict b, __global const dtype *bias, \
    __global dtype *restrict c, __global const int2 *restrict rows, __global const int2 *restrict steps, \
    __global const Job *restrict jobs, __global const int *restrict tasks
