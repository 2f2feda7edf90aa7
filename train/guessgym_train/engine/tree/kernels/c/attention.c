/* Attention on a prefix tree, forward and backward, reading each key from where it is cached.

   Queries are ranked depth first, so those that see a key are a range of ranks. A block of
   neighbouring queries lies along the vectors' lanes, with the heads that share a key head side by
   side. It reads each key on its paths once, and two comparisons make the mask. */
#include "vectors.h"

#define KEYS (REGISTERS / 4) /* keys, or numbers of a head, whose sums fit in the registers */
#define BATCH 32             /* keys that are in the first cache together */
#define STRIDE 272           /* of a staged head: at most 256 numbers, and no power of two */
#define MOST_LANES (2 * LANES)

/* The rows of a tree's table, which has a column for each node. */
enum { PARENT, DEPTH, FIRST, END, RANKED };
#define TABLE(table, row) ((int32_t *)row_of(table, row))

/* From the parents. The last `queries` nodes get ranks, and each node those from FIRST to END. */
KERNEL(rank, Matrix table; integer queries;) {
    const int32_t *parent = TABLE(a->table, PARENT), total = a->table.columns;
    int32_t *depth = TABLE(a->table, DEPTH), *first = TABLE(a->table, FIRST);
    int32_t *end = TABLE(a->table, END), *ranked = TABLE(a->table, RANKED), roots = 0;
    if (NEXT_TASK(a)) return;
    for (int32_t node = 0; node < total; node++) end[node] = node >= total - a->queries;
    for (int32_t node = total; node--;) /* END counts a node's queries, until its turn below */
        if (parent[node] >= 0) end[parent[node]] += end[node];
    for (int32_t node = 0; node < total; node++) {
        int32_t *next = parent[node] < 0 ? &roots : &end[parent[node]];
        depth[node] = parent[node] < 0 ? 0 : depth[parent[node]] + 1;
        first[node] = *next, *next += end[node], end[node] = first[node];
        if (node >= total - a->queries) ranked[end[node]++] = node;
    }
}

/* `pairs` has each key head's key, then its value. The last three are for the backward pass. */
typedef struct {
    Matrix queries, pairs, table;
    integer width, window;
    double scale;
    Matrix mixed, gradient, for_queries, for_pairs;
} Attention;

typedef struct {
    const Attention *of;
    integer head, count, used; /* the key head, its keys, and the lanes that have a query */
    int32_t *keys, row[MOST_LANES], column[MOST_LANES], rank[MOST_LANES], oldest[MOST_LANES];
    float staged[BATCH * STRIDE] __attribute__((aligned(64)));
} Block;

INLINE void open_block(Block *b, integer number) {
    const Attention *p = b->of;
    const int32_t *parent = TABLE(p->table, PARENT), *first = TABLE(p->table, FIRST);
    const int32_t *ranked = TABLE(p->table, RANKED), *depth = TABLE(p->table, DEPTH);
    const integer repeats = 2 * p->queries.columns / p->pairs.columns;
    int32_t oldest = INT32_MAX;
    b->used = least(MOST_LANES, p->queries.rows * repeats - number * MOST_LANES), b->count = 0;
    for (int lane = 0; lane < MOST_LANES; lane++) {
        integer query = number * MOST_LANES + least(lane, b->used - 1);
        int32_t node = ranked[b->rank[lane] = query / repeats];
        b->row[lane] = node - (p->table.columns - p->queries.rows);
        b->column[lane] = (b->head * repeats + query % repeats) * p->width;
        b->oldest[lane] = p->window ? depth[node] + 1 - p->window : 0;
        oldest = least(oldest, b->oldest[lane]);
    }
    for (int32_t rank = b->rank[0]; rank <= b->rank[MOST_LANES - 1]; rank++) /* up to a listed node */
        for (int32_t node = ranked[rank];
             node >= 0 && depth[node] >= oldest && (rank == b->rank[0] || first[node] == rank);
             node = parent[node])
            b->keys[b->count++] = node;
}

INLINE void stage_head(float *to, Matrix from, integer row, integer column, integer width, float scale) {
    for (integer c = 0; c < padded(width, MOST_LANES); c += LANES)
        *(vec *)(to + c) = load(from, row, column + c, width - c) * scale;
}

