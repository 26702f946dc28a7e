/* The tiles of types whose weights are linear in their codes, and what all tiles are built from.
 *
 * A stream is a run of 32-bit words whose low halves hold one sequence of packed fields and whose
 * high halves another, so that one mask yields two values. A field that crosses into the next word
 * has its low bits there, where they need no shift. In a CodedTile, a lane has four streams of
 * codes, one for each register of the operand, with a field per step. */
#pragma once

#include "backend/cuda/warp.cuh"

constexpr int STRIP_ROWS = 16, TILE_COLUMNS = 256, TILE_STEPS = 16;
constexpr int PLANE_BYTES = 512; /* A plane is one 16-byte load for each lane. */

/* Returns a whole number from 1 to 2047 as an F16 value in both halves. */
HOST_DEVICE constexpr Halves whole_halves(int n) {
    int exponent = 0;
    for (int bit = 1; bit <= 10; bit++)
        exponent += n >> bit != 0;
    return (uint32_t)((exponent + 15) << 10 | (n << (10 - exponent) & 1023)) * 0x10001U;
}

/* A field of a stream, shifted into the mantissas of two F16 values. mask() isolates it. */
template <int BITS>
struct Field {
    uint32_t bits;
    int offset;

    template <class Words>
    DEVICE Field(Words word, int index) : bits(word(index * BITS / 16)), offset(index * BITS % 16) {
        constexpr bool WITHIN_BYTES = 8 % BITS == 0;
        if (offset + BITS > 16) {
            const int n_low = offset + BITS - 16;
            bits = blend_bits(word(index * BITS / 16 + 1), bits >> (16 - BITS),
                              ((1U << n_low) - 1) * 0x10001U);
            offset = 0;
        } else if (offset + BITS > (WITHIN_BYTES ? 8 : 10)) {
            const int shift = WITHIN_BYTES ? 8 : MIN(offset, 6); /* Fields can share a shift. */
            bits >>= shift;
            offset -= shift;
        }
    }
    DEVICE uint32_t mask() const {
        return (((1U << BITS) - 1) << offset) * 0x10001U;
    }
};

/* Field `index` of a stream, less ZERO, as exact F16 values. No conversion is needed: the field
 * becomes part of the mantissa of a power of two, which is then subtracted. Each value is also
 * halved as often as its half of `halvings` says. */
template <int BITS, int ZERO, class Words>
DEVICE Halves stream_field(Words word, int index, uint32_t halvings = 0) {
    const Field<BITS> field(word, index);
    const int power = 1024 >> field.offset;
    const Halves base = whole_halves(power) - (halvings << 10);
    return halves_subtract(BITS == 8 && index % 2 ? permute_bytes(word(index / 2), base, 0x7351)
                                                  : blend_bits(field.bits, base, field.mask()),
                           whole_halves(power + ZERO) - (halvings << 10));
}

/* Item `index` of an array in a tile. Tiles read their bytes in no other way. */
template <class T>
DEVICE T read_tile(const uint8_t *array, unsigned index, uint64_t policy) {
    if constexpr (sizeof(T) == sizeof(uint4))
        return load_streaming((const T *)array + index, policy);
    else
        return load_field((const T *)array + index);
}

DEVICE uint32_t word_of(const uint4 &words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

/* Bytes 2 * index and 2 * index + 1 of a word, less ZERO, as exact F16 values. */
template <int ZERO>
DEVICE Halves byte_pair(uint32_t bytes, int index) {
    return halves_subtract(permute_bytes(bytes, whole_halves(1024), index ? 0x5352 : 0x5150),
                           whole_halves(1024 + ZERO));
}

DEVICE uint32_t move_bits(uint32_t word, int from, int to) {
    return from < to ? word << (to - from) : word >> (from - to);
}

/* A quartet is half of a lane's step: two weights of each of its rows, in the bytes of a word. In a
 * plane with a bit for each weight, this moves a quartet's to bit `to` of each byte. */
DEVICE uint32_t quartet_bits(const uint4 &plane, int step, int half, int to) {
    return move_bits(word_of(plane, step / 4), step % 4 * 2 + half, to);
}

/* The scales of a lane's two rows, g and g + 8, come in three kinds. Each takes BYTES of a tile,
 * and applies itself to the codes of one step. */

DEVICE uint4 scale_rows(uint4 codes, Halves both) {
    return {
        halves_multiply(codes.x, first_twice(both)), halves_multiply(codes.y, second_twice(both)),
        halves_multiply(codes.z, first_twice(both)), halves_multiply(codes.w, second_twice(both))};
}

/* `first` and `second` each hold the scale and the offset of one row. */
DEVICE uint4 scale_and_offset_rows(uint4 codes, Halves first, Halves second) {
    const auto apply = [](Halves values, Halves both) {
        return halves_multiply_add(values, first_twice(both), second_twice(both));
    };
    return {apply(codes.x, first), apply(codes.y, second), apply(codes.z, first),
            apply(codes.w, second)};
}

/* An F16 scale per 32 columns; a word holds both rows'. In memory: [2][8 pairs] of four words. */
struct DirectScales {
    static constexpr int BYTES = 256;
    uint4 words[2];

    DEVICE void load(const uint8_t *from, uint64_t policy) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            words[i] = read_tile<uint4>(from + i * 128, lane_index() / 4, policy);
    }
    DEVICE uint4 apply(int step, uint4 codes) const {
        return scale_rows(codes, word_of(words[step / 8], step / 2 % 4));
    }
};

