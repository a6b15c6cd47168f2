/* Loops and reductions over lines. In an array (outer, LENGTH, INNER), a line runs along the middle axis.
 *
 * A vector lies ALONG its line if INNER is 1; on a GPU a work-group of TEAM items then shares the line.
 * Otherwise each lane has a line of its own. Kernels are written once for both ways, since a reduction
 * gives a vec in either. znicz/compute/lines.py picks the way and launches them.
 */
#include "group.cl"
#include "vector_math.cl"

#if WIDTH == 1
#define FIRST_LANE(v) (v)
#else
#define FIRST_LANE(v) (v).s0
#endif

/* Memory would be idle during the passes over a cached line, so they prefetch the lines ahead. */
#define ASK_AHEAD(p) PREFETCH((p) + 64 * CACHE_LINE)

/* FOR_EACH_LINE(outer, inner, count) gives the lines, for `outer` below `count`. It opens the kernel. */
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

/* FOR_PLACES gives the offset `at` of each vector of a line, and PLACES has its lanes' indices in the line.
 * The last vector steps back to end at the edge: FRESH puts `otherwise` in the lanes that came before.
 * GET and PUT reach an array that has one value for each line. */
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

#define NARROW_1(OP, v, result) result = v;
#define NARROW_2(OP, v, result) result = OP(v.lo, v.hi);
#define NARROW_4(OP, v, result) const JOIN(dtype, 2) two = OP(v.lo, v.hi); NARROW_2(OP, two, result)
#define NARROW_8(OP, v, result) const JOIN(dtype, 4) four = OP(v.lo, v.hi); NARROW_4(OP, four, result)
#define NARROW_16(OP, v, result) const JOIN(dtype, 8) eight = OP(v.lo, v.hi); NARROW_8(OP, eight, result)

/* Reduces the partial results of one line over the lanes and the team, and gives the result to all. */
#if TEAM > 1
#define GATHER(OP, v) ACROSS_GROUP(team_values, v, OP); { JOIN(NARROW_, WIDTH)(OP, v, v) }
#elif ALONG
#define GATHER(OP, v) { JOIN(NARROW_, WIDTH)(OP, v, v) }
#else
#define GATHER(OP, v)
#endif

/* Declares `total` and reduces `term`, an expression in `at`, into it by OP. Summing in runs limits rounding. */
#define RUN (128 * STRIDE)
#define FOLD(total, OP, neutral, from, to, term)                   \
    vec total = neutral;                                           \
    for (int run = from; run < (to); run += RUN) {                 \
        vec of_run = neutral;                                      \
        FOR_PLACES(run, MIN(run + RUN, to)) {                      \
            const vec whole = term, fresh = FRESH(whole, neutral); \
            of_run = OP(of_run, fresh);                            \
        }                                                          \
        total = OP(total, of_run);                                 \
    }                                                              \
    GATHER(OP, total)

#define SUM(total, term) FOLD(total, PLUS, 0, 0, LENGTH, term)