/* A batch of keys, or of `values`. Past the end of the list, the last is repeated. */
INLINE integer stage_keys(Block *b, integer start, int values) {
    const Matrix pairs = b->of->pairs;
    const integer width = b->of->width, size = pairs.bf16 ? 2 : 4;
    const integer count = least(BATCH, padded(b->count - start, KEYS));
    for (integer n = 0; n < count; n++)
        stage_head(b->staged + n * STRIDE, pairs, b->keys[least(start + n, b->count - 1)],
                   (2 * b->head + values) * width, width, 1);
    for (integer n = start + BATCH; n < least(start + 2 * BATCH, b->count); n++)
        for (integer c = 0; c < width * size; c += 64)
            __builtin_prefetch((char *)row_of(pairs, b->keys[n]) + (2 * b->head + values) * width * size + c, 0, 2);
    return count;
}

/* The lanes' heads, both as `heads` (lanes × STRIDE) and `across` (width × lanes). */
INLINE void stage_queries(Block *b, Matrix from, float scale, float *heads, float *across) {
    for (int lane = 0; lane < MOST_LANES; lane++)
        stage_head(heads + lane * STRIDE, from, b->row[lane], b->column[lane], b->of->width,
                   lane < b->used ? scale : 0);
    for (integer c = 0; c < b->of->width; c++) UNROLLED for (int lane = 0; lane < MOST_LANES; lane++)
        across[c * MOST_LANES + lane] = heads[lane * STRIDE + c];
}

/* scores (keys × lanes) = keys or values · across */
INLINE void score(Block *b, int values, const float *across, vec *scores) {
    for (integer start = 0; start < b->count; start += BATCH)
        for (integer n = 0, count = stage_keys(b, start, values); n < count; n += KEYS) {
            vec sums[KEYS][2];
            clear(sums, KEYS);
            add_products(sums, KEYS, b->of->width, b->staged + n * STRIDE, STRIDE, 1,
                         across, MOST_LANES);
            UNROLLED for (int key = 0; key < KEYS; key++) UNROLLED for (int v = 0; v < 2; v++)
                scores[(start + n + key) * 2 + v] = sums[key][v];
        }
}

/* Scores become weights, which `inverse` would make add up to 1. */
INLINE void softmax(Block *b, vec *scores, vec *inverse) {
    const Matrix table = b->of->table;
    vec most[2] = {splat(-INFINITY), splat(-INFINITY)}, total[2] = {splat(0), splat(0)};
    for (integer n = 0; n < b->count; n++) {
        const int32_t node = b->keys[n], depth = TABLE(table, DEPTH)[node];
        const int32_t first = TABLE(table, FIRST)[node], end = TABLE(table, END)[node];
        UNROLLED for (int v = 0; v < 2; v++) {
            ivec rank = ((ivec *)b->rank)[v], oldest = ((ivec *)b->oldest)[v];
            ivec hidden = (rank - first) | (end - 1 - rank) | (depth - oldest);
            vec score = where(hidden < 0, splat(-INFINITY), scores[n * 2 + v]);
            most[v] = larger(scores[n * 2 + v] = score, most[v]);
        }
    }
    for (integer n = 0; n < b->count; n++) UNROLLED for (int v = 0; v < 2; v++)
        total[v] += scores[n * 2 + v] = exponential(scores[n * 2 + v] - most[v]);
    UNROLLED for (int v = 0; v < 2; v++) inverse[v] = 1 / total[v];
}

/* Each lane's head of `result` = factor · Σ weight · key or value */
INLINE void mix(Block *b, int values, const vec *weights, const vec *factor, Matrix result) {
    const integer width = b->of->width;
    vec across[STRIDE][2];
    memset(across, 0, padded(width, KEYS) * sizeof *across);
    for (integer start = 0; start < b->count; start += BATCH) {
        stage_keys(b, start, values);
        for (integer c = 0; c < width; c += KEYS) {
            vec sums[KEYS][2];
            clear(sums, KEYS);
            add_products(sums, KEYS, least(BATCH, b->count - start), b->staged + c, 1, STRIDE,
                         (float *)(weights + start * 2), MOST_LANES);
            UNROLLED for (int n = 0; n < KEYS; n++) UNROLLED for (int v = 0; v < 2; v++)
                across[c + n][v] += sums[n][v] * factor[v];
        }
    }
    for (integer c = 0; c < width; c++)
        UNROLLED for (int lane = 0; lane < MOST_LANES; lane++)
            b->staged[lane * STRIDE + c] = ((float *)across[c])[lane];
    for (int lane = 0; lane < b->used; lane++) for (integer c = 0; c < width; c += LANES)
        store(result, b->row[lane], b->column[lane] + c, width - c, *(vec *)(b->staged + lane * STRIDE + c));
}

