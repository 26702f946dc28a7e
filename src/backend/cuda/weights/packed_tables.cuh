/* The tiles of the table types and the trellis types (quant/subblocks.h). Their layouts are given
 * at run time, so that all of them share three decoders. */
#pragma once

#include "backend/cuda/weights/codebooks.cuh"
#include "backend/cuda/weights/packed_codes.cuh"

extern "C" {
#include "quant/subblocks.h"
}

enum class ScaleForm : uint8_t { BYTE_PER_32, BYTE_PER_16, E4M3_PER_16, F16_PER_32 };

/* In memory: the planes of codes or seeds; each lane's scales; for each pair of rows, both rows' d
 * as F32; then, for each pair, a bit for each of both rows' steps that is shifted. */
struct SubblockLayout {
    uint8_t n_planes; /* It is 0 for other types. */
    bool is_trellis;
    ScaleForm scales;
    uint8_t shift;

    HOST_DEVICE constexpr int scales_at() const {
        return n_planes * PLANE_BYTES;
    }
    HOST_DEVICE constexpr int d_at() const {
        return scales_at() + (scales == ScaleForm::BYTE_PER_32 ? 128 : 256);
    }
    HOST_DEVICE constexpr int shifts_at() const {
        return d_at() + 64;
    }
    HOST_DEVICE constexpr int bytes() const {
        return shifts_at() + (shift ? 32 : 0);
    }
};

/* Seeds take two planes, or IQ4_KT's four. IQ3_KT has a third for its signs. */
inline SubblockLayout subblock_layout(tensor_type type) {
    if (is_trellis_type(type))
        return {uint8_t(type == TYPE_IQ4_KT ? 4 : 2 + (type == TYPE_IQ3_KT)), true,
                ScaleForm::BYTE_PER_32, 0};
    const table_format format = table_format_of(type);
    return {format.code_bits, false,
            type == TYPE_NVFP4           ? ScaleForm::E4M3_PER_16
            : type == TYPE_Q6_0          ? ScaleForm::F16_PER_32
            : format.scale_weights == 16 ? ScaleForm::BYTE_PER_16
                                         : ScaleForm::BYTE_PER_32,
            format.shift};
}

/* Lane t computes both rows' scales for steps 4t to 4t + 3, and the others get them by shuffles. */
struct SubblockTile {
    SubblockLayout layout;
    uint4 scales;

    DEVICE int bytes() const {
        return layout.bytes();
    }

    DEVICE void load_scales(const uint8_t *tile, uint64_t policy) {
        const bool has_two_words = layout.scales != ScaleForm::BYTE_PER_32;
        const unsigned first = lane_index() << has_two_words;
        const uint32_t words[2] = {
            read_tile<uint32_t>(tile + layout.scales_at(), first, policy),
            read_tile<uint32_t>(tile + layout.scales_at(), first + has_two_words, policy)};
        const uint2 d = read_tile<uint2>(tile + layout.d_at(), lane_index() / 4, policy);
        const auto scale = [&](int i) {
            const uint32_t word = words[i / 2];
            const uint32_t selector = (has_two_words ? i % 2 : i / 2) ? 0x4342 : 0x4140;
            const uint32_t fields = permute_bytes(word, 0, selector);
            const float2 both = halves_to_floats(
                layout.scales == ScaleForm::F16_PER_32 ? word
                : layout.scales == ScaleForm::E4M3_PER_16
                    ? fields << 7
                    : halves_subtract(fields | whole_halves(1024), whole_halves(1024 + 128)));
            return halves_from(both.x * __uint_as_float(d.x), both.y * __uint_as_float(d.y));
        };
        scales = {scale(0), scale(1), scale(2), scale(3)};
    }

    /* Subtracts each row's zero point, a half of `zeros`, from levels that are 1024 plus a byte. */
    DEVICE static uint4 centre(uint4 levels, Halves zeros) {
        return {halves_subtract(levels.x, first_twice(zeros)),
                halves_subtract(levels.y, second_twice(zeros)),
                halves_subtract(levels.z, first_twice(zeros)),
                halves_subtract(levels.w, second_twice(zeros))};
    }
    DEVICE uint4 apply_scales(int step, uint4 levels) const {
        return scale_rows(levels, __shfl_sync(ALL_LANES, word_of(scales, step % 4), step / 4, 4));
    }
    /* Turns bytes 0 and 2 into F16 values of 1024 plus the byte, as centre() takes them. */
    DEVICE static Halves lift(uint32_t bytes) {
        return blend_bits(bytes, whole_halves(1024), 0x00FF00FF);
    }
};

/* A lane has a word for each step, with the low four bits of its eight codes. With fewer bits,
 * steps s and s + 8 share a word for their low two, and every fourth step one for the third.
 *
 * Up to 16 levels lie in registers, as in a LevelTile. If it is WIDE, a code's low bits name a lane
 * that holds four levels, and its high bits one of those. A word has two steps' high bits; with
 * five-bit codes, the later eight steps have the odd bits of the earlier ones' words. */
template <bool WIDE>
struct TableTile : SubblockTile {
    uint4 levels;
    uint32_t low[TILE_STEPS], high[TILE_STEPS / 2], shifts;

    DEVICE TableTile(SubblockLayout its_layout, const Codebook *codebook) {
        layout = its_layout;
        levels = WIDE ? uint4{__ldg(codebook->entries + lane_index() % 16), 0, 0, 0}
                      : codebook->lane_levels();
    }

