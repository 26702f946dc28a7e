/* Merges each query's splits into its first. */
#include "backend/cuda/attention.cuh"

namespace {

/* The grid is (queries, stretches of columns). A thread has 8 columns, and TEAMS neighbouring
 * lanes take their splits in turn. */
template <int TEAMS>
__global__ void merge(const __grid_constant__ Attention a) {
    const int n_splits = a.splits_of(blockIdx.x / a.n_heads), team = threadIdx.x % TEAMS;
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) / TEAMS * 8;
    a.split_keys ? await_earlier_kernels() : take_turn();
    if (!a.split_keys && n_splits <= FEW_SPLITS)
        return;
    const Mix own = merge_splits(a, blockIdx.x, min(column, a.rank - 8), team, n_splits, TEAMS);
    const float weight = fast_exp2(own.reference - warp_reduce<TEAMS>(own.reference, Larger()));
    const float share = weight / warp_sum<TEAMS>(own.mass * weight);
    const auto total = [&](float4 v) {
        return float4{warp_sum<TEAMS>(v.x * share), warp_sum<TEAMS>(v.y * share),
                      warp_sum<TEAMS>(v.z * share), warp_sum<TEAMS>(v.w * share)};
    };
    const uint4 mean = halves_from(total(own.low), total(own.high));
    if (team == 0 && column < a.rank)
        *(uint4 *)(a.mixes + (size_t)blockIdx.x * a.n_splits * a.rank + column) = mean;
}

} // namespace

void launch_merge(Device &device, const Attention &a) {
    const int n_queries = a.n_rows * a.n_heads;
    constexpr int TEAMS = 16, THREADS = 256;
    if (a.split_keys)
        device.launch(merge<1>, n_queries, MOST_RANK / 8, 0, a);
    else
        device.launch(merge<TEAMS>, dim3(n_queries, CEIL_DIV(a.rank / 8 * TEAMS, THREADS)), THREADS,
                      0, a);
}
