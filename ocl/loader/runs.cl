/* Two macros for the loader's kernels: a loop over runs of contiguous values, and the conversion of a result
 * to its type.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

/* Loops over `lines` lines of `length` values, giving the part [first, end) of each that is this
 * work-item's: all of it on a CPU, where the compiler vectorises the loop inside, and one value on a GPU. */
#if GPU_PROFILE
#define FOR_EACH_RUN(line, first, end, lines, length)                                                  \
    FOR_EACH(line##_item, (lines) * (length))                                                          \
        for (int line = line##_item / (length), first = line##_item % (length), end = first + 1; end; end = 0)
#else
#define FOR_EACH_RUN(line, first, end, lines, length) \
    FOR_EACH(line, lines) for (int first = 0, end = (length); end; end = 0)
#endif

/* Bytes are rounded and saturated. */
#define TO_RESULT(v) (sizeof(RESULT) == 1 ? (RESULT)(MIN(MAX(v, 0), 255) + REAL(0.5)) : (RESULT)(v))
