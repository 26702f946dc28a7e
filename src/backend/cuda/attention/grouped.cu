/* `grouped`, as flash attention on every card: store the keys and values and rotate the queries;
 * attend, split over the keys; merge the splits.
 *
 * A group's queries, numbered row * group_heads + head, all read the same keys. A block takes a
 * tile of them through one split of those keys, 32 at a time, and each warp keeps its own queries
 * and their sums in registers. In decode a tile is one row's, so most warps only help to load. */
#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/attention/scores.cuh"

namespace {

constexpr int MOST_HEAD_DIMS = 2 * SLAB_COLUMNS;
constexpr int KEYS = 32, WARPS = 4, STAGES = 3;
constexpr int SHORTEST_SPLIT = 64, MOST_ROW_SPLITS = 96;          /* These hold in decode. */
constexpr int SHORTEST_CHUNK_SPLIT = 512, MOST_CHUNK_SPLITS = 32; /* These hold in prefill. */

struct Grouped : grouped_op {
    int n_rows, group_heads;
    Half *rotated; /* [n_rows, n_heads, head_dims], scaled so that scores are base-2 logarithms */

    int n_splits;   /* The most that any row has. */
    int split_keys; /* It is 0 in decode, where the splits depend only on a row's position. */
    size_t n_partials;
    float *mixes;      /* [n_rows, n_heads, n_splits, head_dims]: each split's mean value */
    float *log_masses; /* [n_rows, n_heads, n_splits]: base-2 logarithm of its total weight */

    Grouped(Scratch &scratch, const op &o)
        : grouped_op(o.grouped), n_rows(o.n_rows), group_heads(n_heads / n_groups), split_keys(0) {
        const size_t n_queries = (size_t)n_rows * n_heads;
        n_splits = MIN(CEIL_DIV(places.max_length, SHORTEST_SPLIT), MOST_ROW_SPLITS);
        /* Many queries fill the card without splits, so the room for them is bounded. */
        n_partials = o.pass == PASS_DECODE ? n_queries * n_splits
                                           : MIN(n_queries * MOST_CHUNK_SPLITS, (size_t)1 << 15);
        rotated = scratch.take<Half>(n_queries * head_dims);
        mixes = scratch.take<float>(n_partials * head_dims);
        log_masses = scratch.take<float>(n_partials);
    }

