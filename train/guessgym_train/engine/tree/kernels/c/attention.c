/* Attention on a prefix tree, forward and backward, reading each key from where it is cached.

   block.h explains blocks, groups, lanes and batches. Where bf16 is `paired`, the operands of each
   matmul are paired along what it sums over. */
#include "block.h"

#define EACH_BATCH(batch, block) \
    for (Batch *batch = (block)->batches; batch < (block)->batches + (block)->batch_count; batch++)

/* Loop over the groups that see any key of a batch. */
#define EACH_GROUP(group, block, batch)                   \
    for (int group = 0; group < (block)->groups; group++) \
        if ((batch)->sight[group] != SEES_NONE)

#define BOTH_VECTORS(v) UNROLLED for (int v = 0; v < 2; v++)

/* Multiply SUMS of the staged rows, from `first` on, with a group's factors. */
INLINE void dot_products(const Block *block, int paired, int group, int first, vec sums[][2]) {
    const integer depth = block->attention->width >> paired;
    const float *factors = (const float *)block->factors[group];
    clear(sums, SUMS);
    add_products(sums, paired, SUMS, depth, block->staged[first], STRIDE, 1, factors, GROUP);
}

/* Give a score of -∞ where a lane does not see a key. Ranks and depths make the mask. */
INLINE void mask_scores(const Block *block, Batch *batch, int group) {
    const Tree tree = tree_of(block->attention->table);
    const ivec *rank = (const ivec *)&block->rank[group * GROUP];
    const ivec *min_depth = (const ivec *)&block->min_depth[group * GROUP];
    for (int n = 0; n < padded_count(batch); n++) {
        const int32_t node = batch->nodes[n];
        const int32_t last_rank = n < batch->count ? tree.end_rank[node] - 1 : -1;
        BOTH_VECTORS(v) {
            /* It is negative if any of the three differences is. */
            const ivec margin = (rank[v] - tree.first_rank[node]) | (last_rank - rank[v]) |
                                (tree.depth[node] - min_depth[v]);
            vec *score = &batch->scores[group][n][v];
            *score = where(margin < 0, splat(-INFINITY), *score);
        }
    }
}

/* Find every key's score for every lane, and each lane's top score. */
INLINE void find_scores(Block *block, int paired) {
    const Attention *a = block->attention;
    const float scale = a->scale;
    load_across(block, paired, a->queries, block->factors);
    for (int group = 0; group < block->groups; group++) {
        BOTH_VECTORS(v) block->top_score[group][v] = splat(-INFINITY);
    }
    EACH_BATCH(batch, block) {
        const int count = padded_count(batch);
        stage_rows(block, paired, batch, KEY);
        EACH_GROUP(group, block, batch) {
            for (int first = 0; first < count; first += SUMS) {
                vec sums[SUMS][2];
                dot_products(block, paired, group, first, sums);
                UNROLLED for (int n = 0; n < SUMS; n++) {
                    BOTH_VECTORS(v) batch->scores[group][first + n][v] = sums[n][v] * scale;
                }
            }
            if (batch->sight[group] == SEES_SOME) mask_scores(block, batch, group);
            vec top[2] = {block->top_score[group][0], block->top_score[group][1]};
            for (int n = 0; n < count; n++) {
                BOTH_VECTORS(v) top[v] = larger(batch->scores[group][n][v], top[v]);
            }
            BOTH_VECTORS(v) block->top_score[group][v] = top[v];
        }
    }
}

/* Add to a group's sums the `count` staged keys or values, each times its weight. */
INLINE void add_weighted(Block *block, int paired, int group, int count, const Scores weights) {
    vec words[BATCH / 2][2] ALIGNED;
    if (paired) {
        for (int n = 0; n < count; n += 2) {
            BOTH_VECTORS(v) words[n / 2][v] = pair(weights[n][v], weights[n + 1][v]);
        }
    }
    const integer depth = count >> paired;
    const float *right = paired ? (const float *)words : (const float *)weights;
    for (integer c = 0; c < block->attention->width; c += SUMS) {
        vec sums[SUMS][2];
        UNROLLED for (int n = 0; n < SUMS; n++) {
            BOTH_VECTORS(v) sums[n][v] = block->sums[group][c + n][v];
        }
        add_products(sums, paired, SUMS, depth, &block->staged[0][c], 1, STRIDE, right, GROUP);
        UNROLLED for (int n = 0; n < SUMS; n++) {
            BOTH_VECTORS(v) block->sums[group][c + n][v] = sums[n][v];
        }
    }
}

