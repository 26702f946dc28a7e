/* The tile of Q4_1, Q5_1, IQ4_NL, IQ4_XS and MXFP4: a weight is scale * level + offset, with one of
 * 16 levels, a fifth bit that adds 16, and a scale and an offset for each 32 columns. */
#pragma once

#include "backend/cuda/weights/codebooks.cuh"
#include "backend/cuda/weights/packed_codes.cuh"

HOST_DEVICE constexpr bool has_levels(tensor_type type) {
    return type == TYPE_Q4_1 || type == TYPE_Q5_1 || type == TYPE_IQ4_NL || type == TYPE_IQ4_XS ||
           type == TYPE_MXFP4;
}

/* In memory: four planes of codes, with a word for each step; a field of scale_bytes for each lane
 * and each of its four blocks; then Q5_1's plane of fifth bits, or IQ4_XS's d for each pair. */
struct LevelLayout {
    static constexpr int SCALES_AT = 4 * PLANE_BYTES, LANE_BLOCKS = 4;
    tensor_type type;

    HOST_DEVICE constexpr bool has_offsets() const {
        return type == TYPE_Q4_1 || type == TYPE_Q5_1;
    }
    HOST_DEVICE constexpr int scale_bytes() const {
        return has_offsets() ? 4 : type == TYPE_IQ4_NL ? 2 : 1;
    }
    HOST_DEVICE constexpr int rest_at() const {
        return SCALES_AT + 32 * LANE_BLOCKS * scale_bytes();
    }
    HOST_DEVICE constexpr int bytes() const {
        return rest_at() + (type == TYPE_Q5_1 ? PLANE_BYTES : type == TYPE_IQ4_XS ? 32 : 0);
    }
    /* A level is this minus one of the codebook's first 8 bytes, or plus one of its last 8. */
    HOST_DEVICE constexpr int middle() const {
        return has_offsets() ? 8 : 0;
    }
};

/* Decodes the E8M0 scale of MXFP4, halved because the codebook holds doubled levels. */
DEVICE float power_of_two(uint32_t exponent) {
    return __uint_as_float(exponent ? exponent << 23 : 1 << 22) * 0.5F;
}

/* The four lanes that share two rows also share out their scales: lane t holds those of blocks 2t
 * and 2t + 1, the rows alternating. */
struct LevelTile {
    LevelLayout layout;
    int n_bytes;
    uint4 levels;
    uint4 codes[4], fifth_bits;
    uint4 scales; /* The offsets are in their high halves. */

    DEVICE LevelTile(tensor_type type, int tile_bytes, const Codebook *codebook)
        : layout{type}, n_bytes(tile_bytes), levels(codebook->lane_levels()) {}

    DEVICE int bytes() const {
        return n_bytes;
    }

    DEVICE uint4 narrow_scales(const uint8_t *tile, uint64_t policy) const {
        if (layout.type == TYPE_IQ4_NL) {
            const uint2 d = read_tile<uint2>(tile + layout.SCALES_AT, lane_index(), policy);
            return {d.x & 0xFFFF, d.x >> 16, d.y & 0xFFFF, d.y >> 16};
        }
        const uint32_t fields = read_tile<uint32_t>(tile + layout.SCALES_AT, lane_index(), policy);
        Halves first, second;
        if (layout.type == TYPE_MXFP4) {
            first = halves_from(power_of_two(fields & 255), power_of_two(fields >> 8 & 255));
            second = halves_from(power_of_two(fields >> 16 & 255), power_of_two(fields >> 24));
        } else {
            constexpr int D_AT = LevelLayout{TYPE_IQ4_XS}.rest_at();
            const Halves d = read_tile<Halves>(tile + D_AT, lane_index() / 4, policy);
            first = halves_multiply(byte_pair<32>(fields, 0), d);
            second = halves_multiply(byte_pair<32>(fields, 1), d);
        }
        return {first & 0xFFFF, first >> 16, second & 0xFFFF, second >> 16};
    }

    DEVICE void load(const uint8_t *tile, uint64_t policy) {
        const auto plane = [&](int i) {
            return read_tile<uint4>(tile + i * PLANE_BYTES, lane_index(), policy);
        };
#pragma unroll
        for (int i = 0; i < 4; i++)
            codes[i] = plane(i);
        fifth_bits = layout.type == TYPE_Q5_1 ? plane(5) : uint4{};
        scales = layout.has_offsets() ? plane(4) : narrow_scales(tile, policy);
    }

    DEVICE uint4 operand(int step) const {
        const uint32_t word = word_of(codes[step / 4], step % 4), flipped = word ^ 0x88888888;
        const auto quartet = [&](int half) {
            /* A selector of 8 or more gives 0, as no byte of the codebook has its top bit set. */
            const uint32_t below = permute_bytes(levels.x, levels.y, word >> 16 * half);
            const uint32_t above = permute_bytes(levels.z, levels.w, flipped >> 16 * half);
            return blend_bits(quartet_bits(fifth_bits, step, half, 4),
                              (128 + layout.middle()) * 0x01010101U, 0x10101010) +
                   above - below;
        };
        const auto of_row = [&](int row) {
            return __shfl_sync(ALL_LANES, word_of(scales, step / 2 % 2 * 2 + row), step / 4, 4);
        };
        const uint32_t first = quartet(0), second = quartet(1);
        return scale_and_offset_rows({byte_pair<128>(first, 0), byte_pair<128>(first, 1),
                                      byte_pair<128>(second, 0), byte_pair<128>(second, 1)},
                                     of_row(0), of_row(1));
    }
};
