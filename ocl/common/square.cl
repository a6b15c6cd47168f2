/* Transposes WIDTH vectors in registers, by log2(WIDTH) rounds of one shuffle for each. */
#include "vector.cl"

#define EACH_LANE(i) UNROLL for (int i = 0; i < WIDTH; i++)

INLINE void transpose_square(vec *square) {
#if WIDTH > 1
    UNROLL for (int span = 1; span < WIDTH; span *= 2) {
        vec dealt[WIDTH];
        UNROLL for (int i = 0; i < WIDTH / 2; i++) {
            dealt[i] = (vec)(square[2 * i].even, square[2 * i + 1].even);
            dealt[i + WIDTH / 2] = (vec)(square[2 * i].odd, square[2 * i + 1].odd);
        }
        EACH_LANE(i) square[i] = dealt[i];
    }
#endif
}
