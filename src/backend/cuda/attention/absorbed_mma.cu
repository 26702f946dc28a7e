/* Flash attention for every card, in prefill: 32 queries by 32 keys at a time.
 *
 * Eight warps are two halves of the queries by four quarters of the columns. A warp keeps its part
 * of the queries in registers, and the four warps of a half add up their partial scores through
 * shared memory. Each then has the whole softmax, and mixes the values of its own columns. */
#include "backend/cuda/attention/absorbed.cuh"

namespace {

constexpr int KEYS = 32, QUARTERS = 4, WARPS = 8, MOST_STAGES = 3;
constexpr int STAGE_BYTES = MOST_SLABS * SharedTile<KEYS>::SLAB_BYTES;

using ScoreExchange = float4[WARPS][KEYS / 8][32];

struct Softmax {
    float highest[2] = {NO_SCORE_YET, NO_SCORE_YET}, mass[2] = {};

    /* Turns scores into weights, and says what the earlier weights must be multiplied by. */
    DEVICE void advance(float (&scores)[16], float (&rescale)[2]) {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const float top = ceilf(highest_score(scores, q, highest[q])); /* It seldom changes. */
            rescale[q] = fast_exp2(highest[q] - top);
            highest[q] = top;
            mass[q] *= rescale[q];
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
            scores[i] = fast_exp2(scores[i] - highest[i / 2 % 2]);
            mass[i / 2 % 2] += scores[i];
        }
    }
};

/* FULL: the cache rows are as wide as they can be, which spares every check of a column. */
template <bool FULL>
__global__ void __launch_bounds__(WARPS * 32)
    attend(const __grid_constant__ AbsorbedAttention a, int n_stages) {

    /* The longest tiles go first. */
    const AttentionTile tile(a, MMA_QUERIES, gridDim.x - 1 - blockIdx.x);
    const int width = FULL ? MOST_WIDTH : a.cache.width, rank = FULL ? MOST_RANK : a.rank;
    const int lane = lane_index(), own_key = threadIdx.x / 8;
    const int quarter = warp_index() % QUARTERS, query = warp_index() / QUARTERS * 16 + lane / 4;
    const int limits[2] = {tile.limit(query), tile.limit(query + 8)};
    const uint8_t *next_row = tile.locate(own_key);
    tile.prefetch(next_row);
    await_earlier_kernels();

    auto &exchange = *(ScoreExchange *)(shared_memory() + n_stages * STAGE_BYTES);
    const auto stage = [&](int iteration) {
        const int index =
            n_stages == MOST_STAGES ? iteration % MOST_STAGES : iteration & (n_stages - 1);
        return SharedTile<KEYS>{shared_memory() + index * STAGE_BYTES};
    };
    const int n_iterations = CEIL_DIV(tile.end_key, KEYS);
    const auto start_loading = [&](int iteration) {
        if (iteration < n_iterations)
            tile.load(stage(iteration), own_key, next_row, width);
        copies_commit();
        next_row = tile.locate((iteration + 1) * KEYS + own_key);
    };

    /* The queries pass through the last stage on their way to the registers. */
    tile.load_queries(stage(n_stages - 1), width);
    if (n_stages == 1)
        copies_commit();
    for (int iteration = 0; iteration < n_stages - 1; iteration++)
        start_loading(iteration);
    const auto await_stage = [&] {
        n_stages == MOST_STAGES ? copies_wait<MOST_STAGES - 2>() : copies_wait<0>();
        __syncthreads();
    };
    await_stage();
    uint4 q[MOST_SLABS];
#pragma unroll
    for (int slab = 0; slab < MOST_SLABS; slab++) {
        const uint4 m = stage(n_stages - 1).square(slab, warp_index() / QUARTERS * 16, quarter);
        q[slab] = {m.x, m.z, m.y, m.w};
    }

    Softmax softmax;
    float mix[MOST_RANK / SLAB_COLUMNS][8] = {};
#pragma unroll 1
    for (int iteration = 0; iteration < n_iterations; iteration++) {
        if (n_stages == 1) {
            __syncthreads();
            start_loading(iteration);
        }
        await_stage();
        if (n_stages > 1)
            start_loading(iteration + n_stages - 1);
        const SharedTile<KEYS> keys = stage(iteration);

        float scores[16] = {};
#pragma unroll
        for (int slab = 0; slab < MOST_SLABS; slab++)
#pragma unroll
            for (int key = 0; key < KEYS; key += 16) {
                const uint4 b = keys.square(slab, key, quarter);
                mma(scores + key / 2, q[slab], b.x, b.y);
                mma(scores + key / 2 + 4, q[slab], b.z, b.w);
            }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i += 4)
            exchange[warp_index()][i / 4][lane] = {scores[i], scores[i + 1], scores[i + 2],
                                                   scores[i + 3]};
        __syncthreads();
#pragma unroll
        for (int i = 0; i < KEYS / 2; i += 4) {
            const auto part = [&](int k) {
                return exchange[warp_index() - quarter + k][i / 4][lane];
            };
            const float4 sum = part(0) + part(1) + part(2) + part(3);
            scores[i] = sum.x, scores[i + 1] = sum.y, scores[i + 2] = sum.z, scores[i + 3] = sum.w;
        }
        mask_scores(scores, iteration * KEYS, limits);

        float rescale[2];
        softmax.advance(scores, rescale);
        const uint4 weights[2] = {operand_from(scores), operand_from(scores + 8)};
        if (iteration > 0 && __ballot_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
            for (int i = 0; i < MOST_RANK / 8; i++)
                mix[i / 8][i % 8] *= rescale[i / 2 % 2];
        }
#pragma unroll
        for (int slab = 0; slab < MOST_RANK / SLAB_COLUMNS; slab++) {
#pragma unroll
            for (int key = 0; key < KEYS; key += 16) {
                const uint4 b = keys.square<true>(slab, key, quarter);
                mma(mix[slab], weights[key / 16], b.x, b.z);
                mma(mix[slab] + 4, weights[key / 16], b.y, b.w);
            }
        }
    }

    /* The results leave through shared memory too, so that whole lines are written. */
    __syncthreads();
