/* `index` over pools: make the keys of completed pools, score and select them as single keys are,
 * and list their positions. */
#include "backend/cuda/attention/index.cuh"
#include "backend/cuda/hybrid/hybrid.cuh"

namespace {

HOST_DEVICE int most_pools(const index_op &o) {
    return o.selected.top_k / POOL_SIZE - 1;
}

DEVICE float *ring_row(const index_op &o, int ring_rows, int row, int position) {
    return state_of(o.state, o.places, row) + position % ring_rows * 2 * o.cache.width;
}

/* A warp for each row. */
__global__ void store_keys(const __grid_constant__ index_op o, int ring_rows) {
    follow_previous_kernel();
    const int row = blockIdx.x, position = o.places.positions[row], width = o.cache.width;
    if (position % POOL_SIZE != POOL_SIZE - 1)
        return;
    const float *keys[POOL_SIZE], *gates[POOL_SIZE];
    float means[POOL_SIZE], factors[POOL_SIZE];
    bool is_in_pass = true;
#pragma unroll
    for (int back = 0; back < POOL_SIZE; back++) {
        const int t = POOL_SIZE - 1 - back;
        const float *kept = ring_row(o, ring_rows, row, position - back);
        keys[t] = is_in_pass ? o.keys + (size_t)(row - back) * width : kept;
        gates[t] = is_in_pass ? o.gates + (size_t)(row - back) * width : kept + width;
        is_in_pass = is_in_pass && !row_starts_segment(o.places, row - back);
        float sum = 0, squares = 0;
        for (int i = lane_index(); i < width; i += 32)
            sum += keys[t][i];
        means[t] = warp_sum(sum) / width;
        for (int i = lane_index(); i < width; i += 32)
            squares += (keys[t][i] - means[t]) * (keys[t][i] - means[t]);
        factors[t] = rsqrtf(warp_sum(squares) / width + o.key_eps);
    }
#pragma unroll 1
    for (int column = lane_index(); column < ROUND_UP(width, 32); column += 32) {
        const int i = min(column, width - 1);
        float scores[POOL_SIZE], highest = -INFINITY, total = 0, sum = 0;
#pragma unroll
        for (int t = 0; t < POOL_SIZE; t++) {
            scores[t] = gates[t][i] + o.gate_bias[t * width + i];
            highest = fmaxf(highest, scores[t]);
        }
#pragma unroll
        for (int t = 0; t < POOL_SIZE; t++) {
            const float share = __expf(scores[t] - highest);
            total += share;
            sum += share * ((keys[t][i] - means[t]) * factors[t] * o.key_weight[i] + o.key_bias[i]);
        }
        warp_cache_store(o.cache, IndexKeys(o, row).at(position / POOL_SIZE), column, sum / total);
    }
}

/* Puts a row in the ring, unless a later one of its sequence takes its place, and rounds its
 * queries. Grid: rows. */
__global__ void keep_inputs(const __grid_constant__ index_op o, int ring_rows, Half *queries,
                            int32_t *last_pools) {
    follow_previous_kernel();
    const size_t row = blockIdx.x, later = row + ring_rows, width = o.cache.width;
    const int position = o.places.positions[row];
    float *kept = ring_row(o, ring_rows, row, position);
    if (later >= gridDim.x || o.places.tables[later] != o.places.tables[row])
        for (size_t i = threadIdx.x; i < 2 * width; i += blockDim.x)
            kept[i] = (i < width ? o.keys : o.gates)[row * width + i % width];
    const size_t n_values = o.queries ? o.n_heads * width : 0;
    for (size_t i = threadIdx.x * 4; i < n_values; i += blockDim.x * 4)
        *(uint2 *)(queries + row * n_values + i) =
            halves_from(load_4(o.queries + row * n_values + i));
    if (threadIdx.x == 0)
        last_pools[row] = (position + 1) / POOL_SIZE - 1;
}

/* Grid: rows. */
__global__ void list_positions(const __grid_constant__ index_op o, const int32_t *pools) {
    follow_previous_kernel();
    const size_t row = blockIdx.x;
    const int length = o.places.positions[row] + 1, n_tail = length % POOL_SIZE;
    const int n_pooled = min(length / POOL_SIZE, most_pools(o)) * POOL_SIZE;
    for (int i = threadIdx.x; i < n_pooled + n_tail; i += blockDim.x)
        o.selected.positions[row * o.selected.top_k + i] =
            i < n_pooled ? pools[row * most_pools(o) + i / POOL_SIZE] * POOL_SIZE + i % POOL_SIZE
                         : length - n_tail + i - n_pooled;
    if (threadIdx.x == 0)
        o.selected.counts[row] = n_pooled + n_tail;
}

struct Buffers {
    Half *queries;
    int32_t *last_pools;
    selection pools;
    ScoreBuffers scored;

    Buffers(Scratch &scratch, const op &o)
        : queries(scratch.take<Half>((size_t)o.n_rows * o.index.n_heads * o.index.cache.width)),
          last_pools(scratch.take<int32_t>(o.n_rows)),
          pools{scratch.take<int32_t>((size_t)o.n_rows * most_pools(o.index)),
                scratch.take<int32_t>(o.n_rows), most_pools(o.index)},
          scored(index_score_buffers(scratch, o)) {}
};

} // namespace

const char *pooled_index_unsupported(const backend *, const op *o) {
    if (o->index.cache.width > MOST_RUNS * 32 || o->index.cache.width % 8)
        return "indexer heads must have a multiple of 8 values, up to 128";
    return most_pools(o->index) > MOST_TOP_K ? "it selects at most 4096 pools" : nullptr;
}

size_t pooled_index_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_pooled_index(Device &device, const op &o, Cores cores) {
    const index_op &what = o.index;
    Scratch scratch(device);
    const Buffers b(scratch, o);
    const int ring_rows = pool_ring_rows(what.state.undo_rows);
    device.launch(store_keys, o.n_rows, 32, 0, what, ring_rows);
    device.launch(keep_inputs, o.n_rows, 256, 0, what, ring_rows, b.queries, b.last_pools);
    if (!what.queries)
        return;

    score_and_select(device, o, cores, b.queries, b.scored, b.pools, b.last_pools);
    device.launch(list_positions, o.n_rows, 256, 0, what, (const int32_t *)b.pools.positions);
}
