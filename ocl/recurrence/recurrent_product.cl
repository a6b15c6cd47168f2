/* The product of one step of recurrence.cl: a few rows by the recurrent weights, or by their transpose.
 *
 * Layout: the packed matrix has whole panels of register_block.cl, with zeros beyond its last column. On a
 * CPU it is (panels, depth, PANEL), so that all rows read a panel from one run of memory. On a GPU it is
 * (depth, panels), so that neighbours read neighbouring values.
 * Split: the work-items of a group share out the panels, and each multiplies all rows by its own panels.
 * Speed: the weights are packed once for all steps, and a block of sums stays in registers.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"
#include "register_block.cl"

#if GPU_PROFILE
#define PACKED_AT(panel, step) (((step) * panels + (panel)) * PANEL)
#else
#define PACKED_AT(panel, step) (((panel) * depth + (step)) * PANEL)
#endif

__kernel void pack_recurrent(__global const dtype *restrict weights, __global dtype *restrict packed,
                             const int depth, const int columns, const int step_stride,
                             const int column_stride SIZES) {
    const int panels = CEIL_DIV(columns, PANEL);
    FOR_EACH(item, depth * panels) {
        const int step = item / panels, panel = item % panels;
        for (int lane = 0, column = panel * PANEL; lane < PANEL; lane++, column++)
            packed[PACKED_AT(panel, step) + lane] =
                column < columns ? weights[step * step_stride + column * column_stride] : 0;
    }
}

/* `sums` gets `rows` rows of whole panels, and up to ROWS - 1 more. */
INLINE void multiply(__global const dtype *left, const int rows, const int depth, __global const dtype *packed,
                     const int panels, __global dtype *sums) {
    FOR_IN_GROUP(panel, panels) {
        NO_UNROLL for (int first = 0; first < rows; first += ROWS) {
            __global const dtype *a[ROWS], *b[COLUMNS];
            vec block[ROWS][COLUMNS];
            EACH_ROW(i) a[i] = left + (first + i) * depth;
            EACH_COLUMN(j) b[j] = packed + PACKED_AT(panel, 0) + j * WIDTH;
            EACH_ROW(i) EACH_COLUMN(j) block[i][j] = 0;
            _Pragma("unroll 4") for (long step = 0; step < depth; step++)
                MULTIPLY_STEP(block, a, step, b, PACKED_AT(0, step));
            EACH_ROW(i) EACH_COLUMN(j)
                STORE(sums + ((first + i) * panels + panel) * PANEL + j * WIDTH, block[i][j]);
        }
    }
}
