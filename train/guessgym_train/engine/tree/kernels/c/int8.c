/* What comes before and after an int8 matmul, each in one pass over memory. See ../int8.py. */
#include "calling.h"

#define ROTATED 64                 /* numbers that one Hadamard rotation mixes */
#define ROTATED_VECTORS (ROTATED / LANES)

/* Multiply ROTATED numbers by the orthonormal Hadamard matrix, which is its own inverse. */
INLINE void hadamard(vec *numbers) {
    UNROLLED for (int round = 1; round < ROTATED; round *= 2) {
        vec next[ROTATED_VECTORS];
        UNROLLED for (int n = 0; n < ROTATED_VECTORS / 2; n++) {
            const vec even = even_lanes(numbers[2 * n], numbers[2 * n + 1]);
            const vec odd = odd_lanes(numbers[2 * n], numbers[2 * n + 1]);
            next[n] = even + odd;
            next[n + ROTATED_VECTORS / 2] = even - odd;
        }
        UNROLLED for (int n = 0; n < ROTATED_VECTORS; n++) numbers[n] = next[n];
    }
    UNROLLED for (int n = 0; n < ROTATED_VECTORS; n++) numbers[n] *= 0.125f; /* 1 / √ROTATED */
}

/* Rotate each row, multiply it by `factors` if there are any, and round it to int8 times a scale.
   The rows of `integers` are padded to whole rotations, and so is a thread's row of `scratch`. */
KERNEL(quantize, Matrix rows; Matrix factors; Matrix integers; Matrix scales; Matrix scratch;) {
    const quantize_args a = *args;
    vec *rotated = row_of(a.scratch, thread);
    EACH_ROW(row, a.rows.rows, 4) {
        vec largest = {0};
        vec poison = {0}; /* it stays 0 unless the row holds a NaN or ∞, which must not vanish */
        for (integer start = 0; start < a.integers.columns; start += ROTATED) {
            vec numbers[ROTATED_VECTORS];
            UNROLLED for (int n = 0; n < ROTATED_VECTORS; n++) {
                const integer c = start + n * LANES;
                numbers[n] = load(a.rows, row, c, a.rows.columns - c);
            }
            hadamard(numbers);
            poison += numbers[0] * 0;
            UNROLLED for (int n = 0; n < ROTATED_VECTORS; n++) {
                if (a.factors.data) numbers[n] *= ((vec *)a.factors.data)[start / LANES + n];
                rotated[start / LANES + n] = numbers[n];
                largest = larger((vec)((uvec)numbers[n] & 0x7fffffff), largest);
            }
        }
        const float scale = largest_of(largest) / 127 + 1e-30f;
        *(float *)row_of(a.scales, row) = scale + sum_of(poison);
        int8vec *integers = row_of(a.integers, row);
        for (integer n = 0; n < a.integers.columns / LANES; n++) {
            const ivec rounded = (ivec)(rotated[n] * (1 / scale) + ROUNDER);
#ifdef __AVX512F__
            integers[n] = (int8vec)_mm512_cvtepi32_epi8((__m512i)rounded);
#else
            integers[n] = __builtin_convertvector(rounded, int8vec);
#endif
        }
    }
}

/* Multiply each row of int32 `sums` by its scale and by `factors`, rotate it, and add `onto`. */
KERNEL(dequantize, Matrix sums; Matrix scales; Matrix factors; Matrix onto; Matrix result;) {
    const dequantize_args a = *args;
    EACH_ROW(row, a.sums.rows, 4) {
        const float scale = *(float *)row_of(a.scales, row);
        const ivec *sums = row_of(a.sums, row);
        for (integer start = 0; start < a.sums.columns; start += ROTATED) {
            vec numbers[ROTATED_VECTORS];
            UNROLLED for (int n = 0; n < ROTATED_VECTORS; n++) {
                numbers[n] = __builtin_convertvector(sums[start / LANES + n], vec) * scale;
                if (a.factors.data) numbers[n] *= ((vec *)a.factors.data)[start / LANES + n];
            }
            hadamard(numbers);
            UNROLLED for (int n = 0; n < ROTATED_VECTORS; n++) {
                const integer c = start + n * LANES;
                const integer left = a.result.columns - c;
                if (a.onto.data) numbers[n] += load(a.onto, row, c, left);
                store(a.result, row, c, left, numbers[n]);
            }
        }
    }
}
