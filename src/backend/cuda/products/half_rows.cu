#include "backend/cuda/products/half_rows.cuh"

namespace {

constexpr int WARPS = 8;

struct Roundings {
    Rounding parts[2];
    int n_first_tiles;
};

DEVICE float round_tile(const Rounding &r, size_t row, int tile) {
    return r.out.round_tile(row, tile, [&](int column) {
        return __ldcg((const float4 *)(r.in + row * r.in_stride + column));
    });
}

/* A warp rounds one tile of one row. */
__global__ void __launch_bounds__(WARPS * 32) round_tiles(const __grid_constant__ Roundings all) {
    int index = blockIdx.x * WARPS + warp_index();
    const bool is_second = index >= all.n_first_tiles;
    const Rounding &r = all.parts[is_second];
    index -= is_second ? all.n_first_tiles : 0;
    const int n_tiles = max(CEIL_DIV(r.out.stride, TILE_COLUMNS), 1), row = index / n_tiles;
    take_turn();
    if (row < r.n_rows && (!r.planes || __ldcg(r.planes + row) != NO_EXPERT))
        round_tile(r, row, index % n_tiles);
}

/* A block rounds one row, and adds up its tiles' squares in order. */
__global__ void __launch_bounds__(WARPS * 32)
    round_normed_rows(const __grid_constant__ Rounding r) {
    float *squares = (float *)shared_memory(), total = 0;
    const int n_tiles = CEIL_DIV(r.out.stride, TILE_COLUMNS);
    take_turn();
    for (int tile = warp_index(); tile < n_tiles; tile += WARPS)
        squares[tile] = round_tile(r, blockIdx.x, tile);
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    for (int tile = 0; tile < n_tiles; tile++)
        total += squares[tile];
    r.out.factors[blockIdx.x] = norm_factor(r.out.norm, total, r.out.stride);
}

int count_tiles(const Rounding &r) {
    return r.n_rows * CEIL_DIV(r.out.stride, TILE_COLUMNS);
}

} // namespace

void launch_rounding(Device &device, const Rounding &first, const Rounding &second) {
    if (first.out.factors)
        return device.launch(round_normed_rows, first.n_rows, WARPS * 32,
                             CEIL_DIV(first.out.stride, TILE_COLUMNS) * sizeof(float), first);
    device.launch(round_tiles, CEIL_DIV(count_tiles(first) + count_tiles(second), WARPS),
                  WARPS * 32, 0, Roundings{{first, second}, count_tiles(first)});
}
