/* A block of queries for attention.c: which keys it sees, and copying its operands in and out.

   A block's queries are neighbours in rank, with the heads that share a key head side by side. Each
   such head is a "lane". A "group" of lanes fills two vectors, and a block has a few groups. The
   block lists every key on its queries' paths once, and goes through them in "batches". */
#pragma once
#include "tree.h"

#define GROUP (2 * LANES) /* lanes */
#define GROUPS 4          /* in a block. Each key is fetched once for all of them */
#define BLOCK (GROUPS * GROUP)
#define BATCH 32                  /* keys that are in the first cache together */
#define SUMS (REGISTERS / 4)      /* rows of a matmul whose sums fit in the registers */
#define STRIDE (WIDEST_HEAD + 16) /* of staged rows; with a power of two they would collide */

enum { KEY, VALUE };                     /* the halves of a head in `pairs` */
enum { SEES_NONE, SEES_SOME, SEES_ALL }; /* what a group sees of a batch */

typedef vec Across[WIDEST_HEAD][2]; /* a group's heads, transposed, so that each has a lane */
typedef vec Scores[BATCH][2];       /* a number for each key of a batch and each lane of a group */

typedef struct {
    Scores scores[GROUPS]; /* which become the softmax's weights, not yet divided by their sum */
    int32_t nodes[BATCH];  /* the last batch is filled up with its last node */
    int32_t count;
    int32_t sight[GROUPS];
} ALIGNED Batch;

/* It lies in a thread's scratch memory. */
typedef struct {
    Across factors[GROUPS];                 /* the queries, or the gradient of `mixed` */
    Across sums[GROUPS];                    /* `mixed`, or the gradient of the queries */
    float staged[BATCH][STRIDE];            /* a batch's keys or values */
    float query_rows[BLOCK][STRIDE];        /* for the keys' gradient */
    float gradient_rows[BLOCK][STRIDE];     /* for the values' gradient */
    vec top_score[GROUPS][2];               /* of each lane */
    vec inverse_total[GROUPS][2];           /* what makes a lane's weights add up to 1 */
    int32_t row[BLOCK], column[BLOCK];      /* of each lane's head in `queries` */
    int32_t rank[BLOCK], min_depth[BLOCK];  /* the latter is where the lane's window begins */
    const Attention *attention;
    integer key_head, lanes, groups, batch_count;
    Batch batches[];
} Block;

INLINE integer block_count(const Attention *a) {
    return parts_of(a->queries.rows * heads_per_key(a), BLOCK);
}

/* Give each lane its head. Spare lanes repeat the last, so that they see some key too. */
INLINE void assign_lanes(Block *block, integer number) {
    const Attention *a = block->attention;
    const Tree tree = tree_of(a->table);
    const uint32_t repeats = heads_per_key(a);
    block->lanes = least(BLOCK, a->queries.rows * repeats - number * BLOCK);
    block->groups = parts_of(block->lanes, GROUP);
    for (int lane = 0; lane < block->groups * GROUP; lane++) {
        const uint32_t head = number * BLOCK + least(lane, block->lanes - 1);
        const int32_t node = tree.node_of_rank[head / repeats];
        block->rank[lane] = head / repeats;
        block->row[lane] = query_row(a, node);
        block->column[lane] = (block->key_head * repeats + head % repeats) * a->width;
        block->min_depth[lane] = a->window ? tree.depth[node] + 1 - a->window : 0;
    }
}

/* Note whether each group sees all of a batch's keys, and needs no mask, or none, and skips it. */
INLINE void find_sight(const Block *block, Batch *batch) {
    const Tree tree = tree_of(block->attention->table);
    integer first_of_any = INT32_MAX, end_of_any = 0; /* ranks that see any of the keys */
    integer first_of_all = 0, end_of_all = INT32_MAX; /* ranks that see all of them */
    for (int n = 0; n < batch->count; n++) {
        const int32_t node = batch->nodes[n];
        first_of_any = least(first_of_any, tree.first_rank[node]);
        end_of_any = greatest(end_of_any, tree.end_rank[node]);
        first_of_all = greatest(first_of_all, tree.first_rank[node]);
        end_of_all = least(end_of_all, tree.end_rank[node]);
    }
    const int may_see_all = batch->count == BATCH && !block->attention->window;
    for (int group = 0; group < block->groups; group++) {
        const int32_t first = block->rank[group * GROUP];
        const int32_t last = block->rank[group * GROUP + GROUP - 1];
        if (last < first_of_any || first >= end_of_any) {
            batch->sight[group] = SEES_NONE;
        } else if (may_see_all && first >= first_of_all && last < end_of_all) {
            batch->sight[group] = SEES_ALL;
        } else {
            batch->sight[group] = SEES_SOME;
        }
    }
}

/* List the first query's whole path, and of each later one the nodes that are new. */
INLINE void list_keys(Block *block) {
    const Tree tree = tree_of(block->attention->table);
    const int32_t first = block->rank[0];
    const int32_t last = block->rank[block->lanes - 1];
    integer min_depth = INT32_MAX;
    for (int lane = 0; lane < block->lanes; lane++) {
        min_depth = least(min_depth, block->min_depth[lane]);
    }
    uint32_t count = 0;
    for (int32_t rank = first; rank <= last; rank++) {
        for (int32_t node = tree.node_of_rank[rank]; node >= 0; node = tree.parent[node]) {
            const int is_listed = rank > first && tree.first_rank[node] < rank;
            if (is_listed || tree.depth[node] < min_depth) break;
            block->batches[count / BATCH].nodes[count % BATCH] = node;
            count++;
        }
    }
    block->batch_count = parts_of(count, BATCH);
    for (integer number = 0; number < block->batch_count; number++) {
        Batch *batch = &block->batches[number];
        batch->count = least(BATCH, count - number * BATCH);
        for (int n = batch->count; n < BATCH; n++) batch->nodes[n] = batch->nodes[n - 1];
        find_sight(block, batch);
    }
}

