/* What the three steps of attention share. The shader's push constants have `lengths` and `a`. */

/* A softmax's weights are stored times this, so that small ones keep their precision in F16. */
const float WEIGHT_GAIN = 1024.0;
/* The highest score of a query that sees no key. It is finite, so that differences are too. */
const float NO_SCORE = -3e38;

int row_of(int query) {
    return int(uint(query) / uint(a.group_heads));
}

/* `lengths` are the selection's counts, or else the rows' positions. */
int keys_seen(int query) {
    return lengths.at[row_of(query)] + (a.top_k == 0 ? 1 : 0);
}

/* How many keys each split of this query's pack takes. A decode row is a pack by itself, so the
 * rest of the batch cannot change its bits. */
int split_keys(int query) {
    const int n_keys = keys_seen(int(uint(query) / uint(a.pack_queries) + 1) * a.pack_queries - 1);
    return max(SPLIT_KEYS_MULTIPLE * ceil_div(n_keys, SPLIT_KEYS_MULTIPLE * a.max_splits), MIN_SPLIT_KEYS);
}

/* The queries of one tile, among those of a group, and the keys of the last of them. */
struct QueryTile {
    int first, count, n_keys;
};

QueryTile query_tile(uint index, int tile_rows) {
    const uint pack_tiles = ceil_div(a.pack_queries, tile_rows);
    const int within = int(index % pack_tiles) * tile_rows;
    const int first = int(index / pack_tiles) * a.pack_queries + within;
    const int count = min(a.pack_queries - within, tile_rows);
    return QueryTile(first, count, keys_seen(first + count - 1));
}

/* Where a query's output goes, among [rows, groups, group_heads]. */
uint output_head(int query) {
    const int row = row_of(query);
    return (row * gl_NumWorkGroups.z + GROUP.z) * a.group_heads + query - row * a.group_heads;
}
