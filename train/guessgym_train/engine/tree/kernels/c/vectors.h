/* Vectors as wide as the compiler's flags allow, and how a kernel is called. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define FOUR_FROM(n) n, n + 2, n + 4, n + 6
#if defined(__AVX512F__)
#define LANES 16
#define EVERY_OTHER(n) FOUR_FROM(n), FOUR_FROM(n + 8), FOUR_FROM(n + 16), FOUR_FROM(n + 24)
#elif defined(__AVX2__)
#define LANES 8
#define EVERY_OTHER(n) FOUR_FROM(n), FOUR_FROM(n + 8)
#else
#define LANES 4
#define EVERY_OTHER(n) FOUR_FROM(n) /* lane of two vectors */
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#ifdef __AVX512BF16__
#include <immintrin.h>
#define HAS_PAIRS 1 /* one instruction multiplies the two bf16 numbers of each word, and adds both */
#else
#define HAS_PAIRS 0
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define VECTOR_OF(type) type __attribute__((vector_size(LANES * sizeof(type)), aligned(2), may_alias))

typedef int64_t integer;
typedef VECTOR_OF(float) vec;
typedef VECTOR_OF(int32_t) ivec;
typedef VECTOR_OF(uint32_t) uvec;
typedef VECTOR_OF(uint16_t) bf16vec;

/* An absent matrix has no data. `stride` is in bytes, from one row to the next. */
typedef struct {
    char *data;
    integer rows, columns, stride, bf16;
} Matrix;

/* Each of torch's threads calls a kernel once. All arguments take 8 bytes, and the first counts
   the tasks that were taken, so a slow core takes fewer. */
#define KERNEL(name, fields) \
    typedef struct { integer taken, threads; fields } name##_args; \
    void name(integer thread, integer unused, name##_args *a)
#define NEXT_TASK(a) __atomic_fetch_add(&(a)->taken, 1, __ATOMIC_RELAXED)
#define EACH_ROW(row, count, at_once) \
    for (integer first_; (first_ = NEXT_TASK(a) * (at_once)) < (count);) \
        for (integer row = first_; row < least(first_ + (at_once), count); row++)

INLINE integer least(integer a, integer b) { return a < b ? a : b; }
INLINE integer parts_of(integer count, integer size) { return (count + size - 1) / size; }
INLINE integer padded(integer count, integer size) { return parts_of(count, size) * size; }
INLINE void *row_of(Matrix m, integer row) { return m.data + row * m.stride; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec larger(vec a, vec b) { return where(a > b, a, b); }

INLINE float sum_of(vec v) {
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int lane = 0; lane < half; lane++) v[lane] += v[lane + half];
    return v[0];
}

/* The sums of neighbouring lanes, those of `a` first. */
INLINE vec pair_sums(vec a, vec b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, EVERY_OTHER(0)) + __builtin_shufflevector(a, b, EVERY_OTHER(1));
#else
    return __builtin_shuffle(a, b, (ivec){EVERY_OTHER(0)}) + __builtin_shuffle(a, b, (ivec){EVERY_OTHER(1)});
#endif
}

/* The next `count` numbers of a row, at most a vector. The other lanes are 0. */
INLINE vec load(Matrix m, integer row, integer column, integer count) {
    const char *at = m.data + row * m.stride + column * (m.bf16 ? 2 : 4);
    float part[LANES];
    if (__builtin_expect(count < LANES, 0)) {
        memset(part, 0, sizeof part);
        if (count > 0) memcpy(part, at, count * (m.bf16 ? 2 : 4));
        at = (const char *)part;
    }
    if (m.bf16) return (vec)(__builtin_convertvector(*(bf16vec *)at, uvec) << 16);
    return *(vec *)at;
}

INLINE void store(Matrix m, integer row, integer column, integer count, vec v) {
    float part[LANES];
    char *at = m.data + row * m.stride + column * (m.bf16 ? 2 : 4);
    char *to = __builtin_expect(count < LANES, 0) ? (char *)part : at;
    if (m.bf16) { /* to the nearest, and a tie to the even one */
#if HAS_PAIRS
        *(bf16vec *)to = (bf16vec)_mm512_cvtneps_pbh(v);
#else
        uvec bits = (uvec)v;
        *(bf16vec *)to = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, bf16vec);
#endif
    } else {
        *(vec *)to = v;
    }
    if (count < LANES && count > 0) memcpy(at, part, count * (m.bf16 ? 2 : 4));
}

/* For x up to 87. It is 0 below -60, since denormal numbers would be slow in what follows. */
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f;
    vec rounded = x * 1.44269504f + rounder, power = rounded - rounder;
    vec r = x - power * 0.693359375f + power * 2.12194440e-4f;
    vec series = ((r * (1 / 720.f) + 1 / 120.f) * r + 1 / 24.f) * r + 1 / 6.f;
    series = ((series * r + 0.5f) * r + 1) * r + 1;
    return where(x < -60, splat(0), series * (vec)(((uvec)rounded + 127) << 23));
}

/* A bf16 matrix as one of words, which only `add_products` takes apart. */
INLINE Matrix words_of(Matrix m) { return (Matrix){m.data, m.rows, m.columns >> m.bf16, m.stride, 0}; }

/* Two vectors, rounded to bf16, as one of words. */
INLINE vec pair(vec low, vec high) {
    return (vec)(((uvec)low + 0x8000) >> 16 | (((uvec)high + 0x8000) & 0xffff0000));
}

INLINE vec add_product(vec sum, int paired, float left, vec right) {
#if HAS_PAIRS
    if (paired) return _mm512_dpbf16_ps(sum, (__m512bh)right, (__m512bh)_mm512_set1_ps(left));
#endif
    return sum + left * right;
}

/* sums[row] += Σ left[row, k] · right[k, :]. With constant counts, the sums stay in registers.
   If they are `paired`, each float of both is a word of two bf16 numbers, neighbours along k. */
INLINE void add_products(vec sums[][2], int paired, int rows, integer depth, const float *left,
                         integer left_row, integer left_k, const float *right, integer right_k) {
    _Pragma("GCC unroll 2") for (integer k = 0; k < depth; k++, left += left_k, right += right_k)
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < 2; v++)
                sums[row][v] = add_product(sums[row][v], paired, left[row * left_row], ((const vec *)right)[v]);
}

INLINE void clear(vec sums[][2], int rows) {
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
}
