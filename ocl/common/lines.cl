/* Loops and reductions along one axis, for softmax, the reductions and the per-sample normalisations.
 *
 * Layout: an array is (outer, LENGTH, INNER), and a line is all values along its middle axis.
 * Split: there are two ways, of which znicz/compute/lines.py picks one. ALONG needs INNER to be 1. With it, a
 * vector holds neighbouring values of one line, and on a GPU a work-group of TEAM work-items shares that
 * line. Without it, each lane of a vector follows a line of its own, and an item is WIDTH neighbouring lines.
 * A reduction gives a vec in either way, so a kernel is written only once.
 * Speed: in both ways, loads run along memory.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"
#include "vector_math.cl"

#if WIDTH == 1
#define FIRST_LANE(v) (v)
#else
#define FIRST_LANE(v) (v).s0
#endif

/* Prefetches a later line, so that memory is busy while a kernel makes its passes over the present one. */
#define ASK_AHEAD(p) PREFETCH((p) + 64 * CACHE_LINE)

/* FOR_EACH_LINE(outer, inner, count) loops over the lines whose index `outer` is below `count`.
 * It declares local memory, so it must stand at the top level of the kernel. */
#if TEAM > 1
#define MEMBER ((int)get_local_id(0))
#define FOR_EACH_LINE(outer, inner, count) \
    SCRATCH(vec, team_values);             \
    const int outer = get_group_id(0), inner = 0;
#elif ALONG
#define MEMBER 0
#define FOR_EACH_LINE(outer, inner, count) \
    const int inner = 0;                   \
    FOR_EACH(outer, count)
#else
#define MEMBER 0
#define FOR_EACH_LINE(outer, inner, count)                                                                 \
    FOR_EACH(outer##_item, (count) * (INNER / WIDTH))                                                      \
        for (int outer = outer##_item / (INNER / WIDTH), outer##_once = 1; outer##_once; outer##_once = 0) \
            FOR_OWN_VECTORS(inner, outer##_item - outer * (INNER / WIDTH), INNER)
#endif

/* FOR_PLACES loops over the vectors of a line. It sets the offset `at`, and PLACES has each lane's index in
 * the line. The last vector may overlap the one before, and then some of its lanes have been seen already.
 * FRESH replaces those by `otherwise`. GET and PUT access an array that has one value for each line. */
#if ALONG
#define STRIDE (WIDTH * TEAM)
#define OFFSET(index) MIN(index, LENGTH - WIDTH)
#define PLACES (at + LANES)
#define FRESH(v, otherwise) (at == index ? (v) : TO_MASK(PLACES >= index) ? (v) : (vec)(otherwise))
#define GET(p) ((vec)(*(p)))
#define PUT(p, v) (MEMBER == 0 ? *(p) = FIRST_LANE(v) : 0)
#else
#define STRIDE 1
#define OFFSET(index) ((index) * INNER)
#define PLACES ((ivec)(index))
#define FRESH(v, otherwise) (v)
#define GET(p) LOAD(p)
#define PUT(p, v) STORE(p, v)
#endif
#define FOR_PLACES(from, to) \
    for (int index = (from) + MEMBER * WIDTH, at = OFFSET(index); index < (to); index += STRIDE, at = OFFSET(index))

/* Reduces the partial results of one line over the lanes and the team, and gives the result to all. */
#if TEAM > 1
#define GATHER(OP, v) ACROSS_GROUP(team_values, v, OP); { JOIN(NARROW_, WIDTH)(OP, v, v) }
#elif ALONG
#define GATHER(OP, v) { JOIN(NARROW_, WIDTH)(OP, v, v) }
#else
#define GATHER(OP, v)
#endif

/* Declares `total`, and reduces `term` into it with OP. `term` is an expression in `at`.
 * The line is reduced in runs, since two levels of short sums round less than one long sum. */
#define RUN (128 * STRIDE)
#define FOLD(total, OP, neutral, from, to, term)                   \
    vec total = neutral;                                           \
    for (int run = from; run < (to); run += RUN) {                 \
        vec run_total = neutral;                                   \
        FOR_PLACES(run, MIN(run + RUN, to)) {                      \
            const vec whole = term, fresh = FRESH(whole, neutral); \
            run_total = OP(run_total, fresh);                      \
        }                                                          \
        total = OP(total, run_total);                              \
    }                                                              \
    GATHER(OP, total)

#define SUM(total, term) FOLD(total, PLUS, 0, 0, LENGTH, term)
