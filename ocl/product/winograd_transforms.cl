/* The transforms of Winograd's convolution (Lavin and Gray, 2016), for any even number of POINTS.
 *
 * A line of POINTS inputs and a filter of TAPS give OUTPUTS values for only POINTS multiplications:
 *
 *     outputs = collect(spread_input(line) * SCALES * evaluate(filter))
 *
 * The points are 0, pairs +p and -p, and infinity; a pair shares its even and odd partial sums. The host
 * supplies the constants, and since all loops unroll, they fold into the arithmetic. Each function reads `in`
 * and writes `out`, private arrays of vectors.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "cpu_only.cl"
#include "vector.cl"

#define PAIRS (POINTS / 2 - 1)
#define OUTPUTS (POINTS - TAPS + 1)
#define PLANES (POINTS * POINTS)
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

/* Adding minus zero changes no value, so unlike 0 the compiler can drop it from a sum. */
#define MINUS_ZERO ((vec)(-REAL(0.0)))

/* Transforms a line of POINTS inputs. `_constants` in znicz/compute/product/winograd.py explains the
 * tables. */
INLINE void spread_input(const vec *in, vec *out) {
    const dtype powers[PAIRS][POINTS] = POWERS, all_roots[PAIRS + 1] = ALL_ROOTS,
        other_roots[PAIRS][PAIRS] = OTHER_ROOTS;
    vec zero = in[POINTS - 2], infinity = in[POINTS - 1];
    EACH(k, PAIRS) {
        zero += all_roots[k] * in[2 * k];
        infinity += all_roots[k] * in[2 * k + 1];
    }
    out[0] = zero;
    out[POINTS - 1] = infinity;
    EACH(p, PAIRS) {
        vec even = in[POINTS - 2], odd = in[POINTS - 3];
        EACH(k, PAIRS - 1) {
            even += other_roots[p][k] * in[2 * k + 2];
            odd += other_roots[p][k] * in[2 * k + 1];
        }
        out[2 * p + 1] = even + powers[p][1] * odd;
        out[2 * p + 2] = even - powers[p][1] * odd;
    }
}

/* The transpose of spread_input. */
INLINE void collect_input(const vec *in, vec *out) {
    const dtype powers[PAIRS][POINTS] = POWERS, all_roots[PAIRS + 1] = ALL_ROOTS,
        other_roots[PAIRS][PAIRS] = OTHER_ROOTS;
    EACH(k, PAIRS + 1) {
        out[2 * k] = all_roots[k] * in[0];
        out[2 * k + 1] = all_roots[k] * in[POINTS - 1];
    }
    EACH(p, PAIRS) {
        const vec even = in[2 * p + 1] + in[2 * p + 2], odd = in[2 * p + 1] - in[2 * p + 2];
        EACH(k, PAIRS) {
            out[2 * k + 2] += other_roots[p][k] * even;
            out[2 * k + 1] += other_roots[p][k] * powers[p][1] * odd;
        }
    }
}

/* Evaluates the polynomial with `count` coefficients at all points. */
INLINE void evaluate(const vec *in, const int count, vec *out) {
    const dtype powers[PAIRS][POINTS] = POWERS;
    out[0] = in[0];
    out[POINTS - 1] = in[count - 1];
    EACH(p, PAIRS) {
        vec sums[2] = {MINUS_ZERO, MINUS_ZERO};
        EACH(k, POINTS) if (k < count) sums[k % 2] += powers[p][k] * in[k];
        out[2 * p + 1] = sums[0] + sums[1];
        out[2 * p + 2] = sums[0] - sums[1];
    }
}

/* The transpose of evaluate: from all points to `count` values. */
INLINE void collect(const vec *in, const int count, vec *out) {
    const dtype powers[PAIRS][POINTS] = POWERS;
    EACH(k, POINTS) if (k < count) out[k] = k == 0 ? in[0] : k == count - 1 ? in[POINTS - 1] : MINUS_ZERO;
    EACH(p, PAIRS) {
        const vec sums[2] = {in[2 * p + 1] + in[2 * p + 2], in[2 * p + 1] - in[2 * p + 2]};
        EACH(k, POINTS) if (k < count) out[k] += powers[p][k] * sums[k % 2];
    }
}

INLINE dtype plane_scale(const int row, const int column) {
    const dtype scales[POINTS] = SCALES;
    return scales[row] * scales[column];
}

/* Applies `transform` down the columns of a square and then along its rows, from `size` values a side to
 * `new_size`. READ and WRITE are expressions in `row` and `column`; WRITE stores `value`. */
#define TRANSFORM_SQUARE(size, new_size, transform, READ, WRITE) \
    {                                                            \
        vec halfway[new_size][size], in[size], out[new_size];    \
        EACH(column, size) {                                     \
            EACH(row, size) in[row] = READ;                      \
            transform;                                           \
            EACH(row, new_size) halfway[row][column] = out[row]; \
        }                                                        \
        EACH(row, new_size) {                                    \
            EACH(column, size) in[column] = halfway[row][column]; \
            transform;                                           \
            EACH(column, new_size) {                             \
                const vec value = out[column];                   \
                WRITE;                                           \
            }                                                    \
        }                                                        \
    }
