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
#if IS_AVX2_VECTOR
            /* Shuffles within each half of a register are the quick ones. So the first round exchanges whole
             * halves, and the others stay within them. */
            const int at = span == 1 ? i : i / 2 * 4 + i % 2, apart = span == 1 ? 4 : 2;
            const vec x = square[span == 1 ? i : 2 * i], y = square[span == 1 ? i + 4 : 2 * i + 1];
            vec first = span == 1 ? (vec)(x.lo, y.lo) : (vec)(x.s02, y.s02, x.s46, y.s46);
            vec second = span == 1 ? (vec)(x.hi, y.hi) : (vec)(x.s13, y.s13, x.s57, y.s57);
            /* This keeps the compiler from merging the rounds into twice as many, slower shuffles. */
            __asm__("" : "+x"(first), "+x"(second));
            shuffled[at] = first, shuffled[at + apart] = second;
#else
            shuffled[i] = (vec)(square[2 * i].even, square[2 * i + 1].even);
            shuffled[i + WIDTH / 2] = (vec)(square[2 * i].odd, square[2 * i + 1].odd);
#endif
        }
        EACH_LANE(i) square[i] = shuffled[i];
    }
#endif
}
