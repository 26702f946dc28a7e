/* Merges each query's splits into its first. */
#include "backend/cuda/attention/attention.cuh"

namespace {

constexpr int STRETCH = 32 * 4; /* columns of a warp */
constexpr int AT_ONCE = 9, MOST_WARPS = CEIL_DIV(MOST_DECODE_SPLITS, AT_ONCE);
static_assert(MOST_WARPS <= 15, "half a warp weighs them, five at a time");

/* The grid is (queries, stretches of columns). Each warp has AT_ONCE consecutive splits. */
__global__ void __launch_bounds__(MOST_WARPS * 32) merge(const __grid_constant__ Attention a) {
    const int n_splits = a.splits_of(blockIdx.x / a.n_heads), first = warp_index() * AT_ONCE;
    const int column = blockIdx.y * STRETCH + lane_index() * 4;
    let_next_kernel_start();
    await_earlier_kernels();
    if (n_splits <= FEW_SPLITS)
        return;
    Mix *of_thread = (Mix *)shared_memory();
    of_thread[threadIdx.x] = merge_splits<AT_ONCE>(a, blockIdx.x, min(column, a.mix_width - 4),
                                                   first, min(first + AT_ONCE, n_splits));
    __syncthreads();
    if (warp_index() > 0)
        return;

    /* Lane i weighs warp i's part. */
    const int n_parts = CEIL_DIV(n_splits, AT_ONCE);
    const Mix &part = of_thread[min(lane_index(), n_parts - 1) * 32];
    const float top = warp_reduce<16>(part.reference, Larger());
    const float weight = lane_index() < n_parts ? fast_exp2(part.reference - top) : 0;
    const float share = __fdividef(weight, warp_sum<16>(weight * part.mass));
    float4 mean = {};
#pragma unroll 5
    for (int i = 0; i < ROUND_UP(n_parts, 5); i++)
        mean = mean + of_thread[min(i, n_parts - 1) * 32 + lane_index()].sum *
                          __shfl_sync(ALL_LANES, share, i);
    if (column < a.mix_width)
        *(uint2 *)(a.mixes + (size_t)blockIdx.x * a.n_splits * a.mix_width + column) =
            halves_from(mean);
}

} // namespace

void launch_merge(Device &device, const Attention &a) {
    const int n_threads = CEIL_DIV(a.n_splits, AT_ONCE) * 32;
    device.launch(merge, dim3(a.n_rows * a.n_heads, CEIL_DIV(a.mix_width, STRETCH)), n_threads,
                  n_threads * sizeof(Mix), a);
}
