/* Arithmetic on vectors that are as wide as the compiler's flags allow.

   Some processors have one instruction that multiplies the two bf16 numbers of a 32-bit "word" with
   those of another, and adds both products to a float32 sum. Operands in that form are `paired`. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

/* EVERY_OTHER lists the even (0) or the odd (1) lanes of two vectors. */
#define FOUR_FROM(n) n, n + 2, n + 4, n + 6
#if defined(__AVX512F__)
#define LANES 16
#define EVERY_OTHER(n) FOUR_FROM(n), FOUR_FROM(n + 8), FOUR_FROM(n + 16), FOUR_FROM(n + 24)
#elif defined(__AVX2__)
#define LANES 8
#define EVERY_OTHER(n) FOUR_FROM(n), FOUR_FROM(n + 8)
#else
#define LANES 4
#define EVERY_OTHER(n) FOUR_FROM(n)
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#ifdef __AVX512BF16__
#define HAS_PAIRS 1
#else
#define HAS_PAIRS 0
#endif

#define CACHE_LINE 64 /* bytes */
#define ALIGNED __attribute__((aligned(CACHE_LINE)))

/* Functions are inlined so that flags such as `paired` become constants, and cost no branch. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define VECTOR_OF(type) \
    type __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))

typedef int64_t integer;
typedef VECTOR_OF(float) vec;
typedef VECTOR_OF(int32_t) ivec;
typedef VECTOR_OF(uint32_t) uvec;
typedef VECTOR_OF(uint16_t) bf16vec;
typedef VECTOR_OF(uint8_t) bytevec;

/* Adding this to a small float rounds it to an integer, which is then in the lowest bits. */
#define ROUNDER 0x1.8p23f

INLINE integer least(integer a, integer b) { return a < b ? a : b; }
INLINE integer greatest(integer a, integer b) { return a > b ? a : b; }
INLINE integer parts_of(integer count, integer size) { return (count + size - 1) / size; }
INLINE integer padded(integer count, integer size) { return parts_of(count, size) * size; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }

/* Return the larger number in each lane, or that of `b` if either is NaN. */
INLINE vec larger(vec a, vec b) {
#ifdef __AVX512F__
    return _mm512_max_ps(a, b);
#else
    return where(a > b, a, b);
#endif
}

INLINE float sum_of(vec v) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
        UNROLLED for (int lane = 0; lane < half; lane++) v[lane] += v[lane + half];
    }
    return v[0];
}

INLINE float largest_of(vec v) {
    float largest = v[0];
    for (int lane = 1; lane < LANES; lane++) {
        if (v[lane] > largest) largest = v[lane];
    }
    return largest;
}

#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (ivec){lanes})
#endif
INLINE vec even_lanes(vec a, vec b) { return SHUFFLE(a, b, EVERY_OTHER(0)); }
INLINE vec odd_lanes(vec a, vec b) { return SHUFFLE(a, b, EVERY_OTHER(1)); }

/* Transpose a square of LANES vectors in place. */
INLINE void transpose(vec *square) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec next[LANES];
        UNROLLED for (int n = 0; n < LANES / 2; n++) {
            next[n] = even_lanes(square[2 * n], square[2 * n + 1]);
            next[n + LANES / 2] = odd_lanes(square[2 * n], square[2 * n + 1]);
        }
        UNROLLED for (int n = 0; n < LANES; n++) square[n] = next[n];
    }
}

/* Return e to the power x, for x up to 87. Below -60 it is 0, since denormal numbers are slow. */
INLINE vec exponential(vec x) {
    const vec rounded = x * 1.44269504f + ROUNDER; /* x / ln 2 */
    const vec power = rounded - ROUNDER;
    const vec rest = x - power * 0.693359375f + power * 2.12194440e-4f; /* ln 2, in two parts */
    vec series = ((rest * (1 / 720.f) + 1 / 120.f) * rest + 1 / 24.f) * rest + 1 / 6.f;
    series = ((series * rest + 0.5f) * rest + 1) * rest + 1;
    const vec two_to_the_power = (vec)(((uvec)rounded + 127) << 23);
    return where(x < -60, splat(0), series * two_to_the_power);
}

/* Return each number's bits in the low half of a lane. GCC's own conversion is much slower. */
INLINE uvec widened(bf16vec v) {
#if defined(__AVX512F__)
    return (uvec)_mm512_cvtepu16_epi32((__m256i)v);
#elif defined(__AVX2__)
    return (uvec)_mm256_cvtepu16_epi32((__m128i)v);
#else
    return __builtin_convertvector(v, uvec);
#endif
}

INLINE uvec widened_bytes(bytevec v) {
#if defined(__AVX512F__)
    return (uvec)_mm512_cvtepu8_epi32((__m128i)v);
#elif defined(__AVX2__)
    return (uvec)_mm256_cvtepu8_epi32((__m128i){(int64_t)v});
#else
    return __builtin_convertvector(v, uvec);
#endif
}

INLINE vec from_bf16(bf16vec v) { return (vec)(widened(v) << 16); }

/* Round to the nearest bf16 number, and a tie to the even one. */
INLINE bf16vec to_bf16(vec v) {
#if HAS_PAIRS
    return (bf16vec)_mm512_cvtneps_pbh(v);
#else
    const uvec bits = (uvec)v;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, bf16vec);
#endif
}

/* Round two vectors to bf16, and make a word of the two numbers in each lane. */
INLINE vec pair(vec low, vec high) {
    return (vec)(((uvec)low + 0x8000) >> 16 | (((uvec)high + 0x8000) & 0xffff0000));
}

INLINE vec add_product(vec sum, int paired, float left, vec right) {
#if HAS_PAIRS
    if (paired) return _mm512_dpbf16_ps(sum, (__m512bh)right, (__m512bh)_mm512_set1_ps(left));
#endif
    return sum + left * right;
}

/* The core of every matmul: sums[row] += Σ left[row, k] · right[k, :], where a row of `right` is
   two vectors. With a constant count of rows, the sums stay in registers. If the operands are
   paired, a word holds two neighbours along k. Strides count floats. */
INLINE void add_products(vec sums[][2], int paired, int rows, integer depth, const float *left,
                         integer left_row_stride, integer left_k_stride, const float *right,
                         integer right_k_stride) {
    _Pragma("GCC unroll 2") for (integer k = 0; k < depth; k++) {
        UNROLLED for (int row = 0; row < rows; row++) {
            const float factor = left[row * left_row_stride];
            sums[row][0] = add_product(sums[row][0], paired, factor, ((const vec *)right)[0]);
            sums[row][1] = add_product(sums[row][1], paired, factor, ((const vec *)right)[1]);
        }
        left += left_k_stride;
        right += right_k_stride;
    }
}

INLINE void clear(vec sums[][2], int rows) {
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
}
