/* Attention on a prefix tree, forward and backward, reading each key from where it is cached.

   Queries are ranked depth first, so those that see a key are a range of ranks. A block of
   neighbouring queries lies along the vectors' lanes, with the heads that share a key head side by
   side. It reads each key on its paths once, and two comparisons make the mask. Where bf16 is
   `paired`, each product's operands are paired along what it sums over. */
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

INLINE void stage_head(float *to, Matrix from, integer row, integer column, integer width) {
    for (integer c = 0; c < padded(width, MOST_LANES); c += LANES)
        *(vec *)(to + c) = load(from, row, column + c, width - c);
}

/* A batch of keys, or of `values`, as numbers or as `words`. Past the list's end, the last is repeated. */
INLINE integer stage_keys(Block *b, integer start, int values, int words) {
    const Matrix pairs = words ? words_of(b->of->pairs) : b->of->pairs;
    const integer width = b->of->width >> words, size = pairs.bf16 ? 2 : 4;
    const integer count = least(BATCH, padded(b->count - start, KEYS));
    for (integer n = 0; n < count; n++)
        stage_head(b->staged + n * STRIDE, pairs, b->keys[least(start + n, b->count - 1)],
                   (2 * b->head + values) * width, width);
    for (integer n = start + BATCH; n < least(start + 2 * BATCH, b->count); n++)
        for (integer c = 0; c < width * size; c += 64)
            __builtin_prefetch((char *)row_of(pairs, b->keys[n]) + (2 * b->head + values) * width * size + c, 0, 2);
    return count;
}

/* The lanes' heads, as lanes × STRIDE. A lane with no query gets zeros. */
INLINE void stage_queries(Block *b, Matrix from, int words) {
    float *heads = b->staged;
    const integer width = b->of->width >> words;
    for (int lane = 0; lane < b->used; lane++)
        stage_head(heads + lane * STRIDE, words ? words_of(from) : from, b->row[lane], b->column[lane] >> words, width);
    memset(heads + b->used * STRIDE, 0, (MOST_LANES - b->used) * STRIDE * sizeof *heads);
}

/* Every other staged row, up to `count`, becomes the pair of itself and the next. */
INLINE void pair_rows(float *rows, integer count, integer width) {
    for (integer n = 0; n < count; n += 2) for (integer c = 0; c < padded(width, MOST_LANES); c += LANES) {
        vec *own = (vec *)(rows + n * STRIDE + c);
        *own = pair(*own, own[STRIDE / LANES]);
    }
}

