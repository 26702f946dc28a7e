/* `embed`, `normalize` and `epilogue`. */
#include "backend/cuda/clamp.cuh"
#include "backend/cuda/operations.cuh"
#include "backend/cuda/weights/blocks.cuh"
#include "backend/cuda/weights/packed.cuh"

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

DEVICE float level_value(const Weights &table, size_t at) {
    const LevelWeight w = level_weight(table.data, table.type, at);
    const int magnitude = ((const uint8_t *)table.codebook->levels)[w.code % 16];
    const int level = LevelLayout{table.type}.middle() + (w.code & 8 ? magnitude : -magnitude) +
                      (int)(w.code & 16);
    if (table.type == TYPE_MXFP4)
        return power_of_two(w.scale) * level;
    if (table.type == TYPE_IQ4_XS)
        return half_to_float(w.d) * ((int)w.scale - 32) * level;
    return halves_to_floats(w.scale).x * level + halves_to_floats(w.scale).y;
}

DEVICE float grid_value(const Weights &table, size_t at) {
    const GridGroup group = grid_group(table.data, table.type, at);
    uint32_t codes = table.codebook->entries[group.indices[0]];
    if (table.grid.n_lookups == 2)
        codes |= table.codebook->entries[group.indices[1]] << 16;
    const uint8_t *bytes = (const uint8_t *)table.codebook->levels + bits(codes, at % 8 * 4, 4);
    const Half level = (bytes[0] | bytes[8] << 8) ^ bits(group.signs, at % 8, 1) << 15;
    return half_to_float(group.d) * (2 * group.scale + 1) * half_to_float(level);
}

DEVICE float subblock_value(const Weights &table, const uint8_t *row, int column) {
    const Codebook &book = *table.codebook;
    const int index = column / SUBBLOCK, i = column % SUBBLOCK;
    if (table.subblocks.is_trellis) {
        const trellis_subblock sub = trellis_subblock_at(table.type, row, index, book.plain_levels);
        return sub.d * sub.scale * trellis_level(table.type, &sub, i);
    }
    const table_subblock sub = table_subblock_at(table.type, row, index, book.iq2_kl_pairs);
    return sub.d * sub.scale *
           (book.plain_levels[sub.codes[i]] + sub.is_shifted * table.subblocks.shift);
}

/* Decodes one value of an embedding table, which keeps its GGUF rows. */
DEVICE float table_value(const Weights &table, size_t at) {
    switch (table.type) {
#define CASE(name, Block, ...)                                                                     \
    case TYPE_##name: return coded_value<__VA_ARGS__, Block>(table.data, at);
        CODED_TYPES(CASE)
#undef CASE
    default:
        return has_levels(table.type) ? level_value(table, at)
               : has_grid(table.type) ? grid_value(table, at)
                                      : plain_value(table.data, table.type, at);
    }
}

__global__ void embed(embed_op e, Weights table, size_t row_bytes) {
    follow_previous_kernel();
    const size_t width = e.table.n_in, i = blockIdx.y * blockDim.x + threadIdx.x;
    const size_t token = max(e.tokens[blockIdx.x], 0);
    if (i < width)
        e.out[blockIdx.x * width + i] =
            e.scale * (table.subblocks.n_planes
                           ? subblock_value(table, table.data + token * row_bytes, i)
                           : table_value(table, token * width + i));
}

__global__ void normalize(normalize_op n) {
    follow_previous_kernel();
    const float *in = n.in + (size_t)(n.sources ? n.sources[blockIdx.x] : blockIdx.x) * n.width;
    float *out = n.out + (size_t)blockIdx.x * n.out_stride;
    const float factor = block_norm_factor(n.norm, in, n.width);
    for (int i = threadIdx.x; i < n.width; i += blockDim.x)
        out[i] = n.norm.weight ? in[i] * factor * n.norm.weight[i] : in[i];
}

constexpr int EPILOGUE_WARPS = 4;

/* A warp takes one head, and a lane both dimensions of each of its pairs. */
__global__ void epilogue(epilogue_op e, size_t n_all_heads) {
    follow_previous_kernel();
    const size_t index = (size_t)blockIdx.x * EPILOGUE_WARPS + warp_index();
    if (index >= n_all_heads)
        return;
    const int n = e.head_dims, first = index % e.n_heads * n;
    float *x = e.x + index * n;
    const auto biased = [&](int i) { return x[i] + (e.bias ? e.bias[first + i] : 0); };
    float total = 0, squares = 0;
    for (int i = lane_index(); e.norm_bias && i < n; i += 32)
        total += biased(i);
    const float mean = warp_sum(total) / (float)n;
    for (int i = lane_index(); e.norm.weight && i < n; i += 32)
        squares += (biased(i) - mean) * (biased(i) - mean);
    const float factor = norm_factor(e.norm, warp_sum(squares), n);
    const auto normed = [&](int i) {
        return (biased(i) - mean) * factor * (e.norm.weight ? e.norm.weight[i] : 1) +
               (e.norm_bias ? e.norm_bias[i] : 0);
    };
    const auto activated = [&](int i, float value) {
        if (e.gelu)
            value *= 0.5F * (1 + erff(value * sqrtf(0.5F)));
        if (!e.gates)
            return value;
        return swiglu(e.gates[index * n + i] + (e.gate_bias ? e.gate_bias[first + i] : 0), value,
                      e.limit);
    };
    for (int i = lane_index(); i < n / 2; i += 32) {
        const float u = normed(i), v = normed(i + n / 2);
        const float2 rotation =
            e.rotations ? ((const float2 *)(e.rotations + index / e.n_heads * n))[i] : float2{1, 0};
        x[i] = activated(i, e.rotations ? u * rotation.x - v * rotation.y : u);
        x[i + n / 2] = activated(i + n / 2, e.rotations ? u * rotation.y + v * rotation.x : v);
    }
}

} // namespace

void run_embed(backend *base, const op *o) {
    const embed_op &e = o->embed;
    device_of(base).launch(embed, dim3(o->n_rows, CEIL_DIV(e.table.n_in, 256)), 256, 0, e,
                           Weights(e.table), quant_row_bytes(e.table.type, e.table.n_in));
}

void run_normalize(backend *base, const op *o) {
    device_of(base).launch(normalize, o->n_rows, 512, 0, o->normalize);
}

void run_epilogue(backend *base, const op *o) {
    const size_t n_all_heads = (size_t)o->n_rows * o->epilogue.n_heads;
    device_of(base).launch(epilogue, CEIL_DIV(n_all_heads, EPILOGUE_WARPS), EPILOGUE_WARPS * 32, 0,
                           o->epilogue, n_all_heads);
}
