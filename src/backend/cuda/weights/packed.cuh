/* Weights as they lie on the card, and their decoding into tensor-core operands.
 *
 * A matrix is cut into strips of 16 rows and a strip into tiles of 256 columns, padded with zeros.
 * A tile holds the fields of its GGUF blocks, arranged so that a warp reads it with aligned loads
 * and each lane finds just the weights that mma() wants from it, for 16 steps of 16 columns. Decode
 * and prefill share this one layout and these decoders.
 *
 * A kernel holds its own copy of each decoder that it may need, so types share one where they can.
 */
#pragma once

#include "backend/cuda/weights/packed_codes.cuh"
#include "backend/cuda/weights/packed_grids.cuh"
#include "backend/cuda/weights/packed_levels.cuh"
#include "backend/cuda/weights/packed_scaled.cuh"
#include "backend/cuda/weights/packed_tables.cuh"
#include "backend/cuda/weights/type_set.cuh"

/* X(type, its GGUF block, its tile), the commonest first. Other types share their kinds of tile. */
#define CODED_TYPES(X)                                                                             \
    X(Q4_K, block_q4_k, CodedTile<4, 0, ScalesAndMinimums<6, 32>>)                                 \
    X(Q6_K, block_q6_k, CodedTile<6, 32, SignedScales<8>>)                                         \
    X(Q2_K, block_q2_k, CodedTile<2, 0, ScalesAndMinimums<4, 16>>)                                 \
    X(Q3_K, block_q3_k, CodedTile<3, 4, SignedScales<6>>)                                          \
    X(Q5_0, block_q5_0, CodedTile<5, 16, DirectScales>)                                            \
    X(Q4_0, block_q4_0, CodedTile<4, 8, DirectScales>)                                             \
    X(Q5_K, block_q5_k, CodedTile<5, 0, ScalesAndMinimums<6, 32>>)                                 \
    X(Q8_0, block_q8_0, CodedTile<8, 128, DirectScales>)

#define MEMBER(name, ...) | only(TYPE_##name)
constexpr TypeSet ANY_CODED = 0 CODED_TYPES(MEMBER);
#undef MEMBER

inline int tile_bytes(tensor_type type) {
    switch (type) {
#define CASE(name, Block, ...)                                                                     \
    case TYPE_##name: return __VA_ARGS__::BYTES;
        CODED_TYPES(CASE)
#undef CASE
    default:
        if (const SubblockLayout layout = subblock_layout(type); layout.n_planes)
            return layout.bytes();
        return has_levels(type) ? LevelLayout{type}.bytes()
               : has_grid(type) ? grid_layout(type).bytes()
                                : HalfTile::BYTES;
    }
}

/* An uploaded matrix, with the sizes that kernels would otherwise work out again. */
struct Weights {
    const uint8_t *data;
    size_t plane_bytes;
    tensor_type type;
    int n_in, n_out, n_strips, n_tiles, bytes_per_tile;
    const Codebook *codebook;
    GridLayout grid;
    SubblockLayout subblocks;

    Weights() = default;
    explicit Weights(const matrix &m)
        : data((const uint8_t *)m.data), plane_bytes(m.plane_bytes), type(m.type), n_in(m.n_in),
          n_out(m.n_out), n_strips(CEIL_DIV(m.n_out, STRIP_ROWS)),
          n_tiles(CEIL_DIV(m.n_in, TILE_COLUMNS)), bytes_per_tile(tile_bytes(m.type)),
          codebook(codebook_of(m.type)), grid(grid_layout(m.type)),
          subblocks(subblock_layout(m.type)) {}

    HOST_DEVICE const uint8_t *strip(int plane, int index) const {
        return data + plane * plane_bytes + (size_t)index * (n_tiles * bytes_per_tile);
    }
};

/* Calls `use` with an empty tile of the kind that holds these weights, whose type is in the set. A
 * tile has bytes(), load() and operand(), which all lanes of a warp call together. */
template <TypeSet TYPES = ANY_TYPE, class Use>
DEVICE void with_tile(tensor_type type, const Weights &w, Use use) {
    /* A few comparisons are faster than a jump through a table. */
    constexpr TypeSet COMPARED = TYPES == ANY_TYPE ? only(TYPE_Q4_K) : TYPES;
#define COMPARE(name, Block, ...)                                                                  \
    if constexpr ((COMPARED & only(TYPE_##name)) != 0)                                             \
        if (TYPES == only(TYPE_##name) || type == TYPE_##name)                                     \
            return use(__VA_ARGS__());
    CODED_TYPES(COMPARE)
#undef COMPARE
    if constexpr (TYPES != ANY_TYPE) {
        static_assert((TYPES & ~ANY_CODED) == 0);
        __builtin_assume(false); /* This spares the last comparison. */
    } else {
        switch (type) {
#define CASE(name, Block, ...)                                                                     \
    case TYPE_##name:                                                                              \
        if constexpr (TYPE_##name != TYPE_Q4_K)                                                    \
            use(__VA_ARGS__());                                                                    \
        break;
            CODED_TYPES(CASE)
#undef CASE
        default:
            if (has_levels(w.type))
                use(LevelTile(w.type, w.bytes_per_tile, w.codebook));
            else if (w.grid.n_lookups == 1)
                use(GridTile<1>(w.grid, w.codebook));
            else if (w.grid.n_lookups == 2)
                use(GridTile<2>(w.grid, w.codebook));
            else if (w.subblocks.is_trellis)
                use(TrellisTile(w.subblocks));
            else if (w.subblocks.n_planes > 4)
                use(TableTile<true>(w.subblocks, w.codebook));
            else if (w.subblocks.n_planes)
                use(TableTile<false>(w.subblocks, w.codebook));
            else
                use(HalfTile());
        }
    }
}

/* Like with_tile(), but the weights are the tile's operands times its row_factors(). */
template <TypeSet TYPES = ANY_TYPE, class Use>
DEVICE void with_scaled_tile(const Weights &w, Use use) {
    with_tile<TYPES>(w.type, w, [&](const auto &tile) { use(scaled(tile)); });
}

/* A scaled tile of any type, decoded into registers, so that one copy of the code multiplies
 * all. */
struct DecodedTile {
    uint4 operands[TILE_STEPS];
    float2 factors;

    template <TypeSet TYPES = ANY_TYPE>
    DEVICE void decode(tensor_type type, const Weights &w, const uint8_t *bytes, uint64_t policy) {
        with_tile<TYPES>(type, w, [&](auto empty) {
            auto tile = scaled(empty);
            tile.load(bytes, policy);
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++)
                operands[step] = tile.operand(step);
            factors = tile.row_factors();
        });
    }
    DEVICE uint4 operand(int step) const {
        return operands[step];
    }
    DEVICE float2 row_factors() const {
        return factors;
    }
};
