/* Transposes a square of WIDTH vectors in registers. Each of log2(WIDTH) rounds moves the even lanes to the
 * first half of the vectors, and the odd lanes to the second.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

#define EACH_LANE(i) UNROLL for (int i = 0; i < WIDTH; i++)

INLINE void transpose_square(vec *square) {
#if WIDTH > 1
    UNROLL for (int span = 1; span < WIDTH; span *= 2) {
        vec shuffled[WIDTH];
        UNROLL for (int i = 0; i < WIDTH / 2; i++) {
            shuffled[i] = (vec)(square[2 * i].even, square[2 * i + 1].even);
            shuffled[i + WIDTH / 2] = (vec)(square[2 * i].odd, square[2 * i + 1].odd);
        }
        EACH_LANE(i) square[i] = shuffled[i];
    }
#endif
}
