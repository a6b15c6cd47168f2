/* The product of product_job.cl on a CPU.
 *
 * Layout: B is read where it lies or, if `packed`, from panels of PANEL adjacent columns.
 * Split: a work-group is one work-item, which runs one task. A job is one panel by a run of rows and
 * steps, sized so that its share of B stays in the second-level cache.
 * Speed: see register_block.cl. Bias and activation are applied while the block is in registers.
 */
#include "product_job.cl"
#include "register_block.cl"

#define STEPS_AHEAD 16

HOT run_task(const int task, PRODUCT_PARAMETERS, const int packed) {
    for (int index = tasks[task]; index < tasks[task + 1]; index++) {
        const Job job = jobs[index];
        int columns[COLUMNS];
        __global const operand *b_columns[COLUMNS];
        EACH_COLUMN(j) {
            columns[j] = COLUMN_START(j, job.first_column, job.end_column);
            b_columns[j] = b + job.b_base + (packed ? j * WIDTH : columns[j]);
        }
        for (int row = job.first_row; row < job.end_row; row += ROWS) {
            /* Rows past the end repeat the last one, and store the same values again. */
#define OFFSETS(i) rows[MIN(row + (i), job.end_row - 1)]
#define C_AT(i, j) (c + job.c_base + OFFSETS(i).y + columns[j])
            __global const operand *a_rows[ROWS];
            EACH_ROW(i) a_rows[i] = a + job.a_base + OFFSETS(i).x;

            vec block[ROWS][COLUMNS];
            if (job.starts) {
                EACH_COLUMN(j) {
                    const vec start = bias ? LOAD(bias + job.bias_base + columns[j]) : (vec)0;
                    EACH_ROW(i) block[i][j] = start;
                    EACH_ROW(i) PREFETCH(C_AT(i, j));
                }
            } else {
                EACH_ROW(i) EACH_COLUMN(j) block[i][j] = LOAD(C_AT(i, j));
            }

            __global const int *step = (__global const int *)(steps + job.first_step);
            __global const int *const end = (__global const int *)(steps + job.end_step);
            if (row == job.first_row) /* The first block brings B into the cache for the others. */
                NO_UNROLL for (; end - step > 2 * STEPS_AHEAD; step += 2) {
                    EACH_COLUMN(j) PREFETCH(b_columns[j] + step[2 * STEPS_AHEAD + 1]);
                    MULTIPLY_STEP(block, a_rows, step[0], b_columns, step[1])
                }
            NO_UNROLL for (; step != end; step += 2)
                MULTIPLY_STEP(block, a_rows, step[0], b_columns, step[1])

            if (job.finishes) EACH_ROW(i) EACH_COLUMN(j) block[i][j] = activate(block[i][j]);
            EACH_ROW(i) EACH_COLUMN(j) STORE(C_AT(i, j), block[i][j]);
        }
    }
}

__kernel void product_cpu(PRODUCT_PARAMETERS, const int packed) {
    run_task(get_global_id(0), a, b, bias, c, rows, steps, jobs, tasks, packed);
}