    HOST_DEVICE int n_stored_heads() const {
        return keys.in ? 2 * n_groups : 0;
    }
    HOST_DEVICE bool is_decode() const {
        return split_keys == 0;
    }
    HOST_DEVICE bool needs_merge() const {
        return is_decode() || n_splits > 1;
    }
    DEVICE int keys_per_split(int n_keys) const {
        return is_decode() ? max(SHORTEST_SPLIT, ROUND_UP(CEIL_DIV(n_keys, MOST_ROW_SPLITS), KEYS))
                           : split_keys;
    }
    HOST_DEVICE int n_tiles(int tile_queries) const {
        return is_decode() ? n_rows * CEIL_DIV(group_heads, tile_queries)
                           : CEIL_DIV(n_rows * group_heads, tile_queries);
    }
};

/* A warp normalises and rotates one head, and hands each dimension to `put`, a lane at a time. */
template <class Put>
DEVICE void prepare_head(const Grouped &g, const head_inputs &from, int n_heads, int head,
                         const float *rotations, Put put) {
    const int n = g.head_dims, n_pairs = rotations ? g.rope.n_dims / 2 : 0;
    const float *in = from.in + ((size_t)blockIdx.x * n_heads + head) * n;
    const auto biased = [&](int i) { return in[i] + (from.bias ? from.bias[head * n + i] : 0); };
    const auto weighted = [&](int i) {
        return biased(i) * (from.norm.weight ? from.norm.weight[i] : 1);
    };
    float values[MOST_HEAD_DIMS / 32], squares = 0;
#pragma unroll
    for (int part = 0; part < MOST_HEAD_DIMS / 32; part++) {
        const int i = part * 32 + lane_index();
        squares += i < n ? biased(i) * biased(i) : 0;
        values[part] = i < n ? weighted(i) : 0;
        if (i >= 2 * n_pairs)
            continue;
        const bool is_second = g.rope_halves ? i >= n_pairs : i % 2;
        const int pair = g.rope_halves ? i - is_second * n_pairs : i / 2;
        const int apart = g.rope_halves ? n_pairs : 1;
        const float partner = weighted(is_second ? i - apart : i + apart);
        values[part] = values[part] * rotations[2 * pair] +
                       (is_second ? partner : -partner) * rotations[2 * pair + 1];
    }
    const float factor = norm_factor(from.norm, warp_sum(squares), n);
#pragma unroll
    for (int part = 0; part < MOST_HEAD_DIMS / 32; part++)
        if (part * 32 + lane_index() < n)
            put(part * 32 + lane_index(), values[part] * factor);
}

/* The grid is (rows, blocks that share a row's heads). */
__global__ void __launch_bounds__(MOST_HEAD_DIMS)
    prepare(const __grid_constant__ Grouped g, int n_all_heads) {
    __shared__ float rotations[MOST_HEAD_DIMS]; /* Each pair's cosine and sine. */
    if (g.is_decode())
        let_next_kernel_start();
    const int row = blockIdx.x, position = g.places.positions[row];
    uint8_t *stored = cache_row(g.cache, g.places.pages + g.places.tables[row], position);
    rotations[threadIdx.x] = warp_rope(g.rope, position, threadIdx.x, threadIdx.x % 2 == 0);
    __syncthreads();
    await_earlier_kernels();
    for (int at = blockIdx.y * warp_count() + warp_index(); at < n_all_heads;
         at += gridDim.y * warp_count()) {
        const int head = at - g.n_stored_heads();
        if (head >= 0)
            prepare_head(g, g.queries, g.n_heads, head, rotations, [&](int i, float value) {
                if (g.cache.rotated)
                    value = warp_hadamard(value);
                g.rotated[((size_t)row * g.n_heads + head) * g.head_dims + i] =
                    half_from(value * g.scale * (float)M_LOG2E);
            });
        else
            prepare_head(g, at % 2 ? g.values : g.keys, g.n_groups, at / 2,
                         at % 2 ? nullptr : rotations, [&](int i, float value) {
                             warp_cache_store(g.cache, stored, at * g.head_dims + i, value);
                         });
    }
}

/* One block's queries and keys. The grid is (tiles by groups, splits). */
struct Tile {
    const Grouped &g;
    int group, first_query, end_query, first_key, end_key;
    const int32_t *pages;

    DEVICE Tile(const Grouped &grouped, int tile_queries) : g(grouped) {
        /* The tiles with the most keys go first. */
        const int tile = (gridDim.x - 1 - blockIdx.x) / g.n_groups;
        const int per_row = CEIL_DIV(g.group_heads, tile_queries);
        const int end_row = g.is_decode() ? tile / per_row + 1 : g.n_rows;
        group = blockIdx.x % g.n_groups;
        first_query = g.is_decode() ? (end_row - 1) * g.group_heads + tile % per_row * tile_queries
                                    : tile * tile_queries;
        end_query = min(first_query + tile_queries, end_row * g.group_heads);
        const int last_row = (end_query - 1) / g.group_heads;
        const int n_keys = g.places.positions[last_row] + 1;
        first_key = blockIdx.y * g.keys_per_split(n_keys);
        end_key = min(first_key + g.keys_per_split(n_keys), n_keys);
        pages = g.places.pages + g.places.tables[last_row];
    }

    /* Among all heads of all rows. */
    DEVICE size_t index_of(int query) const {
        return ((size_t)(query / g.group_heads) * g.n_groups + group) * g.group_heads +
               query % g.group_heads;
    }
    /* One past the last key that a query may see. */
    DEVICE int limit(int query) const {
        return min(end_key, g.places.positions[min(query, end_query - 1) / g.group_heads] + 1);
    }
    /* The cache row where an iteration starts; all its keys are in one page. NULL past the end. */
    DEVICE const uint8_t *locate(int key) const {
        return key < end_key ? cache_row(g.cache, pages, key) : nullptr;
    }

