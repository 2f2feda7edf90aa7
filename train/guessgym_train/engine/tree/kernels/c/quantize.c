/* Rounding rows to int8, for int8.c. */
#include "calling.h"
#include "hadamard.h"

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
        bytevec *integers = row_of(a.integers, row);
        for (integer n = 0; n < a.integers.columns / LANES; n++) {
            const ivec rounded = (ivec)(rotated[n] * (1 / scale) + ROUNDER);
#ifdef __AVX512F__
            integers[n] = (bytevec)_mm512_cvtepi32_epi8((__m512i)rounded);
#else
            integers[n] = __builtin_convertvector(rounded, bytevec);
#endif
        }
    }
}
