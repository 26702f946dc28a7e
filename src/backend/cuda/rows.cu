/* `embed` and `normalize`. */
#include "backend/cuda/blocks.cuh"
#include "backend/cuda/operations.cuh"
#include "backend/cuda/packed.cuh"

namespace {

/* Weight i of a block, exactly, from its code less the type's zero. */
template <class Block>
DEVICE float weight(DirectScales, const Block &b, int, float centred) {
    return half_to_float(b.d) * centred;
}
template <int BITS, class Block>
DEVICE float weight(SignedScales<BITS>, const Block &b, int i, float centred) {
    return half_to_float(b.d) * ((int)scale(b, i / 16) - (1 << (BITS - 1))) * centred;
}
template <int BITS, int GROUP, class Block>
DEVICE float weight(ScalesAndMinimums<BITS, GROUP>, const Block &b, int i, float centred) {
    const uint32_t both = scale_and_minimum(b, i / GROUP);
    return half_to_float(b.d) * (both & 0xFFFF) * centred - half_to_float(b.dmin) * (both >> 16);
}

template <class Tile, class Block>
DEVICE float coded_value(const void *blocks, size_t at) {
    const Block &b = ((const Block *)blocks)[at / BLOCK_WEIGHTS<Block>];
    const int i = at % BLOCK_WEIGHTS<Block>;
    return weight(typename Tile::Scales(), b, i, (float)((int)code(b, i) - Tile::ZERO));
}

/* A table keeps its GGUF rows, or is widened to F32. */
DEVICE float table_value(const matrix &table, size_t at) {
    switch (table.type) {
#define CASE(name, Block, ...)                                                                     \
    case TYPE_##name: return coded_value<__VA_ARGS__, Block>(table.data, at);
        CODED_TYPES(CASE)
#undef CASE
    case TYPE_F16:
    case TYPE_BF16: return plain_value(table.data, table.type, at);
    default: return plain_value(table.data, TYPE_F32, at);
    }
}

__global__ void embed(embed_op e) {
    take_turn();
    const size_t width = e.table.n_in, i = blockIdx.y * blockDim.x + threadIdx.x;
    if (i < width)
        e.out[blockIdx.x * width + i] =
            table_value(e.table, max(e.tokens[blockIdx.x], 0) * width + i);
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
    device_of(base).launch(embed, dim3(o->n_rows, CEIL_DIV(e.table.n_in, 256)), 256, 0, e);
}

void run_normalize(backend *base, const op *o) {
    device_of(base).launch(normalize, o->n_rows, 512, 0, o->normalize);
}
