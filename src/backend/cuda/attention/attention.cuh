/* What the attention kernels share.
 *
 * In the absorbed form, all heads of a row attend to the same cache rows, which serve as keys and,
 * in their first `rank` columns, as values. A query is one head of one row, numbered
 * row * n_heads + head. */
#pragma once

#include "backend/cuda/attention/cache.cuh"
#include "backend/cuda/attention/scores.cuh"
#include "backend/cuda/operations.cuh"
#include "backend/cuda/tiles.cuh"

constexpr int MOST_RANK = 512, MOST_WIDTH = 576, MOST_SLABS = MOST_WIDTH / SLAB_COLUMNS;
constexpr int MOST_DECODE_SPLITS = 132; /* An H100 has as many multiprocessors. */
constexpr int FEWEST_DECODE_SPLIT_KEYS = 32;
constexpr int FEW_SPLITS = 8; /* The kernel that reads so few can merge them itself. */

constexpr int MOST_KEYS_IN_FEW_SPLITS = 1024;

/* In decode, the splits depend on a row's own number of keys and on nothing else. */
HOST_DEVICE int decode_split_keys(int n_keys) {
    if (n_keys <= MOST_KEYS_IN_FEW_SPLITS)
        return ROUND_UP(CEIL_DIV(n_keys, FEW_SPLITS), FEWEST_DECODE_SPLIT_KEYS);
    return MAX(ROUND_UP(CEIL_DIV(n_keys, MOST_DECODE_SPLITS), FEWEST_DECODE_SPLIT_KEYS),
               2 * FEWEST_DECODE_SPLIT_KEYS);
}

/* The most that any row with up to this many keys has. */
inline int most_decode_splits(int n_keys) {
    return n_keys <= MOST_KEYS_IN_FEW_SPLITS
               ? MIN(CEIL_DIV(n_keys, FEWEST_DECODE_SPLIT_KEYS), FEW_SPLITS)
               : MIN(CEIL_DIV(n_keys, 2 * FEWEST_DECODE_SPLIT_KEYS), MOST_DECODE_SPLITS);
}

inline int most_keys(const selection &selected, const row_places &places) {
    return selected.positions ? MIN(selected.top_k, places.max_length) : places.max_length;
}

struct Attention {
    row_places places;
    cache_rows cache;
    selection selected;
    int n_rows, n_heads, rank;
    Half *queries; /* Scaled so that scores are base-2 logarithms. Each pass has its own layout. */

    int n_splits; /* The most that any query has. */
    int mix_width;
    Half *mixes;       /* [queries, n_splits, mix_width]: the weighted mean of a split's values */
    float *log_masses; /* [queries, n_splits]: base-2 logarithm of each split's total weight */

    Attention() = default;
    Attention(Scratch &scratch, const op &o, size_t n_partials, int width_of_mix)
        : places(o.attend.places), cache(o.attend.cache), selected(o.attend.selected),
          n_rows(o.n_rows), n_heads(o.attend.key_up.n_planes),
          rank(cache.width - o.attend.rope.n_dims), queries(nullptr), n_splits(1),
          mix_width(width_of_mix), mixes(scratch.take<Half>(n_partials * mix_width)),
          log_masses(scratch.take<float>(n_partials)) {}

    DEVICE int n_keys(int row) const {
        return selected.positions ? __ldcg(selected.counts + row) : places.positions[row] + 1;
    }
};

/* One split of a row's keys. A selection may be read before the wait: the kernel that made it has
 * ended when the one before this lets it start. */
struct KeyRange {
    const Attention &a;
    int first_key, end_key;
    const int32_t *pages, *positions;

    DEVICE KeyRange(const Attention &attention, int row, int split, int split_keys)
        : a(attention), first_key(split * split_keys),
          end_key(min(first_key + split_keys, a.n_keys(row))),
          pages(a.places.pages + a.places.tables[row]),
          positions(a.selected.positions ? a.selected.positions + (size_t)row * a.selected.top_k
                                         : nullptr) {}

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
};

/* Eight threads decode a cache row, if there is one. put(slab, values) takes a thread's eight
 * columns of each slab, as F16, with zeros for what is not. */
template <class Put>
DEVICE void decode_cache_row(const cache_rows &cache, const uint8_t *row, int width, Put put) {
    with_cache_type(cache.type, [&](auto type) {
#pragma unroll 3
        for (int slab = 0; slab < MOST_SLABS; slab++) {
            const int column = slab * SLAB_COLUMNS + threadIdx.x % 8 * 8;
            uint4 values = row && column < width ? cache_load_8(type, row, column) : uint4{};
            if (std::is_same_v<decltype(type), block_q4_0 *> && cache.rotated)
                values = quad_hadamard(values);
            put(slab, values);
        }
    });
}

