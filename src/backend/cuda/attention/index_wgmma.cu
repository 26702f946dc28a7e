/* The indexer's scores in prefill, on Hopper. A block keeps some rows' queries in shared memory.
 * Each warpgroup takes 64 keys into its registers, and multiplies it by four rows at a time,
 * so the others have the tensor cores while it weighs the heads. */
#include "backend/cuda/attention/index.cuh"
#include "backend/cuda/tiles.cuh"

namespace {

constexpr int GROUPS = 4, THREADS = GROUPS * 128, ROWS = 16, AT_ONCE = 4, STEPS = MOST_RUNS * 2,
              KEYS = 64;
static_assert(THREADS == ROWS * HEADS_AT_ONCE);

using Tile = SharedTile<AT_ONCE * HEADS_AT_ONCE>;

struct Shared {
    uint8_t queries[ROWS / AT_ONCE][2 * Tile::SLAB_BYTES];
    float weights[ROWS][4][HEADS_AT_ONCE / 4]; /* Each of four lanes has a quarter of the heads. */
};

/* A thread brings one head of one row, with zeros for what is not. */
DEVICE void load_queries(Shared &shared, const index_op &o, const Scoring &s, int first_row) {
    const int own = threadIdx.x / HEADS_AT_ONCE, head = threadIdx.x % HEADS_AT_ONCE;
    const bool exists = first_row + own < s.n_rows && head < o.n_heads;
    const size_t query = (size_t)(s.first_row + first_row + own) * o.n_heads + head;
    shared.weights[own][head % 8 / 2][head / 8 * 2 + head % 2] = exists ? o.head_weights[query] : 0;
#pragma unroll
    for (int run = 0; run < MOST_RUNS; run++) {
        uint4 of_lane[4];
#pragma unroll
        for (int t = 0, column = run * 32; t < 4; t++, column += 8)
            of_lane[t] = exists && column < o.cache.width
                             ? *(const uint4 *)(s.queries + query * o.cache.width + column)
                             : uint4{};
        const auto piece = [&](int i) {
            return (uint4 *)Tile{shared.queries[own / AT_ONCE]}.piece(run / 2, threadIdx.x % 128,
                                                                      run % 2 * 4 + i);
        };
        *piece(0) = {of_lane[0].x, of_lane[1].x, of_lane[2].x, of_lane[3].x};
        *piece(1) = {of_lane[0].y, of_lane[1].y, of_lane[2].y, of_lane[3].y};
        *piece(2) = {of_lane[0].z, of_lane[1].z, of_lane[2].z, of_lane[3].z};
        *piece(3) = {of_lane[0].w, of_lane[1].w, of_lane[2].w, of_lane[3].w};
    }
    wgmma_publish();
    __syncthreads();
}

/* A lane has this one of a warpgroup's keys, and the one eight further. */
DEVICE int own_key() {
    return warp_index() % 4 * 16 + lane_index() / 4;
}

/* The last key stands in for those past it. */
DEVICE void load_keys(uint4 (&keys)[STEPS], const IndexKeys &all, int first) {
    const cache_rows &cache = all.cache;
    const uint8_t *top = all.at(min(first + own_key(), all.count - 1));
    const uint8_t *bottom = all.at(min(first + own_key() + 8, all.count - 1));
    with_cache_type(cache.type, [&](auto type) {
#pragma unroll
        for (int run = 0; run < MOST_RUNS; run++) {
            const int column = min(run * 32 + lane_index() % 4 * 8, cache.width - 8);
            const uint4 a = cache_load_8(type, top, column), b = cache_load_8(type, bottom, column);
            keys[2 * run] = {a.x, b.x, a.y, b.y}, keys[2 * run + 1] = {a.z, b.z, a.w, b.w};
        }
    });
}

/* Lane t of four gets the scores of its two keys for row t. */
DEVICE float2 weigh_heads(const float (&dots)[AT_ONCE * 16], const Shared &shared, int first_row) {
    const int t = lane_index() % 4;
    float sums[AT_ONCE][2] = {};
#pragma unroll
    for (int row = 0; row < AT_ONCE; row++) {
        const float4 low = load_4(shared.weights[first_row + row][t]);
        const float4 high = load_4(shared.weights[first_row + row][t] + 4);
        const float weights[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < 16; i++)
            sums[row][i / 2 % 2] = fmaf(fmaxf(dots[row * 16 + i], 0), weights[i / 4 * 2 + i % 2],
                                        sums[row][i / 2 % 2]);
    }
    /* Two lanes each keep one of two sums, and give the other away. */
    const auto trade = [&](float first, float second, int distance) {
        const bool keeps_second = t & distance;
        return (keeps_second ? second : first) +
               __shfl_xor_sync(ALL_LANES, keeps_second ? first : second, distance);
    };
    const auto total = [&](int key) {
        const float even = trade(sums[0][key], sums[2][key], 2);
        return trade(even, trade(sums[1][key], sums[3][key], 2), 1);
    };
    return {total(0), total(1)};
}

/* The grid is (blocks of rows, blocks that share out the keys). */
__global__ void __launch_bounds__(THREADS, 1)
    score(const __grid_constant__ index_op o, const __grid_constant__ Scoring s) {
    if constexpr (HAS_WGMMA) {
        Shared &shared = *(Shared *)shared_memory();
        const int first_row = blockIdx.x * ROWS, n_rows = min(ROWS, s.n_rows - first_row);
        const int last_row = s.first_row + first_row + n_rows - 1;
        const IndexKeys all(o, last_row);
        const int n_keys = __shfl_sync(ALL_LANES, all.count, 0);
        const int stride = gridDim.y * GROUPS * KEYS;
        follow_previous_kernel();
        load_queries(shared, o, s, first_row);
#pragma unroll 1
        for (int first = (blockIdx.y * GROUPS + uniform_warp_index() / 4) * KEYS; first < n_keys;
             first += stride) {
            uint4 keys[STEPS];
            load_keys(keys, all, first);
#pragma unroll 1
            for (int row = 0; row < n_rows; row += AT_ONCE) {
                const Tile queries = {shared.queries[row / AT_ONCE]};
                float dots[AT_ONCE * 16];
                wgmma_begin_afresh(dots, keys);
                wgmma<128, false, false>(dots, keys[0], queries.descriptor(0, 0, 0));
#pragma unroll
                for (int step = 1; step < STEPS; step++)
                    wgmma<128>(dots, keys[step], queries.descriptor(step / 4, 0, step % 4));
                wgmma_commit();
                wgmma_wait(dots);
                const float2 both = weigh_heads(dots, shared, row);
                const int own_row = row + lane_index() % 4, key = first + own_key();
                uint32_t *to = s.scores + (first_row + own_row) * s.stride + key;
                if (own_row < n_rows && key < n_keys)
                    to[0] = sort_key(both.x);
                if (own_row < n_rows && key + 8 < n_keys)
                    to[8] = sort_key(both.y);
            }
        }
    }
}

} // namespace

void launch_index_wgmma(Device &device, const index_op &o, const Scoring &s) {
    const int n_row_blocks = CEIL_DIV(s.n_rows, ROWS);
    const int most = CEIL_DIV(s.stride, GROUPS * KEYS);
    const int n_key_blocks = MAX(MIN(device.n_multiprocessors / n_row_blocks, most), 1);
    device.launch(score, dim3(n_row_blocks, n_key_blocks), THREADS, sizeof(Shared), o, s);
}