INLINE void open_block(Block *block, const Attention *attention, integer key_head, integer number) {
    block->attention = attention;
    block->key_head = key_head;
    assign_lanes(block, number);
    list_keys(block);
}

/* The keys of a batch that the matmuls go through, spare ones included. */
INLINE int padded_count(const Batch *batch) { return padded(batch->count, SUMS); }

INLINE integer column_in_pairs(const Block *block, int half) {
    return (2 * block->key_head + half) * block->attention->width;
}

/* Start to fetch the next batch's key or value number `n`. */
INLINE void prefetch_next(const Block *block, const Batch *batch, int n, Matrix pairs, int half) {
    if (batch + 1 < block->batches + block->batch_count) {
        prefetch(pairs, batch[1].nodes[n], column_in_pairs(block, half), block->attention->width);
    }
}

/* Stage a batch's keys or values for a sum along the head. If `paired`, their words serve. */
INLINE void stage_rows(Block *block, int paired, const Batch *batch, int half) {
    const Matrix pairs = block->attention->pairs;
    const Matrix source = paired ? words_of(pairs) : pairs;
    const integer start = column_in_pairs(block, half) >> paired;
    const integer width = block->attention->width >> paired;
    for (int n = 0; n < padded_count(batch); n++) {
        const int32_t node = batch->nodes[n];
        EACH_VECTOR(c, left, width) {
            *(vec *)&block->staged[n][c] = load(source, node, start + c, left);
        }
        prefetch_next(block, batch, n, pairs, half);
    }
}

/* Stage a batch's keys or values for a sum over the keys. If `paired`, two make one row. */
INLINE void stage_columns(Block *block, int paired, const Batch *batch, int half) {
    if (!paired) {
        stage_rows(block, 0, batch, half);
        return;
    }
    Matrix pairs = block->attention->pairs;
    pairs.bf16 = 1; /* a constant, so that the loop holds no branch on it */
    const integer start = column_in_pairs(block, half);
    const integer width = block->attention->width;
    for (int n = 0; n < padded_count(batch); n += 2) {
        const int32_t first = batch->nodes[n], second = batch->nodes[n + 1];
        EACH_VECTOR(c, left, width) {
            const uvec low = (uvec)load(pairs, first, start + c, left);
            const uvec high = (uvec)load(pairs, second, start + c, left);
            *(uvec *)&block->staged[n / 2][c] = low >> 16 | high;
        }
        prefetch_next(block, batch, n, pairs, half);
        prefetch_next(block, batch, n + 1, pairs, half);
    }
}

/* Read a vector of a lane's head of `source`, or of its words. A spare lane has zeros. */
INLINE vec load_lane(const Block *block, int paired, Matrix source, int lane, integer c) {
    if (lane >= block->lanes) return splat(0);
    const integer left = (block->attention->width >> paired) - c;
    const integer column = (block->column[lane] >> paired) + c;
    return load(paired ? words_of(source) : source, block->row[lane], column, left);
}

/* Copy the lanes' heads of `source` into `across`, transposed. */
INLINE void load_across(const Block *block, int paired, Matrix source, Across *across) {
    for (int first = 0; first < block->groups * GROUP; first += LANES) {
        const int group = first / GROUP, v = first / LANES % 2;
        for (integer c = 0; c < block->attention->width >> paired; c += LANES) {
            vec square[LANES];
            for (int n = 0; n < LANES; n++) {
                square[n] = load_lane(block, paired, source, first + n, c);
            }
            transpose(square);
            for (int n = 0; n < LANES; n++) across[group][c + n][v] = square[n];
        }
    }
}

/* Copy the lanes' heads of `source` into `rows`. If `paired`, two lanes make one row. */
INLINE void load_rows(const Block *block, int paired, Matrix source, float rows[][STRIDE]) {
    for (int lane = 0; lane < block->groups * GROUP; lane += 1 + paired) {
        for (integer c = 0; c < padded(block->attention->width, GROUP); c += LANES) {
            vec numbers = load_lane(block, 0, source, lane, c);
            if (paired) numbers = pair(numbers, load_lane(block, 0, source, lane + 1, c));
            *(vec *)&rows[lane >> paired][c] = numbers;
        }
    }
}

INLINE void clear_sums(Block *block) {
    const integer bytes = padded(block->attention->width, LANES) * sizeof block->sums[0][0];
    for (int group = 0; group < block->groups; group++) memset(block->sums[group], 0, bytes);
}

/* Write the block's sums to the lanes' heads of `target`, divided by the total of their weights. */
INLINE void store_sums(const Block *block, Matrix target) {
    for (int first = 0; first < block->lanes; first += LANES) {
        const int group = first / GROUP, v = first / LANES % 2;
        EACH_VECTOR(c, left, block->attention->width) {
            vec square[LANES];
            for (int n = 0; n < LANES; n++) {
                square[n] = block->sums[group][c + n][v] * block->inverse_total[group][v];
            }
            transpose(square);
            for (int n = 0; n < least(LANES, block->lanes - first); n++) {
                const int lane = first + n;
                store(target, block->row[lane], block->column[lane] + c, left, square[n]);
            }
        }
    }
}