/* Turn the scores into the softmax's weights, and sum the values by them. */
INLINE void mix_values(Block *block, int paired) {
    vec totals[GROUPS][2] = {0};
    clear_sums(block);
    EACH_BATCH(batch, block) {
        const int count = padded_count(batch);
        stage_columns(block, paired, batch, VALUE);
        EACH_GROUP(group, block, batch) {
            const vec top[2] = {block->top_score[group][0], block->top_score[group][1]};
            vec total[2] = {0};
            for (int n = 0; n < count; n++) {
                BOTH_VECTORS(v) {
                    const vec weight = exponential(batch->scores[group][n][v] - top[v]);
                    batch->scores[group][n][v] = weight;
                    total[v] += weight;
                }
            }
            BOTH_VECTORS(v) totals[group][v] += total[v];
            add_weighted(block, paired, group, count, batch->scores[group]);
        }
    }
    for (int group = 0; group < block->groups; group++) {
        BOTH_VECTORS(v) block->inverse_total[group][v] = 1 / totals[group][v];
    }
}

INLINE void forward(Block *block, int paired) {
    find_scores(block, paired);
    mix_values(block, paired);
    store_sums(block, block->attention->mixed);
}

/* The backward pass takes the gradient of `mixed`, and gives those of the queries and the pairs. */
typedef struct {
    Matrix gradient, for_queries, for_pairs;
} Gradients;

/* A factor for each key of a batch and each lane of a block. If `paired`, they are bf16. */
typedef float LaneFactors[BATCH][BLOCK];

INLINE void set_lane_factors(LaneFactors factors, int paired, int n, int first_lane, vec numbers) {
    if (paired) *(bf16vec *)&factors[n][first_lane / 2] = to_bf16(numbers);
    else *(vec *)&factors[n][first_lane] = numbers;
}

/* Add to the gradient of each key or value of a batch the lanes' `rows`, each times its factor. */
INLINE void add_to_pairs(const Block *block, int paired, const Batch *batch, int half,
                         const LaneFactors factors, const float rows[][STRIDE], Matrix for_pairs) {
    const integer width = block->attention->width;
    const integer start = column_in_pairs(block, half);
    const int depth = GROUP >> paired;
    for_pairs.bf16 = 0; /* a constant, so that the loop holds no branch on it */
    for (int first = 0; first < batch->count; first += SUMS) {
        for (int n = 0; n < SUMS; n++) prefetch_next(block, batch, first + n, for_pairs, half);
        for (integer c = 0; c < width; c += GROUP) {
            vec sums[SUMS][2];
            clear(sums, SUMS);
            EACH_GROUP(group, block, batch) {
                add_products(sums, paired, SUMS, depth, &factors[first][group * depth], BLOCK, 1,
                             &rows[group * depth][c], STRIDE);
            }
            vec spilled[SUMS][2]; /* else the calls for a short vector would keep them in memory */
            UNROLLED for (int n = 0; n < SUMS; n++) BOTH_VECTORS(v) spilled[n][v] = sums[n][v];
            for (int n = 0; n < least(SUMS, batch->count - first); n++) {
                const int32_t node = batch->nodes[first + n];
                BOTH_VECTORS(v) {
                    const integer column = start + c + v * LANES;
                    const integer left = width - c - v * LANES;
                    const vec sum = load(for_pairs, node, column, left) + spilled[n][v];
                    store(for_pairs, node, column, left, sum);
                }
            }
        }
    }
}

/* Find each lane's gradient · mixed: the mean, by the softmax, of the gradients of its weights. */
INLINE void find_means(Block *block, Matrix gradient, vec means[][2]) {
    load_across(block, 0, gradient, block->factors);
    for (int group = 0; group < block->groups; group++) {
        BOTH_VECTORS(v) {
            vec sum = {0};
            for (integer c = 0; c < block->attention->width; c++) {
                sum += block->factors[group][c][v] * block->sums[group][c][v];
            }
            means[group][v] = sum * block->inverse_total[group][v];
        }
    }
}

