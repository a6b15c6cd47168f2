/* What work-items work out together. Values meet in a tree of fixed shape, so that a result has the same bits
 * each time. On a CPU every work-item is alone, and all of this is a plain loop.
 *
 * A group is a whole work-group, launched by Kernel._in_groups: its work-items share one item's values.
 * A team is a column of a work-group, launched by Kernel._in_teams: neighbouring teams take neighbouring
 * items, so that loads stay coalesced while each team shares out its item's rows.
 */
#include "vector.cl"

#if GPU_PROFILE
#define SCRATCH(type, name) __local type name[256]
/* Gives each of the work-items along an `axis` the `combine` of all their `value`s. They number a power of two,
 * and all of the work-group must get here. */
#define ACROSS(axis, scratch, value, combine)                                                     \
    do {                                                                                          \
        const int me_ = get_local_id(axis), step_ = axis ? get_local_size(0) : 1;                 \
        const int own_ = get_local_id(1) * get_local_size(0) + get_local_id(0);                   \
        scratch[own_] = value;                                                                    \
        for (int reach_ = get_local_size(axis) / 2; reach_; reach_ /= 2) {                        \
            barrier(CLK_LOCAL_MEM_FENCE);                                                         \
            if (me_ < reach_) scratch[own_] = combine(scratch[own_], scratch[own_ + reach_ * step_]); \
        }                                                                                         \
        barrier(CLK_LOCAL_MEM_FENCE);                                                             \
        value = scratch[own_ - me_ * step_];                                                      \
        barrier(CLK_LOCAL_MEM_FENCE);                                                             \
    } while (0)
#define PLACE_ALONG(axis) ((int)get_local_id(axis))
#define SIZE_ALONG(axis) ((int)get_local_size(axis))
#define FOR_GROUP_ITEM(i, count) const int i = get_group_id(0);
/* A spare team repeats the last item, and has no leader. Vectors must not overlap. */
#define FOR_TEAM_ITEM(i, count) \
    const int i = MIN((int)get_global_id(0), (count) - 1), leads_team = i == get_global_id(0) && !PLACE_ALONG(1);
#define FOR_TEAM_VECTOR(at, length) FOR_TEAM_ITEM(at##_item, (length) / WIDTH) const int at = at##_item * WIDTH;
#else
#define SCRATCH(type, name)
#define ACROSS(axis, scratch, value, combine) 
#define PLACE_ALONG(axis) 0
#define SIZE_ALONG(axis) 1
#define FOR_GROUP_ITEM(i, count) FOR_EACH(i, count)
#define FOR_TEAM_ITEM(i, count) FOR_EACH(i, count)
#define FOR_TEAM_VECTOR(at, length) FOR_EACH_VECTOR(at, length)
#define leads_team 1
#endif

#define leads_group (PLACE_ALONG(0) == 0)
#define ACROSS_GROUP(scratch, value, combine) ACROSS(0, scratch, value, combine)
#define ACROSS_TEAM(scratch, value, combine) ACROSS(1, scratch, value, combine)
/* These loop over this work-item's share of `count` values. */
#define FOR_IN_GROUP(i, count) for (int i = PLACE_ALONG(0); i < (count); i += SIZE_ALONG(0))
#define FOR_IN_TEAM(i, count) for (int i = PLACE_ALONG(1); i < (count); i += SIZE_ALONG(1))
#define PLUS(a, b) ((a) + (b))
