/* What the attention kernels know of a prefix tree.

   The queries of a pass are its last nodes. They are ranked depth first, so those that see a key,
   which are its descendants and itself, form one range of ranks. */
#pragma once
#include "calling.h"

#define WIDEST_HEAD 256

/* Each array is a row of the table that ../compiled.py allocates. All but the last are by node. */
typedef struct {
    int32_t *parent; /* -1 for a first token */
    int32_t *depth;
    int32_t *first_rank, *end_rank; /* of the queries that see the node */
    int32_t *node_of_rank;
} Tree;

INLINE Tree tree_of(Matrix table) {
    return (Tree){row_of(table, 0), row_of(table, 1), row_of(table, 2), row_of(table, 3),
                  row_of(table, 4)};
}

typedef struct {
    Matrix queries; /* with their heads side by side */
    Matrix pairs;   /* of all nodes: each key head's key, and then its value */
    Matrix table;
    integer width;  /* of a head */
    integer window; /* 0 if a query sees its whole path */
    double scale;
    Matrix mixed; /* the result */
} Attention;

INLINE integer key_heads(const Attention *a) { return a->pairs.columns / (2 * a->width); }

INLINE integer heads_per_key(const Attention *a) {
    return a->queries.columns / a->width / key_heads(a);
}

/* Return the row of a query's node in `queries` and in `mixed`. */
INLINE integer query_row(const Attention *a, int32_t node) {
    return node - (a->table.columns - a->queries.rows);
}
