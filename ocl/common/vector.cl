/* The macros that let one kernel serve both CPUs and GPUs: the type `vec` of WIDTH lanes, and FOR_EACH, a
 * loop that splits its work among the work-items. GPU_PROFILE is 1 in a program for a GPU, and 0 in one for a
 * CPU.
 *
 * The host defines WIDTH. device.vector_width() gives a full register on a CPU, and 1 on a GPU. The built-in
 * kernels use device.lanes(), which gives a GPU up to 16 bytes where all vectors will be aligned. The helpers
 * are macros on plain operators, because PoCL does not inline builtins such as vload, fma and min.
 *
 * A kernel whose parameters end in SIZES gets its sizes either as arguments or as constants. SIZES expands to
 * ", const int HEIGHT, ..." or to nothing, so no comma goes before it. Likewise, PASS_SIZES ends the
 * arguments of a call to such a function. See AcceleratedUnit.build_program.
 *
 * See "Reading a kernel" in docs/devices.rst for the words and the macros.
 */
#ifndef WIDTH
#define WIDTH 1
#endif

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
/* Makes a builtin's name, such as as_float4. The width is joined last, since Apple's float4 is a macro
 * itself. */
#define NAME_AT_WIDTH(prefix, lane) JOIN(JOIN(prefix, lane), WIDTH)
#define UNROLL _Pragma("unroll")
/* This goes before a short loop, which the compiler's own vectorising and unrolling would only slow down. */
#if !GPU_PROFILE && defined(__clang__)
#define PLAIN_LOOP _Pragma("clang loop vectorize(disable) unroll(disable)")
#else
#define PLAIN_LOOP
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PLUS(a, b) ((a) + (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

/* PoCL compiles a kernel for the nearest processor that its LLVM knows, which can mean AVX2 and half the
 * registers on one with AVX-512. A function that is not inlined can name its own target. So in a program
 * built with USE_AVX512, each kernel only calls a HOT function, which does the work. That function must not
 * use get_global_id, or PoCL would inline it again. It uses FOR_SHARE in place of FOR_EACH.
 * HOT includes the return type, void. */
#if USE_AVX512 && defined(__x86_64__)
#define HOT_TARGET \
    __attribute__((target("avx512f,avx512vl,avx512dq,avx512bw"), min_vector_width(512)))
#define INLINE static inline __attribute__((always_inline)) HOT_TARGET
#else
#define HOT_TARGET
#define INLINE static inline __attribute__((always_inline))
#endif
/* This marks a function that is compiled once and on its own, which makes a large program much quicker to
 * build. */
#define APART __attribute__((noinline)) HOT_TARGET
/* PoCL compiles a kernel's own body three times, and a function that is not inlined only once. */
#if GPU_PROFILE
#define HOT INLINE void
#else
#define HOT APART void
#endif

/* Opens a kernel whose body is a HOT function. The body can use `worker` and `workers` for FOR_SHARE. First
 * define the kernel's parameters as name_PARAMETERS and their names as name_ARGUMENTS, since OpenCL C 1.2 has
 * no variadic macros. SIZES is appended to them. */
#define HOT_KERNEL(name)                                                                 \
    HOT name##_share(const int worker, const int workers, name##_PARAMETERS SIZES);      \
    __kernel void name(name##_PARAMETERS SIZES) {                                        \
        name##_share(get_global_id(0), get_global_size(0), name##_ARGUMENTS PASS_SIZES); \
    }                                                                                    \
    HOT name##_share(const int worker, const int workers, name##_PARAMETERS SIZES)

/* REAL(x) is a literal of the type dtype. A bare 0.5 would be a double, which some devices lack. */
#if sizeof_dtype == 8
#define REAL(x) x
#define mask_lane long
#else
#define REAL(x) x##f
#define mask_lane int
#endif

/* `vec` holds values and `ivec` ints. A `mask` is what comparing two vecs gives, and picks vecs in ?:. */
#if WIDTH == 1
typedef dtype vec;
typedef int ivec;
typedef mask_lane mask;
#define TO_VEC(v) ((dtype)(v))
#define TO_IVEC(v) ((int)(v))
#define TO_MASK(v) ((mask)(v))
#else
typedef JOIN(dtype, WIDTH) vec;
typedef JOIN(int, WIDTH) ivec;
typedef JOIN(mask_lane, WIDTH) mask;
#ifdef __has_builtin
#if __has_builtin(__builtin_convertvector)
#define CONVERT(v, lane) __builtin_convertvector(v, JOIN(lane, WIDTH))
#endif
#endif
#ifndef CONVERT
#define CONVERT(v, lane) NAME_AT_WIDTH(convert_, lane)(v)
#endif
#define TO_VEC(v) CONVERT(v, dtype)
#define TO_IVEC(v) CONVERT(v, int)
#define TO_MASK(v) CONVERT(v, mask_lane)
#endif

/* Whether a vec is the 8 floats of an AVX2 register, on a compiler that takes that processor's instructions. */
#if WIDTH == 8 && sizeof_dtype == 4 && !GPU_PROFILE && defined(__clang__) && defined(__AVX2__)
#define IS_AVX2_VECTOR 1
#endif

/* LOAD and STORE access a vector at any element of a global array. On a GPU, only an aligned vector takes a
 * single instruction, so the built-in kernels keep theirs aligned there. */
#if GPU_PROFILE && ALL_BUILT_IN
typedef vec loose_vec;
typedef ivec loose_ivec;
#elif WIDTH == 1 || defined(__clang__)
typedef vec __attribute__((aligned(sizeof_dtype))) loose_vec;
typedef ivec __attribute__((aligned(4))) loose_ivec;
#endif
#if GPU_PROFILE && ALL_BUILT_IN || WIDTH == 1 || defined(__clang__)
#define LOAD(p) (*(__global const loose_vec *)(p))
#define STORE(p, v) (*(__global loose_vec *)(p) = (v))
#define LOAD_INTS(p) (*(__global const loose_ivec *)(p))
#define STORE_INTS(p, v) (*(__global loose_ivec *)(p) = (v))
#else
#define LOAD(p) JOIN(vload, WIDTH)(0, p)
#define STORE(p, v) JOIN(vstore, WIDTH)((vec)(v), 0, p)
#define LOAD_INTS(p) JOIN(vload, WIDTH)(0, p)
#define STORE_INTS(p, v) JOIN(vstore, WIDTH)((ivec)(v), 0, p)
#endif

/* Asks for a cache line ahead of its use, into the second-level cache. It never faults. */
#if !GPU_PROFILE && defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(p) __builtin_prefetch((const void *)(size_t)(p), 0, 2)
#else
#define PREFETCH(p) ((void)0)
#endif
#define CACHE_LINE (64 / sizeof_dtype) /* the values in a cache line */

/* LANES is the ivec (0, 1, 2, ...). */
#define LANES_1 0
#define LANES_2 (ivec)(0, 1)
#define LANES_4 (ivec)(0, 1, 2, 3)
#define LANES_8 (ivec)(0, 1, 2, 3, 4, 5, 6, 7)
#define LANES_16 (ivec)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define LANES (JOIN(LANES_, WIDTH))

/* NARROW_n reduces the n lanes of a vector to one value, by halving it repeatedly. */
#define NARROW_1(OP, v, result) result = v;
#define NARROW_2(OP, v, result) result = OP(v.lo, v.hi);
#define NARROW_4(OP, v, result) const JOIN(dtype, 2) two = OP(v.lo, v.hi); NARROW_2(OP, two, result)
#define NARROW_8(OP, v, result) const JOIN(dtype, 4) four = OP(v.lo, v.hi); NARROW_4(OP, four, result)
#define NARROW_16(OP, v, result) const JOIN(dtype, 8) eight = OP(v.lo, v.hi); NARROW_8(OP, eight, result)

/* An axis of `length` >= WIDTH is covered by VECTORS(length) vectors. If the last one would run past the
 * end, it is moved back and overlaps the one before, so no loop is needed for a remainder. The same work-item
 * must own both of those vectors. */
#define VECTORS(length) CEIL_DIV(length, WIDTH)
#define VECTOR_START(index, length) MIN((index) * WIDTH, (length) - WIDTH)

/* Loops over this work-item's share of `count` items; launch it with Kernel.spread(count). On a CPU a
 * share is one contiguous run. On a GPU it is one item, so that neighbours touch neighbouring memory.
 * In FOR_SHARE, `worker` is the index of the work-item, and `workers` is the number of work-items. */
#define FOR_EACH(i, count) FOR_SHARE(i, count, get_global_id(0), get_global_size(0))
#if GPU_PROFILE
#define FOR_SHARE(i, count, worker, workers) \
    for (int i = (worker), i##_once = i < (count); i##_once; i##_once = 0)
#else
#define SHARE_START(count, worker, workers) ((int)((long)(count) * (long)(worker) / (long)(workers)))
#define FOR_SHARE(i, count, worker, workers)                                                                  \
    for (int i = SHARE_START(count, worker, workers), i##_end = SHARE_START(count, (worker) + 1, workers); \
         i < i##_end; i++)
#endif

/* Splits an axis among length / WIDTH items, and loops over the starts of the vectors that item `index`
 * owns. That is one vector, except that the last item also owns the overlapping last vector. The values in
 * the overlap are computed twice, so no array may be updated in place. */
#define FOR_OWN_VECTORS(at, index, length)   \
    for (int at = (index) * WIDTH; at >= 0;  \
         at = at + WIDTH < (length) && at + 2 * WIDTH > (length) ? (length) - WIDTH : -1)

/* Loops over this work-item's vectors of a flat array; launch it with Kernel.spread(length / WIDTH). */
#define FOR_EACH_VECTOR(at, length) FOR_EACH(at##_item, (length) / WIDTH) FOR_OWN_VECTORS(at, at##_item, length)
