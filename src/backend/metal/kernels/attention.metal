/* One flash attention kernel serves latent and grouped heads, dense or sparse, in either pass.
 *
 * A threadgroup takes a tile of queries through its keys STEP_KEYS at a time. Its simdgroups divide
 * the keys among them to score them, and the values' dimensions to mix them. Either way each one
 * decodes what it needs into a K/V tile of its own, so the whole group meets only around the
 * softmax.
 */

/* The keys are a list of cache rows of type TYPE. */
struct Keys {
    device const uint8_t *cache;
    device const int *table, *selected;
    uint row_bytes;
    int count;
    bool is_selected;
};

/* Four lanes decode each row of a K/V tile. Rows past the list may hold NaN, and are not read. */
struct KvTileRow {
    device const uint8_t *at;
    bool exists;
};

INLINE KvTileRow kv_tile_row(thread const Keys &keys, int first_key, int lane) {
    const int wanted = first_key + lane / 4, key = min(wanted, keys.count - 1);
    const int position = keys.is_selected ? int(keys.selected[key]) : key;
    return KvTileRow{keys.cache + cache_offset(keys.table, position, keys.row_bytes),
                     wanted == key};
}

INLINE void stage_kv_tile(threadgroup float *kv_tile, KvTileRow row, int first_dim, int n_dims,
                          int lane) {
    const int index = first_dim / SUBBLOCK_WEIGHTS + lane % 4;
    Subblock subblock = zero_subblock();
    if (row.exists && SUBBLOCK_WEIGHTS * index < n_dims)
        subblock = cache_subblock(TYPE, row.at, index, n_dims);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    stage_subblock(kv_tile + lane / 4 * KV_TILE_STRIDE + lane % 4 * SUBBLOCK_WEIGHTS, subblock);
    simdgroup_barrier(mem_flags::mem_threadgroup);
}

/* One simdgroup multiplies UNROLLED blocks of queries by a block of keys. */
INLINE void multiply_keys(thread simdgroup_float8x8 *products, device const float *queries,
                          KvTileRow row, int n_dims, threadgroup float *kv_tile, int lane) {
    FOR_UNROLLED (q, QUERY_BLOCKS)
        products[q] = zero_block();
    for (int first = 0; first < n_dims; first += KV_TILE_DIMS) {
        stage_kv_tile(kv_tile, row, first, n_dims, lane);
        FOR_UNROLLED (d, KV_TILE_DIMS / BLOCK_SIDE) {
            const int dim = first + d * BLOCK_SIDE;
            if (dim >= n_dims)
                continue;
            simdgroup_float8x8 key, query;
            simdgroup_load(key, kv_tile + d * BLOCK_SIDE, KV_TILE_STRIDE, ulong2(0UL), true);
            FOR_UNROLLED (q, QUERY_BLOCKS)
                if (q < UNROLLED) {
                    simdgroup_load(query, queries + q * BLOCK_SIDE * n_dims + dim, ulong(n_dims));
                    simdgroup_multiply_accumulate(products[q], query, key, products[q]);
                }
        }
    }
}

INLINE void store_blocks(threadgroup float *to, thread const simdgroup_float8x8 *blocks,
                         int stride) {
    FOR_UNROLLED (q, QUERY_BLOCKS)
        if (q < UNROLLED)
            simdgroup_store(blocks[q], to + q * BLOCK_SIDE * stride, ulong(stride));
}

struct QueryTile {
    int first, count; /* These count the queries of one K/V head. */
};

INLINE QueryTile query_tile(constant attend_arguments &a, int tile) {
    const int within = tile % a.pack_tiles * a.tile_queries;
    return QueryTile{tile / a.pack_tiles * a.pack_queries + within,
                     min(a.pack_queries - within, int(a.tile_queries))};
}

INLINE int keys_seen(constant attend_arguments &a, device const int *positions,
                     device const int *counts, int query) {
    return a.top_k ? int(counts[query / a.group_heads]) : positions[query / a.group_heads] + 1;
}

/* Returns how many keys each split takes. That depends only on the row's own keys, so the rest of
 * the batch cannot change the row's bits. */
INLINE int split_keys(constant attend_arguments &a, int n_keys) {
    return STEP_KEYS * ceil_div(n_keys, STEP_KEYS * a.max_splits);
}

/* Returns the row in which a split of a tile leaves its first query's results. */
INLINE ulong partial_row(constant attend_arguments &a, int head_group, int tile, int split) {
    return ulong((head_group * a.n_tiles + tile) * a.n_splits + split) * ulong(a.tile_queries);
}

