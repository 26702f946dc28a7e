/* The lightning indexer: each row scores its keys, and selects the best by their digits. */

/* Returns the byte offset of a key in the cache, when `span` positions share one. */
INLINE ulong key_offset(device const int *table, int key, int span, uint row_bytes) {
    const int page_keys = PAGE_ROWS / span;
    return (ulong(table[key / page_keys]) * ulong(page_keys) + ulong(key % page_keys)) * row_bytes;
}

INLINE ulong ring_offset(constant pool_arguments &a, int table, int position) {
    return ulong(table / a.table_length) * ulong(a.state_width) +
           ulong(position % a.ring_rows * 2 * a.width);
}

/* If a row completes a pool, one simdgroup stores that pool's key as TYPE. Grid: rows. */
kernel void pool_keys(constant pool_arguments &a, device uint8_t *cache, device const float *keys,
                      device const float *gates, device const float *gate_bias,
                      device const float *weight, device const float *shift,
                      device const float *state, device const int *positions,
                      device const int *tables, device const int *pages,
                      threadgroup float *pooled [[threadgroup(0)]], THREAD_PLACE) {
    const int row = int(group.x), position = positions[row];
    if (position % POOL_SIZE != POOL_SIZE - 1)
        return;
    device const float *key_of[POOL_SIZE], *gate_of[POOL_SIZE];
    float means[POOL_SIZE], scales[POOL_SIZE];
    bool is_in_pass = true;
    FOR_UNROLLED (back, POOL_SIZE) {
        const int t = POOL_SIZE - 1 - back;
        device const float *kept = state + ring_offset(a, tables[row], position - back);
        key_of[t] = is_in_pass ? keys + (row - back) * a.width : kept;
        gate_of[t] = is_in_pass ? gates + (row - back) * a.width : kept + a.width;
        is_in_pass = is_in_pass && !starts_segment(positions, tables, row - back);
        float total = 0.0F, squares = 0.0F;
        for (int i = lane; i < a.width; i += SIMD_LANES)
            total += key_of[t][i];
        means[t] = simd_sum(total) / float(a.width);
        for (int i = lane; i < a.width; i += SIMD_LANES)
            squares += (key_of[t][i] - means[t]) * (key_of[t][i] - means[t]);
        scales[t] = precise::rsqrt(simd_sum(squares) / float(a.width) + a.eps);
    }
    for (int i = lane; i < a.width; i += SIMD_LANES) {
        float scores[POOL_SIZE], highest = -INFINITY, total = 0.0F, sum = 0.0F;
        FOR_UNROLLED (t, POOL_SIZE) {
            scores[t] = gate_of[t][i] + gate_bias[t * a.width + i];
            highest = fmax(highest, scores[t]);
        }
        FOR_UNROLLED (t, POOL_SIZE) {
            const float share = precise::exp(scores[t] - highest);
            total += share;
            sum += share * ((key_of[t][i] - means[t]) * scales[t] * weight[i] + shift[i]);
        }
        pooled[i] = sum / total;
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    cache += key_offset(pages + tables[row], position / POOL_SIZE, POOL_SIZE, a.row_bytes);
    encode_row(TYPE, cache, pooled, a.width, lane);
}

/* Saves each row in the ring, unless a later row would overwrite it. Grid: rows. */
kernel void keep_pool_inputs(constant pool_arguments &a, device float *state,
                             device const float *keys, device const float *gates,
                             device const int *positions, device const int *tables, THREAD_PLACE) {
    const int row = int(group.x), later = row + a.ring_rows;
    if (later < a.n_rows && tables[later] == tables[row])
        return;
    state += ring_offset(a, tables[row], positions[row]);
    for (int i = lane; i < a.width; i += SIMD_LANES) {
        state[i] = keys[row * a.width + i];
        state[a.width + i] = gates[row * a.width + i];
    }
}

/* Each simdgroup works alone, on a block of keys at a time. Queries are readable to the end of the
 * last tile. Grid: rows, keys. */
[[max_total_threads_per_threadgroup(SCORING_THREADS)]] kernel void
score_positions(constant index_arguments &a, device const float *queries,
                device const float *head_weights, device const uint8_t *cache,
                device const int *positions, device const int *tables, device const int *pages,
                device uint *sort_keys, threadgroup float *kv_tiles [[threadgroup(0)]],
                THREAD_PLACE) {
    const int row = int(group.x), begin = int(group.y) * SCORING_KEYS;
    const int n_keys = (positions[row] + 1) / a.span;
    if (n_keys <= a.max_keys)
        return;
    queries += ulong(row * a.n_heads) * ulong(a.width);
    head_weights += row * a.n_heads;
    sort_keys += ulong(row) * ulong(a.score_stride);
    threadgroup float *kv_tile = kv_tiles + simd * (KV_TILE_FLOATS + TILE_QUERIES * BLOCK_SIDE);
    threadgroup float *staged = kv_tile + KV_TILE_FLOATS;

    for (int first = begin + simd * BLOCK_SIDE; first < min(begin + SCORING_KEYS, n_keys);
         first += SCORING_THREADS / SIMD_LANES * BLOCK_SIDE) {
        const int own = min(first + lane / 4, n_keys - 1);
        const KvTileRow key = {cache + key_offset(pages + tables[row], own, a.span, a.row_bytes),
                               own == first + lane / 4};
        float score = 0.0F;
        for (int head = 0; head < a.n_heads; head += TILE_QUERIES) {
            simdgroup_float8x8 products[QUERY_BLOCKS];
            multiply_keys(products, queries + head * a.width, key, a.width, kv_tile, lane);
            store_blocks(staged, products, BLOCK_SIDE);
            simdgroup_barrier(mem_flags::mem_threadgroup);
            for (int h = lane % 4; h < min(a.n_heads - head, int(TILE_QUERIES)); h += 4)
                score += head_weights[head + h] * fmax(0.0F, staged[h * BLOCK_SIDE + lane / 4]);
        }
        score += simd_shuffle_xor(score, 1);
        score += simd_shuffle_xor(score, 2);
        if (lane % 4 == 0 && key.exists)
            sort_keys[first + lane / 4] = sort_key(score);
    }
}

/* One simdgroup finds the digit at which the counts, from the highest down, reach `n_wanted`, and
 * how many keys with that digit are wanted. It clears the counts. */
INLINE void find_digit(threadgroup selection_state &state, uint n_wanted, int lane) {
    const int n_own = RADIX / SIMD_LANES, top = RADIX - 1 - lane * n_own;
    uint own = 0U;
    for (int i = 0; i < n_own; i++)
        own += read_counter(state.counts + top - i);
    uint above = simd_prefix_exclusive_sum(own);
    for (int i = 0; i < n_own; i++) {
        const uint count = read_counter(state.counts + top - i);
        if (above < n_wanted && n_wanted <= above + count) {
            state.digit = uint(top - i);
            state.n_wanted = n_wanted - above;
        }
        above += count;
        set_counter(state.counts + top - i, 0U);
    }
}

/* The cut is the lowest sort key that is selected, and how many of its ties are. */
struct Cut {
    uint lowest, n_lowest;
};

INLINE Cut find_cut(constant index_arguments &a, threadgroup selection_state &state,
                    device const uint *sort_keys, int n, int tid) {
    for (int i = tid; i < RADIX; i += a.n_threads)
        set_counter(state.counts + i, 0U);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    Cut cut = {0U, uint(a.max_keys)};
    uint known = 0U;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (int i = tid; i < n; i += a.n_threads)
            if ((sort_keys[i] & known) == cut.lowest)
                count_one(state.counts + (sort_keys[i] >> shift & 255U));
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (tid < SIMD_LANES)
            find_digit(state, cut.n_lowest, tid);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        cut.lowest |= state.digit << shift;
        cut.n_lowest = state.n_wanted;
        known |= 255U << shift;
    }
    return cut;
}

