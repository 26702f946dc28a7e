/* `attend` in decode: absorb the queries and store the latent; attend, split over the keys; apply
 * value_up. That last kernel merges a few splits as it reads them, and many get a launch between.
 */
#include "backend/cuda/attention.cuh"
#include "backend/cuda/strip.cuh"

namespace {

constexpr int ROW_QUADS = MOST_RANK / 4;

/* The grid is (groups of rows, blocks of strips, heads). Planes past the heads prepare rows. */
__global__ void __launch_bounds__(MOST_STRIP_THREADS)
    absorb(const __grid_constant__ attend_op o, const __grid_constant__ Attention a,
           const __grid_constant__ Weights key_up, const __grid_constant__ StripLayout layout,
           int n_heads) {
    const int first_row = blockIdx.x * layout.group_rows, head = blockIdx.z;
    const int n_rows = min(layout.group_rows, a.n_rows - first_row);
    if (head >= n_heads) {
        const int job = (head - n_heads) * gridDim.y + blockIdx.y;
        if (job / 2 >= n_rows)
            return take_turn();
        return job % 2 ? rotate_queries(o, a, first_row + job / 2, take_turn)
                       : store_latent(o, a, first_row + job / 2, take_turn);
    }
    StripBlock<> block(layout, &key_up, blockIdx.y);
    block.fetch_weights(head);
    take_turn();
    const auto query = [&](int row) { return (first_row + row) * n_heads + head; };
    block.stage(n_rows, {}, [&](int row, int column) {
        return load_inputs(o.queries + query(row) * (key_up.n_in + o.rope.n_dims) + column);
    });
    block.multiply(n_rows, {}, [&](int row, int output, const float *value) {
        a.queries[query(row) * a.cache.width + output] =
            half_from(*value * o.scale * (float)M_LOG2E);
    });
}

__global__ void __launch_bounds__(MOST_STRIP_THREADS)
    expand(const __grid_constant__ Attention a, const __grid_constant__ Weights value_up,
           const __grid_constant__ StripLayout layout, float *out) {
    let_next_kernel_start(); /* it can decode its weights while attention runs */
    const int first_row = blockIdx.x * layout.group_rows;
    const int n_rows = min(layout.group_rows, a.n_rows - first_row);
    StripBlock<> block(layout, &value_up, blockIdx.y);
    block.fetch_weights(blockIdx.z);
    const auto query = [&](int row) { return (first_row + row) * a.n_heads + blockIdx.z; };
    /* A selection is ready too: the kernel before let this start only after its own wait. */
    const int n_splits = a.splits_of(first_row + min(lane_index(), n_rows - 1));
    await_earlier_kernels();

    float4 *merged = (float4 *)(shared_memory() + layout.extra_at);
#pragma unroll 1
    for (int at = threadIdx.x; at < n_rows * ROW_QUADS; at += blockDim.x) {
        const int row = at / ROW_QUADS, n = __shfl_sync(ALL_LANES, n_splits, row);
        const Mix mix = merge_splits<FEW_SPLITS>(a, query(row), min(at % ROW_QUADS * 4, a.rank - 4),
                                                 0, n > FEW_SPLITS ? 1 : n);
        merged[at] = mix.sum * __fdividef(1, mix.mass);
    }
    __syncthreads();
    block.stage(n_rows, {},
                [&](int row, int column) { return merged[row * ROW_QUADS + column / 4]; });
    block.multiply(n_rows, {}, [&](int row, int output, const float *value) {
        out[query(row) * value_up.n_out + output] = *value;
    });
}

/* The most splits of any row. */
int most_splits(const attend_op &o) {
    const int n_keys =
        o.selected.positions ? MIN(o.selected.top_k, o.places.max_length) : o.places.max_length;
    const int n_short = MIN(CEIL_DIV(n_keys, FEWEST_DECODE_SPLIT_KEYS), FEW_SPLITS);
    return MAX(n_short, MIN(CEIL_DIV(n_keys, 2 * FEWEST_DECODE_SPLIT_KEYS), MOST_DECODE_SPLITS));
}

struct Plan : Attention {
    Plan(Scratch &scratch, const op &o)
        : Attention(scratch, o,
                    (size_t)o.n_rows * o.attend.key_up.n_planes * most_splits(o.attend)) {
        n_splits = most_splits(o.attend);
    }
};

void launch_absorb(Device &device, const attend_op &what, const Attention &a) {
    const int n_heads = what.queries ? a.n_heads : 0;
    const Weights key_up(what.key_up);
    StripWork work = {MAX(key_up.n_strips, 1), MAX(key_up.n_tiles, 1), a.n_rows, n_heads + 1};
    work.warp_multiple = MOST_RANK / 32; /* store_latent has a thread for each column */
    const StripLayout layout(device, work);
    const int n_blocks = n_heads ? layout.n_blocks(key_up.n_strips) : 1;
    device.launch(absorb,
                  dim3(layout.n_groups(a.n_rows), n_blocks,
                       n_heads + CEIL_DIV(2 * layout.group_rows, n_blocks)),
                  layout.n_threads, layout.shared_bytes, what, a, key_up, layout, n_heads);
}

} // namespace

size_t attend_decode_bytes(const backend *base, const op *o) {
    return bytes_of<Plan>(base, o);
}

void run_attend_decode(backend *base, const op *o) {
    Device &device = device_of(base);
    const attend_op &what = o->attend;
    Scratch scratch(device);
    const Attention a = Plan(scratch, *o);
    launch_absorb(device, what, a);
    if (!what.queries)
        return;
    launch_attention_mma(device, a);
    if (a.n_splits > FEW_SPLITS)
        launch_merge(device, a);
    const Weights value_up(what.value_up);
    StripWork work = {value_up.n_strips, value_up.n_tiles, a.n_rows, a.n_heads};
    work.warp_multiple = 4;
    work.extra_row_bytes = ROW_QUADS * sizeof(float4);
    const StripLayout layout(device, work);
    device.launch(expand,
                  dim3(layout.n_groups(a.n_rows), layout.n_blocks(value_up.n_strips), a.n_heads),
                  layout.n_threads, layout.shared_bytes, a, value_up, layout, what.out);
}
