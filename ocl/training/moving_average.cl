/* Updates the moving average of a net's arrays, or with SWAPS exchanges each array with its average.
 *
 * Layout: see bundles.cl. A member is a layer's array, `value`, and its average, `shadow`.
 * Split: see bundles.cl.
 * Speed: one launch serves many arrays, in one pass over memory.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "bundles.cl"

#if SWAPS
INLINE void swap_values(__global dtype *value, __global dtype *shadow, const int count) {
    const vec held = load(value, count);
    store(value, count, load(shadow, count));
    store(shadow, count, held);
}

__kernel void swap(BUNDLE) {
    FOR_EACH_PIECE {
        TAKE_PIECE
        FOR_OWN_VALUES(swap_values(value + at, shadow + at, count))
    }
}
#else
INLINE vec blend(const vec average, const vec value, const dtype weight) {
    return weight == 1 ? value : average + weight * (value - average);
}

__kernel void update_average(const dtype weight, BUNDLE) {
    FOR_EACH_PIECE {
        TAKE_PIECE
        FOR_OWN_VALUES(store(shadow + at, count, blend(load(shadow + at, count), load(value + at, count), weight)))
    }
}
#endif
