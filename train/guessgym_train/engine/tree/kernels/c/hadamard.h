/* The rotation that spreads a few large numbers over their neighbours. See ../int8.py. */
#pragma once
#include "vectors.h"

#define ROTATED 64 /* numbers that one Hadamard rotation mixes */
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
