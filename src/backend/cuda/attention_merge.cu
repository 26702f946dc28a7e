/* Merges each query's splits into its first. */
#include "backend/cuda/attention.cuh"

namespace {

constexpr int STRETCH = 32 * 4; /* columns of a warp */
constexpr int AT_ONCE = 9, MOST_WARPS = CEIL_DIV(MOST_DECODE_SPLITS, AT_ONCE);

/* The grid is (queries, stretches of columns). Each warp has AT_ONCE consecutive splits. */
__global__ void __launch_bounds__(MOST_WARPS * 32) merge(const __grid_constant__ Attention a) {
    const int n_splits = a.splits_of(blockIdx.x / a.n_heads), first = warp_index() * AT_ONCE;
    const int column = blockIdx.y * STRETCH + lane_index() * 4;
    a.split_keys ? await_earlier_kernels() : take_turn();
    if (!a.split_keys && n_splits <= FEW_SPLITS)
        return;
    Mix *of_thread = (Mix *)shared_memory();
    Mix mix = merge_splits<AT_ONCE>(a, blockIdx.x, min(column, a.rank - 4), first,
                                    min(first + AT_ONCE, n_splits));
    of_thread[threadIdx.x] = mix;
    __syncthreads();
    if (warp_index() > 0 || column >= a.rank)
        return;
#pragma unroll 4
    for (int warp = 1; warp * AT_ONCE < n_splits; warp++)
        mix.add(of_thread[warp * 32 + lane_index()]);
    *(uint2 *)(a.mixes + (size_t)blockIdx.x * a.n_splits * a.rank + column) =
        halves_from(mix.sum * (1 / mix.mass));
}

} // namespace

void launch_merge(Device &device, const Attention &a) {
    const int n_threads = CEIL_DIV(a.n_splits, AT_ONCE) * 32;
    device.launch(merge, dim3(a.n_rows * a.n_heads, CEIL_DIV(a.rank, STRETCH)), n_threads,
                  n_threads * sizeof(Mix), a);
}
