/* Ranking the queries of a pass, as tree.h describes. */
#include "tree.h"

/* Fill a tree's table from its parents. A parent comes before its children. */
KERNEL(rank, Matrix table; integer queries;) {
    const Tree tree = tree_of(args->table);
    const int32_t nodes = args->table.columns;
    const int32_t first_query = nodes - args->queries;
    if (NEXT_TASK() > 0) return; /* one thread does it all */

    /* Count the queries that see each node. The counts wait in `end_rank` for the node's turn. */
    int32_t *readers = tree.end_rank;
    for (int32_t node = 0; node < nodes; node++) readers[node] = node >= first_query;
    for (int32_t node = nodes - 1; node >= 0; node--) {
        if (tree.parent[node] >= 0) readers[tree.parent[node]] += readers[node];
    }

    /* Each node takes that many ranks from its parent, whose `end_rank` grows as it gives them. */
    int32_t end_of_roots = 0;
    for (int32_t node = 0; node < nodes; node++) {
        const int32_t parent = tree.parent[node];
        int32_t *next_rank = parent < 0 ? &end_of_roots : &tree.end_rank[parent];
        tree.depth[node] = parent < 0 ? 0 : tree.depth[parent] + 1;
        tree.first_rank[node] = *next_rank;
        *next_rank += readers[node];
        tree.end_rank[node] = tree.first_rank[node];
        if (node >= first_query) {
            tree.node_of_rank[tree.first_rank[node]] = node;
            tree.end_rank[node]++;
        }
    }
}
