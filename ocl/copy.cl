/* Copies a block out of one array into another, for concatenating and cropping.
 *
 * Layout: the block is `planes` x `rows` x `length` values. In each array it has a first element, and
 * steps from plane to plane and from row to row; a row is contiguous.
 * Work: FOR_EACH_IN_ROWS, so addresses are worked out once a row on a CPU, and the rest is vector moves.
 */
#include "rows.cl"

__kernel void copy_block(__global const dtype *source, __global dtype *target, const int planes,
                         const int rows, const int length, const int source_start, const int source_plane,
                         const int source_row, const int target_start, const int target_plane,
                         const int target_row) {
    FOR_EACH_IN_ROWS(line, at, planes * rows, length) {
        const int plane = line / rows, row = line % rows;
        STORE(target + target_start + plane * target_plane + row * target_row + at,
              LOAD(source + source_start + plane * source_plane + row * source_row + at));
    }
}

__kernel void clear(__global dtype *target, const int length) {
    FOR_EACH_VECTOR(at, length) STORE(target + at, (vec)0);
}
