/* A narrow matrix, transposed, times a wide one, as for a LoRA weight's gradient. Both are bf16. */
#include "vectors.h"

#if HAS_PAIRS
#define WORDS 32  /* pairs of rows that are in the first cache together */
#define VECTORS 8 /* of a task's columns */
#define RANKS 8   /* whose sums fit in the registers */

INLINE vec pair_at(Matrix m, integer row, integer column) {
    const integer count = m.columns - column;
    m.bf16 = 1; /* a constant, so that the loops hold no branch on it */
    return pair(load(m, row, column, row < m.rows ? count : 0),
                load(m, row + 1, column, row + 1 < m.rows ? count : 0));
}

/* result += narrowᵀ · wide */
KERNEL(outer, Matrix narrow; Matrix wide; Matrix result;) {
    const outer_args p = *a;
    vec left[WORDS], right[WORDS][VECTORS] __attribute__((aligned(64)));
    for (integer column; (column = NEXT_TASK(a) * VECTORS * LANES) < p.wide.columns;)
        for (integer first = 0; first < p.wide.rows; first += 2 * WORDS) {
            const integer vectors = least(VECTORS, 2 * parts_of(p.wide.columns - column, 2 * LANES));
            for (int k = 0; k < WORDS; k++) for (int v = 0; v < vectors; v++) {
                const char *coming = row_of(p.wide, first + 2 * (WORDS + k) + v % 2);
                __builtin_prefetch(coming + 2 * (column + v * LANES), 0, 2);
                right[k][v] = pair_at(p.wide, first + 2 * k, column + v * LANES);
            }
            for (integer rank = 0; rank < p.narrow.columns; rank += RANKS) {
                for (int k = 0; k < WORDS && rank % LANES == 0; k++) left[k] = pair_at(p.narrow, first + 2 * k, rank);
                for (int start = 0; start < vectors; start += 2) {
                    vec sums[RANKS][2];
                    clear(sums, RANKS);
                    add_products(sums, 1, RANKS, WORDS, (float *)left + rank % LANES, 1, LANES,
                                 (float *)&right[0][start], VECTORS * LANES);
                    UNROLLED for (int n = 0; n < RANKS; n++) UNROLLED for (int v = 0; v < 2; v++) {
                        const integer at = column + (start + v) * LANES;
                        const integer count = rank + n < p.result.rows ? p.result.columns - at : 0;
                        store(p.result, rank + n, at, count, load(p.result, rank + n, at, count) + sums[n][v]);
                    }
                }
            }
        }
}
#endif
