/* The tables of quant/codebooks.h, on the card and in the form that tiles look them up in. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/warp.cuh"

/* With up to 8 levels, a TableTile's level is this minus one of the codebook's first 8 bytes. */
constexpr int FEW_LEVELS_MIDDLE = 64;

struct Codebook {
    /* A LevelTile or a TableTile has 16 magnitudes here. A GridTile has 8 F16 values: their low
     * bytes, then their high bytes. There are two copies, because ptxas would keep a single one in
     * uniform registers and move it out before every use. */
    uint4 levels[2];
    /* The type's levels as quant/codebooks.h has them, or a trellis type's scales. */
    int8_t plain_levels[64];
    uint8_t iq2_kl_pairs[32];
    /* For a GridTile, an entry has a nibble for each weight, which names its level. For a wide
     * TableTile, each value of a code's low bits has an entry of four levels, each plus 128. */
    alignas(128) uint32_t entries[4096];

    DEVICE uint4 lane_levels() const {
        return __ldg(levels + lane_index() % 2);
    }
};

/* Must be called once, before any kernel that reads a codebook. */
void upload_codebooks(Device &);

/* An address on the card, or NULL for a type that has none. */
const Codebook *codebook_of(tensor_type);