/* Four lanes turn a query's scores into weights, of which the first `n_seen` count. A NaN goes to
 * the total alone: the matrices would spread it to other queries. */
INLINE void weigh_scores(threadgroup softmax_state &state, int query, int n_seen, float scale,
                         int lane) {
    const int first = lane % 4 * (STEP_KEYS / 4);
    threadgroup float *scores = state.scores + query * SCORE_STRIDE + first;
    const float before = state.highest[query];
    float highest = before, total = 0.0F;
    for (int i = 0; i < min(n_seen - first, STEP_KEYS / 4); i++)
        highest = fmax(highest, scale * scores[i]);
    highest = fmax(highest, simd_shuffle_xor(highest, 1));
    highest = fmax(highest, simd_shuffle_xor(highest, 2));
    for (int i = 0; i < STEP_KEYS / 4; i++) {
        const float weight = first + i < n_seen ? precise::exp(scale * scores[i] - highest) : 0.0F;
        total += weight;
        scores[i] = isnan(weight) ? 0.0F : weight;
    }
    total += simd_shuffle_xor(total, 1);
    total += simd_shuffle_xor(total, 2);
    if (lane % 4 != 0)
        return;
    const float rescale = highest == before ? 1.0F : precise::exp(before - highest);
    state.rescale[query * BLOCK_SIDE + query % BLOCK_SIDE] = rescale;
    state.total[query] = state.total[query] * rescale + total;
    state.highest[query] = highest;
}

enum { KV_TILE_BLOCKS = KV_TILE_DIMS / BLOCK_SIDE };

INLINE void rescale_outputs(thread simdgroup_float8x8 *mixes, threadgroup const float *rescale) {
    FOR_UNROLLED (q, QUERY_BLOCKS) {
        if (q >= UNROLLED)
            continue;
        simdgroup_float8x8 diagonal;
        simdgroup_load(diagonal, rescale + q * BLOCK_SIDE * BLOCK_SIDE);
        FOR_UNROLLED (d, KV_TILE_BLOCKS)
            simdgroup_multiply(mixes[q * KV_TILE_BLOCKS + d], diagonal,
                               mixes[q * KV_TILE_BLOCKS + d]);
    }
}

INLINE void add_values(thread simdgroup_float8x8 *mixes, threadgroup const float *scores,
                       threadgroup const float *kv_tile) {
    simdgroup_float8x8 weights[QUERY_BLOCKS], values;
    FOR_UNROLLED (q, QUERY_BLOCKS)
        if (q < UNROLLED)
            simdgroup_load(weights[q], scores + q * BLOCK_SIDE * SCORE_STRIDE, SCORE_STRIDE);
    FOR_UNROLLED (d, KV_TILE_BLOCKS) {
        simdgroup_load(values, kv_tile + d * BLOCK_SIDE, KV_TILE_STRIDE);
        FOR_UNROLLED (q, QUERY_BLOCKS)
            if (q < UNROLLED)
                simdgroup_multiply_accumulate(mixes[q * KV_TILE_BLOCKS + d], weights[q], values,
                                              mixes[q * KV_TILE_BLOCKS + d]);
    }
}

INLINE void begin_softmax(threadgroup softmax_state &state, int query) {
    state.highest[query] = -INFINITY;
    state.total[query] = 0.0F;
    FOR_UNROLLED (i, BLOCK_SIDE)
        state.rescale[query * BLOCK_SIDE + i] = 0.0F;
}

/* For each query, writes the weighted sum of values, the highest score and the sum of weights.
 * Queries are readable to the end of the last tile. Grid: tiles, splits, groups. */
