/* Flash attention in decode: eight warps take 24 heads of a row through one split, 32 keys an
 * iteration.
 *
 * Keys are the long side of the products and heads the short, so each value of a cache row is read
 * from shared memory once for the scores and once for the mix. The warps share out the columns.
 * Their partial scores meet in shared memory, where eight threads do each head's softmax. */
#pragma once

#include "backend/cuda/attention/attention_decode.cuh"

namespace split_attention {

constexpr int KEYS = FEWEST_DECODE_SPLIT_KEYS, WARPS = 8, HEAD_TILES = 3, HEADS = HEAD_TILES * 8;
constexpr int SCORE_STEPS = CEIL_DIV(QUERY_STEPS, WARPS), MIX_STEPS = MOST_RANK / 16 / WARPS;
constexpr int MOST_STAGES = 3;

/* A stage holds an iteration's cache rows. Each warp's four lie as they do in the cache, so that
 * one copy can bring them, and the warps' start in different banks. Set i is every warp's row i. */
constexpr int ROW_BYTES = MOST_WIDTH * sizeof(Half), WARP_BYTES = KEYS / WARPS * ROW_BYTES + 16;
constexpr int STAGE_BYTES = WARPS * WARP_BYTES;

DEVICE int row_offset(int warp, int set) {
    return warp * WARP_BYTES + set * ROW_BYTES;
}

/* It lies in shared memory, before the stages. */
struct Exchange {
    float4 scores[WARPS][HEADS][8]; /* A warp's are for the four keys that it loaded. */
    Half weights[HEADS][KEYS + 8];  /* They are stored set by set. */
    float rescales[HEADS], shares[HEADS];
    Arrival<8> arrivals[ROUND_UP(MOST_STAGES, 2)];

    DEVICE float4 &scores_of(int warp, int head, int g) {
        return scores[warp][head][g ^ (head & 6)];
    }
};

/* Brings a split's cache rows to shared memory as F16. Each warp sees to four rows of an iteration,
 * and the last key stands in for those past it. COPIED: they are F16 already. */
template <bool COPIED>
struct KeyQueue {
    const KeyRange keys;
    Exchange &exchange;
    int n_stages;
    CopyMode copies;
    int n_loaded = 0, slot = 0; /* The iterations that are loaded, and where the next goes. */
    uintptr_t located = 0;      /* A row's eight threads know its address in eight iterations. */

    DEVICE uint8_t *stage(int index) const {
        return (uint8_t *)(&exchange + 1) + index * STAGE_BYTES;
    }

    DEVICE uint8_t *own_row(int index) const {
        return stage(index) + row_offset(warp_index(), lane_index() / 8);
    }
    DEVICE const uint8_t *source(int iteration) const {
        return (const uint8_t *)__shfl_sync(ALL_LANES, located,
                                            lane_index() / 8 * 8 + iteration % 8);
    }

    DEVICE void prepare() {
        locate(0);
        if ((int)threadIdx.x < n_stages)
            exchange.arrivals[threadIdx.x].prepare(KEYS, copies);
        /* The last step may reach eight columns past a row. */
        if (const int width = keys.a.cache.width; width % 16 && lane_index() % 8 < n_stages)
            *(uint4 *)(own_row(lane_index() % 8) + width * sizeof(Half)) = {};
        eight_warps_barrier();
    }

    DEVICE void load_until(int end) {
#pragma unroll 1
        for (; n_loaded < end; n_loaded++) {
            load(slot, source(n_loaded));
            slot = slot + 1 == n_stages ? 0 : slot + 1;
            if (n_loaded % 8 == 7)
                locate(n_loaded + 1);
            if (!COPIED || n_stages == 1)
                keys.prefetch(source(n_loaded + 1));
        }
    }

    DEVICE void locate(int first_iteration) {
        const int key =
            keys.first_key + (first_iteration + lane_index() % 8) * KEYS + (int)threadIdx.x / 8;
        located = (uintptr_t)keys.locate(min(key, keys.end_key - 1));
    }

    DEVICE void load(int index, const uint8_t *from) const {
        const cache_rows &cache = keys.a.cache;
        uint8_t *to = own_row(index);
        if (COPIED)
            return exchange.arrivals[index].copy(to, from, (int)cache.row_bytes, copies);
        decode_cache_row(cache, from, cache.width, [&](int slab, uint4 values) {
            *(uint4 *)(to + slab * 128 + threadIdx.x % 8 * 16) = values;
        });
    }

    DEVICE void await(int index, int phase) const {
        COPIED ? exchange.arrivals[index].await(phase) : eight_warps_barrier();
    }
};

/* A warp's steps of 16 columns are every WARPS-th. */
DEVICE int step_of(int i) {
    return i * WARPS + warp_index() % WARPS;
}

struct Queries {
    uint2 operands[SCORE_STEPS][HEAD_TILES];