    /* Starts bringing an iteration's keys into the first SLABS slabs of a stage, and its values
     * into the others: as F16, and padded with zeros. Eight threads share a cache row. */
    template <int SLABS, class Block>
    DEVICE void load(Block *type, SharedTile<KEYS> stage, const uint8_t *rows, int n_keys) const {
        const int index = threadIdx.x % 8;
#pragma unroll 1
        for (int key = threadIdx.x / 8; key < KEYS; key += WARPS * 4) {
            const uint8_t *row = rows + min(key, n_keys - 1) * (int)g.cache.row_bytes;
#pragma unroll
            for (int slab = 0; slab < 2 * SLABS; slab++) {
                const int dim = slab % SLABS * SLAB_COLUMNS + index * 8;
                const int column =
                    (2 * group + slab / SLABS) * g.head_dims + min(dim, g.head_dims - 8);
                const bool exists = key < n_keys && dim < g.head_dims;
                uint8_t *to = stage.piece(slab, key, index);
                if constexpr (std::is_same_v<Block, Half>)
                    copy_async(to, row + column * sizeof(Half), exists);
                else
                    *(uint4 *)to = exists ? cache_load_8(type, row, column) : uint4{};
            }
        }
    }
};

/* Sixteen queries of a warp, and what they have gathered. A lane has parts of two of them. */
template <int SLABS>
struct QueryStrip {
    static constexpr int STEPS = SLABS * SLAB_COLUMNS / 16;
    uint4 queries[STEPS];
    float mix[STEPS][8] = {};
    float highest[2] = {NO_SCORE_YET, NO_SCORE_YET}, mass[2] = {};
    int limits[2];

    DEVICE void read(const Tile &tile, int first) {
        const int query = first + lane_index() / 4, n = tile.g.head_dims;
        const auto pair = [&](int which, int column) {
            const Half *from = tile.g.rotated + tile.index_of(which) * n + column;
            return which < tile.end_query && column < n ? *(const Halves *)from : 0;
        };
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int column = step * 16 + lane_index() % 4 * 2;
            queries[step] = {pair(query, column), pair(query + 8, column), pair(query, column + 8),
                             pair(query + 8, column + 8)};
        }
        limits[0] = tile.limit(query), limits[1] = tile.limit(query + 8);
    }

    /* Turns scores into weights, relative to the highest so far, as the sums are kept. */
    DEVICE void weigh(float (&scores)[16], int first_key) {
        mask_scores(scores, first_key, limits);
        const float top[2] = {highest_score(scores, 0, highest[0]),
                              highest_score(scores, 1, highest[1])};
        if (__ballot_sync(ALL_LANES, top[0] > highest[0] || top[1] > highest[1])) {
#pragma unroll
            for (int which = 0; which < 2; which++) {
                const float shrink = fast_exp2(highest[which] - top[which]);
                highest[which] = top[which];
                mass[which] *= shrink;
#pragma unroll
                for (int i = 0; i < 4 * STEPS; i++)
                    mix[i / 4][i / 2 % 2 * 4 + 2 * which + i % 2] *= shrink;
            }
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            mass[i / 2 % 2] += scores[i] = fast_exp2(scores[i] - highest[i / 2 % 2]);
    }

    DEVICE void write(const Tile &tile, int first) const {
        const Grouped &g = tile.g;
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const int query = first + lane_index() / 4 + 8 * which;
            const float total = warp_sum<4>(mass[which]), share = reciprocal_of_mass(total);
            if (query >= tile.end_query)
                continue;
            const size_t partial = tile.index_of(query) * g.n_splits + blockIdx.y;
            float *to = (g.needs_merge() ? g.mixes : g.out) + partial * g.head_dims;
            if (g.needs_merge() && lane_index() % 4 == 0)
                g.log_masses[partial] = highest[which] + log2f(total);
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++) {
                const int column = i * 8 + lane_index() % 4 * 2;
                const float *pair = mix[i / 2] + i % 2 * 4 + 2 * which;
                if (column < g.head_dims)
                    *(float2 *)(to + column) = {pair[0] * share, pair[1] * share};
            }
        }
    }
};

/* Each piece of the stage is read once for all of a warp's strips. */
template <int SLABS, int STRIPS>
DEVICE void take_keys(QueryStrip<SLABS> (&strips)[STRIPS], SharedTile<KEYS> stage, int first_key) {
    float scores[STRIPS][16] = {};
#pragma unroll
    for (int step = 0; step < 4 * SLABS; step++)
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
            const uint4 b = stage.square(step / 4, key, step % 4);
#pragma unroll
            for (int s = 0; s < STRIPS; s++) {
                mma(scores[s] + key / 2, strips[s].queries[step], b.x, b.y);
                mma(scores[s] + key / 2 + 4, strips[s].queries[step], b.z, b.w);
            }
        }
    uint4 weights[STRIPS][KEYS / 16];
