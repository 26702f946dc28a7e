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
constexpr int MOST_DECODE_SPLITS = 132; /* an H100's multiprocessors */
constexpr int FEWEST_DECODE_SPLIT_KEYS = 32;
constexpr int FEW_SPLITS = 8;          /* which the kernel that reads them can merge by itself */
constexpr float NO_SCORE_YET = -1e30F; /* finite, so that masked scores less it are not NaN */

/* In decode, the splits depend on a row's own number of keys and on nothing else. */
DEVICE int decode_split_keys(int n_keys) {
    const int shortest = n_keys <= FEW_SPLITS * FEWEST_DECODE_SPLIT_KEYS
                             ? FEWEST_DECODE_SPLIT_KEYS
                             : 2 * FEWEST_DECODE_SPLIT_KEYS;
    return MAX(shortest, ROUND_UP(CEIL_DIV(n_keys, MOST_DECODE_SPLITS), FEWEST_DECODE_SPLIT_KEYS));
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
        return selected.positions ? __ldcg(selected.counts + row) : places.positions[row] + 1;
    }
    DEVICE int splits_of(int row) const {
        if (split_keys)
            return n_splits;
        const int n = n_keys(row);
        return CEIL_DIV(n, decode_split_keys(n));
    }
};

/* One block's queries and keys. A selection may be read before the wait: the kernel that made it
 * is never the one just before. */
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
        return key < end_key ? cache_row(a.cache, pages, positions ? __ldcg(positions + key) : key)
                             : nullptr;
    }

    /* Eight threads ask the L2 cache for a cache row. */
    DEVICE void prefetch(const uint8_t *row) const {
        for (int at = threadIdx.x % 8 * 64; row && at < (int)a.cache.row_bytes; at += 8 * 64)
            prefetch_line(row + at);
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
                uint4 values = from && column < width ? cache_load_8(type, from, column) : uint4{};
                if (std::is_same_v<decltype(type), block_q4_0 *> && a.cache.rotated)
                    values = quad_hadamard(values);
                *(uint4 *)tile.piece(slab, row, index) = values;
            }
        });
    }

    /* The block starts bringing its queries into a tile, with zeros for what is not. */
    template <int ROWS>
    DEVICE void load_queries(SharedTile<ROWS> tile, int width) const {
        for (int query = threadIdx.x / 8; query < ROWS; query += 32) {
            const Half *from =
                a.queries + (size_t)(first_query + min(query, n_queries - 1)) * width;
#pragma unroll
            for (int slab = 0; slab < MOST_SLABS; slab++) {
                const int column = slab * SLAB_COLUMNS + threadIdx.x % 8 * 8;
                copy_async(tile.piece(slab, query, threadIdx.x % 8),
                           from + (column < width ? column : 0),
                           query < n_queries && column < width);
            }
        }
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

/* A block stores a row's latent in the cache. It calls `wait` before it reads the latent. */
template <class Wait>
DEVICE void store_latent(const attend_op &o, const Attention &a, int row, Wait wait) {
    const int position = a.places.positions[row], width = a.cache.width;
    uint8_t *to = cache_row(a.cache, a.places.pages + a.places.tables[row], position);
    /* Each thread has a column of the normed part and one of the rotated, which starts at the
     * boundary of a block. */
    const int boundary = a.rank / 32 * 32;
    const int columns[2] = {(int)threadIdx.x, boundary + (int)threadIdx.x};
    const bool has[2] = {columns[0] < boundary, columns[1] < ROUND_UP(width, 32)};
    const Turn turn(o.rope, position, columns[1] - a.rank);
    float values[2], weights[2], squares = 0;
    const bool normed = o.latents && o.latent_norm.weight;
#pragma unroll
    for (int i = 0; i < 2; i++)
        weights[i] = normed && columns[i] < a.rank ? o.latent_norm.weight[columns[i]] : 1;
    wait();
    if (!o.latents)
        return;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        values[i] = has[i] && columns[i] < width ? o.latents[(size_t)row * width + columns[i]] : 0;
        squares += columns[i] < a.rank ? values[i] * values[i] : 0;
    }
    const float factor = norm_factor(o.latent_norm, block_reduce(squares, Add()), a.rank);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const float value = columns[i] < a.rank ? values[i] * factor * weights[i] : values[i];
        if (has[i])
            warp_cache_store(a.cache, to, columns[i], i ? turn.warp_apply(value) : value);
    }
}

/* A block rotates the ends of a row's queries into place, a pair of dimensions to each thread. */
template <class Wait>
DEVICE void rotate_queries(const attend_op &o, const Attention &a, int row, Wait wait) {
    const int n_pairs = max(o.rope.n_dims / 2, 1), n_plain = o.key_up.n_in;
    const int i = threadIdx.x % n_pairs * 2, heads_at_once = blockDim.x / n_pairs;
    const int first_head = threadIdx.x / n_pairs;
    const Turn turn(o.rope, a.places.positions[row], i);
    const float scale = o.scale * (float)M_LOG2E;
    wait();
    if (!o.queries || i >= o.rope.n_dims || first_head >= heads_at_once)
        return;
#pragma unroll 4
    for (int head = first_head; head < a.n_heads; head += heads_at_once) {
        const size_t query = (size_t)row * a.n_heads + head;
        const float2 v =
            *(const float2 *)(o.queries + query * (n_plain + o.rope.n_dims) + n_plain + i);
        *(Halves *)(a.queries + query * a.cache.width + a.rank + i) =
            halves_from((v.x * turn.cosine - v.y * turn.sine) * scale,
                        (v.x * turn.sine + v.y * turn.cosine) * scale);
    }
}

/* Four columns of a weighted sum of values, and its total weight, both relative to 2^reference. */
struct Mix {
    float4 sum;
    float reference = NO_SCORE_YET, mass;

    DEVICE void add(const Mix &other) {
        const float top = fmaxf(reference, other.reference);
        const float own = fast_exp2(reference - top), theirs = fast_exp2(other.reference - top);
        *this = {sum * own + other.sum * theirs, top, mass * own + other.mass * theirs};
    }
};

/* Of a query's splits from `first` to below `end`, which are at most MOST. */
template <int MOST>
DEVICE Mix merge_splits(const Attention &a, size_t query, int column, int first, int end) {
    const float *log_masses = a.log_masses + query * a.n_splits + first;
    const Half *mixes = a.mixes + (query * a.n_splits + first) * a.rank + column;
    uint2 means[MOST];
    float logs[MOST];
    Mix all = {};
#pragma unroll
    for (int i = 0; i < MOST; i++) {
        means[i] = first + i < end ? *(const uint2 *)(mixes + i * a.rank) : uint2{};
        logs[i] = first + i < end ? log_masses[i] : -INFINITY;
    }
#pragma unroll
    for (const float log : logs)
        all.reference = fmaxf(all.reference, log);
#pragma unroll
    for (int i = 0; i < MOST; i++) {
        const float mass = fast_exp2(logs[i] - all.reference);
        all.sum = all.sum + floats_from(means[i].x, means[i].y) * mass;
        all.mass += mass;
    }
    return all;
}

constexpr int MMA_QUERIES = 32, WGMMA_QUERIES = 64; /* in a tile */

void launch_attention_mma(Device &, const Attention &);
void launch_attention_wgmma(Device &, const Attention &); /* for MOST_RANK and MOST_WIDTH only */

/* In decode it leaves alone the rows that have FEW_SPLITS or fewer. */
void launch_merge(Device &, const Attention &);
