/* `attend` in decode: absorb the queries and store the latent; attend, split over the keys; apply
 * value_up. That last kernel merges a few splits as it reads them, and many get a launch between.
 */
#include "backend/cuda/attention/merge.cuh"
#include "backend/cuda/products/prefetch.cuh"
#include "backend/cuda/products/product.cuh"
#include "backend/cuda/products/strip.cuh"

namespace {

constexpr int MOST_STRIP_QUERIES = 640; /* Beyond that, an H100 gains from two more launches. */
/* Merging while it holds a tile takes more registers than a block of the usual size leaves. */
constexpr int MOST_EXPANDING_WARPS = 16;

/* The grid is (groups of rows, blocks of strips, heads). Blocks past the last head store the rows'
 * latents and rotate their queries. */
template <class Supply>
STRIP_KERNEL(Supply)
absorb(const __grid_constant__ attend_op o, const __grid_constant__ DecodeAttention a,
       const __grid_constant__ Weights key_up, const __grid_constant__ StripLayout layout,
       int n_heads) {
    const int first_row = blockIdx.x * layout.group_rows, head = blockIdx.z;
    const int n_rows = min(layout.group_rows, a.n_rows - first_row);
    if (head >= n_heads) {
        const int job = (head - n_heads) * gridDim.y + blockIdx.y;
        if (job / 2 >= n_rows)
            return follow_previous_kernel();
        return job % 2 ? rotate_queries(o, a, first_row + job / 2, a.rank, follow_previous_kernel)
                       : store_latent(o, a, first_row + job / 2, follow_previous_kernel);
    }
    const auto place = [&](int row, int output) {
        return a.query_at(first_row + row, head, output);
    };
    StripBlock<Supply> block(layout, &key_up, layout.n_tiles, blockIdx.y);
    block.fetch_weights(head);
    auto inputs = block.inputs(n_rows, {}, [&](int row) {
        return o.queries + ((first_row + row) * n_heads + head) * (key_up.n_in + o.rope.n_dims);
    });
    block.locate_operands(n_rows);
    const float scale = precomputed(o.scale * (float)M_LOG2E);
    follow_previous_kernel();

    inputs.stage();
    block.multiply_single_tiles(n_rows, place,
                                [&](Half *to, float value) { *to = half_from(value * scale); });
}

/* A warp puts some of a query's merged values in order, each lane four of them. */
template <class Read = PlainRead>
DEVICE void merge_quad(float *merged, const DecodeAttention &a, int query, int quad, int n_splits,
                       Read reader = {}) {
    put_in_order(quad * 4,
                 merge_few(a, query, quad * 4, n_splits > FEW_SPLITS ? 1 : n_splits, reader),
                 [&](int column, float value) { merged[column] = value; });
}

template <class Supply>
STRIP_KERNEL(Supply)
expand(const __grid_constant__ DecodeAttention a, const __grid_constant__ Weights value_up,
       const __grid_constant__ StripLayout layout, float *out,
       const __grid_constant__ Prefetch later_weights) {
    const int first_row = blockIdx.x * layout.group_rows;
    const int n_rows = min(layout.group_rows, a.n_rows - first_row);
    const auto query = [&](int row) { return (first_row + row) * a.n_heads + blockIdx.z; };
    const auto place = [&](int row, int output) {
        return out + query(row) * value_up.n_out + output;
    };
    /* A selection is ready: absorb let the next kernel start only after its own wait. */
    const int n_splits = a.splits_of(first_row + min(lane_index(), n_rows - 1));
    float *merged = (float *)(shared_memory() + layout.extra_at);
    StripBlock<Supply> block(layout, &value_up, layout.n_tiles, blockIdx.y);
    block.fetch_weights(blockIdx.z);
    if (warp_index() == 0)
        later_weights.start((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x);

    /* The wait comes as late as it can: when the addresses of a thread's first loads are known. */
    bool has_waited = false;
    const auto reader = [&](auto use) {
        if (!has_waited)
            follow_previous_kernel();
        has_waited = true;
        PlainRead()(use);
    };
    /* The last warps merge first, so that the others can meanwhile plan what follows. */
    const int first_quad = (warp_count() - 1 - warp_index()) * 32 + lane_index();
#pragma unroll 1
    for (int at = first_quad; at < n_rows * ROW_QUADS; at += blockDim.x) {
        const int row = (unsigned)at / ROW_QUADS, n = __shfl_sync(ALL_LANES, n_splits, row);
        merge_quad(merged + row * MOST_RANK, a, query(row), (unsigned)at % ROW_QUADS, n, reader);
    }
    auto inputs =
        block.template inputs<true>(n_rows, {}, [&](int row) { return merged + row * MOST_RANK; });
    const auto result = block.first_result(n_rows, place);
    __syncthreads();
    inputs.stage();
    block.multiply(n_rows, {}, result, place, [](float *to, const float *value) { *to = *value; });
}

void launch_absorb(Device &device, const attend_op &what, const DecodeAttention &a) {
    const int n_heads = what.queries ? a.n_heads : 0;
    const Weights key_up(what.key_up);
    StripWork work = StripWork(a.n_rows).with(key_up);
    work.n_planes = n_heads + 1, work.most_holding_warps = MOST_HOLDING_WARPS;
    work.least_warps = LATENT_THREADS / 32, work.adds_tiles = false;
    work.queue_warps = a.n_rows > GROUP_ROWS ? 12 : 0;
    const StripLayout layout(device, work);
    const int n_blocks = n_heads ? layout.n_blocks(key_up.n_strips) : 1;
    /* The rows of key_up are seldom long enough for a K-quant. */
    const auto kernel = instance_for<ANY_CODED>(work.types, [&](auto set) {
        return layout.holds() ? absorb<HeldTile<set.value>> : absorb<TileQueue<set.value>>;
    });
    device.launch(kernel,
                  dim3(layout.n_groups(a.n_rows), n_blocks,
                       n_heads + CEIL_DIV(2 * layout.group_rows, n_blocks)),
                  layout.n_threads, layout.shared_bytes, what, a, key_up, layout, n_heads);
}

void launch_expand(Device &device, const attend_op &what, const DecodeAttention &a) {
    const Weights value_up(what.value_up);
    StripWork work = StripWork(a.n_rows).with(value_up);
    work.n_planes = a.n_heads, work.most_holding_warps = MOST_EXPANDING_WARPS;
    work.queue_warps = a.n_rows > GROUP_ROWS ? MOST_STRIP_WARPS : 0;
    work.least_strips = a.n_rows == 1 ? 4 : 1;
    work.extra_row_bytes = MOST_RANK * sizeof(float);
    const StripLayout layout(device, work);
    const dim3 grid(layout.n_groups(a.n_rows), layout.n_blocks(value_up.n_strips), a.n_heads);
    const auto kernel = instance_for<only(TYPE_Q4_K), ANY_CODED>(work.types, [&](auto set) {
        return layout.holds() ? expand<HeldTile<set.value, MOST_EXPANDING_WARPS>>
                              : expand<TileQueue<set.value>>;
    });
    device.launch(kernel, grid, layout.n_threads, layout.shared_bytes, a, value_up, layout,
                  what.out, Prefetch(device, grid.x * grid.y * grid.z));
}

/* ---- Many rows, whose per-head matrices are products of their own ---- */

/* The grid is (rows, jobs). A row's first block stores its latent, the second rotates the ends of
 * its queries, and the others round the rest of them. */
__global__ void __launch_bounds__(LATENT_THREADS)
    prepare(const __grid_constant__ attend_op o, const __grid_constant__ DecodeAttention a,
            HalfRows plain) {
    const int row = blockIdx.x, width = plain.stride, n_tiles = CEIL_DIV(width, TILE_COLUMNS);
    if (blockIdx.y == 0)
        return store_latent(o, a, row, follow_previous_kernel);
    if (blockIdx.y == 1)
        return rotate_queries(o, a, row, a.rank, follow_previous_kernel);
    const int job = (blockIdx.y - 2) * warp_count() + warp_index(), tile = job % n_tiles;
    const size_t query = row * a.n_heads + job / n_tiles;
    follow_previous_kernel();
    if (job < a.n_heads * n_tiles)
        plain.round_tile(query, tile, [&](int column) {
            return load_inputs(o.queries + query * (width + o.rope.n_dims) + column);
        });
}

/* A block merges one query's splits. */
__global__ void __launch_bounds__(ROW_QUADS)
    merge_and_round(const __grid_constant__ DecodeAttention a, HalfRows out) {
    __shared__ float4 merged[ROW_QUADS];
    const int query = blockIdx.x, n_splits = a.splits_of(query / a.n_heads);
    follow_previous_kernel();
    merge_quad((float *)merged, a, query, threadIdx.x, n_splits);
    __syncthreads();
    if (warp_index() * TILE_COLUMNS < out.stride)
        out.round_tile(query, warp_index(), [&](int column) { return merged[column / 4]; });
}

struct Buffers {
    DecodeAttention attention;
    HalfRows queries, mixes;

    Buffers(Scratch &scratch, const op &o)
        : attention(scratch, o),
          queries(scratch, o.n_rows * attention.n_heads, o.attend.key_up.n_in),
          mixes(scratch, o.n_rows * attention.n_heads, attention.rank) {}
};

void absorb_by_product(Device &device, const attend_op &what, const Buffers &b, Cores cores) {
    const DecodeAttention &a = b.attention;
    const int n_tiles = a.n_heads * CEIL_DIV(b.queries.stride, TILE_COLUMNS);
    device.launch(prepare, dim3(a.n_rows, 2 + CEIL_DIV(n_tiles, LATENT_THREADS / 32)),
                  LATENT_THREADS, 0, what, a, b.queries);
    const Output out = {a.queries, ROUND_UP(a.n_heads, 8) * MOST_WIDTH, Write::OPERANDS,
                        8 * MOST_WIDTH, what.scale * (float)M_LOG2E};
    launch_for_heads(device, cores, b.queries, a.n_rows, what.key_up, out);
}

void expand_by_product(Device &device, const attend_op &what, const Buffers &b, Cores cores) {
    const DecodeAttention &a = b.attention;
    const int n_out = what.value_up.n_out;
    device.launch(merge_and_round, a.n_rows * a.n_heads, ROW_QUADS, 0, a, b.mixes);
    launch_for_heads(device, cores, b.mixes, a.n_rows, what.value_up,
                     {what.out, a.n_heads * n_out, Write::FLOATS, n_out});
}

} // namespace

size_t attend_decode_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_attend_decode(Device &device, const op &o, Cores cores) {
    const attend_op &what = o.attend;
    Scratch scratch(device);
    Buffers b(scratch, o);
    b.attention.by_pages = cores == Cores::WGMMA && suits_pages(what);
    const DecodeAttention &a = b.attention;
    if (!what.queries)
        return launch_absorb(device, what, a);
    const bool by_strips = o.n_rows <= GROUP_ROWS || o.n_rows * a.n_heads <= MOST_STRIP_QUERIES;
    const bool absorbs_by_strips = by_strips && what.key_up.n_in <= TILE_COLUMNS;
    absorbs_by_strips ? launch_absorb(device, what, a) : absorb_by_product(device, what, b, cores);
    launch_attention_decode(device, o, a);
    by_strips ? launch_expand(device, what, a) : expand_by_product(device, what, b, cores);
}