#pragma unroll
    for (int s = 0; s < STRIPS; s++) {
        strips[s].weigh(scores[s], first_key);
        weights[s][0] = operand_from(scores[s]), weights[s][1] = operand_from(scores[s] + 8);
    }
#pragma unroll
    for (int key = 0; key < KEYS; key += 16)
#pragma unroll
        for (int step = 0; step < 4 * SLABS; step++) {
            const uint4 b = stage.square<true>(SLABS + step / 4, key, step % 4);
#pragma unroll
            for (int s = 0; s < STRIPS; s++) {
                mma(strips[s].mix[step], weights[s][key / 16], b.x, b.z);
                mma(strips[s].mix[step] + 4, weights[s][key / 16], b.y, b.w);
            }
        }
}

template <int SLABS>
constexpr int STAGE_BYTES = 2 * SLABS *SharedTile<KEYS>::SLAB_BYTES;

template <int SLABS, int STRIPS, bool IS_F16>
__global__ void __launch_bounds__(WARPS * 32, STRIPS == 1 ? 3 : 2)
    attend(const __grid_constant__ Grouped g) {
    if (g.is_decode())
        let_next_kernel_start();
    const Tile tile(g, WARPS * STRIPS * 16);
    const uint8_t *next_rows = tile.locate(tile.first_key);
    await_earlier_kernels();
    if (g.is_decode() && !next_rows)
        return;
    const auto stage = [](int iteration) {
        return SharedTile<KEYS>{shared_memory() + iteration % STAGES * STAGE_BYTES<SLABS>};
    };
    const auto start_loading = [&](int iteration) {
        const int key = tile.first_key + iteration * KEYS;
        const auto load = [&](auto *type) {
            tile.load<SLABS>(type, stage(iteration), next_rows, tile.end_key - key);
        };
        if (next_rows)
            IS_F16 ? load((Half *)nullptr) : with_cache_type(g.cache.type, load);
        copies_commit();
        next_rows = tile.locate(key + KEYS);
    };

    /* The warps that have queries change with the split, so as to use all the tensor cores. */
    const int first = tile.first_query + (warp_index() + blockIdx.y) % WARPS * STRIPS * 16;
    const int warp_end = first < tile.end_query ? tile.limit(first + STRIPS * 16 - 1) : 0;
    QueryStrip<SLABS> strips[STRIPS];
#pragma unroll
    for (int s = 0; s < STRIPS; s++)
        strips[s].read(tile, first + s * 16);
#pragma unroll 1
    for (int iteration = 1 - STAGES; tile.first_key + iteration * KEYS < tile.end_key;
         iteration++) {
        const int key = tile.first_key + iteration * KEYS;
        copies_wait<STAGES - 2>();
        __syncthreads();
        start_loading(iteration + STAGES - 1);
        if (iteration >= 0 && key < warp_end)
            take_keys(strips, stage(iteration), key);
    }
#pragma unroll
    for (int s = 0; s < STRIPS; s++)
        strips[s].write(tile, first + s * 16);
}

constexpr int MERGE_WARPS = 8;

/* A block to a query. Its warps share the splits, and each lane has four dimensions. */
__global__ void __launch_bounds__(MERGE_WARPS * 32) merge(const __grid_constant__ Grouped g) {
    __shared__ float4 of_warp[MERGE_WARPS][32];
    if (g.is_decode())
        let_next_kernel_start();
    const int n_keys = g.places.positions[blockIdx.x / g.n_heads] + 1;
    const int n_splits = CEIL_DIV(n_keys, g.keys_per_split(n_keys));
    const int column = min(lane_index() * 4, g.head_dims - 4);
    const size_t first = (size_t)blockIdx.x * g.n_splits;
    await_earlier_kernels();

    static_assert(MAX(MOST_ROW_SPLITS, MOST_CHUNK_SPLITS) <= MERGE_WARPS * 32);
    const float own = (int)threadIdx.x < n_splits ? g.log_masses[first + threadIdx.x] : -INFINITY;
    const float highest = block_reduce(own, Larger());
    float4 sum = {};
#pragma unroll 4
    for (int split = warp_index(); split < n_splits; split += MERGE_WARPS)
        sum = sum + load_4(g.mixes + (first + split) * g.head_dims + column) *
                        fast_exp2(g.log_masses[first + split] - highest);
    of_warp[warp_index()][lane_index()] = sum;
    const float mass = block_reduce(fast_exp2(own - highest), Add());
    if ((int)threadIdx.x * 4 >= g.head_dims)
        return;
    for (int warp = 1; warp < MERGE_WARPS; warp++)
        sum = sum + of_warp[warp][lane_index()];
    *(float4 *)(g.out + (size_t)blockIdx.x * g.head_dims + column) = sum * (1 / mass);
}

