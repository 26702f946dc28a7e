/* These kernels choose each row's experts, and sort the slots by expert. */

INLINE float expert_score(constant route_arguments &a, float product, float highest, float total) {
    return a.is_softmax ? precise::exp(product - highest) / total
                        : 1.0F / (1.0F + precise::exp(-product));
}

/* In one simdgroup, each lane scores every 32nd expert and then writes one slot. Grid: rows. */
kernel void choose_experts(constant route_arguments &a, device const float *products,
                           device const float *biases, device int *experts, device float *weights,
                           threadgroup uint *sort_keys [[threadgroup(0)]], THREAD_PLACE) {
    products += group.x * uint(a.n_experts);
    float highest = -INFINITY, total = 0.0F;
    if (a.is_softmax) {
        for (int e = lane; e < a.n_experts; e += SIMD_LANES)
            highest = fmax(highest, products[e]);
        highest = simd_max(highest);
        for (int e = lane; e < a.n_experts; e += SIMD_LANES)
            total += precise::exp(products[e] - highest);
        total = simd_sum(total);
    }
    for (int e = lane; e < a.n_experts; e += SIMD_LANES)
        sort_keys[e] = sort_key(expert_score(a, products[e], highest, total) +
                                (a.has_bias ? biases[e] : 0.0F));

    int chosen = 0;
    for (int slot = 0; slot < a.n_slots; slot++) {
        uint best_key = 0U;
        int best = 0;
        for (int e = lane; e < a.n_experts; e += SIMD_LANES)
            if (sort_keys[e] > best_key) {
                best_key = sort_keys[e];
                best = e;
            }
        const uint top_key = simd_max(best_key);
        best = simd_min(best_key == top_key ? best : int(MAX_EXPERTS));
        if (best % SIMD_LANES == lane)
            sort_keys[best] = 0U;
        chosen = slot == lane ? best : chosen;
    }

    const float score = lane < a.n_slots ? expert_score(a, products[chosen], highest, total) : 0.0F;
    const float share = score / (simd_sum(score) + 1e-20F);
    if (lane >= a.n_slots)
        return;
    const bool is_off = share < a.min_share;
    const int slot = int(group.x) * a.n_slots + lane;
    experts[slot] = is_off ? int(NO_EXPERT) : chosen;
    weights[slot] = is_off ? 0.0F : a.scale * (a.normalizes ? share : score);
}

INLINE uint count_one(threadgroup shared_counter *counter) {
    return atomic_fetch_add_explicit(counter, 1U, memory_order_relaxed);
}

INLINE uint read_counter(threadgroup shared_counter *counter) {
    return atomic_load_explicit(counter, memory_order_relaxed);
}

INLINE void set_counter(threadgroup shared_counter *counter, uint value) {
    atomic_store_explicit(counter, value, memory_order_relaxed);
}

/* One simdgroup lists the tiles, and replaces each expert's count by the index of its first slot.
 */
INLINE void list_tiles(constant grouping_arguments &a, device expert_tile *tiles,
                       threadgroup shared_counter *counts, int lane) {
    int n_sorted = 0, n_tiles = 0;
    for (int e = lane; e - lane < a.n_experts; e += SIMD_LANES) {
        const int count = e < a.n_experts ? int(read_counter(counts + e)) : 0;
        const int n_own = ceil_div(count, TILE_SIDE);
        const int first = n_sorted + simd_prefix_exclusive_sum(count);
        device expert_tile *own = tiles + n_tiles + simd_prefix_exclusive_sum(n_own);
        n_sorted += simd_sum(count);
        n_tiles += simd_sum(n_own);
        if (e < a.n_experts)
            set_counter(counts + e, uint(first));
        for (int i = 0; i < n_own; i++) {
            own[i].expert = e;
            own[i].first = first + i * TILE_SIDE;
            own[i].count = min(count - i * TILE_SIDE, int(TILE_SIDE));
        }
    }
    for (int i = n_tiles + lane; i < a.n_tiles; i += SIMD_LANES)
        tiles[i].count = 0;
}

/* This runs as one threadgroup. The order of an expert's slots varies, and no result depends on it.
 */
kernel void group_by_expert(constant grouping_arguments &a, device const int *experts,
                            device expert_tile *tiles, device int *sorted_slots,
                            threadgroup shared_counter *counts [[threadgroup(0)]], THREAD_PLACE) {
    for (int e = tid; e < a.n_experts; e += SMALL_GROUP)
        set_counter(counts + e, 0U);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int slot = tid; slot < a.n_all_slots; slot += SMALL_GROUP)
        if (experts[slot] != NO_EXPERT)
            count_one(counts + experts[slot]);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simd == 0)
        list_tiles(a, tiles, counts, lane);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int slot = tid; slot < a.n_all_slots; slot += SMALL_GROUP)
        if (experts[slot] != NO_EXPERT)
            sorted_slots[count_one(counts + experts[slot])] = slot;
}