    /* Heads and columns that do not exist are zeros. */
    template <class Load>
    DEVICE void fetch(const DecodeAttention &a, int row, int first_head, Load &&load) {
        const uint2 *from = a.operands_of(row, first_head) + warp_index() * 32 + lane_index();
        const int n_heads = a.n_heads - first_head - lane_index() / 4;
        const int n_columns = a.cache.width - warp_index() * 16;
#pragma unroll
        for (int n = 0; n < HEAD_TILES; n++)
#pragma unroll
            for (int i = 0; i < SCORE_STEPS; i++) {
                const uint2 *own = from + (n * QUERY_STEPS + i * WARPS) * 32;
                const int n_inside = n * 8 < n_heads ? n_columns - i * WARPS * 16 : 0;
                operands[i][n] = n_inside > 8 ? load(own) : uint2{};
                if (n_inside == 8)
                    operands[i][n].x = load(&own->x);
            }
    }

    DEVICE void score(Exchange &exchange, const uint8_t *stage, int width) const {
        const int lane = lane_index();
        float scores[2][HEAD_TILES][4] = {};
#pragma unroll
        for (int i = 0; i < SCORE_STEPS; i++) {
            const int column = step_of(i) * 16 < width ? step_of(i) * 16 : 0;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 keys =
                    load_matrices(stage + row_offset(lane % 8, half * 2 + lane / 8 % 2) +
                                  column * sizeof(Half) + lane / 16 * 16);
#pragma unroll
                for (int n = 0; n < HEAD_TILES; n++)
                    mma(scores[half][n], keys, operands[i][n].x, operands[i][n].y);
            }
        }
#pragma unroll
        for (int n = 0; n < HEAD_TILES; n++)
#pragma unroll
            for (int j = 0; j < 2; j++)
                exchange.scores_of(warp_index(), n * 8 + lane % 4 * 2 + j, lane / 4) = {
                    scores[0][n][j], scores[0][n][j + 2], scores[1][n][j], scores[1][n][j + 2]};
    }
};

/* Eight threads keep one head's. */
struct Softmax {
    float highest = NO_SCORE_YET, mass = 0;

    DEVICE void advance(Exchange &exchange, int n_keys) {
        const int head = threadIdx.x / 8, g = threadIdx.x % 8;
        float4 sum = exchange.scores_of(0, head, g);
#pragma unroll
        for (int warp = 1; warp < WARPS; warp++)
            sum = sum + exchange.scores_of(warp, head, g);
        float scores[4] = {sum.x, sum.y, sum.z, sum.w}, top = highest, added = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[i] = g * 4 + i < n_keys ? scores[i] : -INFINITY;
            top = fmaxf(top, scores[i]);
        }
        top = warp_reduce<8>(top, Larger());
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float weight = fast_exp2(scores[i] - top);
            exchange.weights[head][g + i * 8] = half_from(weight);
            added += weight;
        }
        const float rescale = fast_exp2(highest - top);
        highest = top, mass = fmaf(mass, rescale, warp_sum<8>(added));
        if (g == 0)
            exchange.rescales[head] = rescale, exchange.shares[head] = __fdividef(1, mass);
    }
};

struct Mixes {
    float sums[MIX_STEPS][HEAD_TILES][4] = {};

