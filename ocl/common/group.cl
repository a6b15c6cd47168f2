/* Lets the work-items of a GPU share one sum, or another reduction. They combine their values in a tree of
 * fixed shape, so a result has the same bits each time. On a CPU every work-item is alone, and these macros
 * become plain loops.
 *
 * - A group is a whole work-group, launched by Kernel.in_groups. Its work-items share the values of one item.
 * - A team is one column of a two-dimensional work-group, launched by Kernel.in_teams. Its work-items share
 *   the rows of one item, and neighbouring teams take neighbouring items, so that their loads are coalesced.
 *
 * `leads_group` and `leads_team` are true for the one work-item that should store the result.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

#if GPU_PROFILE
#define SCRATCH(type, name) __local type name[256]
/* An all-reduce: it combines the `value`s of the work-items along `axis`, and leaves the result in each of
 * them. Their number must be a power of two, and all work-items of the work-group must get here. */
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
/* A team beyond `count` repeats the last item, so that it reaches the barriers, but has no leader to store
 * it. On a GPU, the `length` of FOR_TEAM_VECTOR must be a multiple of WIDTH. */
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
