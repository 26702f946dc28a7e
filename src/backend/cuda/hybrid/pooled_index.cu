/* `index` over pools: make the keys of completed pools, score them on tensor cores, select the
 * best, and list their positions. A page's pooled keys are the rows of one mma(). */
#include "backend/cuda/attention/cache.cuh"
#include "backend/cuda/attention/select.cuh"
#include "backend/cuda/hybrid/hybrid.cuh"

namespace {

constexpr int WARPS = 4, KEY_RUNS = 4;                            /* of 32 values in a head */
constexpr int PAGE_KEYS = PAGE_ROWS / POOL_SIZE, HEAD_GROUPS = 4; /* of 8 heads, scored at once */
static_assert(PAGE_KEYS == 16, "a page has the rows of an mma()");

/* Rows are scored a few at a time, so that their scores take no more room than this. */
constexpr size_t SCORE_ROOM = 16 << 20;

HOST_DEVICE int most_pools(const index_op &o) {
    return o.selected.top_k / POOL_SIZE - 1;
}

DEVICE uint8_t *pooled_key(const index_op &o, int row, int pool) {
    const size_t page = o.places.pages[o.places.tables[row] + pool / PAGE_KEYS];
    return (uint8_t *)o.cache.data + (page * PAGE_KEYS + pool % PAGE_KEYS) * o.cache.row_bytes;
}

DEVICE float *ring_row(const index_op &o, int ring_rows, int row, int position) {
    return state_of(o.state, o.places, row) + position % ring_rows * 2 * o.cache.width;
}

/* A warp for each row. */
__global__ void store_keys(const __grid_constant__ index_op o, int ring_rows) {
    take_turn();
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
        warp_cache_store(o.cache, pooled_key(o, row, position / POOL_SIZE), column, sum / total);
    }
}

/* Puts a row in the ring, unless a later one of its sequence takes its place, and rounds its
 * queries. Grid: rows. */