/* Each thread lists the positions of the selected keys in its own range. Grid: rows. */
[[max_total_threads_per_threadgroup(LARGE_GROUP)]] kernel void
select_positions(constant index_arguments &a, device const uint *sort_keys,
                 device const int *positions, device int *selected, device int *counts,
                 threadgroup selection_state *shared [[threadgroup(0)]], THREAD_PLACE) {
    const int length = positions[group.x] + 1, n = length / a.span;
    sort_keys += ulong(group.x) * ulong(a.score_stride);
    selected += ulong(group.x) * ulong(a.top_k);
    if (tid == 0)
        counts[group.x] = min(n, int(a.max_keys)) * a.span + length % a.span;
    if (n <= a.max_keys) {
        for (int i = tid; i < length; i += a.n_threads)
            selected[i] = i;
        return;
    }
    if (tid < length % a.span) /* The unfinished pool is always selected. */
        selected[a.max_keys * a.span + tid] = n * a.span + tid;
    threadgroup selection_state &state = *shared;
    const Cut cut = find_cut(a, state, sort_keys, n, tid);
    const int stretch = ceil_div(n, a.n_threads), begin = tid * stretch;
    const int end = min(begin + stretch, n);
    uint own_above = 0U, own_equal = 0U;
    for (int i = begin; i < end; i++) {
        own_above += sort_keys[i] > cut.lowest ? 1U : 0U;
        own_equal += sort_keys[i] == cut.lowest ? 1U : 0U;
    }
    uint n_above = simd_prefix_exclusive_sum(own_above);
    uint n_equal = simd_prefix_exclusive_sum(own_equal);
    if (lane == SIMD_LANES - 1) {
        state.n_above[simd] = n_above + own_above;
        state.n_equal[simd] = n_equal + own_equal;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int earlier = 0; earlier < simd; earlier++) {
        n_above += state.n_above[earlier];
        n_equal += state.n_equal[earlier];
    }
    selected += (n_above + min(n_equal, cut.n_lowest)) * uint(a.span);
    for (int i = begin; i < end; i++)
        if (sort_keys[i] > cut.lowest || (sort_keys[i] == cut.lowest && n_equal++ < cut.n_lowest))
            for (int t = 0; t < a.span; t++)
                *selected++ = i * a.span + t;
}
