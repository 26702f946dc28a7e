/* The tables of quant/codebooks.h, on the card and in the form that tiles look them up in. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/warp.cuh"

/* In a TableTile with up to 8 levels, they are this less a codebook's first eight bytes. */
constexpr int FEW_LEVELS_MIDDLE = 64;

struct Codebook {
    /* For a LevelTile or a TableTile, 16 magnitudes. For a GridTile, 8 F16 values: their low bytes,
     * then their high bytes. Of a single copy, ptxas would know that all lanes agree; it would keep
     * that in uniform registers, and move it out before every use. */
    uint4 levels[2];
    /* The type's levels as quant/codebooks.h has them, or a trellis type's scales. */
    int8_t plain_levels[64];
    uint8_t iq2_kl_pairs[32];
    /* A GridTile's: a nibble for each weight, which names its level. A wide TableTile's: for each
     * value of a code's low bits, four levels plus 128. */
    alignas(128) uint32_t entries[4096];

    DEVICE uint4 lane_levels() const {
        return __ldg(levels + lane_index() % 2);
    }
};

/* Once, before any kernel that needs them. */
void upload_codebooks(Device &);

/* An address on the card, or NULL for a type that has none. */
const Codebook *codebook_of(tensor_type);