[[max_total_threads_per_threadgroup(SMALL_GROUP)]] kernel void
attend_tiles(constant attend_arguments &a, device const float *queries, device const uint8_t *cache,
             device const int *positions, device const int *tables, device const int *pages,
             device const int *selected, device const int *counts, device float *partials,
             device float2 *softmaxes, threadgroup softmax_state *shared [[threadgroup(0)]],
             THREAD_PLACE) {
    const QueryTile tile = query_tile(a, int(group.x));
    const int last_query = tile.first + tile.count - 1, row = last_query / a.group_heads;
    const Keys keys = {cache + group.z * a.group_bytes,
                       pages + tables[row],
                       selected + row * a.top_k,
                       a.row_bytes,
                       keys_seen(a, positions, counts, last_query),
                       a.top_k != 0};
    const int begin = int(group.y) * split_keys(a, keys.count);
    const int end = min(begin + split_keys(a, keys.count), keys.count);
    if (begin >= end)
        return;
    queries += ulong(int(group.z) * a.n_rows * a.group_heads + tile.first) * ulong(a.key_dims);
    threadgroup softmax_state &state = *shared;
    threadgroup float *kv_tile =
        reinterpret_cast<threadgroup float *>(shared + 1) + simd * KV_TILE_FLOATS;
    if (tid < TILE_QUERIES)
        begin_softmax(state, tid);

    simdgroup_float8x8 mixes[QUERY_BLOCKS * KV_TILE_BLOCKS];
    FOR_UNROLLED (i, QUERY_BLOCKS * KV_TILE_BLOCKS)
        mixes[i] = zero_block();
    for (int first = begin; first < end; first += STEP_KEYS) {
        const int n_keys = min(end - first, int(STEP_KEYS));
        for (int k = simd * BLOCK_SIDE; k < n_keys; k += a.n_simds * BLOCK_SIDE) {
            simdgroup_float8x8 products[QUERY_BLOCKS];
            multiply_keys(products, queries, kv_tile_row(keys, first + k, lane), a.key_dims,
                          kv_tile, lane);
            store_blocks(state.scores + k, products, SCORE_STRIDE);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (int q = tid / 4; q < UNROLLED * BLOCK_SIDE; q += a.n_simds * BLOCK_SIDE) {
            const int n_seen = q < tile.count ? keys_seen(a, positions, counts, tile.first + q) : 0;
            weigh_scores(state, q, n_seen - first, a.scale, lane);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (first > begin)
            rescale_outputs(mixes, state.rescale);
        for (int k = 0; k < n_keys; k += BLOCK_SIDE) {
            KvTileRow values = kv_tile_row(keys, first + k, lane);
            values.at += a.key_bytes;
            stage_kv_tile(kv_tile, values, simd * KV_TILE_DIMS, a.value_dims, lane);
            add_values(mixes, state.scores + k, kv_tile);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    const ulong out_row = partial_row(a, int(group.z), int(group.x), int(group.y));
    partials += out_row * ulong(a.value_dims);
    FOR_UNROLLED (i, QUERY_BLOCKS * KV_TILE_BLOCKS) {
        const int q = i / KV_TILE_BLOCKS,
                  dim = simd * KV_TILE_DIMS + i % KV_TILE_BLOCKS * BLOCK_SIDE;
        if (q < UNROLLED && dim < a.value_dims)
            simdgroup_store(mixes[i], partials + q * BLOCK_SIDE * a.value_dims + dim,
                            ulong(a.value_dims));
    }
    if (tid < tile.count)
        softmaxes[out_row + tid] = float2(state.highest[tid], state.total[tid]);
}

/* Combines the splits. `out` is [n_rows, n_groups, group_heads, value_dims]. Grid: a group's
 * queries, groups. */
kernel void merge_splits(constant attend_arguments &a, device const float4 *partials,
                         device const float2 *softmaxes, device const int *positions,
                         device const int *counts, device float4 *out, THREAD_PLACE) {
    const int query = int(group.x), within = query % a.pack_queries, n = a.value_dims / 4;
    const int tile = query / a.pack_queries * a.pack_tiles + within / a.tile_queries;
    const int n_keys = keys_seen(a, positions, counts, query);
    const int n_splits = ceil_div(n_keys, split_keys(a, n_keys));
    const ulong first = partial_row(a, int(group.y), tile, 0) + ulong(within % a.tile_queries);
    softmaxes += first;
    partials += first * ulong(n) + ulong(min(int(tid), n - 1));

    float highest = -INFINITY, total = 0.0F;
    for (int split = 0; split < n_splits; split++)
        highest = fmax(highest, softmaxes[split * a.tile_queries].x);
    float4 mixed = float4(0.0F);
    for (int split = 0; split < n_splits; split++) {
        const float2 softmax = softmaxes[split * a.tile_queries];
        const float share = precise::exp(softmax.x - highest);
        total += share * softmax.y;
        mixed += share * partials[split * a.tile_queries * n];
    }
    mixed /= total;
    if (a.is_rotated)
        mixed = hadamard(mixed, lane);
    const int head =
        (query / a.group_heads * a.n_groups + int(group.y)) * a.group_heads + query % a.group_heads;
    if (tid < n)
        out[ulong(head) * ulong(n) + tid] = mixed;
}