    /* Where the first of register `which`'s two high fields lies; the second is 8 bits above. */
    DEVICE static int high_place(int step, int which) {
        return step % 2 * 16 + which * 2;
    }

    DEVICE void load(const uint8_t *tile, uint64_t policy) {
        uint4 planes[WIDE ? 6 : 4];
#pragma unroll
        for (int i = 0; i < (WIDE ? 6 : 4); i++)
            planes[i] = i < (WIDE ? 5 : 2) || i < layout.n_planes
                            ? read_tile<uint4>(tile + i * PLANE_BYTES, lane_index(), policy)
                            : uint4{};
        shifts = layout.shift
                     ? read_tile<uint32_t>(tile + layout.shifts_at(), lane_index() / 4, policy)
                     : 0;
        load_scales(tile, policy);
        const auto word = [&](int i) { return word_of(planes[i / 4], i % 4); };
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++)
            low[step] = word(step);
        if constexpr (WIDE) {
#pragma unroll
            for (int i = 0; i < TILE_STEPS / 2; i++)
                high[i] = i < 4 || layout.n_planes == 6 ? word(16 + i) : word(12 + i) >> 1;
        } else if (layout.n_planes < 4) {
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++)
                low[step] = (word(step % 8) >> step / 8 * 2 & 0x33333333) |
                            (move_bits(word(8 + step % 4), step / 4, 2) & 0x44444444);
        }
    }

    DEVICE uint4 look_up(int step) const {
        if constexpr (WIDE) {
            const auto pair = [&](int which) {
                const auto four = [&](int i) {
                    return __shfl_sync(ALL_LANES, levels.x, low[step] >> 4 * i, 32);
                };
                const uint32_t selector = high[step / 2] >> high_place(step, which);
                return lift(permute_bytes(four(2 * which), four(2 * which + 1),
                                          blend_bits(selector, 0x0400, 0x0303)));
            };
            return {pair(0), pair(1), pair(2), pair(3)};
        } else {
            const uint32_t middle = 128 + (layout.n_planes < 4 ? FEW_LEVELS_MIDDLE : 0);
            const auto quartet = [&](int half) {
                return middle * 0x01010101U +
                       permute_bytes(levels.z, levels.w, (low[step] ^ 0x88888888) >> 16 * half) -
                       permute_bytes(levels.x, levels.y, low[step] >> 16 * half);
            };
            const auto pair = [&](int which) {
                return permute_bytes(quartet(which / 2), whole_halves(1024),
                                     which % 2 ? 0x5352 : 0x5150);
            };
            return {pair(0), pair(1), pair(2), pair(3)};
        }
    }

    DEVICE uint4 operand(int step) const {
        const Halves zeros = whole_halves(1024 + 128) - (shifts >> step & 0x10001) * layout.shift;
        return apply_scales(step, centre(look_up(step), zeros));
    }
};

/* Each step has a seed for each register of the operand. The lanes that share a seed skip ahead to
 * their own two weights by a power of the generator's multiplier. A word of signs covers four
 * steps, with one bit in each half for each register. */
struct TrellisTile : SubblockTile {
    const uint8_t *seeds;
    uint64_t policy;
    uint4 signs;
    uint32_t factor;

    DEVICE explicit TrellisTile(SubblockLayout its_layout) {
        constexpr uint32_t SQUARE = TRELLIS_MULTIPLIER * TRELLIS_MULTIPLIER;
        layout = {its_layout.n_planes, true, ScaleForm::BYTE_PER_32, 0};
        const int place = lane_index() % sharing_lanes(layout);
        factor = TRELLIS_MULTIPLIER * (place & 1 ? SQUARE : 1) * (place & 2 ? SQUARE * SQUARE : 1);
    }

    DEVICE static int sharing_lanes(SubblockLayout layout) {
        return layout.n_planes == 4 ? 2 : 4;
    }

    DEVICE void load(const uint8_t *tile, uint64_t cache_policy) {
        seeds = tile, policy = cache_policy;
        signs = layout.n_planes == 3
                    ? read_tile<uint4>(tile + 2 * PLANE_BYTES, lane_index(), policy)
                    : uint4{};
        load_scales(tile, policy);
    }

    DEVICE uint4 operand(int step) const {
        const unsigned index = (step * 32 + lane_index()) >> (layout.n_planes == 4 ? 1 : 2);
        const uint2 four = read_tile<uint2>(seeds, index, policy);
        const auto pair = [&](int which) {
            const uint32_t seed = (which < 2 ? four.x : four.y) >> which % 2 * 16 & 0xFFFF;
            const uint32_t first = seed * factor + TRELLIS_OFFSET * factor;
            const auto sum = [](uint32_t state) { return (state & TRELLIS_MASK) * 0x01010101U; };
            return lift(permute_bytes(sum(first), sum(first * TRELLIS_MULTIPLIER), 0x7733));
        };
        const uint4 levels =
            centre({pair(0), pair(1), pair(2), pair(3)}, whole_halves(1024 + TRELLIS_MEAN));
        const auto with_signs = [&](int which) {
            return blend_bits(word_of(signs, step / 4) << (15 - step % 4 * 4 - which),
                              word_of(levels, which), layout.n_planes == 3 ? 0x80008000 : 0);
        };
        return apply_scales(step, {with_signs(0), with_signs(1), with_signs(2), with_signs(3)});
    }
};
