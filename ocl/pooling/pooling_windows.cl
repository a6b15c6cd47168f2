/* The loops that all pooling kernels share.
 *
 * Layout: images are (batch, SY, SX, N_CHANNELS), pooled ones (batch, OUT_SY, OUT_SX, N_CHANNELS). An offset
 * is an index into the whole flat batch of images. A cell is one position in an image, and a tap is one
 * position within a window.
 * Split: on a CPU a work-item takes one row of the result, in memory order and in vectors of WIDTH channels.
 * On a GPU it takes one vector, so that a group's loads and stores are coalesced. The loop macros read the
 * variables `batch`, `worker` and `workers`, so each kernel has to define them.
 * Speed: with the sizes compiled in, the loops over a window unroll, divisions become shifts and products,
 * and edge tests vanish on an axis whose windows all lie inside the image.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#include "vector.cl"

#if defined(KX) && KX * KY <= 64 && DILATION_X * DILATION_Y == 1
#define UNROLL_WINDOW UNROLL
#else
#define UNROLL_WINDOW
#endif

#define INPUT_AT(n, y, x, c) ((((n) * SY + (y)) * SX + (x)) * N_CHANNELS + (c))
#define OUTPUT_AT(n, y, x, c) ((((n) * OUT_SY + (y)) * OUT_SX + (x)) * N_CHANNELS + (c))

/* Prefetches the address `lines` image rows below `p`, unless vectors are too short for that to pay. */
#define FETCH_BELOW(p, lines) (WIDTH >= 8 ? PREFETCH((p) + (size_t)(lines) * SX * N_CHANNELS) : (void)0)

/* Loops over the share of `worker` among `workers` in a (batch, height, width, N_CHANNELS) array. A CPU
 * takes `run` pixels side by side in one unrolled step, the first of which starts `lead` before the row. */
#if GPU_PROFILE
#define FOR_EACH_PIXEL(n, y, x, c, height, width, run, lead)                                        \
    FOR_SHARE(item, batch * (height) * (width) * (N_CHANNELS / WIDTH), worker, workers)             \
        for (int c = item % (N_CHANNELS / WIDTH) * WIDTH, pixel = item / (N_CHANNELS / WIDTH),      \
                 x = pixel % (width), y = pixel / (width) % (height), n = pixel / (width) / (height), \
                 once = 1;                                                                          \
             once; once = 0)
#else
#define FOR_EACH_PIXEL(n, y, x, c, height, width, run, lead)                                        \
    FOR_SHARE(row, batch * (height), worker, workers)                                               \
        for (int n = row / (height), y = row % (height), step_ = 0;                                 \
             step_ < CEIL_DIV((lead) + (width), run); step_++)                                      \
            for (int part = 0, c = 0; part < VECTORS(N_CHANNELS); part++, c = VECTOR_START(part, N_CHANNELS)) \
                UNROLL for (int phase = 0, x = step_ * (run) - (lead); phase < (run); phase++, x++) \
                    if (((lead) == 0 && (width) % (run) == 0) || (uint)x < (uint)(width))
#endif

/* Input pixels are taken a stride at a time, so that the compiler knows which windows hold each. */
#if defined(SLIDE_X) && SLIDE_X <= 4
#define FOR_EACH_INPUT(n, y, x, c) FOR_EACH_PIXEL(n, y, x, c, SY, SX, SLIDE_X, PAD_X % SLIDE_X)
#else
#define FOR_EACH_INPUT(n, y, x, c) FOR_EACH_PIXEL(n, y, x, c, SY, SX, 1, 0)
#endif
#define FOR_EACH_OUTPUT(n, y, x, c) FOR_EACH_PIXEL(n, y, x, c, OUT_SY, OUT_SX, 1, 0)

/* In the macros below, `A` is the axis: X or Y. */
#if ADAPTIVE
/* A window and a cell meet if they overlap when both axes are stretched to one length. So one loop gives
 * a window's cells and a cell's windows: the parts out of `others` that part `i` out of `count` touches. */
#define FOR_EACH_TOUCHED(other, others, i, count) \
    for (int other = (i) * (others) / (count); other * (count) < ((i) + 1) * (others); other++)
#define FIRST_INSIDE(A, window) ((window) * S##A / OUT_S##A)
#define FOR_EACH_TAP(A, at, window) FOR_EACH_TOUCHED(at, S##A, window, OUT_S##A)
#define FOR_EACH_COVER(A, window, at) FOR_EACH_TOUCHED(window, OUT_S##A, at, S##A)
#else
#define SPAN(A) ((K##A - 1) * DILATION_##A + 1)
#define START(A, window) ((window) * SLIDE_##A - PAD_##A)
#define NEVER_CLIPPED(A) (PAD_##A == 0 && START(A, OUT_S##A - 1) + SPAN(A) <= S##A)

/* This is the coordinate of a window's first cell that is not padding. */
#define FIRST_INSIDE(A, window)                                                                     \
    (START(A, window) +                                                                             \
     (PAD_##A == 0 || START(A, window) >= 0 ? 0 : CEIL_DIV(-START(A, window), DILATION_##A) * DILATION_##A))

#define FOR_EACH_TAP(A, at, window)                                                                 \
    UNROLL_WINDOW                                                                                   \
    for (int at##_tap = 0, at = START(A, window); at##_tap < K##A; at##_tap++, at += DILATION_##A)  \
        if (NEVER_CLIPPED(A) || (uint)at < (uint)S##A)

/* Loops over the windows along one axis that hold the coordinate `at`, in ascending order. */
#define FOR_EACH_COVER(A, window, at)                                                               \
    UNROLL_WINDOW                                                                                   \
    for (int window##_back = (SPAN(A) - 1) / SLIDE_##A,                                             \
             window = (uint)(at + PAD_##A) / SLIDE_##A - window##_back;                             \
         window##_back >= 0; window##_back--, window++)                                             \
        if ((uint)window < (uint)OUT_S##A &&                                                        \
            (SPAN(A) % SLIDE_##A == 0 || at - START(A, window) < SPAN(A)) &&                        \
            (DILATION_##A == 1 || (at - START(A, window)) % DILATION_##A == 0))
#endif

/* Loops over the cells (y, x) of one window that lie on the image, in row-major order. */
#define FOR_EACH_CELL(y, x, out_y, out_x) FOR_EACH_TAP(Y, y, out_y) FOR_EACH_TAP(X, x, out_x)

/* Loops over the windows (out_y, out_x) that hold the cell (y, x), in row-major order. */
#define FOR_EACH_WINDOW(out_y, out_x, y, x) FOR_EACH_COVER(Y, out_y, y) FOR_EACH_COVER(X, out_x, x)

#define MAGNITUDE(v) ((v) < 0 ? -(v) : (v))

/* A later value displaces an earlier one if it is larger, or NaN. */
#define BEATS(value, best) (((value) > (best)) | ((value) != (value)))
