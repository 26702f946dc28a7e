/* What the attention kernels share.
 *
 * In the absorbed form, all heads of a row attend to the same cache rows, which serve as keys and,
 * in their first `rank` columns, as values. A query is one head of one row, numbered
 * row * n_heads + head. A block takes a tile of queries through one split of their keys. */
#pragma once

#include "backend/cuda/cache.cuh"
#include "backend/cuda/operations.cuh"
#include "backend/cuda/tiles.cuh"

constexpr int MOST_RANK = 512, MOST_WIDTH = 576, MOST_SLABS = MOST_WIDTH / SLAB_COLUMNS;
constexpr int MOST_DECODE_SPLITS = 128;
constexpr float NO_SCORE_YET = -1e30F; /* finite, so that masked scores less it are not NaN */

/* In decode, the splits depend on a row's own number of keys and on nothing else. Short ones cut
 * the latency; long ones write fewer partial results. */
HOST_DEVICE int decode_split_keys(int n_keys) {
    if (n_keys <= 1024)
        return n_keys <= 256 ? 32 : 64;
    return MAX(128, ROUND_UP(CEIL_DIV(n_keys, MOST_DECODE_SPLITS), 32));
}

struct Attention {
    row_places places;
    cache_rows cache;
    selection selected;
    int n_rows, n_heads, rank;
    Half *queries; /* [queries, cache.width], scaled so that scores are base-2 logarithms */

    int n_splits;      /* the most that any query has */
    int split_keys;    /* 0 in decode */
    Half *mixes;       /* [queries, n_splits, rank]: the weighted mean of each split's values */
    float *log_masses; /* [queries, n_splits]: base-2 logarithm of each split's total weight */

    Attention(Scratch &scratch, const op &o, size_t n_partials)
        : places(o.attend.places), cache(o.attend.cache), selected(o.attend.selected),
          n_rows(o.n_rows), n_heads(o.attend.key_up.n_planes),
          rank(cache.width - o.attend.rope.n_dims),
          queries(scratch.take<Half>((size_t)n_rows * n_heads * cache.width)), n_splits(1),
          split_keys(0), mixes(scratch.take<Half>(n_partials * rank)),
          log_masses(scratch.take<float>(n_partials)) {}

    /* In dense prefill all rows see the same keys, so a tile of queries may span rows. */
    HOST_DEVICE bool is_causal() const {
        return split_keys && !selected.positions;
    }
    HOST_DEVICE int n_tiles(int tile_queries) const {
        return is_causal() ? CEIL_DIV(n_rows * n_heads, tile_queries)
                           : n_rows * CEIL_DIV(n_heads, tile_queries);
    }
    DEVICE int n_keys(int row) const {
        return selected.positions ? selected.counts[row] : places.positions[row] + 1;
    }
    DEVICE int splits_of(int row) const {
        if (split_keys)
            return n_splits;
        const int n = n_keys(row);
        return CEIL_DIV(n, decode_split_keys(n));
    }
};

/* One block's queries and keys. */
struct AttentionTile {
    const Attention &a;
    int first_query, n_queries, first_key, end_key;
    const int32_t *pages, *positions;

    DEVICE AttentionTile(const Attention &attention, int tile_queries) : a(attention) {
        const int tile = gridDim.x - 1 - blockIdx.x; /* those with the most keys first */
        if (a.is_causal()) {
            first_query = tile * tile_queries;
            n_queries = min(tile_queries, a.n_rows * a.n_heads - first_query);
        } else {
            const int per_row = CEIL_DIV(a.n_heads, tile_queries);
            const int first_head = tile % per_row * tile_queries;
            first_query = tile / per_row * a.n_heads + first_head;
            n_queries = min(tile_queries, a.n_heads - first_head);
        }
        const int last_row = (first_query + n_queries - 1) / a.n_heads, n_keys = a.n_keys(last_row);
        const int split_keys = a.split_keys ? a.split_keys : decode_split_keys(n_keys);
        first_key = blockIdx.y * split_keys;
        end_key = min(first_key + split_keys, n_keys);
        pages = a.places.pages + a.places.tables[last_row];
        positions = a.selected.positions
                        ? a.selected.positions + (size_t)last_row * a.selected.top_k
                        : nullptr;
    }

    /* One past the last key that this query of the tile may see. */
    DEVICE int limit(int query) const {
        const int row = (first_query + min(query, n_queries - 1)) / a.n_heads;
        return a.is_causal() ? min(end_key, a.places.positions[row] + 1) : end_key;
    }

    /* The cache row of a key; NULL past the end. */
    DEVICE const uint8_t *locate(int key) const {
        return key < end_key ? cache_row(a.cache, pages, positions ? positions[key] : key)
                             : nullptr;
    }