/* Over a rotated cache the queries were rotated too, so the results must be rotated back. A block
 * takes one head, whose width is then a multiple of 32. */
__global__ void __launch_bounds__(MOST_HEAD_DIMS) rotate_back(const __grid_constant__ Grouped g) {
    if (g.is_decode())
        let_next_kernel_start();
    await_earlier_kernels();
    float &value = g.out[(size_t)blockIdx.x * g.head_dims + threadIdx.x];
    value = warp_hadamard(value);
}

template <int SLABS, int STRIPS>
void launch_attend(Device &device, const Grouped &g) {
    device.launch(g.cache.type == TYPE_F16 ? attend<SLABS, STRIPS, true>
                                           : attend<SLABS, STRIPS, false>,
                  dim3(g.n_tiles(WARPS * STRIPS * 16) * g.n_groups, g.n_splits), WARPS * 32,
                  STAGES * STAGE_BYTES<SLABS>, g);
}

constexpr int PREFILL_STRIPS = 2;

/* A chunk too short to fill the card has its keys split. */
void split_chunk(Grouped &g, const Device &device) {
    const int n_keys = g.split_keys = g.places.max_length;
    const int n_blocks = g.n_tiles(WARPS * PREFILL_STRIPS * 16) * g.n_groups;
    const int room = (int)(g.n_partials / ((size_t)g.n_rows * g.n_heads));
    const int wanted = MIN(2 * device.n_multiprocessors / n_blocks, n_keys / SHORTEST_CHUNK_SPLIT);
    g.n_splits = MAX(MIN(wanted, room), 1);
    g.split_keys = ROUND_UP(CEIL_DIV(n_keys, g.n_splits), KEYS);
}

} // namespace

const char *grouped_unsupported(const backend *, const op *o) {
    const int n = o->grouped.head_dims;
    return n > MOST_HEAD_DIMS || n % 8 ? "heads must be multiples of 8, up to 128" : nullptr;
}

size_t grouped_bytes(const backend *base, const op *o) {
    return bytes_of<Grouped>(base, o);
}

void run_grouped(backend *base, const op *o) {
    Device &device = device_of(base);
    Scratch scratch(device);
    Grouped g(scratch, *o);
    if (o->pass == PASS_PREFILL)
        split_chunk(g, device);
    /* A warp has one head in decode, and in prefill enough of them to repay the sines. */
    const int n_all_heads = g.n_stored_heads() + (g.queries.in ? g.n_heads : 0);
    const int block_heads = MOST_HEAD_DIMS / 32 * (g.is_decode() ? 1 : 5);
    device.launch(prepare, dim3(g.n_rows, CEIL_DIV(n_all_heads, block_heads)), MOST_HEAD_DIMS, 0, g,
                  n_all_heads);
    if (!g.queries.in)
        return;
    const bool is_narrow = g.head_dims <= SLAB_COLUMNS;
    if (g.is_decode())
        (is_narrow ? launch_attend<1, 1> : launch_attend<2, 1>)(device, g);
    else
        (is_narrow ? launch_attend<1, PREFILL_STRIPS> : launch_attend<2, PREFILL_STRIPS>)(device,
                                                                                          g);
    if (g.needs_merge())
        device.launch(merge, g.n_rows * g.n_heads, MERGE_WARPS * 32, 0, g);
    if (g.cache.rotated)
        device.launch(rotate_back, g.n_rows * g.n_heads, g.head_dims, 0, g);
}
