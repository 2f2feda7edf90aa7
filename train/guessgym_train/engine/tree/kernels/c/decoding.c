/* Attention where few queries share a key, as in decoding long replies. The blocks of attention.c
   would leave most lanes idle. Here a query goes along its own path, with a head across the lanes. */
#include "vectors.h"

#define HEADS 3 /* that share a key head, and whose sums fit in the registers */
#define WIDE 4  /* vectors of a head at once; its width is a multiple of that */
#define AHEAD 8 /* keys; a path lies scattered, so the processor cannot foresee it */

/* The sum of each of LANES vectors, which are used up. */
INLINE vec sums_of(vec *each) {
    UNROLLED for (int count = LANES / 2; count; count /= 2) UNROLLED for (int n = 0; n < count; n++)
        each[n] = pair_sums(each[2 * n], each[2 * n + 1]);
    return each[0];
}

/* `scores` has a row of `stride` for each head. Past the end of the path, its last key is repeated. */
INLINE void score_path(Matrix pairs, integer column, integer width, const int32_t *path, integer count,
                       vec queries[][STRIDE / LANES], float scale, float *scores, integer stride) {
    const integer size = pairs.bf16 ? 2 : 4;
    for (integer start = 0; start < count; start += LANES) {
        vec products[HEADS][LANES];
        for (int lane = 0; lane < LANES; lane++) {
            const char *coming = row_of(pairs, path[least(start + lane + AHEAD, count - 1)]);
            const integer node = path[least(start + lane, count - 1)];
            vec sums[HEADS] = {0};
            for (integer c = 0; c < width; c += WIDE * LANES) UNROLLED for (int v = 0; v < WIDE; v++) {
                const vec key = load(pairs, node, column + c + v * LANES, LANES);
                __builtin_prefetch(coming + (column + c + v * LANES) * size);
                __builtin_prefetch(coming + (column + width + c + v * LANES) * size, 0, 2); /* its value */
                UNROLLED for (int h = 0; h < HEADS; h++) sums[h] += key * queries[h][c / LANES + v];
            }
            UNROLLED for (int h = 0; h < HEADS; h++) products[h][lane] = sums[h];
        }
        for (int h = 0; h < HEADS; h++) *(vec *)(scores + h * stride + start) = sums_of(products[h]) * scale;
    }
}

/* Scores become weights. It returns what would make them add up to 1. */
INLINE float softmax_of_row(float *scores, integer count) {
    vec most = splat(-INFINITY), total = splat(0);
    for (integer n = count; n % LANES; n++) scores[n] = -INFINITY;
    for (integer n = 0; n < count; n += LANES) most = larger(*(vec *)(scores + n), most);
    float top = most[0];
    for (int lane = 1; lane < LANES; lane++) top = most[lane] > top ? most[lane] : top;
    for (integer n = 0; n < count; n += LANES)
        total += *(vec *)(scores + n) = exponential(*(vec *)(scores + n) - top);
    return 1 / sum_of(total);
}

/* Up to HEADS heads of the query in `row`, from the head `first` on. */
INLINE void attend_path(const Attention *p, int bf16, integer row, integer first, integer heads,
                        integer key_column, const int32_t *path, integer count, float *weights) {
    const integer width = p->width, stride = padded(count, LANES), size = bf16 ? 2 : 4;
    Matrix pairs = p->pairs;
    vec queries[HEADS][STRIDE / LANES];
    float inverse[HEADS];
    pairs.bf16 = bf16; /* a constant, so that the loops hold no branch on it */
    for (int h = 0; h < HEADS; h++)
        stage_head((float *)queries[h], p->queries, row, (first + least(h, heads - 1)) * width, width);
    score_path(pairs, key_column, width, path, count, queries, p->scale, weights, stride);
    for (int h = 0; h < HEADS; h++) inverse[h] = softmax_of_row(weights + h * stride, count);
    for (integer c = 0; c < width; c += WIDE * LANES) {
        const integer column = key_column + width + c;
        vec sums[HEADS][WIDE] = {0};
        for (integer n = 0; n < count; n++) {
            const char *coming = row_of(pairs, path[least(n + AHEAD, count - 1)]);
            UNROLLED for (int v = 0; v < WIDE; v++) {
                const vec value = load(pairs, path[n], column + v * LANES, LANES);
                __builtin_prefetch(coming + (column + v * LANES) * size);
                UNROLLED for (int h = 0; h < HEADS; h++) sums[h][v] += value * weights[h * stride + n];
            }
        }
        UNROLLED for (int h = 0; h < HEADS; h++) UNROLLED for (int v = 0; v < WIDE; v++) if (h < heads)
            store(p->mixed, row, (first + h) * width + c + v * LANES, LANES, sums[h][v] * inverse[h]);
    }
}

/* It takes the same scratch as `attend`. */
KERNEL(decode, Attention attention; integer most_keys; Matrix scratch;) {
    const Attention *p = &a->attention;
    const integer key_heads = p->pairs.columns / (2 * p->width);
    const integer repeats = p->queries.columns / p->width / key_heads;
    const int32_t *parent = TABLE(p->table, PARENT);
    float *weights = row_of(a->scratch, thread);
    int32_t *path = (int32_t *)(weights + 4 * LANES * a->most_keys);
    for (integer task; (task = NEXT_TASK(a)) < p->queries.rows * key_heads;) {
        const integer head = task / p->queries.rows, column = 2 * head * p->width;
        const int32_t query = TABLE(p->table, RANKED)[task % p->queries.rows];
        const integer row = query - (p->table.columns - p->queries.rows);
        integer count = 0;
        for (int32_t node = query; node >= 0 && (!p->window || count < p->window); node = parent[node])
            path[count++] = node;
        for (integer done = 0; done < repeats; done += HEADS) {
            const integer first = head * repeats + done, heads = least(HEADS, repeats - done);
            if (p->pairs.bf16) attend_path(p, 1, row, first, heads, column, path, count, weights);
            else attend_path(p, 0, row, first, heads, column, path, count, weights);
        }
    }
}
