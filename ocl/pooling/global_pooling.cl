/* Global pooling, which reduces all pixels of an image to one.
 *
 * Layout: the input is (batch, PIXELS, N_CHANNELS), and the output is (batch, N_CHANNELS).
 * Split: a tile is TILE consecutive values. On a CPU, one work-item holds them as four vectors. On a GPU, a
 * work-group holds them, one value in each work-item. With many channels, a tile covers a block of the
 * channels, and moves on by one pixel at a time. With few channels, it covers FOLD whole pixels, and the FOLD
 * partial results of each channel are combined at the end. The average on a GPU uses no tiles: a team shares
 * the pixels of one vector of channels.
 * Speed: all loads are contiguous and nearly every lane works, for 3 channels as for 512.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "group.cl"
#include "pooling_windows.cl"

#define VECTORS_PER_TILE 4
#define LARGEST_GROUP 128
#if GPU_PROFILE
#define TILE ((int)get_local_size(0))
#else
#define TILE (VECTORS_PER_TILE * WIDTH)
#endif
#define IMAGE (PIXELS * N_CHANNELS)
#define BLOCKS CEIL_DIV(N_CHANNELS, TILE)
#define FOLD MAX(1, TILE / N_CHANNELS)
#define STEP (FOLD * N_CHANNELS)

/* Returns whether `value` at the index `at` displaces `best` at the index `winner`. Partial results are not
 * combined in the order of their indices, so BEATS is applied to the later of the two. */
INLINE int outranks(const dtype value, const int at, const dtype best, const int winner) {
    return at > winner ? BEATS(value, best) : !BEATS(best, value);
}

#if GPU_PROFILE

__kernel void global_avg_pooling(__global const dtype *restrict input, __global dtype *restrict output,
                                 const int batch SIZES) {
    SCRATCH(vec, scratch);
    FOR_TEAM_VECTOR(at, batch * N_CHANNELS) {
        __global const dtype *column = input + at / N_CHANNELS * IMAGE + at % N_CHANNELS;
        vec sum = 0;
        FOR_IN_TEAM(pixel, PIXELS) sum += LOAD(column + pixel * N_CHANNELS);
        ACROSS_TEAM(scratch, sum, PLUS);
        if (leads_team) STORE(output + at, sum / (dtype)PIXELS);
    }
}

__kernel void global_max_pooling(__global const dtype *restrict input, __global dtype *restrict output,
                                 __global int *restrict offsets, const int batch SIZES) {
    __local dtype bests[LARGEST_GROUP];
    __local int winners[LARGEST_GROUP];
    const int tile = get_group_id(0), lane = get_local_id(0), n = tile / BLOCKS, c = tile % BLOCKS * TILE + lane;
    /* This is the index of the work-item's first value, or lies beyond the image if it has none. */
    const int first = c < STEP ? c : IMAGE;
    dtype best = -INFINITY;
    int winner = first;
    for (uint at = first; at < IMAGE; at += STEP) {
        const dtype value = input[n * IMAGE + at];
        if (BEATS(value, best))
            best = value, winner = at;
    }
    bests[lane] = best;
    winners[lane] = winner;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (c < N_CHANNELS) {
        for (int other = lane + N_CHANNELS; other < lane + STEP; other += N_CHANNELS)
            if (outranks(bests[other], winners[other], best, winner))
                best = bests[other], winner = winners[other];
        output[n * N_CHANNELS + c] = best;
        if (KEEP_OFFSETS)
            offsets[n * N_CHANNELS + c] = n * IMAGE + winner;
    }
}

#else

typedef union {
    vec vectors[VECTORS_PER_TILE];
    dtype lanes[TILE];
} value_tile;

typedef union {
    ivec vectors[VECTORS_PER_TILE];
    int lanes[TILE];
} offset_tile;

#define FOR_EACH_PART(part) UNROLL for (int part = 0; part < VECTORS_PER_TILE; part++)

/* The item owns `owned` channels from `c` on. Its tile takes `steps` steps before it would pass the end
 * of the image; lanes that hold other items' channels, or those of a further pixel, are ignored. */
#define OPEN_TILE(item)                                                                 \
    const int n = item / BLOCKS, c = item % BLOCKS * TILE, owned = MIN(TILE, N_CHANNELS - c); \
    const int first = n * IMAGE + c, steps = IMAGE - c < TILE ? 0 : (IMAGE - c - TILE) / STEP + 1

__kernel void global_avg_pooling(__global const dtype *restrict input, __global dtype *restrict output,
                                 const int batch SIZES) {
    FOR_EACH(item, batch * BLOCKS) {
        OPEN_TILE(item);
        vec sums[VECTORS_PER_TILE] = {0};
        for (int step = 0; step < steps; step++)
            FOR_EACH_PART(part)
                sums[part] += LOAD(input + first + step * STEP + part * WIDTH);
        value_tile sum;
        FOR_EACH_PART(part)
            sum.vectors[part] = sums[part];
        for (int lane = 0; lane < owned; lane++) {
            dtype total = 0;
            for (int fold = 0; fold < FOLD; fold++)
                total += sum.lanes[fold * N_CHANNELS + lane];
            for (int pixel = steps * FOLD; pixel < PIXELS; pixel++)
                total += input[first + pixel * N_CHANNELS + lane];
            output[n * N_CHANNELS + c + lane] = total / PIXELS;
        }
    }
}

