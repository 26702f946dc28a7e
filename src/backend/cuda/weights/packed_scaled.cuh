/* Tiles that leave out a factor for each row, which a product applies to each tile's sums.
 *
 * This halves the F16 instructions of Q2_K and Q4_K. A masked code is already a subnormal value, so
 * one multiply-add makes it a weight, if the scales are near the top of F16's range. */
#pragma once

#include <type_traits>

#include "backend/cuda/weights/packed_codes.cuh"

/* The factors of rows g and g + 8 are 1. */
template <class Tile>
struct UnscaledTile : Tile {
    DEVICE float2 row_factors() const {
        return {1, 1};
    }
};

/* For a CodedTile with ScalesAndMinimums, whose steps have the same offsets in each lane's share of
 * the scales. Factors are powers of two. */
template <class Tile>
struct ScaledTile : Tile {
    /* A masked code is 2^24 too small. A minimum matches it by these halvings, and by dmin. */
    static constexpr int MINIMUM_HALVINGS = 14;
    float own_factor; /* It belongs to the row whose scales this lane works out. */

    DEVICE void load(const uint8_t *tile, uint64_t policy) {
        Tile::load(tile, policy);
        const float2 both = halves_to_floats(this->scales.factor);
        const float d = both.x, dmin = both.y * (0x1p-24F * (1 << MINIMUM_HALVINGS));
        const float half_of_largest = fabsf(d) * (1 << (Tile::Scales::BITS - 1));
        const HalfRange range(__float_as_uint(fmaxf(half_of_largest, fabsf(dmin))));
        this->scales.factor = halves_from(d * range.to_half, dmin * range.to_half);
        own_factor = range.back * 0x1p24F;
    }

    DEVICE uint4 operand(int step) const {
        const auto field = [&](int which) {
            return Field<Tile::BITS>(this->stream(which), Tile::field_of(step));
        };
        const auto code = [&](int which) { return field(which).bits & field(which).mask(); };
        return this->scales.apply(step, {code(0), code(1), code(2), code(3)},
                                  field(0).offset | MINIMUM_HALVINGS << 16);
    }

    DEVICE float2 row_factors() const {
        return {__shfl_sync(ALL_LANES, own_factor, 0, 4), __shfl_sync(ALL_LANES, own_factor, 2, 4)};
    }
};

template <class Tile>
DEVICE auto scaled(const Tile &empty) {
    return UnscaledTile<Tile>{empty};
}
template <int BITS, int SCALE_BITS, int GROUP>
DEVICE auto scaled(const CodedTile<BITS, 0, ScalesAndMinimums<SCALE_BITS, GROUP>> &empty) {
    using Tile = CodedTile<BITS, 0, ScalesAndMinimums<SCALE_BITS, GROUP>>;
    return std::conditional_t<8 % BITS == 0, ScaledTile<Tile>, UnscaledTile<Tile>>{empty};
}
