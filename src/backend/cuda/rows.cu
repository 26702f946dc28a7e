/* `embed` and `normalize`: a block to each row. */
#include "backend/cuda/operations.cuh"
#include "backend/cuda/packed.cuh"

namespace {

/* Each warp decodes whole tiles, and the four lanes that hold the token's row write it out. */
__global__ void embed(Weights table, const int32_t *tokens, float *out) {
    take_turn();
    const int token = max(tokens[blockIdx.x], 0), row = token % STRIP_ROWS;
    if (lane_index() / 4 != row % 8)
        return;
    out += (size_t)blockIdx.x * table.n_in;
    with_tile(table.type, [&](auto weights) {
        for (int tile = warp_index(); tile < table.n_tiles; tile += warp_count()) {
            weights.load(table.strip(0, token / STRIP_ROWS) + tile * weights.BYTES);
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++) {
                const uint4 a = weights.operand(step);
                const int column = tile * TILE_COLUMNS + step * 16 + lane_index() % 4 * 2;
                if (column < table.n_in)
                    *(float2 *)(out + column) = halves_to_floats(row < 8 ? a.x : a.y);
                if (column + 8 < table.n_in)
                    *(float2 *)(out + column + 8) = halves_to_floats(row < 8 ? a.z : a.w);
            }
        }
    });
}

__global__ void normalize(normalize_op n) {
    take_turn();
    const float *in = n.in + (size_t)(n.sources ? n.sources[blockIdx.x] : blockIdx.x) * n.width;
    float *out = n.out + (size_t)blockIdx.x * n.out_stride;
    const float factor = block_norm_factor(n.norm, in, n.width);
    for (int i = threadIdx.x; i < n.width; i += blockDim.x)
        out[i] = n.norm.weight ? in[i] * factor * n.norm.weight[i] : in[i];
}

} // namespace

void run_embed(backend *base, const op *o) {
    const embed_op &e = o->embed;
    device_of(base).launch(embed, o->n_rows, 256, 0, Weights(e.table), e.tokens, e.out);
}

void run_normalize(backend *base, const op *o) {
    device_of(base).launch(normalize, o->n_rows, 512, 0, o->normalize);
}
