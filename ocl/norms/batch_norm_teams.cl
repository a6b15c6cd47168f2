/* The sums of batch normalisation on a GPU, under the names that batch_norm.cl has for a CPU.
 *
 * Layout: see batch_norm.cl.
 * Split: a team takes a vector of channels over a slab, which is `part_rows` consecutive rows. The first
 * launch sums each slab into a part. In the second, every team merges all parts for itself, and then writes
 * its slab of the result, unless the result is null. With few rows there is one slab, `parts` is null, and
 * the second launch sums the rows itself.
 * Speed: merging once for each team reads only from the cache, and saves a launch and its wait.
 *
 * No work-item returns early, because PoCL 3 miscompiles that in a kernel with barriers.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"

#define SLAB ((int)get_group_id(1))
#define SLAB_START (SLAB * part_rows)
#define FOR_OWN_ROWS(row, end) \
    for (int row = SLAB_START + PLACE_ALONG(1); row < MIN(end, SLAB_START + part_rows); row += SIZE_ALONG(1))
/* The work size is rounded up. A spare work-item beyond the channels joins the barriers, but stores nothing. */
#define OPEN_TEAM                         \
    SCRATCH(vec, scratch);                \
    FOR_TEAM_VECTOR(at, CHANNELS)         \
    const bool is_spare = at_item != get_global_id(0)

#if !BACKWARD

/* The moments of the rows that one work-item has read, and their number. */
typedef struct {
    Moments moments;
    int count;
} Share;

INLINE Share share_of_rows(READ column, const int rows, const int channels) {
    Share own = {{0, 0}, CEIL_DIV(rows - PLACE_ALONG(1), SIZE_ALONG(1))};
    if (own.count > 0)
        own.moments = with_rows(own.moments, 0, column + PLACE_ALONG(1) * channels, own.count,
                                SIZE_ALONG(1) * channels, 0);
    own.count = MAX(own.count, 0);
    return own;
}

/* Merges a part of `count` rows into `own`, by the pairwise update of the mean and the squared deviations. */
INLINE Share with_part(Share own, const vec mean, const vec squares, const int count) {
    const vec distance = mean - own.moments.mean, step = distance * ((dtype)count / (dtype)(own.count + count));
    own.moments.squares += squares + distance * (dtype)own.count * step;
    own.moments.mean += step;
    own.count += count;
    return own;
}

/* Declares the `mean` and the squared deviations `squares` of the team's `rows`. The sum is taken relative to
 * `pivot`, which is one of the values, so that a large mean loses no precision. */
#define MERGE_SHARES(own, rows, pivot)                                          \
    vec mean = (own.moments.mean - (pivot)) * (dtype)own.count;                 \
    ACROSS_TEAM(scratch, mean, PLUS);                                           \
    mean = (pivot) + mean / (dtype)(rows);                                      \
    const vec distance = own.moments.mean - mean;                               \
    vec squares = own.moments.squares + distance * (dtype)own.count * distance; \
    ACROSS_TEAM(scratch, squares, PLUS)

__kernel void part_moments(READ input, WRITTEN parts, const int rows, const int part_rows SIZES) {
    OPEN_TEAM;
    const int size = MAX(0, PART_SIZE(SLAB));
    __global const dtype *column = input + SLAB_START * CHANNELS + at;
    const Share own = share_of_rows(column, size, CHANNELS);
    MERGE_SHARES(own, MAX(size, 1), LOAD(column));
    if (leads_team) {
        STORE(FIRST_OF(SLAB), mean);
        STORE(SECOND_OF(SLAB), squares);
    }
}

/* Writes `statistics`. It also writes `output` and updates the running statistics, unless those are null. */
__kernel void merge_moments(READ parts, WRITTEN statistics, const dtype epsilon, const int rows,
                            const int part_rows, READ input, READ weights, READ bias, WRITTEN output,
                            WRITTEN running_mean, WRITTEN running_var, const dtype momentum SIZES) {
    OPEN_TEAM;
    Share own = {{0, 0}, 0};
    if (!parts) own = share_of_rows(input + at, rows, CHANNELS);
    else FOR_IN_TEAM(part, CEIL_DIV(rows, part_rows))
        own = with_part(own, LOAD(FIRST_OF(part)), LOAD(SECOND_OF(part)), PART_SIZE(part));
    MERGE_SHARES(own, rows, LOAD((parts ? parts : input) + at));
    const vec variance = squares / (dtype)rows, inverse = 1 / vec_sqrt(variance + epsilon);
    if (leads_team && !SLAB) {
        STORE(statistics + MEAN + at, mean);
        STORE(statistics + VARIANCE + at, variance);
        STORE(statistics + INVERSE + at, inverse);
        if (running_mean) {
            STORE(running_mean + at, FOLLOWING(LOAD(running_mean + at), mean));
            STORE(running_var + at, FOLLOWING(LOAD(running_var + at), UNBIASED(variance, rows)));
        }
    }
    const Affine affine = affine_of(mean, inverse, weights, bias, at);
    FOR_OWN_ROWS(row, output && !is_spare ? ROWS : 0) {
        const int index = row * CHANNELS + at;
        STORE(output + index, row < rows ? activate(NORMALISED(LOAD(input + index), affine)) : (vec)0);
    }
}

#else

#define ADD_OWN_ROWS                                                                         \
    FOR_OWN_ROWS(row, rows) {                                                                \
        const vec x = LOAD(input + row * CHANNELS + at);                                     \
        const vec error = before_activation(LOAD(err_output + row * CHANNELS + at), NORMALISED(x, affine)); \
        of_shift += error;                                                                   \
        of_scale += error * (x - affine.mean);                                               \
    }                                                                                        \
    of_scale *= affine.inverse

__kernel void part_gradients(LAYER_PARAMETERS, READ err_output, WRITTEN parts, const int rows,
                             const int part_rows SIZES) {
    OPEN_TEAM;
    AFFINE(affine);
    vec of_shift = 0, of_scale = 0;
    ADD_OWN_ROWS;
    ACROSS_TEAM(scratch, of_shift, PLUS);
    ACROSS_TEAM(scratch, of_scale, PLUS);
    if (leads_team) {
        STORE(FIRST_OF(SLAB), of_shift);
        STORE(SECOND_OF(SLAB), of_scale);
    }
}

__kernel void merge_gradients(READ parts, WRITTEN sums, WRITTEN gradient_weights, WRITTEN gradient_bias,
                              const int rows, const int part_rows, LAYER_PARAMETERS, READ err_output,
                              WRITTEN err_input, const dtype inverse_count SIZES) {
    OPEN_TEAM;
    AFFINE(affine);
    vec of_shift = 0, of_scale = 0;
    if (!parts) {
        ADD_OWN_ROWS;
    } else FOR_IN_TEAM(part, CEIL_DIV(rows, part_rows)) {
        of_shift += LOAD(FIRST_OF(part));
        of_scale += LOAD(SECOND_OF(part));
    }
    ACROSS_TEAM(scratch, of_shift, PLUS);
    ACROSS_TEAM(scratch, of_scale, PLUS);
    if (leads_team && !SLAB) store_sums(of_shift, of_scale, at, CHANNELS, sums, gradient_weights, gradient_bias);
    FOR_OWN_ROWS(row, err_input && !is_spare ? ROWS : 0) {
        const int index = row * CHANNELS + at;
        const vec error =
            at_input(LOAD(input + index), LOAD(err_output + index), affine, inverse_count, of_shift,
                     of_scale);
        STORE(err_input + index, row < rows ? error : (vec)0);
    }
}

#endif
