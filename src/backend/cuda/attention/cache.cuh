/* Cache rows on the card. They are GGUF blocks, encoded exactly as quant/encode.c does it. */
#pragma once

#include <type_traits>

#include "backend/cuda/weights/packed.cuh"
#include "quant/blocks.h"

DEVICE uint8_t *cache_row(const cache_rows &cache, const int32_t *pages, int position) {
    const size_t row = (size_t)pages[position / PAGE_ROWS] * PAGE_ROWS + position % PAGE_ROWS;
    return (uint8_t *)cache.data + row * cache.row_bytes;
}

/* X(type, what its rows are made of). */
struct block_brain_float {
    uint16_t bits;
};
#define CACHE_TYPES(X)                                                                             \
    X(F32, float)                                                                                  \
    X(F16, Half)                                                                                   \
    X(BF16, block_brain_float)                                                                     \
    X(Q8_0, block_q8_0)                                                                            \
    X(Q5_1, block_q5_1)                                                                            \
    X(Q5_0, block_q5_0)                                                                            \
    X(Q4_1, block_q4_1)                                                                            \
    X(Q4_0, block_q4_0)                                                                            \
    X(IQ4_NL, block_iq4_nl)

/* Calls `use` with a null pointer to this type's blocks. */
template <class Use>
DEVICE void with_cache_type(tensor_type type, Use use) {
    switch (type) {
#define CASE(name, Block)                                                                          \
    case TYPE_##name: use((Block *)nullptr); break;
        CACHE_TYPES(CASE)
#undef CASE
    default: break;
    }
}

template <class Block>
constexpr bool HAS_MINIMUM = std::is_same_v<Block, block_q4_1> || std::is_same_v<Block, block_q5_1>;
template <class Block>
constexpr bool HAS_FIFTH_BIT =
    std::is_same_v<Block, block_q5_0> || std::is_same_v<Block, block_q5_1>;
template <class Block>
constexpr bool HAS_LEVELS = std::is_same_v<Block, block_iq4_nl>;

/* IQ4_NL's level for a code, plus 128. */
DEVICE uint32_t biased_level(uint32_t code) {
    const uint64_t levels = code < 8 ? 0x766A5D4F3F2D1801 : 0xF1D9C5B5A6998D81;
    return levels >> code % 8 * 8 & 0xFF;
}

/* Two neighbouring bytes, one in each half. */
DEVICE uint32_t spread_bytes(const void *pair) {
    return __byte_perm(*(const uint16_t *)pair, 0, 0x4140);
}

/* Codes below 1024, one in each half, less `zero`, as F16. */
DEVICE Halves codes_less(uint32_t codes, int zero) {
    return halves_subtract(codes | whole_halves(1024), whole_halves(1024 + zero));
}

/* Values i and i + 1 of a block. */
DEVICE Halves decode_pair(const block_q8_0 &b, int i) {
    return halves_multiply(codes_less(spread_bytes(b.qs + i) ^ 0x800080, 128), first_twice(b.d));
}
template <class Block>
DEVICE Halves decode_pair(const Block &b, int i) {
    uint32_t codes = spread_bytes(b.qs + i % 16) >> i / 16 * 4 & 0xF000F;
    if constexpr (HAS_FIFTH_BIT<Block>)
        codes |= (b.qh[i / 8] >> i % 8 & 3) * 0x80010 & 0x100010;
    if constexpr (HAS_LEVELS<Block>)
        codes = biased_level(codes & 15) | biased_level(codes >> 16) << 16;
    if constexpr (HAS_MINIMUM<Block>)
        return halves_multiply_add(codes_less(codes, 0), first_twice(b.d), first_twice(b.m));
    const int zero = HAS_LEVELS<Block> ? 128 : HAS_FIFTH_BIT<Block> ? 16 : 8;
    return halves_multiply(codes_less(codes, zero), first_twice(b.d));
}

/* Eight values of a row, from a column that is a multiple of 8, as F16. */
template <class Block>
DEVICE uint4 cache_load_8(Block *, const uint8_t *row, int column) {
    const Block &b = ((const Block *)row)[column / SMALL_BLOCK];
    const int i = column % SMALL_BLOCK;
    return {decode_pair(b, i), decode_pair(b, i + 2), decode_pair(b, i + 4), decode_pair(b, i + 6)};
}
DEVICE uint4 cache_load_8(Half *, const uint8_t *row, int column) {
    return ((const uint4 *)row)[column / 8];
}
DEVICE uint4 cache_load_8(float *, const uint8_t *row, int column) {
    return halves_from(load_4((const float *)row + column),
                       load_4((const float *)row + column + 4));
}
DEVICE uint4 cache_load_8(block_brain_float *, const uint8_t *row, int column) {
    const uint4 pairs = ((const uint4 *)row)[column / 8];
    const auto convert = [](uint32_t pair) {
        return halves_from(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000));
    };
    return {convert(pairs.x), convert(pairs.y), convert(pairs.z), convert(pairs.w)};
}

