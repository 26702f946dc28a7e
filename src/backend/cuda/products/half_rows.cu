#include "backend/cuda/products/half_rows.cuh"

namespace {

constexpr int WARPS = 8;

/* A warp rounds one tile of one row. */
__global__ void __launch_bounds__(WARPS * 32) round_tiles(const __grid_constant__ Rounding r) {
    const int index = blockIdx.x * WARPS + warp_index();
    const int n_tiles = CEIL_DIV(r.out.stride, TILE_COLUMNS), row = index / n_tiles;
    follow_previous_kernel();
    if (row < r.n_rows)
        r.out.round_tile(row, index % n_tiles, [&](int column) {
            return __ldcg((const float4 *)(r.in + (size_t)row * r.in_stride + column));
        });
}

__global__ void __launch_bounds__(WARPS * 32)
    round_normed_rows(const __grid_constant__ Rounding r) {
    follow_previous_kernel();
    r.out.round_row(blockIdx.x, r.in + (size_t)blockIdx.x * r.in_stride);
}

struct Joinings {
    Joining parts[2];
    int n_first_blocks;
};

/* A thread has one piece. Rows that no product wrote hold anything, and are never read. */
__global__ void __launch_bounds__(WARPS * 32) join_pieces(const __grid_constant__ Joinings all) {
    let_next_kernel_start();
    const bool is_second = (int)blockIdx.x >= all.n_first_blocks;
    const Joining &j = all.parts[is_second];
    const int index =
        (blockIdx.x - (is_second ? all.n_first_blocks : 0)) * blockDim.x + threadIdx.x;
    const int row = index / j.pieces.pieces_per_row;
    const int first = index % j.pieces.pieces_per_row * PIECE_COLUMNS;
    const int n_columns = row < j.n_rows ? min(j.pieces.width - first, PIECE_COLUMNS) : 0;
    await_earlier_kernels();
    const float own = n_columns > 0 ? __ldcg(j.pieces.scales + index) : 0;
    const float largest = warp_reduce<TILE_PIECES>(own, Larger());
    if (n_columns > 0 && first % TILE_COLUMNS == 0)
        j.tile_scales[index / TILE_PIECES] = largest;
    if (n_columns <= 0 || own == largest)
        return;
    uint4 *values = (uint4 *)(j.pieces.values + (size_t)row * j.pieces.width + first);
    uint4 eights[PIECE_COLUMNS / 8];
#pragma unroll
    for (int i = 0; i < PIECE_COLUMNS / 8; i++)
        eights[i] = i * 8 < n_columns ? __ldcg(values + i) : uint4{};
    const float factor = own / largest;
#pragma unroll
    for (int i = 0; i < PIECE_COLUMNS / 8; i++)
        if (i * 8 < n_columns)
            values[i] = {scale_halves(eights[i].x, factor), scale_halves(eights[i].y, factor),
                         scale_halves(eights[i].z, factor), scale_halves(eights[i].w, factor)};
}

int count_blocks(const Joining &j) {
    return CEIL_DIV(j.n_rows * j.pieces.pieces_per_row, WARPS * 32);
}

} // namespace

void launch_rounding(Device &device, const Rounding &r) {
    if (r.out.factors)
        return device.launch(round_normed_rows, r.n_rows, WARPS * 32, r.out.row_shared_bytes(), r);
    device.launch(round_tiles, CEIL_DIV(r.n_rows * CEIL_DIV(r.out.stride, TILE_COLUMNS), WARPS),
                  WARPS * 32, 0, r);
}

void launch_joining(Device &device, const Joining &first, const Joining &second) {
    device.launch(join_pieces, count_blocks(first) + count_blocks(second), WARPS * 32, 0,
                  Joinings{{first, second}, count_blocks(first)});
}