__kernel void global_max_pooling(__global const dtype *restrict input, __global dtype *restrict output,
                                 __global int *restrict offsets, const int batch SIZES) {
    FOR_EACH(item, batch * BLOCKS) {
        OPEN_TILE(item);
        vec bests[VECTORS_PER_TILE];
        ivec winners[VECTORS_PER_TILE];
        FOR_EACH_PART(part)
            bests[part] = -INFINITY, winners[part] = 0;
        for (int step = 0; step < steps; step++)
            FOR_EACH_PART(part) {
                const vec value = LOAD(input + first + step * STEP + part * WIDTH);
                /* Together, the tiles of one image prefetch the next image in memory order. */
                PREFETCH(input + (n + 1) * IMAGE + c * PIXELS + step * TILE + part * WIDTH);
                const mask wins = BEATS(value, bests[part]);
                bests[part] = wins ? value : bests[part];
                winners[part] = TO_IVEC(wins) ? (ivec)(step * STEP) : winners[part];
            }
        value_tile values;
        offset_tile positions;
        FOR_EACH_PART(part)
            values.vectors[part] = bests[part], positions.vectors[part] = winners[part] + part * WIDTH + LANES;
        for (int lane = 0; lane < owned; lane++) {
            dtype best = values.lanes[lane];
            int winner = positions.lanes[lane];
            for (int other = lane + N_CHANNELS; other < lane + STEP; other += N_CHANNELS)
                if (outranks(values.lanes[other], positions.lanes[other], best, winner))
                    best = values.lanes[other], winner = positions.lanes[other];
            for (int pixel = steps * FOLD; pixel < PIXELS; pixel++) {
                const int at = pixel * N_CHANNELS + lane;
                if (BEATS(input[first + at], best))
                    best = input[first + at], winner = at;
            }
            output[n * N_CHANNELS + c + lane] = best;
            if (KEEP_OFFSETS)
                offsets[n * N_CHANNELS + c + lane] = first + winner;
        }
    }
}

/* Computes the gradient of the average where N_CHANNELS >= WIDTH. */
__kernel void gd_global_avg(__global const dtype *restrict err_output, __global const dtype *restrict share,
                            __global dtype *restrict err_input, const int batch SIZES) {
    FOR_EACH(pixel, batch * PIXELS) {
        __global const dtype *const errors = err_output + pixel / PIXELS * N_CHANNELS;
        for (int part = 0; part < VECTORS(N_CHANNELS); part++) {
            const int at = VECTOR_START(part, N_CHANNELS);
            STORE(err_input + pixel * N_CHANNELS + at, LOAD(errors + at) * *share);
        }
    }
}

/* The kernels below give the gradients where N_CHANNELS < WIDTH <= IMAGE. Other cases use
 * gradient_descent_pooling.cl. A work-item writes one image in whole vectors. A vector's `phase` is the
 * channel of its first lane, and the output's gradients are laid out beforehand for each phase. */
#define FOR_EACH_PHASE_LANE(i, channel)                                                 \
    for (int i = 0, channel = 0; i < N_CHANNELS * WIDTH; i++, channel = (i / WIDTH + i % WIDTH) % N_CHANNELS)
#define FOR_EACH_RUN(at, phase)                                                         \
    for (int part = 0, at = 0, phase = 0; part < VECTORS(IMAGE);                        \
         part++, at = VECTOR_START(part, IMAGE), phase = (uint)at % N_CHANNELS)

typedef union {
    vec vectors[WIDTH];
    dtype lanes[WIDTH * WIDTH];
} value_phases;

typedef union {
    ivec vectors[WIDTH];
    int lanes[WIDTH * WIDTH];
} offset_phases;

__kernel void gd_narrow_global_avg(__global const dtype *restrict err_output,
                                   __global const dtype *restrict share, __global dtype *restrict err_input,
                                   const int batch SIZES) {
    FOR_EACH(n, batch) {
        value_phases errors;
        FOR_EACH_PHASE_LANE(i, channel)
            errors.lanes[i] = err_output[n * N_CHANNELS + channel] * *share;
        FOR_EACH_RUN(at, phase)
            STORE(err_input + n * IMAGE + at, errors.vectors[phase]);
    }
}

__kernel void gd_narrow_global_max(__global const dtype *restrict err_output,
                                   __global const int *restrict offsets, __global dtype *restrict err_input,
                                   const int batch SIZES) {
    FOR_EACH(n, batch) {
        value_phases errors;
        offset_phases winners;
        FOR_EACH_PHASE_LANE(i, channel) {
            errors.lanes[i] = err_output[n * N_CHANNELS + channel];
            winners.lanes[i] = offsets[n * N_CHANNELS + channel] - n * IMAGE - i % WIDTH;
        }
        FOR_EACH_RUN(at, phase) {
            const mask won = TO_MASK(winners.vectors[phase] == at);
            STORE(err_input + n * IMAGE + at, won ? errors.vectors[phase] : (vec)0);
        }
    }
}

#endif