/* Go back through one batch. Its scores hold the weights, and then the gradients of the scores. */
INLINE void batch_backward(Block *block, int paired, Batch *batch, const vec means[][2],
                           Matrix for_pairs) {
    const int count = padded_count(batch);
    const float scale = block->attention->scale;
    LaneFactors for_values ALIGNED, for_keys ALIGNED;

    stage_rows(block, paired, batch, VALUE);
    EACH_GROUP(group, block, batch) {
        for (int first = 0; first < count; first += SUMS) {
            vec for_weights[SUMS][2];
            dot_products(block, paired, group, first, for_weights);
            BOTH_VECTORS(v) {
                const vec mean = means[group][v];
                const vec inverse_total = block->inverse_total[group][v];
                const int lane = group * GROUP + v * LANES;
                UNROLLED for (int n = 0; n < SUMS; n++) {
                    const vec weight = batch->scores[group][first + n][v];
                    const vec for_score = weight * (for_weights[n][v] - mean) * scale;
                    batch->scores[group][first + n][v] = for_score;
                    set_lane_factors(for_values, paired, first + n, lane, weight * inverse_total);
                    set_lane_factors(for_keys, paired, first + n, lane, for_score * inverse_total);
                }
            }
        }
    }
    add_to_pairs(block, paired, batch, VALUE, for_values, block->gradient_rows, for_pairs);
    add_to_pairs(block, paired, batch, KEY, for_keys, block->query_rows, for_pairs);

    stage_columns(block, paired, batch, KEY);
    EACH_GROUP(group, block, batch) add_weighted(block, paired, group, count, batch->scores[group]);
}

/* The forward pass is computed on the way, since nothing of it was kept. */
INLINE void backward(Block *block, int paired, const Gradients *gradients) {
    vec means[GROUPS][2];
    forward(block, paired);
    find_means(block, gradients->gradient, means);
    if (paired) load_across(block, 1, gradients->gradient, block->factors); /* now as words */
    load_rows(block, paired, gradients->gradient, block->gradient_rows);
    load_rows(block, paired, block->attention->queries, block->query_rows);
    clear_sums(block);
    EACH_BATCH(batch, block) batch_backward(block, paired, batch, means, gradients->for_pairs);
    store_sums(block, gradients->for_queries);
}

INLINE int can_pair(const Attention *a) {
    return HAS_PAIRS && a->queries.bf16 && a->pairs.bf16 && a->width % 2 == 0;
}

/* Return the bytes that a thread needs for so many keys, on paths of up to `depth`. */
integer attention_scratch_bytes(integer keys, integer depth) {
    return sizeof(Block) + parts_of(least(keys, BLOCK * depth), BATCH) * sizeof(Batch);
}

KERNEL(attend_in_blocks, Attention attention; Matrix scratch;) {
    const Attention *a = &args->attention;
    const integer blocks = block_count(a);
    Block *block = row_of(args->scratch, thread);
    EACH_TASK(task, key_heads(a) * blocks) {
        open_block(block, a, task / blocks, task % blocks);
        if (can_pair(a)) forward(block, 1);
        else forward(block, 0);
    }
}

/* Blocks share keys, so `for_pairs` holds several float32 sums, one below the other, and a task
   owns one head of one of them. The result then does not depend on which thread was faster. */
KERNEL(attend_in_blocks_back, Attention attention; Gradients gradients; Matrix scratch;) {
    const Attention *a = &args->attention;
    const integer copies = args->gradients.for_pairs.rows / a->pairs.rows;
    Block *block = row_of(args->scratch, thread);
    EACH_TASK(task, key_heads(a) * copies) {
        const integer copy = task % copies;
        Gradients own = args->gradients;
        own.for_pairs.data = row_of(own.for_pairs, copy * a->pairs.rows);
        for (integer number = copy; number < block_count(a); number += copies) {
            open_block(block, a, task / copies, number);
            if (can_pair(a) && own.gradient.bf16) backward(block, 1, &own);
            else backward(block, 0, &own);
        }
    }
}