__global__ void keep_inputs(const __grid_constant__ index_op o, int ring_rows, Half *queries,
                            int32_t *last_pools) {
    take_turn();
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

struct Slab {
    const Half *queries;
    uint32_t *scores; /* as sort_key(); as floats while more heads are to come */
    int stride, first_row, n_rows, warp_keys;
};

/* A warp scores a stretch of keys for one row. Of each four lanes, lane t has values 8t to 8t + 7
 * of each run, of keys and queries alike. */
__global__ void __launch_bounds__(WARPS * 32, 2) score(const __grid_constant__ index_op o, Slab s) {
    take_turn();
    const int job = blockIdx.x * WARPS + warp_index(), row = s.first_row + job % s.n_rows;
    const int first_key = job / s.n_rows * s.warp_keys, width = o.cache.width;
    const int end_key = min(first_key + s.warp_keys, (o.places.positions[row] + 1) / POOL_SIZE);
    const int t = lane_index() % 4, line = lane_index() / 4;
    uint32_t *scores = s.scores + (size_t)(row - s.first_row) * s.stride;
    for (int head = 0; head < o.n_heads && first_key < end_key; head += 8 * HEAD_GROUPS) {
        const size_t heads = (size_t)row * o.n_heads + head;
        uint4 queries[HEAD_GROUPS][KEY_RUNS] = {};
        float weights[HEAD_GROUPS][2] = {};
#pragma unroll
        for (int g = 0; g < HEAD_GROUPS; g++) {
#pragma unroll
            for (int run = 0; run < KEY_RUNS; run++)
                if (head + g * 8 + line < o.n_heads && run * 32 + t * 8 < width)
                    queries[g][run] = *(const uint4 *)(s.queries + (heads + g * 8 + line) * width +
                                                       run * 32 + t * 8);
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (head + g * 8 + t * 2 + i < o.n_heads)
                    weights[g][i] = o.head_weights[heads + g * 8 + t * 2 + i];
        }
        with_cache_type(o.cache.type, [&](auto type) {
#pragma unroll 1
            for (int first = first_key; first < end_key; first += PAGE_KEYS) {
                const uint8_t *page = pooled_key(o, row, first);
                uint4 keys[2][KEY_RUNS];
#pragma unroll
                for (int i = 0; i < 2 * KEY_RUNS; i++) {
                    const int key = min(i % 2 * 8 + line, end_key - 1 - first);
                    keys[i % 2][i / 2] = cache_load_8(type, page + key * o.cache.row_bytes,
                                                      min(i / 2 * 32 + t * 8, width - 8));
                }
                float sums[2] = {};
#pragma unroll
                for (int g = 0; g < HEAD_GROUPS; g++) {
                    float dots[4] = {};
#pragma unroll
                    for (int run = 0; run < KEY_RUNS; run++) {
                        if (run * 32 >= width)
                            break;
                        const uint4 a = keys[0][run], b = keys[1][run], q = queries[g][run];
                        mma(dots, {a.x, b.x, a.y, b.y}, q.x, q.y);
                        mma(dots, {a.z, b.z, a.w, b.w}, q.z, q.w);
                    }
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        sums[i / 2] = fmaf(fmaxf(dots[i], 0), weights[g][i % 2], sums[i / 2]);
                }
                const float2 both = {warp_sum<4>(sums[0]), warp_sum<4>(sums[1])};
                const int key = first + t * 8 + line;
                if (t >= 2 || key >= end_key)
                    continue;
                const float sum = (t ? both.y : both.x) + (head ? __uint_as_float(scores[key]) : 0);
                scores[key] =
                    head + 8 * HEAD_GROUPS < o.n_heads ? __float_as_uint(sum) : sort_key(sum);
            }
        });
    }
}

/* Grid: rows. */
__global__ void list_positions(const __grid_constant__ index_op o, const int32_t *pools) {
    take_turn();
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

size_t score_stride(const op &o) {
    return ROUND_UP(o.index.places.max_length, PAGE_ROWS) / POOL_SIZE;
}
size_t score_room(const op &o) {
    return o.index.queries ? MIN(o.n_rows * score_stride(o), MAX(SCORE_ROOM, score_stride(o))) : 0;
}

struct Buffers {
    Half *queries;
    int32_t *last_pools;
    selection pools;
    Tournament tournament;

    Buffers(Scratch &scratch, const op &o)
        : queries(scratch.take<Half>((size_t)o.n_rows * o.index.n_heads * o.index.cache.width)),
          last_pools(scratch.take<int32_t>(o.n_rows)),
          pools{scratch.take<int32_t>((size_t)o.n_rows * most_pools(o.index)),
                scratch.take<int32_t>(o.n_rows), most_pools(o.index)},
          tournament(scratch, score_room(o), score_stride(o)) {}
};

} // namespace

const char *pooled_index_unsupported(const backend *, const op *o) {
    if (!o->index.cache.pooled)
        return "it is for pooled keys";
    if (o->index.cache.width > KEY_RUNS * 32 || o->index.cache.width % 8)
        return "indexer heads must have a multiple of 8 values, up to 128";
    return most_pools(o->index) > MOST_TOP_K ? "it selects at most 4096 pools" : nullptr;
}

size_t pooled_index_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_pooled_index(backend *base, const op *o) {
    Device &device = device_of(base);
    const index_op &what = o->index;
    Scratch scratch(device);
    const Buffers b(scratch, *o);
    const int ring_rows = pool_ring_rows(what.state.undo_rows);
    device.launch(store_keys, o->n_rows, 32, 0, what, ring_rows);
    device.launch(keep_inputs, o->n_rows, 256, 0, what, ring_rows, b.queries, b.last_pools);
    if (!what.queries)
        return;

    const int stride = b.tournament.stride, rows_at_once = score_room(*o) / stride;
    for (int first = 0; first < o->n_rows; first += rows_at_once) {
        const int n_rows = MIN(rows_at_once, o->n_rows - first);
        /* Loading a row's queries costs as much as 32 keys: take more where there are many. */
        const int share = n_rows * stride / (device.n_multiprocessors * WARPS * 3);
        const Slab slab = {b.queries, b.tournament.keys[0],
                           stride,    first,
                           n_rows,    MIN(ROUND_UP(share + 1, 32), 512)};
        device.launch(score, CEIL_DIV(n_rows * CEIL_DIV(stride, slab.warp_keys), WARPS), WARPS * 32,
                      0, what, slab);
        const selection rows = {b.pools.positions + (size_t)first * b.pools.top_k,
                                b.pools.counts + first, b.pools.top_k};
        launch_select(device, b.tournament, rows, b.last_pools + first, n_rows);
    }
    device.launch(list_positions, o->n_rows, 256, 0, what, (const int32_t *)b.pools.positions);
}
