/* Merging the splits of a query, in decode. */
#pragma once

#include "backend/cuda/attention/attention_decode.cuh"

constexpr int ROW_QUADS = MOST_RANK / 4;
constexpr int PART_SPLITS = 9;
constexpr int MOST_MERGE_PARTS = CEIL_DIV(MOST_DECODE_SPLITS, PART_SPLITS);
static_assert(MOST_MERGE_PARTS <= 15, "half a warp weighs them, five at a time");

/* Four columns of a weighted sum of values, and its total weight, both relative to 2^reference. */
struct Mix {
    float4 sum;
    float reference, mass;
};

/* A warp merges a query's splits from `first` to below `end`, which are at most MOST. */
template <int MOST, class Read>
DEVICE Mix merge_splits(const DecodeAttention &a, size_t query, int column, int first, int end,
                        Read reader) {
    const size_t partial = query * a.n_splits + first;
    const float *logs =
        a.log_masses + (partial + lane_index()) * MIX_STRETCHES + column / MERGE_COLUMNS;
    const Half *mixes = a.mixes + partial * MOST_RANK + column;
    float log;
    uint2 means[MOST];
    reader([&](auto &&load) {
        log = first + lane_index() < end ? load(logs) : -INFINITY;
#pragma unroll
        for (int i = 0; i < MOST; i++)
            means[i] = first + i < end ? load((const uint2 *)(mixes + i * MOST_RANK)) : uint2{};
    });
    Mix all = {{}, from_sort_key(warp_max(sort_key(fmaxf(log, NO_SCORE_YET)))), 0};
    const float own_mass = fast_exp2(log - all.reference);
#pragma unroll
    for (int i = 0; i < MOST; i++) {
        const float mass = __shfl_sync(ALL_LANES, own_mass, i);
        all.sum = all.sum + floats_from(means[i].x, means[i].y) * mass;
        all.mass += mass;
    }
    return all;
}

/* More than FEW_SPLITS are merged in parts of consecutive splits. A warp calls this for each, and
 * leaves 32 Mixes in shared memory. */
template <class Read = PlainRead>
DEVICE void merge_part(const DecodeAttention &a, int query, int column, int n_splits, int part,
                       Read reader = {}) {
    const int first = part * PART_SPLITS;
    ((Mix *)shared_memory())[part * 32 + lane_index()] = merge_splits<PART_SPLITS>(
        a, query, column, first, min(first + PART_SPLITS, n_splits), reader);
}

/* The whole block then calls this. The first warp gets the means of its lanes' four columns, as
 * F16. */
DEVICE uint2 join_parts(int n_splits) {
    const Mix *of_parts = (const Mix *)shared_memory();
    __syncthreads();
    if (warp_index() > 0)
        return {};

    /* Lane i weighs part i. */
    const int n_parts = CEIL_DIV(n_splits, PART_SPLITS);
    const Mix &part = of_parts[min(lane_index(), n_parts - 1) * 32];
    const float top = warp_reduce<16>(part.reference, Larger());
    const float weight = lane_index() < n_parts ? fast_exp2(part.reference - top) : 0;
    const float share = __fdividef(weight, warp_sum<16>(weight * part.mass));
    float4 mean = {};
#pragma unroll 5
    for (int i = 0; i < ROUND_UP(n_parts, 5); i++)
        mean = mean + of_parts[min(i, n_parts - 1) * 32 + lane_index()].sum *
                          __shfl_sync(ALL_LANES, share, i);
    return halves_from(mean);
}

/* A warp calls this, for up to FEW_SPLITS. */
template <class Read = PlainRead>
DEVICE float4 merge_few(const DecodeAttention &a, int query, int column, int n_splits,
                        Read reader = {}) {
    const Mix mix = merge_splits<FEW_SPLITS>(a, query, column, 0, n_splits, reader);
    return mix.sum * __fdividef(1, mix.mass);
}

/* Calls put(column, value) for the four values at this place of a mix. */
template <class Put>
DEVICE void put_in_order(int place, float4 mean, Put put) {
    const auto at = [&](int i) {
        return DecodeAttention::mix_column(place) + DecodeAttention::mix_column(i);
    };
    put(at(0), mean.x), put(at(1), mean.y), put(at(2), mean.z), put(at(3), mean.w);
}
