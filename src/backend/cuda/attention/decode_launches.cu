/* Decode's flash attention and the merging of its splits, as launches of their own. */
#include "backend/cuda/attention/attend_split.cuh"
#include "backend/cuda/attention/merge.cuh"

using namespace split_attention;

namespace {

/* The grid is (tiles of heads, rows, splits). Every row has a first split, whose block waits. */
template <bool COPIED>
__global__ void __launch_bounds__(WARPS * 32, COPIED ? 2 : 1)
    attend(const __grid_constant__ DecodeAttention a, KeyStages stages) {
    let_next_kernel_start();
    attend_split<Role::BOTH, COPIED>(a, blockIdx.y, blockIdx.x * HEADS, blockIdx.z, stages.count,
                                     stages.copies, await_earlier_kernels);
}

/* Merges into each query's first split. The grid is (queries, stretches of columns). */
__global__ void __launch_bounds__(MOST_MERGE_PARTS * 32)
    merge(const __grid_constant__ DecodeAttention a) {
    let_next_kernel_start();
    const int n_splits = a.splits_of(blockIdx.x / a.n_heads),
              column = blockIdx.y * MERGE_COLUMNS + lane_index() * 4;
    await_earlier_kernels();
    if (n_splits <= FEW_SPLITS)
        return;
#pragma unroll 1
    for (int part = warp_index(); part * PART_SPLITS < n_splits; part += warp_count())
        merge_part(a, blockIdx.x, column, n_splits, part);
    const uint2 mean = join_parts(n_splits);
    if (warp_index() == 0)
        *(uint2 *)(a.mixes + (size_t)blockIdx.x * a.n_splits * MOST_RANK + column) = mean;
}

void launch_splits(Device &device, const DecodeAttention &a) {
    const dim3 grid(CEIL_DIV(a.n_heads, HEADS), a.n_rows, a.n_splits);
    const bool in_waves = (int)(grid.x * grid.y * grid.z) > device.n_multiprocessors;
    const KeyStages stages(a, device.shared_limit, in_waves ? 2 : MOST_STAGES, device.overlaps);
    device.launch(a.cache.type == TYPE_F16 ? attend<true> : attend<false>, grid, WARPS * 32,
                  stages.shared_bytes(), a, stages);
}

} // namespace

void launch_attention_decode(Device &device, const op &o, const DecodeAttention &a) {
    if (a.by_pages && a.places.max_length > MOST_SHORT_KEYS)
        launch_decode_wgmma(device, o, a);
    else
        launch_splits(device, a);
    if (a.n_splits <= FEW_SPLITS)
        return;
    /* Many queries are better served by small blocks, of which more run at once. */
    const dim3 grid(a.n_rows * a.n_heads, MIX_STRETCHES);
    const int n_parts = CEIL_DIV(a.n_splits, PART_SPLITS);
    const bool in_waves = (int)(grid.x * grid.y) * n_parts > 64 * device.n_multiprocessors;
    device.launch(merge, grid, (in_waves ? MIN(n_parts, 4) : n_parts) * 32,
                  n_parts * 32 * sizeof(Mix), a);
}
