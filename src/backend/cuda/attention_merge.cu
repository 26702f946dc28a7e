/* Merges each query's splits into its first. */
#include "backend/cuda/attention.cuh"

namespace {

constexpr int COLUMN_THREADS = MOST_RANK / 8, MOST_TEAMS = 8;

/* A block to each query. Teams of two warps take the splits in turn. */
__global__ void __launch_bounds__(COLUMN_THREADS *MOST_TEAMS)
    merge(const __grid_constant__ Attention a) {
    const int n_splits = a.splits_of(blockIdx.x / a.n_heads);
    const int team = threadIdx.x / COLUMN_THREADS, n_teams = blockDim.x / COLUMN_THREADS;
    const int column = threadIdx.x % COLUMN_THREADS * 8;
    a.split_keys ? await_earlier_kernels() : take_turn();
    if (!a.split_keys && n_splits <= FEW_SPLITS)
        return;
    Mix *of_thread = (Mix *)shared_memory();
    Mix mix = merge_splits(a, blockIdx.x, min(column, a.rank - 8), team, n_splits, n_teams);
    of_thread[threadIdx.x] = mix;
    __syncthreads();
    if (team > 0 || column >= a.rank)
        return;
    for (int other = 1; other < n_teams; other++)
        mix.add(of_thread[other * COLUMN_THREADS + threadIdx.x]);
    const size_t first = (size_t)blockIdx.x * a.n_splits;
    const float share = 1 / mix.mass;
    *(uint4 *)(a.mixes + first * a.rank + column) = halves_from(mix.low * share, mix.high * share);
}

} // namespace

void launch_merge(Device &device, const Attention &a) {
    const int n_threads = COLUMN_THREADS * (a.split_keys ? 1 : MOST_TEAMS);
    device.launch(merge, a.n_rows * a.n_heads, n_threads, n_threads * sizeof(Mix), a);
}
