/* Attention where few queries share a key, as in decoding long replies.

   The blocks of attention.c would leave most lanes idle. Here each query goes along its own path,
   with the numbers of a head across the lanes. */
#include "tree.h"

#define HEADS 3 /* that share a key head, and whose sums fit in the registers */
#define WIDE 4  /* vectors of a head at once; its width is a multiple of that */
#define AHEAD 8 /* keys to prefetch, as a path lies scattered and the processor cannot foresee it */

/* The nodes that one query sees, and where one key head lies in their rows of `pairs`. */
typedef struct {
    const int32_t *nodes;
    integer length;
    Matrix pairs;
    integer key_column, width;
} Path;

/* Return the node at a step of the path. Past the end, the last is repeated. */
INLINE int32_t node_at(Path path, integer step) { return path.nodes[least(step, path.length - 1)]; }

/* Return the sum of each of LANES vectors, which are used up. */
INLINE vec sums_of(vec *each) {
    UNROLLED for (int count = LANES / 2; count; count /= 2) {
        UNROLLED for (int n = 0; n < count; n++) {
            const vec first = each[2 * n], second = each[2 * n + 1];
            each[n] = even_lanes(first, second) + odd_lanes(first, second);
        }
    }
    return each[0];
}

/* Write each head's scores to its row of `scores`, which is `stride` long. */
INLINE void score_path(Path path, vec queries[][WIDEST_HEAD / LANES], float scale, float *scores,
                       integer stride) {
    for (integer start = 0; start < path.length; start += LANES) {
        vec products[HEADS][LANES];
        for (int lane = 0; lane < LANES; lane++) {
            const int32_t node = node_at(path, start + lane);
            const int32_t coming = node_at(path, start + lane + AHEAD);
            vec sums[HEADS] = {0};
            for (integer c = 0; c < path.width; c += WIDE * LANES) {
                UNROLLED for (int v = 0; v < WIDE; v++) {
                    const integer column = path.key_column + c + v * LANES;
                    const vec key = load(path.pairs, node, column, LANES);
                    __builtin_prefetch(address_of(path.pairs, coming, column));
                    __builtin_prefetch(address_of(path.pairs, coming, column + path.width), 0, 2);
                    UNROLLED for (int h = 0; h < HEADS; h++) {
                        sums[h] += key * queries[h][c / LANES + v];
                    }
                }
            }
            UNROLLED for (int h = 0; h < HEADS; h++) products[h][lane] = sums[h];
        }
        for (int h = 0; h < HEADS; h++) {
            *(vec *)(scores + h * stride + start) = sums_of(products[h]) * scale;
        }
    }
}

/* Turn a row of scores into weights, and return the factor that makes them add up to 1. */
INLINE float softmax_of_row(float *scores, integer count) {
    for (integer n = count; n < padded(count, LANES); n++) scores[n] = -INFINITY;
    vec largest = splat(-INFINITY);
    for (integer n = 0; n < count; n += LANES) largest = larger(*(vec *)(scores + n), largest);
    const float top = largest_of(largest);
    vec total = {0};
    for (integer n = 0; n < count; n += LANES) {
        const vec weights = exponential(*(vec *)(scores + n) - top);
        *(vec *)(scores + n) = weights;
        total += weights;
    }
    return 1 / sum_of(total);
}

/* Attend with up to HEADS heads of the query in `row`, from `first_head` on. */
INLINE void attend_path(const Attention *a, int bf16, Path path, integer row, integer first_head,
                        integer heads, float *weights) {
    const integer stride = padded(path.length, LANES);
    path.pairs.bf16 = bf16; /* a constant, so that the loops hold no branch on it */

    vec queries[HEADS][WIDEST_HEAD / LANES];
    for (int h = 0; h < HEADS; h++) {
        const integer start = (first_head + least(h, heads - 1)) * path.width;
        EACH_VECTOR(c, left, path.width) {
            queries[h][c / LANES] = load(a->queries, row, start + c, left);
        }
    }
    score_path(path, queries, a->scale, weights, stride);
    float inverse_total[HEADS];
    for (int h = 0; h < HEADS; h++) {
        inverse_total[h] = softmax_of_row(weights + h * stride, path.length);
    }

    for (integer c = 0; c < path.width; c += WIDE * LANES) {
        vec sums[HEADS][WIDE] = {0};
        for (integer step = 0; step < path.length; step++) {
            const int32_t coming = node_at(path, step + AHEAD);
            UNROLLED for (int v = 0; v < WIDE; v++) {
                const integer column = path.key_column + path.width + c + v * LANES;
                const vec value = load(path.pairs, path.nodes[step], column, LANES);
                __builtin_prefetch(address_of(path.pairs, coming, column));
                UNROLLED for (int h = 0; h < HEADS; h++) {
                    sums[h][v] += value * weights[h * stride + step];
                }
            }
        }
        UNROLLED for (int h = 0; h < HEADS; h++) {
            UNROLLED for (int v = 0; v < WIDE; v++) {
                const integer column = (first_head + h) * path.width + c + v * LANES;
                if (h < heads) store(a->mixed, row, column, LANES, sums[h][v] * inverse_total[h]);
            }
        }
    }
}

/* It takes the scratch of `attend_in_blocks`, which has more room for each key than this needs. */
KERNEL(attend_along_paths, Attention attention; Matrix scratch;) {
    const Attention *a = &args->attention;
    const Tree tree = tree_of(a->table);
    const integer repeats = heads_per_key(a);
    int32_t *nodes = row_of(args->scratch, thread);
    EACH_TASK(task, a->queries.rows * key_heads(a)) {
        const integer key_head = task / a->queries.rows;
        const int32_t query = tree.node_of_rank[task % a->queries.rows];
        integer length = tree.depth[query] + 1;
        if (a->window) length = least(length, a->window);
        int32_t node = query;
        for (integer step = 0; step < length; step++) {
            nodes[step] = node;
            node = tree.parent[node];
        }
        const Path path = {nodes, length, a->pairs, 2 * key_head * a->width, a->width};
        float *weights = (float *)nodes + padded(length, LANES);
        for (integer done = 0; done < repeats; done += HEADS) {
            const integer row = query_row(a, query);
            const integer first_head = key_head * repeats + done;
            const integer heads = least(HEADS, repeats - done);
            if (a->pairs.bf16) attend_path(a, 1, path, row, first_head, heads, weights);
            else attend_path(a, 0, path, row, first_head, heads, weights);
        }
    }
}
