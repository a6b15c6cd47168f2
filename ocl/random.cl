/* The device's side of veles_lite.prng.uniform: Philox-4x64-10 (Salmon et al., 2011), as in NumPy.
 * PyOpenCL's own Philox header builds only the 32-bit kinds, which NumPy lacks. */
#define DRAWS_PER_BLOCK 8

/* Draws 8 * block to 8 * block + 7 of the stream `key` at `step`, in [0, 1). */
static inline void uniform_block(const ulong key, const ulong step, const ulong block, float *draws) {
    const ulong factors[2] = {0xD2E7470EE14C6C93UL, 0xCA5A826395121157UL};
    ulong words[4] = {block + 1, step, 0, 0}; /* NumPy counts before it draws. */
    ulong keys[2] = {key, 0};
    for (int pass = 0; pass < 10; pass++) {
        const ulong first = words[0], third = words[2];
        words[0] = mul_hi(factors[1], third) ^ words[1] ^ keys[0];
        words[1] = factors[1] * third;
        words[2] = mul_hi(factors[0], first) ^ words[3] ^ keys[1];
        words[3] = factors[0] * first;
        keys[0] += 0x9E3779B97F4A7C15UL;
        keys[1] += 0xBB67AE8584CAA73BUL;
    }
    for (int i = 0; i < 4; i++) {
        draws[2 * i] = ((uint)words[i] >> 8) * 0x1p-24f;
        draws[2 * i + 1] = (uint)(words[i] >> 40) * 0x1p-24f;
    }
}

static inline float uniform_at(const ulong key, const ulong step, const ulong place) {
    float draws[DRAWS_PER_BLOCK];
    uniform_block(key, step, place / DRAWS_PER_BLOCK, draws);
    return draws[place % DRAWS_PER_BLOCK];
}