    /* Eight threads start bringing a cache row into a tile, as F16, with zeros for what is not. */
    template <int ROWS>
    DEVICE void load(SharedTile<ROWS> tile, int row, const uint8_t *from, int width) const {
        const int index = threadIdx.x % 8;
        if (a.cache.type == TYPE_F16) {
#pragma unroll
            for (int slab = 0; slab < MOST_SLABS; slab++) {
                const int column = slab * SLAB_COLUMNS + index * 8;
                const bool valid = from && column < width;
                copy_async(tile.piece(slab, row, index),
                           valid ? from + column * sizeof(Half) : a.cache.data, valid);
            }
            return;
        }
        with_cache_type(a.cache.type, [&](auto type) {
#pragma unroll 3
            for (int slab = 0; slab < MOST_SLABS; slab++) {
                const int column = slab * SLAB_COLUMNS + index * 8;
                *(uint4 *)tile.piece(slab, row, index) =
                    from && column < width ? cache_load_8(type, from, column) : uint4{};
            }
        });
    }

    DEVICE size_t partial(int query) const {
        return (size_t)(first_query + query) * a.n_splits + blockIdx.y;
    }
};

/* Lanes hold the scores of two queries, as mma() leaves them: score i belongs to query i / 2 % 2.
 * These take 32 keys' scores. */
using Scores = float[16];

DEVICE void mask_scores(Scores &scores, int first_key, const int (&limits)[2]) {
    if (first_key + 32 <= min(limits[0], limits[1]))
        return;
#pragma unroll
    for (int i = 0; i < 16; i++)
        if (first_key + i / 4 * 8 + lane_index() % 4 * 2 + i % 2 >= limits[i / 2 % 2])
            scores[i] = -INFINITY;
}

DEVICE float highest_score(const Scores &scores, int query, float earlier) {
#pragma unroll
    for (int i = 2 * query; i < 16; i += 4)
        earlier = fmaxf(earlier, fmaxf(scores[i], scores[i + 1]));
    return warp_reduce<4>(earlier, Larger());
}

/* The weights of 16 keys, as the left operand of the next product. */
DEVICE uint4 operand_from(const float *w) {
    return halves_from(float4{w[0], w[1], w[2], w[3]}, float4{w[4], w[5], w[6], w[7]});
}

DEVICE float reciprocal_of_mass(float mass) {
    return mass == 0 ? 0 : 1 / mass; /* a split may lie wholly ahead of a query */
}

/* Stores the row's latent in the cache, and rotates the ends of its queries into place. The work is
 * shared among `n_blocks` blocks, of which this is number `block`. */
DEVICE void prepare_row(const attend_op &o, const Attention &a, int row, int block, int n_blocks) {
    const int position = a.places.positions[row], n_rotated = o.rope.n_dims, width = a.cache.width;
    if (o.latents && block == 0) {
        const float *latent = o.latents + (size_t)row * width;
        uint8_t *to = cache_row(a.cache, a.places.pages + a.places.tables[row], position);
        const float factor = block_norm_factor(o.latent_norm, latent, a.rank);
        for (int i = threadIdx.x; i < ROUND_UP(width, 32); i += blockDim.x) {
            float value = i < width ? latent[i] : 0;
            if (i < a.rank && o.latent_norm.weight)
                value *= factor * o.latent_norm.weight[i];
            warp_cache_store(a.cache, to, i, warp_rope(o.rope, position, i - a.rank, value));
        }
    }
    if (!o.queries)
        return;
    const int n_plain = o.key_up.n_in, n_values = a.n_heads * n_rotated;
    for (int at = (n_blocks - 1 - block) * blockDim.x + threadIdx.x; at < ROUND_UP(n_values, 32);
         at += n_blocks * blockDim.x) {
        const size_t query = (size_t)row * a.n_heads + at / n_rotated;
        const int i = at % n_rotated;
        float value = at < n_values ? o.queries[query * (n_plain + n_rotated) + n_plain + i] : 0;
        value = warp_rope(o.rope, position, i, value) * o.scale * (float)M_LOG2E;
        if (at < n_values)
            a.queries[query * width + a.rank + i] = half_from(value);
    }
}

/* A warp adds up 8 values per lane of a query's splits first, first + stride, and so on, each
 * weighted by its share of the whole. */
struct Merged {
    float4 low, high;
};
DEVICE Merged merge_splits(const Attention &a, size_t query, int n_splits, int column, int first,
                           int stride) {
    const float *log_masses = a.log_masses + query * a.n_splits;
    const Half *mixes = a.mixes + query * a.n_splits * a.rank + min(column, a.rank - 8);
    float highest = -INFINITY, mass = 0;
    for (int split = lane_index(); split < n_splits; split += 32)
        highest = fmaxf(highest, log_masses[split]);
    highest = warp_reduce(highest, Larger());
    for (int split = lane_index(); split < n_splits; split += 32)
        mass += fast_exp2(log_masses[split] - highest);
    Merged sum = {};
#pragma unroll 4
    for (int split = first; split < n_splits; split += stride) {
        const uint4 mix = *(const uint4 *)(mixes + split * a.rank);
        const float weight = fast_exp2(log_masses[split] - highest);
        sum.low = sum.low + floats_from(mix.x, mix.y) * weight;
        sum.high = sum.high + floats_from(mix.z, mix.w) * weight;
    }
    const float share = 1 / warp_sum(mass);
    return {sum.low * share, sum.high * share};
}

constexpr int MMA_QUERIES = 32, WGMMA_QUERIES = 64; /* in a tile */

void launch_attention_mma(Device &, const Attention &);
void launch_attention_wgmma(Device &, const Attention &); /* for MOST_RANK and MOST_WIDTH only */
