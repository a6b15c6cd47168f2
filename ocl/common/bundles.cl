/* Lets one launch work through many flat arrays, such as all the parameters of a net.
 *
 * A member is a few arrays of one length that belong together, such as a parameter and its gradient.
 * znicz/compute/bundles.py generates three macros. MEMBERS lists the arrays of all members as parameters of
 * the kernel, ARRAYS declares pointers for one member, and CHOICES points those at the present member.
 *
 * Layout: the members are cut into pieces. `pieces` has the member, the start and the end of each.
 * Split: a group takes one piece. A device limits the number of arguments, so a large net may need a few
 * launches. `first_member` and `first_piece` say where a launch begins among all members and pieces.
 * Speed: a launch for each small array would take longer than its arithmetic.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"

typedef union {
    vec whole;
    dtype lane[WIDTH];
} Lanes;

#define ZERO ((vec)(0))

/* Returns a vector of the first `count` values at `from`, filled up with zeros. */
INLINE vec load(__global const dtype *from, const int count) {
    if (count == WIDTH) return LOAD(from);
    Lanes partial = {ZERO};
    UNROLL for (int i = 0; i < WIDTH; i++)
        if (i < count) partial.lane[i] = from[i];
    return partial.whole;
}

INLINE void store(__global dtype *to, const int count, const vec value) {
    if (count == WIDTH) {
        STORE(to, value);
        return;
    }
    const Lanes partial = {value};
    UNROLL for (int i = 0; i < WIDTH; i++)
        if (i < count) to[i] = partial.lane[i];
}

#define BUNDLE \
    const int first_member, const int first_piece, const int piece_count, __global const int *pieces, MEMBERS
#define FOR_EACH_PIECE FOR_GROUP_ITEM(piece, piece_count)

/* This goes first in the body of FOR_EACH_PIECE. It declares `member`, `start`, `end` and the arrays. */
#define TAKE_PIECE                                                                          \
    const int member = pieces[3 * piece], start = pieces[3 * piece + 1], end = pieces[3 * piece + 2]; \
    ARRAYS                                                                                  \
    switch (member) { CHOICES }

/* Runs `statement` for each vector in this work-item's part of the piece. The statement can use the vector's
 * offset `at`, and `count`, which is below WIDTH only at the end of the piece. */
#define FOR_OWN_VALUES(statement)                                                                       \
    FOR_IN_GROUP(vector, (end - start) / WIDTH) {                                                       \
        const int count = WIDTH, at = start + vector * WIDTH;                                           \
        statement;                                                                                      \
    }                                                                                                   \
    if ((end - start) % WIDTH && leads_group) {                                                         \
        const int count = (end - start) % WIDTH, at = end - count;                                      \
        statement;                                                                                      \
    }