constexpr int LATENT_THREADS = MOST_RANK / 2;

/* How attention reads what the kernel before it wrote: reader(use) calls use(load), and
 * load(address) gives a value. The megakernel's reader calls it again until all the values are
 * there. */
struct PlainRead {
    template <class Use>
    DEVICE void operator()(Use use) const {
        use([](const auto *from) { return *from; });
    }
};

/* A block of at least LATENT_THREADS stores a row's latent in the cache. It calls `wait` before it
 * reads the latent. */
template <class Wait, class Read = PlainRead>
DEVICE void store_latent(const attend_op &o, const Attention &a, int row, Wait wait,
                         Read reader = {}) {
    const int position = a.places.positions[row], width = a.cache.width;
    uint8_t *to = cache_row(a.cache, a.places.pages + a.places.tables[row], position);
    /* Each thread has two columns of the normed part and one of the rotated, which starts at the
     * boundary of a block. */
    const int boundary = a.rank / 32 * 32, own = threadIdx.x;
    const auto column = [&](int i) { return own + (i < 2 ? i * LATENT_THREADS : boundary); };
    const auto has = [&](int i) {
        return own < LATENT_THREADS && column(i) < (i < 2 ? boundary : ROUND_UP(width, 32));
    };
    const Rotation rotation(o.rope, position, column(2) - a.rank);
    float values[3], weights[3], squares = 0;
    const bool normed = o.latents && o.latent_norm.weight;
#pragma unroll
    for (int i = 0; i < 3; i++)
        weights[i] = normed && column(i) < a.rank ? o.latent_norm.weight[column(i)] : 1;
    wait();
    if (!o.latents)
        return;
    reader([&](auto &&load) {
#pragma unroll
        for (int i = 0; i < 3; i++)
            values[i] =
                has(i) && column(i) < width ? load(o.latents + (size_t)row * width + column(i)) : 0;
    });
#pragma unroll
    for (int i = 0; i < 3; i++)
        squares += column(i) < a.rank ? values[i] * values[i] : 0;
    const float factor = norm_factor(o.latent_norm, block_reduce(squares, Add()), a.rank);
#pragma unroll
    for (int i = 0; i < 3; i++)
        values[i] *= column(i) < a.rank ? factor * weights[i] : 1;
    values[2] = rotation.warp_apply(values[2]);
#pragma unroll 1
    for (int i = 0; i < 3; i++)
        if (has(i))
            warp_cache_store(a.cache, to, column(i),
                             i == 0   ? values[0]
                             : i == 1 ? values[1]
                                      : values[2]);
}

/* A block rotates the ends of a row's queries into place, a pair of dimensions to each thread. */
template <class Layout, class Wait, class Read = PlainRead>
DEVICE void rotate_queries(const attend_op &o, const Layout &a, int row, int first_column,
                           Wait wait, Read reader = {}) {
    const int n_pairs = max(o.rope.n_dims / 2, 1), n_plain = o.key_up.n_in;
    const int i = threadIdx.x % n_pairs * 2, heads_at_once = blockDim.x / n_pairs;
    const int first_head = threadIdx.x / n_pairs;
    const Rotation rotation(o.rope, a.places.positions[row], i);
    const float scale = o.scale * (float)M_LOG2E;
    wait();
    if (!o.queries || i >= o.rope.n_dims || first_head >= heads_at_once)
        return;
    constexpr int AT_ONCE = 4;
#pragma unroll 1
    for (int first = first_head; first < a.n_heads; first += AT_ONCE * heads_at_once) {
        float2 pairs[AT_ONCE];
        reader([&](auto &&load) {
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++) {
                const size_t query =
                    (size_t)row * a.n_heads + min(first + k * heads_at_once, a.n_heads - 1);
                pairs[k] = load(
                    (const float2 *)(o.queries + query * (n_plain + o.rope.n_dims) + n_plain + i));
            }
        });
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++)
            if (const float2 v = pairs[k]; first + k * heads_at_once < a.n_heads)
                store_live((Halves *)a.query_at(row, first + k * heads_at_once, first_column + i),
                           halves_from((v.x * rotation.cosine - v.y * rotation.sine) * scale,
                                       (v.x * rotation.sine + v.y * rotation.cosine) * scale));
    }
}