constexpr float HADAMARD_SCALE = 0.17677669529663687F; /* 1 / sqrt(32) */

/* Turns the 32 values that four neighbouring lanes hold. The whole warp calls it. */
DEVICE uint4 quad_hadamard(uint4 eight) {
    const Halves plus = halves_from(1.0F, 1.0F), minus = halves_from(-1.0F, -1.0F);
    Halves pairs[4] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
    for (Halves &pair : pairs) {
        pair = halves_multiply(pair, halves_from(HADAMARD_SCALE, HADAMARD_SCALE));
        pair = halves_multiply_add(pair, halves_from(1.0F, -1.0F), __byte_perm(pair, 0, 0x1032));
#pragma unroll
        for (int distance = 1; distance < 4; distance *= 2)
            pair = halves_multiply_add(pair, lane_index() & distance ? minus : plus,
                                       __shfl_xor_sync(ALL_LANES, pair, distance));
    }
    const auto sum = [=](Halves a, Halves b) { return halves_multiply_add(a, plus, b); };
    const Halves a = sum(pairs[0], pairs[1]), b = halves_subtract(pairs[0], pairs[1]),
                 c = sum(pairs[2], pairs[3]), d = halves_subtract(pairs[2], pairs[3]);
    return {sum(a, c), sum(b, d), halves_subtract(a, c), halves_subtract(b, d)};
}

/* Encoding is by a warp, a value to each lane. */

DEVICE float warp_hadamard(float value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const float partner = __shfl_xor_sync(ALL_LANES, value, distance);
        value = lane_index() & distance ? partner - value : value + partner;
    }
    return value * HADAMARD_SCALE;
}

/* The first value of the largest magnitude, with its sign; or a NaN. */
DEVICE float warp_extreme(float value) {
    const uint32_t magnitude = __float_as_uint(value) & 0x7FFFFFFF;
    const unsigned holders = __ballot_sync(ALL_LANES, magnitude == warp_max(magnitude));
    return __shfl_sync(ALL_LANES, value, __ffs(holders) - 1);
}
DEVICE float in_steps(float value, float step) {
    return __fmul_rn(value, step == 0 ? 0 : 1 / step);
}
DEVICE int clamped(float value, int low, int high) {
    return (int)fminf(fmaxf(value, (float)low), (float)high);
}

DEVICE void warp_encode(block_q8_0 &b, float value) {
    const float d = fabsf(warp_extreme(value)) / 127;
    b.qs[lane_index()] = (int8_t)clamped(roundf(in_steps(value, d)), -127, 127);
    if (lane_index() == 0)
        b.d = half_from(d);
}
template <class Block>
DEVICE void warp_encode(Block &b, float value) {
    constexpr int TOP = HAS_FIFTH_BIT<Block> ? 31 : 15;
    const int lane = lane_index();
    float d = warp_extreme(value);
    int code = 0;
    if constexpr (HAS_MINIMUM<Block>) {
        const float low = d == d ? -warp_reduce(-value, Larger()) : d;
        d = (warp_reduce(value, Larger()) - low) / TOP;
        code = clamped(in_steps(value - low, d) + 0.5F, 0, TOP);
        if (lane == 0)
            b.m = half_from(low);
    } else if constexpr (HAS_LEVELS<Block>) {
        d /= -127;
        for (int level = 1; level < 16; level++)
            code += in_steps(value, d) >=
                    0.5F * (float)(biased_level(level - 1) + biased_level(level)) - 128;
    } else {
        d /= -0.5F * (TOP + 1);
        code = clamped(in_steps(value, d) + (0.5F * TOP + 1), 0, TOP);
    }
    const int upper = __shfl_xor_sync(ALL_LANES, code, 16);
    if (lane < 16)
        b.qs[lane] = (uint8_t)((code & 15) | upper << 4);
    if constexpr (HAS_FIFTH_BIT<Block>) {
        const unsigned fifth_bits = __ballot_sync(ALL_LANES, code >= 16);
        if (lane < 4)
            b.qh[lane] = (uint8_t)(fifth_bits >> lane * 8);
    }
    if (lane == 0)
        b.d = half_from(d);
}

DEVICE void encode_one(float &to, float value) {
    to = value;
}
DEVICE void encode_one(Half &to, float value) {
    to = half_from(value);
}
DEVICE void encode_one(block_brain_float &to, float value) {
    const uint32_t bits = __float_as_uint(value);
    to.bits = value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
}

/* Lanes hold 32 consecutive columns, of which those past the row's end are dropped. */
DEVICE void warp_cache_store(const cache_rows &cache, uint8_t *row, int column, float value) {
    if (cache.rotated)
        value = warp_hadamard(value);
    with_cache_type(cache.type, [&](auto *blocks) {
        blocks = (decltype(blocks))row;
        if constexpr (sizeof *blocks > sizeof(float))
            warp_encode(blocks[column / SMALL_BLOCK], value);
        else if (column < cache.width)
            encode_one(blocks[column], value);
    });
}
