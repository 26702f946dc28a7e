/* The tiles of the IQ1, IQ2 and IQ3 types: weights are entries of a grid, 8 or 4 at a time, with a
 * sign for each weight and an odd multiple of d for each 16 or 32.
 *
 * The four lanes of a pair of rows each want two weights out of every 8. So each looks up different
 * entries, which have a nibble for each weight, and they then trade bytes. */
#pragma once

#include "backend/cuda/weights/codebooks.cuh"
#include "backend/cuda/weights/packed_codes.cuh"

HOST_DEVICE constexpr bool has_grid(tensor_type type) {
    return type == TYPE_IQ1_S || type == TYPE_IQ1_M || type == TYPE_IQ2_XXS ||
           type == TYPE_IQ2_XS || type == TYPE_IQ2_S || type == TYPE_IQ3_XXS || type == TYPE_IQ3_S;
}

/* In memory: for each of a step's lookups, a plane with the low bytes of the indices; d for each
 * pair of rows; the scales; the indices' high bits; a plane of signs. What a type lacks takes no
 * room.
 *
 * Lane t has a stream of both rows' scales for steps 4t, 4t + 2, 4t + 1 and 4t + 3. If odd steps
 * have none of their own, two lanes share a word. */
struct GridLayout {
    uint8_t n_lookups; /* In a step, a lane reads 1 entry of 8 weights, or 2 of 4. */
    uint8_t high_bits; /* A lane's step has 0, 1, 2 or 4. */
    bool has_odd_scales, has_signs;

    HOST_DEVICE constexpr int d_at() const {
        return n_lookups * PLANE_BYTES;
    }
    HOST_DEVICE constexpr int scales_at() const {
        return d_at() + 32;
    }
    HOST_DEVICE constexpr int high_at() const {
        return scales_at() + (64 << has_odd_scales);
    }
    HOST_DEVICE constexpr int signs_at() const {
        return high_at() + high_bits * 64;
    }
    HOST_DEVICE constexpr int bytes() const {
        return signs_at() + has_signs * PLANE_BYTES;
    }
    /* A word of high bits has a nibble for each of 8 steps, in byte step % 4; the last four use the
     * upper nibbles. Runs of 8 steps that need less than a nibble share a word. A lane's run `half`
     * starts at bit place % 4 of the nibbles of word place / 4. */
    HOST_DEVICE constexpr unsigned high_place(unsigned lane, unsigned half) const {
        return (lane * 2 + half) * high_bits;
    }
};

/* IQ1's shift is the twelfth bit of its index. */
constexpr GridLayout grid_layout(tensor_type type) {
    switch (type) {
    case TYPE_IQ1_S: return {1, 4, false, false};
    case TYPE_IQ1_M: return {1, 4, true, false};
    case TYPE_IQ2_XXS: return {1, 0, false, true};
    case TYPE_IQ2_XS: return {1, 1, true, true};
    case TYPE_IQ2_S: return {1, 2, true, true};
    case TYPE_IQ3_XXS: return {2, 0, false, true};
    case TYPE_IQ3_S: return {2, 2, false, true};
    default: return {};
    }
}

/* In each half of the word, lanes 2i and 2i + 1 transpose their bytes. */
DEVICE uint32_t trade_bytes(uint32_t word) {
    return permute_bytes(word, __shfl_xor_sync(ALL_LANES, word, 1),
                         lane_index() & 1 ? 0x3715 : 0x6240);
}
/* Lanes that are two apart transpose the halves of their words. */
DEVICE uint32_t trade_halves(uint32_t word) {
    return permute_bytes(word, __shfl_xor_sync(ALL_LANES, word, 2),
                         lane_index() & 2 ? 0x3276 : 0x5410);
}

/* With one lookup, lane t reads the entry for operand register t. Each of the entry's nibbles has a
 * free bit, which takes the weight's sign; a word of the sign plane holds those bits for four
 * steps. With two lookups, lane t reads entry t / 2 of row t % 2 for each quartet, and the signs
 * are laid out for quartet_bits(). */
