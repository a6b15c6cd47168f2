/* What a work-group works out together. Its size is a power of two of at most GROUP, and 1 on a CPU; see
 * Kernel._in_groups. The values meet in a tree of fixed shape, so the result has the same bits each time. */
#include "vector.cl"

#if GPU_PROFILE
#define GROUP 256
/* Gives every work-item `combine` of all their `value`s. All of them must reach it. */
#define ACROSS_GROUP(scratch, value, combine)                                                   \
    do {                                                                                        \
        const int me_ = get_local_id(0);                                                        \
        scratch[me_] = value;                                                                   \
        for (int reach_ = get_local_size(0) / 2; reach_; reach_ /= 2) {                         \
            barrier(CLK_LOCAL_MEM_FENCE);                                                       \
            if (me_ < reach_) scratch[me_] = combine(scratch[me_], scratch[me_ + reach_]);      \
        }                                                                                       \
        barrier(CLK_LOCAL_MEM_FENCE);                                                           \
        value = scratch[0];                                                                     \
        barrier(CLK_LOCAL_MEM_FENCE);                                                           \
    } while (0)
#else
#define GROUP 1
#define ACROSS_GROUP(scratch, value, combine) ((void)scratch)
#endif

#define PLUS(a, b) ((a) + (b))
/* Loops over this work-item's share of its group's `count` items. */
#define FOR_IN_GROUP(i, count) for (int i = get_local_id(0); i < (count); i += get_local_size(0))