/* The gradient of each key or value += Σ weight · the lane's head */
INLINE void spread(Block *b, int values, const vec *weights, const float *heads, integer first_row) {
    const Matrix result = b->of->for_pairs;
    const integer width = b->of->width, column = (2 * b->head + values) * width;
    for (integer n = 0; n < b->count; n += KEYS) for (integer c = 0; c < width; c += MOST_LANES) {
        vec sums[KEYS][2];
        clear(sums, KEYS);
        add_products(sums, KEYS, b->used, (float *)(weights + 2 * n), MOST_LANES, 1, heads + c, STRIDE);
        UNROLLED for (int key = 0; key < KEYS; key++) if (n + key < b->count)
            UNROLLED for (int v = 0; v < 2; v++) {
                integer row = first_row + b->keys[n + key], at = c + v * LANES;
                vec sum = load(result, row, column + at, width - at) + sums[key][v];
                store(result, row, column + at, width - at, sum);
            }
    }
}

INLINE void forward(Block *b, integer number, vec *scores) {
    float heads[MOST_LANES * STRIDE], across[STRIDE * MOST_LANES] __attribute__((aligned(64)));
    vec inverse[2];
    open_block(b, number);
    stage_queries(b, b->of->queries, b->of->scale, heads, across);
    score(b, 0, across, scores);
    softmax(b, scores, inverse);
    mix(b, 1, scores, inverse, b->of->mixed);
}

/* It computes the forward pass on its way. */
INLINE void backward(Block *b, integer number, vec *weights, vec *for_scores, integer first_row) {
    float queries[MOST_LANES * STRIDE] __attribute__((aligned(64)));
    float gradients[MOST_LANES * STRIDE] __attribute__((aligned(64)));
    float across[STRIDE * MOST_LANES] __attribute__((aligned(64)));
    const Attention *p = b->of;
    vec inverse[2], mean[2] = {splat(0), splat(0)};
    const vec one[2] = {splat(1), splat(1)}, scale[2] = {splat(p->scale), splat(p->scale)};
    open_block(b, number);
    stage_queries(b, p->queries, p->scale, queries, across);
    score(b, 0, across, weights);
    softmax(b, weights, inverse);
    stage_queries(b, p->gradient, 1, gradients, across);
    score(b, 1, across, for_scores);
    for (integer n = 0; n < 2 * b->count; n += 2) UNROLLED for (int v = 0; v < 2; v++)
        mean[v] += (weights[n + v] *= inverse[v]) * for_scores[n + v];
    for (integer n = 0; n < 2 * b->count; n += 2) UNROLLED for (int v = 0; v < 2; v++)
        for_scores[n + v] = weights[n + v] * (for_scores[n + v] - mean[v]);
    mix(b, 1, weights, one, p->mixed);
    mix(b, 0, for_scores, scale, p->for_queries);
    spread(b, 1, weights, gradients, first_row);
    spread(b, 0, for_scores, queries, first_row);
}

/* A thread's scratch holds two matrices of `most_keys` × MOST_LANES, then the list of keys. */
KERNEL(attend, Attention attention; integer most_keys; Matrix scratch;) {
    const Attention *p = &a->attention;
    const integer heads = p->pairs.columns / (2 * p->width);
    const integer blocks = parts_of(p->queries.rows * p->queries.columns / p->width / heads, MOST_LANES);
    vec *scores = row_of(a->scratch, thread);
    Block b;
    b.of = p, b.keys = (int32_t *)(scores + 4 * a->most_keys);
    for (integer task; (task = NEXT_TASK(a)) < heads * blocks;) {
        b.head = task / blocks;
        forward(&b, task % blocks, scores);
    }
}

/* Blocks share keys, so `for_pairs` holds several sums, one below the other, and a task owns one
   head of one. The result then does not depend on which thread was faster. */
KERNEL(attend_back, Attention attention; integer most_keys; Matrix scratch;) {
    const Attention *p = &a->attention;
    const integer heads = p->pairs.columns / (2 * p->width), sums = p->for_pairs.rows / p->pairs.rows;
    const integer blocks = parts_of(p->queries.rows * p->queries.columns / p->width / heads, MOST_LANES);
    vec *scores = row_of(a->scratch, thread);
    Block b;
    b.of = p, b.keys = (int32_t *)(scores + 4 * a->most_keys);
    for (integer task; (task = NEXT_TASK(a)) < heads * sums;) {
        b.head = task / sums;
        for (integer number = task % sums; number < blocks; number += sums)
            backward(&b, number, scores, scores + 2 * a->most_keys, task % sums * p->pairs.rows);
    }
}