    DEVICE void add(const Exchange &exchange, const uint8_t *stage, int rank) {
        const int lane = lane_index();
        uint4 weights[HEAD_TILES];
#pragma unroll
        for (int n = 0; n < HEAD_TILES; n++) {
            weights[n] = load_matrices(&exchange.weights[n * 8 + lane % 8][lane / 8 * 8]);
            const float2 rescale = *(const float2 *)&exchange.rescales[n * 8 + lane % 4 * 2];
#pragma unroll
            for (int i = 0; i < MIX_STEPS * 4; i++)
                sums[i / 4][n][i % 4] *= i % 2 ? rescale.y : rescale.x;
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
            for (int i = 0; i < MIX_STEPS; i++) {
                const int column = step_of(i) * 16 < rank ? step_of(i) * 16 : 0;
                const uint4 values =
                    load_matrices<true>(stage + row_offset(lane % 8, half * 2 + lane / 16) +
                                        column * sizeof(Half) + lane / 8 % 2 * 16);
#pragma unroll
                for (int n = 0; n < HEAD_TILES; n++)
                    mma(sums[i][n], values, half ? weights[n].z : weights[n].x,
                        half ? weights[n].w : weights[n].y);
            }
    }

    /* `first` is the first head's mix, and `stride` leads to the next's. */
    DEVICE void store(const Exchange &exchange, Half *first, int stride, int n_heads) const {
#pragma unroll
        for (int k = 0; k < HEAD_TILES * 2; k++) {
            const int n = k / 2, j = k % 2, head = n * 8 + lane_index() % 4 * 2 + j;
            const float share = exchange.shares[head];
            const auto pair = [&](int i) {
                return halves_from(sums[i][n][j] * share, sums[i][n][j + 2] * share);
            };
            if (head < n_heads)
                store_live((uint4 *)(first + head * stride) + threadIdx.x % (WARPS * 32) / 4,
                           uint4{pair(0), pair(1), pair(2), pair(3)});
        }
    }
};

/* A block's first eight warps bring the keys and score them. They mix the values too, or else eight
 * more do, while the next iteration is scored. */
enum class Role { BOTH, SCORER, MIXER };

/* The scorers call wait() before they read what this pass has written. */
template <Role ROLE, bool COPIED, class Wait, class Read = PlainRead>
DEVICE void attend_split(const DecodeAttention &a, int row, int first_head, int split, int n_stages,
                         CopyMode copies, Wait wait, Read reader = {}) {
    constexpr bool SCORES = ROLE != Role::MIXER, MIXES = ROLE != Role::SCORER;
    const int n_keys = a.n_keys(row);
    auto &exchange = *(Exchange *)shared_memory();
    KeyQueue<COPIED> queue = {KeyRange(a, row, split, decode_split_keys(n_keys)), exchange,
                              n_stages, copies};
    const int n_own = queue.keys.end_key - queue.keys.first_key,
              n_iterations = CEIL_DIV(n_own, KEYS);
    if (n_own <= 0)
        return;
    Queries queries;
    if constexpr (SCORES) {
        queue.prepare();
        /* Keys that this pass cannot be storing need not wait for it. */
        const int n_settled = (n_keys - a.n_rows - queue.keys.first_key) / KEYS;
        queue.load_until(min(min(n_stages, n_settled), n_iterations));
        if (n_settled < 1)
            queue.keys.prefetch(queue.source(0));
        wait();
        queue.load_until(min(n_stages, n_iterations));
        reader([&](auto &&load) { queries.fetch(a, row, first_head, load); });
    }

    const auto barrier = [] { ROLE == Role::BOTH ? eight_warps_barrier() : block_barrier(); };
    const bool loads_ahead = COPIED && n_stages > 1;
    const int width = a.cache.width, rank = a.rank;
    Softmax softmax;
    Mixes mixes;
#pragma unroll 1
    for (int iteration = 0, index = 0, phase = 0; iteration < n_iterations; iteration++) {
        if (iteration > 0 && !loads_ahead) {
            barrier();
            if (SCORES)
                queue.load_until(min(iteration + n_stages, n_iterations));
        }
        if constexpr (SCORES) {
            queue.await(index, phase);
            queries.score(exchange, queue.stage(index), width);
        }
        barrier();
        if (SCORES && loads_ahead)
            queue.load_until(min(iteration + n_stages, n_iterations));
        if (SCORES && threadIdx.x < HEADS * 8)
            softmax.advance(exchange, n_own - iteration * KEYS);
        barrier();
        if constexpr (MIXES)
            mixes.add(exchange, queue.stage(index), rank);
        if (++index == n_stages)
            index = 0, phase ^= 1;
    }

    const size_t first = (size_t)(row * a.n_heads + first_head) * a.n_splits + split;
    const int n_heads = min(HEADS, a.n_heads - first_head), head = threadIdx.x / 8;
    if constexpr (MIXES)
        mixes.store(exchange, a.mixes + first * MOST_RANK, a.n_splits * MOST_RANK, n_heads);
    if (SCORES && threadIdx.x % 8 < MIX_STRETCHES && head < n_heads)
        store_live((uint32_t *)a.log_masses + (first + head * a.n_splits) * MIX_STRETCHES +
                       threadIdx.x % 8,
                   __float_as_uint(softmax.highest + __log2f(softmax.mass)));
    if (SCORES && (int)threadIdx.x < n_stages)
        exchange.arrivals[threadIdx.x].retire();
}

/* How a block brings its keys, given this much shared memory. No stages: it is too little. */
struct KeyStages {
    int count;
    CopyMode copies;

    KeyStages() = default;
    KeyStages(const DecodeAttention &a, int room, int most, bool bulk) {
        const int n_iterations = decode_split_keys(most_keys(a.selected, a.places)) / KEYS;
        count = std::min({a.cache.type == TYPE_F16 ? most : 1,
                          (room - (int)sizeof(Exchange)) / STAGE_BYTES, n_iterations});
        /* The rows of a round of drafts, and the tiles of heads, read the same keys. */
        copies = {bulk, a.n_rows == 1 && a.n_heads <= HEADS ? READ_ONCE : READ_AGAIN};
    }
    int shared_bytes() const {
        return (int)sizeof(Exchange) + count * STAGE_BYTES;
    }
};

} // namespace split_attention
