/* The moving average of a net's state, and its change of places with that.
 *
 * Layout and work: see bundles.cl. A member is a `value` and its `other`.
 * Speed: one launch and one pass over memory.
 */
#include "bundles.cl"

#if TRADES
INLINE void trade_values(__global dtype *value, __global dtype *other, const int count) {
    const vec held = load(value, count);
    store(value, count, load(other, count));
    store(other, count, held);
}

__kernel void trade(BUNDLE) {
    FOR_EACH_PIECE {
        TAKE_PIECE
        FOR_OWN_VALUES(trade_values(value + at, other + at, count))
    }
}
#else
INLINE vec moved(const vec average, const vec value, const dtype share) {
    return share == 1 ? value : average + share * (value - average);
}

__kernel void follow(const dtype share, BUNDLE) {
    FOR_EACH_PIECE {
        TAKE_PIECE
        FOR_OWN_VALUES(store(other + at, count, moved(load(other + at, count), load(value + at, count), share)))
    }
}
#endif
