/* Lets one launch work through many flat arrays, such as all the parameters of a net.
 *
 * Holes, which znicz/_common/bundles.py fills: a member is a few arrays of one length. MEMBERS lists them all as
 * parameters, ARRAYS declares those of one member, and CHOICES sets those to the member in hand.
 * Layout: `pieces` has a member, a start and an end for each piece of work.
 * A device takes only so many arguments, so a large net may need a few launches: each has its first member
 * and piece among all.
 * Work split: a piece is an item of group.cl.
 */
#include "group.cl"

typedef union {
    vec whole;
    dtype lane[WIDTH];
} Lanes;

#define ZERO ((vec)(0))

/* The first `count` values at `from`, then zeros. */
INLINE vec load(__global const dtype *from, const int count) {
    if (count == WIDTH) return LOAD(from);
    Lanes some = {ZERO};
    UNROLL for (int i = 0; i < WIDTH; i++)
        if (i < count) some.lane[i] = from[i];
    return some.whole;
}

INLINE void store(__global dtype *to, const int count, const vec value) {
    if (count == WIDTH) {
        STORE(to, value);
        return;
    }
    const Lanes some = {value};
    UNROLL for (int i = 0; i < WIDTH; i++)
        if (i < count) to[i] = some.lane[i];
}

#define BUNDLE \
    const int first_member, const int first_piece, const int piece_count, __global const int *pieces, MEMBERS
#define FOR_EACH_PIECE FOR_GROUP_ITEM(piece, piece_count)

/* Opens the body of FOR_EACH_PIECE. */
#define TAKE_PIECE                                                                          \
    const int member = pieces[3 * piece], start = pieces[3 * piece + 1], end = pieces[3 * piece + 2]; \
    ARRAYS                                                                                  \
    switch (member) { CHOICES }

/* Runs `statement`, of `at` and `count`, on this work-item's part of the piece. */
#define FOR_OWN_VALUES(statement)                                                                       \
    FOR_IN_GROUP(vector, (end - start) / WIDTH) {                                                       \
        const int count = WIDTH, at = start + vector * WIDTH;                                           \
        statement;                                                                                      \
    }                                                                                                   \
    if ((end - start) % WIDTH && leads_group) {                                                         \
        const int count = (end - start) % WIDTH, at = end - count;                                      \
        statement;                                                                                      \
    }