template <int LOOKUPS>
struct GridTile {
    GridLayout layout;
    const Codebook *codebook;
    uint4 levels;
    uint4 low[LOOKUPS], signs;
    uint32_t high[2], scales;
    Halves d;

    /* Fields that all types with this many lookups share become constants. */
    DEVICE GridTile(GridLayout grid, const Codebook *book)
        : layout{LOOKUPS, grid.high_bits, LOOKUPS == 1 && grid.has_odd_scales,
                 LOOKUPS == 2 || grid.has_signs},
          codebook(book), levels(book->lane_levels()) {}

    DEVICE int bytes() const {
        return layout.bytes();
    }

    DEVICE void load(const uint8_t *tile, uint64_t policy) {
        const unsigned lane = lane_index();
#pragma unroll
        for (int i = 0; i < LOOKUPS; i++)
            low[i] = read_tile<uint4>(tile + i * PLANE_BYTES, lane, policy);
#pragma unroll
        for (int half = 0; half < 2; half++)
            high[half] = read_tile<uint32_t>(tile + layout.high_at(),
                                             layout.high_place(lane, half) / 4, policy);
        signs =
            layout.has_signs ? read_tile<uint4>(tile + layout.signs_at(), lane, policy) : uint4{};
        d = read_tile<Halves>(tile + layout.d_at(), lane / 4, policy);
        scales =
            read_tile<uint32_t>(tile + layout.scales_at(), lane >> !layout.has_odd_scales, policy);
    }

    DEVICE uint32_t entry(int step, int lookup) const {
        const uint32_t run = high[step / 8] >> layout.high_place(lane_index(), step / 8) % 4;
        const uint32_t high_bytes = run >> (step / 4 % 2 * 4 + lookup) &
                                    ((1U << layout.high_bits / LOOKUPS) - 1) * 0x01010101U;
        return __ldg(codebook->entries + permute_bytes(word_of(low[lookup], step / 4), high_bytes,
                                                       0xCC40 + step % 4 * 0x1111));
    }

    /* Returns the scales of both rows. */
    DEVICE Halves scale(int step) const {
        const uint32_t own = permute_bytes(
            scales, 0, layout.has_odd_scales ? 0x3210 : 0x2200 + lane_index() % 2 * 0x1111);
        const int field = step / 2 % 2 + (LOOKUPS == 1 ? step % 2 * 2 : 0);
        const Halves both = halves_multiply_add(stream_field<4, 0>([&](int) { return own; }, field),
                                                halves_multiply(d, whole_halves(2)), d);
        return __shfl_sync(ALL_LANES, both, step / 4, 4);
    }

    /* The levels that four nibbles name, with the signs in the top bits of four bytes. */
    DEVICE uint2 quartet(uint32_t nibbles, uint32_t sign_bytes) const {
        const uint32_t bottoms = permute_bytes(levels.x, levels.y, nibbles);
        const uint32_t tops =
            permute_bytes(levels.z, levels.w, nibbles) ^ (sign_bytes & 0x80808080);
        return {permute_bytes(bottoms, tops, 0x5140), permute_bytes(bottoms, tops, 0x7362)};
    }

    DEVICE uint4 operand(int step) const {
        uint2 first, second;
        if constexpr (LOOKUPS == 1) {
            const uint32_t negative = move_bits(word_of(signs, step / 4), step % 4, 2) & 0x44444444;
            const uint32_t nibbles = trade_halves(trade_bytes(entry(step, 0) | negative));
            first = quartet(nibbles, 0);
            second = quartet(nibbles >> 16, 0);
        } else {
            first = quartet(trade_bytes(entry(step, 0)), quartet_bits(signs, step, 0, 7));
            second = quartet(trade_bytes(entry(step, 1)), quartet_bits(signs, step, 1, 7));
        }
        return scale_rows({first.x, first.y, second.x, second.y}, scale(step));
    }
};
