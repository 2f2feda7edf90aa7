/* A narrow matrix, transposed, times a wide one, as for the gradient of a LoRA weight. */
#include "calling.h"

#define DEPTH 32              /* rows, or pairs of rows, that are in the first cache together */
#define VECTORS 8             /* of a task's columns */
#define RANKS (REGISTERS / 4) /* whose sums fit in the registers */

/* Read a vector of row `k`, or if `paired` of the rows 2k and 2k + 1. Past the end it is 0. */
INLINE vec load_step(Matrix matrix, int paired, integer k, integer column) {
    const integer left = matrix.columns - column;
    const integer row = k << paired;
    matrix.bf16 = paired; /* a constant, so that the loops hold no branch on it */
    const vec first = load(matrix, row, column, row < matrix.rows ? left : 0);
    if (!paired) return first;
    const vec second = load(matrix, row + 1, column, row + 1 < matrix.rows ? left : 0);
    return (vec)((uvec)first >> 16 | (uvec)second);
}

/* Add to VECTORS vectors of the result's columns the products of DEPTH steps, from `first` on. */
INLINE void add_steps(Matrix narrow, Matrix wide, Matrix result, int paired, integer first,
                      integer column) {
    const integer vectors = least(VECTORS, 2 * parts_of(wide.columns - column, 2 * LANES));
    vec left[DEPTH] ALIGNED, right[DEPTH][VECTORS] ALIGNED;
    result.bf16 = 0;
    for (int k = 0; k < DEPTH; k++) {
        const integer coming = (first + DEPTH + k) << paired;
        prefetch(wide, coming, column, VECTORS * LANES);
        if (paired) prefetch(wide, coming + 1, column, VECTORS * LANES);
        for (int v = 0; v < vectors; v++) {
            right[k][v] = load_step(wide, paired, first + k, column + v * LANES);
        }
    }
    for (integer rank = 0; rank < narrow.columns; rank += RANKS) {
        if (rank % LANES == 0) {
            for (int k = 0; k < DEPTH; k++) left[k] = load_step(narrow, paired, first + k, rank);
        }
        for (int start = 0; start < vectors; start += 2) {
            vec sums[RANKS][2];
            clear(sums, RANKS);
            add_products(sums, paired, RANKS, DEPTH, (float *)left + rank % LANES, 1, LANES,
                         (float *)&right[0][start], VECTORS * LANES);
            UNROLLED for (int n = 0; n < RANKS; n++) {
                UNROLLED for (int v = 0; v < 2; v++) {
                    const integer c = column + (start + v) * LANES;
                    const integer count = rank + n < result.rows ? result.columns - c : 0;
                    const vec sum = load(result, rank + n, c, count) + sums[n][v];
                    store(result, rank + n, c, count, sum);
                }
            }
        }
    }
}

/* result += narrowᵀ · wide, in float32. Both are float32, or both are bf16 and are paired. */
KERNEL(outer, Matrix narrow; Matrix wide; Matrix result;) {
    const outer_args a = *args;
    EACH_TASK(task, parts_of(a.wide.columns, VECTORS * LANES)) {
        const integer column = task * VECTORS * LANES;
        for (integer first = 0; first << a.wide.bf16 < a.wide.rows; first += DEPTH) {
            if (HAS_PAIRS && a.wide.bf16) add_steps(a.narrow, a.wide, a.result, 1, first, column);
            else add_steps(a.narrow, a.wide, a.result, 0, first, column);
        }
    }
}
