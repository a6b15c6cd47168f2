/* The device's side of veles_lite.prng.uniform: Philox-4x64-10 (Salmon et al., 2011), as in NumPy. PyOpenCL's
 * own Philox header builds only the 32-bit kinds, which NumPy lacks.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#define DRAWS_PER_BLOCK 8

#if !GPU_PROFILE && defined(__SIZEOF_INT128__) && (defined(__x86_64__) || defined(__aarch64__))
#define HIGH_HALF(a, b) ((ulong)((__uint128_t)(a) * (b) >> 64)) /* PoCL calls mul_hi out of line. */
#else
#define HIGH_HALF(a, b) mul_hi(a, b)
#endif

/* Writes eight numbers in [0, 1) to `draws`: those from 8 * block on, of the stream `key` at `step`. */
static inline __attribute__((always_inline)) void uniform_block(const ulong key, const ulong step,
                                                                const ulong block, float *draws) {
    const ulong factors[2] = {0xD2E7470EE14C6C93UL, 0xCA5A826395121157UL};
    ulong words[4] = {block + 1, step, 0, 0}; /* NumPy increments its counter before it draws. */
    ulong keys[2] = {key, 0};
    _Pragma("unroll") for (int pass = 0; pass < 10; pass++) {
        const ulong first = words[0], third = words[2];
        words[0] = HIGH_HALF(factors[1], third) ^ words[1] ^ keys[0];
        words[1] = factors[1] * third;
        words[2] = HIGH_HALF(factors[0], first) ^ words[3] ^ keys[1];
        words[3] = factors[0] * first;
        keys[0] += 0x9E3779B97F4A7C15UL;
        keys[1] += 0xBB67AE8584CAA73BUL;
    }
    for (int i = 0; i < 4; i++) {
        draws[2 * i] = ((uint)words[i] >> 8) * 0x1p-24f;
        draws[2 * i + 1] = (uint)(words[i] >> 40) * 0x1p-24f;
    }
}

/* Returns draws[which]. A GPU keeps an array in registers only while all its indices are constants. */
static inline __attribute__((always_inline)) float draw_among(const float *draws, const int which) {
#if GPU_PROFILE
    float chosen = 0; /* NVIDIA's compiler would turn a chain of choices into an index again. */
    _Pragma("unroll") for (int i = 0; i < DRAWS_PER_BLOCK; i++) chosen += draws[i] * (which == i);
    return chosen;
#else
    return draws[which];
#endif
}

static inline float uniform_at(const ulong key, const ulong step, const ulong index) {
    float draws[DRAWS_PER_BLOCK];
    uniform_block(key, step, index / DRAWS_PER_BLOCK, draws);
    return draw_among(draws, index % DRAWS_PER_BLOCK);
}
