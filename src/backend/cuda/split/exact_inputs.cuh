/* The inputs of a split layer's products: rows that are rounded as on the CPU, and their list. */
#pragma once

#include "backend/cuda/split/byte_mma.cuh"
#include "backend/cuda/warp.cuh"

/* Adding this to a small float leaves the nearest integer in the sum's low bits. */
constexpr float ROUNDER = 0x1.8p23F;

/* Rows that are multiplied. Matrices of floats read the values, and others the bytes and runs. */
struct ExactInputs {
    float *values; /* It may be NULL. */
    int8_t *bytes;
    float4 *runs; /* A run's scale, and minus the sums of all its bytes and of each half. */
    int width;

    /* Stores four values, unless they are past the row's end. All lanes of a warp call it, and
     * eight that are STRIDE apart hold a run. */
    template <int STRIDE = 1>
    DEVICE void store(size_t row, int column, float4 v) const {
        const size_t at = row * width + column;
        if (values && column < width)
            *(float4 *)(values + at) = v;
        if (width % 32 != 0)
            return;
        /* As integers, infinity and NaN are the largest. */
        const auto size = [](float value) { return __float_as_uint(value) & 0x7FFFFFFF; };
        uint32_t largest_bits = max(max(size(v.x), size(v.y)), max(size(v.z), size(v.w)));
        for (const int distance : {STRIDE, 2 * STRIDE, 4 * STRIDE})
            largest_bits = max(largest_bits, __shfl_xor_sync(ALL_LANES, largest_bits, distance));
        const float largest = __uint_as_float(largest_bits);
        const bool is_finite = largest_bits < 0x7F800000,
                   is_usual = is_finite && largest >= 0x1p-120F;
        const float inverse = 127 / (is_usual ? largest : 1);
        const auto two_bytes = [&](float first, float second) {
            return permute_bytes(__float_as_uint(__fmul_rn(first, inverse) + ROUNDER),
                                 __float_as_uint(__fmul_rn(second, inverse) + ROUNDER), 0x40);
        };
        const uint32_t word =
            is_usual ? permute_bytes(two_bytes(v.x, v.y), two_bytes(v.z, v.w), 0x5410) : 0;
        int own_half = byte_dot(0, word, 0x01010101);
        for (const int distance : {STRIDE, 2 * STRIDE})
            own_half += __shfl_xor_sync(ALL_LANES, own_half, distance);
        const int other_half = __shfl_xor_sync(ALL_LANES, own_half, 4 * STRIDE);
        if (column >= width)
            return;
        *(uint32_t *)(bytes + at) = word;
        if (column % 32 == 0)
            runs[at / 32] = {is_usual    ? largest * (1.0F / 127)
                             : is_finite ? 0
                                         : NAN,
                             (float)-(own_half + other_half), (float)-own_half, (float)-other_half};
    }
};

/* A pair is a row and one of its slots. The card's pairs are listed expert by expert, and an item
 * is a stretch of that list which shares an expert. */
struct PairItem {
    int32_t plane, first, count;
};

constexpr int MOST_ITEM_PAIRS = 128;