/* scores (keys × lanes) = scale · keys or values · the lanes' heads of `from` */
INLINE void score(Block *b, int paired, int values, Matrix from, float scale, vec *scores) {
    const integer depth = b->of->width >> paired;
    float across[STRIDE * MOST_LANES] __attribute__((aligned(64)));
    stage_queries(b, from, paired);
    for (integer c = 0; c < depth; c++) UNROLLED for (int lane = 0; lane < MOST_LANES; lane++)
        across[c * MOST_LANES + lane] = b->staged[lane * STRIDE + c];
    for (integer start = 0; start < b->count; start += BATCH)
        for (integer n = 0, count = stage_keys(b, start, values, paired); n < count; n += KEYS) {
            vec sums[KEYS][2];
            clear(sums, KEYS);
            add_products(sums, paired, KEYS, depth, b->staged + n * STRIDE, STRIDE, 1, across, MOST_LANES);
            UNROLLED for (int key = 0; key < KEYS; key++) UNROLLED for (int v = 0; v < 2; v++)
                scores[(start + n + key) * 2 + v] = sums[key][v] * scale;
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
INLINE void mix(Block *b, int paired, int values, const vec *weights, const vec *factor, Matrix result) {
    const integer width = b->of->width;
    vec across[STRIDE][2];
    memset(across, 0, padded(width, KEYS) * sizeof *across);
    for (integer start = 0; start < b->count; start += BATCH) {
        const integer count = least(BATCH, b->count - start);
        const vec *own = weights + start * 2;
        vec words[BATCH];
        stage_keys(b, start, values, 0);
        if (paired) pair_rows(b->staged, count, width);
        for (integer n = 0; paired && n < count; n += 2) UNROLLED for (int v = 0; v < 2; v++)
            words[n + v] = pair(own[2 * n + v], n + 1 < count ? own[2 * n + 2 + v] : splat(0));
        for (integer c = 0; c < width; c += KEYS) {
            vec sums[KEYS][2];
            clear(sums, KEYS);
            add_products(sums, paired, KEYS, (count + paired) >> paired, b->staged + c, 1, STRIDE << paired,
                         (float *)(paired ? words : own), MOST_LANES);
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

/* The gradient of each key or value += scale · Σ weight · the lane's head of `from`. It uses the weights up. */
INLINE void spread(Block *b, int paired, int values, vec *weights, Matrix from, float scale, integer first_row) {
    const Matrix result = b->of->for_pairs;
    const integer width = b->of->width, column = (2 * b->head + values) * width;
    stage_queries(b, from, 0);
    if (paired) pair_rows(b->staged, MOST_LANES, width);
    for (integer n = 0; paired && n < b->count; n++) UNROLLED for (int v = 0; v < 2; v++)
        store((Matrix){(char *)(weights + 2 * n), .bf16 = 1}, 0, v * LANES, LANES, weights[2 * n + v]);
    for (integer n = 0; n < b->count; n += KEYS) for (integer c = 0; c < width; c += MOST_LANES) {
        vec sums[KEYS][2];
        clear(sums, KEYS);
        add_products(sums, paired, KEYS, MOST_LANES >> paired, (float *)(weights + 2 * n), MOST_LANES, 1,
                     b->staged + c, STRIDE << paired);
        UNROLLED for (int key = 0; key < KEYS; key++) if (n + key < b->count)
            UNROLLED for (int v = 0; v < 2; v++) {
                integer row = first_row + b->keys[n + key], at = c + v * LANES;
                vec sum = load(result, row, column + at, width - at) + sums[key][v] * scale;
                store(result, row, column + at, width - at, sum);
            }
    }
}

INLINE void forward(Block *b, int paired, vec *scores) {
    vec inverse[2];
    score(b, paired, 0, b->of->queries, b->of->scale, scores);
    softmax(b, scores, inverse);
    mix(b, paired, 1, scores, inverse, b->of->mixed);
}

/* It computes the forward pass on its way. */
INLINE void backward(Block *b, int paired, vec *weights, vec *for_scores, integer first_row) {
    const Attention *p = b->of;
    vec inverse[2], mean[2] = {splat(0), splat(0)};
    const vec one[2] = {splat(1), splat(1)}, scale[2] = {splat(p->scale), splat(p->scale)};
    score(b, paired, 0, p->queries, p->scale, weights);
    softmax(b, weights, inverse);
    score(b, paired, 1, p->gradient, 1, for_scores);
    for (integer n = 0; n < 2 * b->count; n += 2) UNROLLED for (int v = 0; v < 2; v++)
        mean[v] += (weights[n + v] *= inverse[v]) * for_scores[n + v];
    for (integer n = 0; n < 2 * b->count; n += 2) UNROLLED for (int v = 0; v < 2; v++)
        for_scores[n + v] = weights[n + v] * (for_scores[n + v] - mean[v]);
    mix(b, paired, 1, weights, one, p->mixed);
    mix(b, paired, 0, for_scores, scale, p->for_queries);
    spread(b, paired, 1, weights, p->gradient, 1, first_row);
    spread(b, paired, 0, for_scores, p->queries, p->scale, first_row);
}

INLINE int is_paired(const Attention *p) {
    const int gradient_fits = !p->gradient.data || p->gradient.bf16;
    return HAS_PAIRS && p->queries.bf16 && p->pairs.bf16 && gradient_fits && p->width % 2 == 0;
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
        open_block(&b, task % blocks);
        if (is_paired(p)) forward(&b, 1, scores);
        else forward(&b, 0, scores);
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
        for (integer number = task % sums; number < blocks; number += sums) {
            const integer first_row = task % sums * p->pairs.rows;
            open_block(&b, number);
            if (is_paired(p)) backward(&b, 1, scores, scores + 2 * a->most_keys, first_row);
            else backward(&b, 0, scores, scores + 2 * a->most_keys, first_row);
        }
    }
}
