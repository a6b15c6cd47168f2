/* Copies images into the form that a product reads: with a border of zeros, rounded to 16 bits, or both.
 *
 * Layout: (batch, lines, length) on both sides, where a line is an image row with all its channels.
 * Split: an item is one line of the copy on a CPU, and one value on a GPU.
 * Speed: a line is three plain runs, which the compiler vectorises.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "operand.cl"
#include "vector_math.cl"

#if ROUNDS_TO_BFLOAT16
#define ROUNDED(x) vec_bfloat16(x)
#else
#define ROUNDED(x) (x)
#endif

__kernel void stage_operand(__global const dtype *restrict source, __global operand *restrict staged,
                            const int batch, const int lines, const int length, const int top, const int left,
                            const int staged_lines, const int staged_length) {
    const int run = GPU_PROFILE ? 1 : staged_length, runs = staged_length / run;
    FOR_EACH(item, batch * staged_lines * runs) {
        const int line = item / runs, first = item % runs * run, end = first + run;
        const int y = line % staged_lines - top, inside = y >= 0 && y < lines;
        const int from = (line / staged_lines * lines + y) * length - left;
        __global operand *to = staged + line * staged_length;
        int x = first;
        for (; x < (inside ? MIN(end, left) : end); x++) WRITE_OPERAND(to + x, (dtype)0);
        for (; x < MIN(end, left + length); x++) WRITE_OPERAND(to + x, ROUNDED(source[from + x]));
        for (; x < end; x++) WRITE_OPERAND(to + x, (dtype)0);
    }
}
