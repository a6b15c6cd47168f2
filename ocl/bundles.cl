/* Lets one launch work through many flat arrays, such as all the parameters of a net.
 *
 * Holes, which znicz/_common/bundles.py fills: a member is a few arrays of one length. MEMBERS lists them all as
 * parameters, ARRAYS declares those of one member, and CHOICES sets those to the member in hand.
 * Layout: `pieces` has a member, a start and an end for each piece of work.
 * Work split: on a GPU a work-group takes a piece, and on a CPU a work-item takes many.
 */
#include "vector.cl"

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

#define BUNDLE const int piece_count, __global const int *pieces, MEMBERS

#if GPU_PROFILE
#define FOR_EACH_PIECE for (int piece = get_group_id(0), once = 1; once; once = 0)
#define OWN_PLACE ((int)get_local_id(0))
#define SHARERS ((int)get_local_size(0))
#else
#define FOR_EACH_PIECE FOR_EACH(piece, piece_count)
#define OWN_PLACE 0
#define SHARERS 1
#endif

/* Opens the body of FOR_EACH_PIECE. */
#define TAKE_PIECE                                                                          \
    const int member = pieces[3 * piece], start = pieces[3 * piece + 1], end = pieces[3 * piece + 2]; \
    ARRAYS                                                                                  \
    switch (member) { CHOICES }

/* Runs `statement`, of `at` and `count`, on this work-item's part of the piece. */
#define FOR_OWN_VALUES(statement)                                                                       \
    for (int at = start + OWN_PLACE * WIDTH; at + WIDTH <= end; at += SHARERS * WIDTH) {                \
        const int count = WIDTH;                                                                        \
        statement;                                                                                      \
    }                                                                                                   \
    if ((end - start) % WIDTH && OWN_PLACE == 0) {                                                      \
        const int count = (end - start) % WIDTH, at = end - count;                                      \
        statement;                                                                                      \
    }