/* Scales that are whole numbers times an F16 factor. The four lanes that share two rows each
 * compute a quarter of them, from a stream of FIELDS fields, and exchange them by shuffles. In
 * memory come each lane's first word; its second, which two lanes share if each needs only a byte
 * of each half; and a factor for every FACTOR_LANES lanes. */
template <int FIELD_BITS, int ZERO, int FIELDS, int LANES>
struct SharedScales {
    static constexpr int BITS = FIELD_BITS, LANE_FIELDS = FIELDS, FACTOR_LANES = LANES;
    static constexpr int SECOND_LANES = FIELDS * BITS == 24 ? 2 : 1;
    static constexpr int FACTORS_AT = 32 + 32 / SECOND_LANES; /* This counts words. */
    static constexpr int BYTES = (FACTORS_AT + 32 / FACTOR_LANES) * 4;
    uint32_t first, second;
    Halves factor;

    DEVICE void load(const uint8_t *from, uint64_t policy) {
        first = read_tile<uint32_t>(from, lane_index(), policy);
        second = read_tile<uint32_t>(from + 4 * 32, lane_index() / SECOND_LANES, policy);
        factor = read_tile<Halves>(from + 4 * FACTORS_AT, lane_index() / FACTOR_LANES, policy);
    }
    /* Returns one scale. `index` counts through the fields of all four lanes. */
    DEVICE Halves product(int index, uint32_t halvings = 0) const {
        const auto word = [&](int i) {
            return i ? second >> lane_index() % SECOND_LANES * 8 : first;
        };
        const Halves own =
            halves_multiply(stream_field<BITS, ZERO>(word, index % FIELDS, halvings), factor);
        return __shfl_sync(ALL_LANES, own, index / FIELDS, 4);
    }
};

/* Both rows' signed scales, one per 16 columns; the factor is both rows' d. */
template <int BITS>
struct SignedScales : SharedScales<BITS, 1 << (BITS - 1), TILE_STEPS / 4, 4> {
    DEVICE uint4 apply(int step, uint4 codes) const {
        return scale_rows(codes, this->product(step));
    }
};

/* A (scale, minimum) per GROUP columns, for one row and then the other; the factor is (d, -dmin).
 */
template <int BITS, int GROUP>
struct ScalesAndMinimums : SharedScales<BITS, 0, TILE_COLUMNS / GROUP / 2, 2> {
    DEVICE uint4 apply(int step, uint4 codes, uint32_t halvings = 0) const {
        const int group = step * 16 / GROUP;
        return scale_and_offset_rows(codes, this->product(group, halvings),
                                     this->product(TILE_COLUMNS / GROUP + group, halvings));
    }
};

/* One lane's share of a tile of BITS-bit codes. In memory: BITS planes of codes, then the scales.
 */
template <int CODE_BITS, int ZERO_CODE, class ScaleKind>
struct CodedTile {
    using Scales = ScaleKind;
    static constexpr int BITS = CODE_BITS, ZERO = ZERO_CODE, CODE_BYTES = BITS * PLANE_BYTES;
    static constexpr int BYTES = CODE_BYTES + Scales::BYTES;

    /* Wide codes would take too many registers, and are read as they are needed. */
    static constexpr bool HELD = BITS <= 6;
    uint4 held[BITS];
    const uint8_t *codes;
    uint64_t policy;
    Scales scales;

    DEVICE static int bytes() {
        return BYTES;
    }

    DEVICE void load(const uint8_t *tile, uint64_t cache_policy) {
        policy = cache_policy;
        scales.load(tile + CODE_BYTES, policy);
        codes = tile;
        if constexpr (HELD)
#pragma unroll
            for (int i = 0; i < BITS; i++)
                held[i] = read_tile<uint4>(codes + i * PLANE_BYTES, lane_index(), policy);
    }

    /* Maps steps to fields, and back. Two steps that share a scale get the same offset. */
    DEVICE static int field_of(int step) {
        return BITS == 4 ? step / 4 * 4 + step % 2 * 2 + step / 2 % 2 : step;
    }

    /* The words that serve one register of the operand. */
    DEVICE auto stream(int which) const {
        return [this, which](int i) {
            return word_of(HELD ? held[i]
                                : read_tile<uint4>(codes + i * PLANE_BYTES, lane_index(), policy),
                           which);
        };
    }

    DEVICE uint4 operand(int step) const {
        const auto code = [&](int which) {
            return stream_field<BITS, ZERO>(stream(which), field_of(step));
        };
        return scales.apply(step, {code(0), code(1), code(2), code(3)});
    }
};

/* F16 weights, stored as the operands themselves. There are too many to hold in registers. */
struct HalfTile {
    static constexpr int BYTES = TILE_STEPS * PLANE_BYTES;
    const uint8_t *operands;
    uint64_t policy;

    DEVICE static int bytes() {
        return BYTES;
    }
    DEVICE void load(const uint8_t *tile, uint64_t cache_policy) {
        policy = cache_policy;
        operands = tile;
    }
    DEVICE uint4 operand(int step) const {
        return read_tile<uint4>(operands + step * PLANE_BYTES, lane_index(), policy);
    }
};