#pragma unroll
    for (int which = 0; which < 2; which++) {
        const float mass = warp_sum<4>(softmax.mass[which]), share = reciprocal_of_mass(mass);
#pragma unroll
        for (int i = 0; i < 2 * MOST_RANK / SLAB_COLUMNS; i++) {
            const float *pair = mix[i / 2] + i % 2 * 4 + 2 * which;
            ((Halves *)stage(0).piece(i / 2, query + 8 * which, quarter * 2 + i % 2))[lane % 4] =
                halves_from(pair[0] * share, pair[1] * share);
        }
    }
    __syncthreads();
    if (const int own = threadIdx.x / 8; own < tile.n_queries) {
        Half *out = tile.mix_of(own);
#pragma unroll
        for (int slab = 0; slab < MOST_RANK / SLAB_COLUMNS; slab++)
            if (const int column = slab * SLAB_COLUMNS + threadIdx.x % 8 * 8; FULL || column < rank)
                *(uint4 *)(out + column) = *(uint4 *)stage(0).piece(slab, own, threadIdx.x % 8);
    }
}

} // namespace

void launch_absorbed_mma(Device &device, const AbsorbedAttention &a) {
    const int room = device.shared_limit - (int)sizeof(ScoreExchange);
    const int n_stages = MIN(room / STAGE_BYTES, MOST_STAGES);
    const bool full = a.cache.width == MOST_WIDTH && a.rank == MOST_RANK;

    device.launch(full ? attend<true> : attend<false>, a.n_tiles(MMA_QUERIES), WARPS * 32,
                  n_stages * STAGE_BYTES + sizeof(ScoreExchange), a, n_stages);
}
