/* The fields of GGUF blocks. quant/decode.c says what they mean. */
#pragma once

#include "backend/cuda/warp.cuh"
#include "quant/blocks.h"

template <class Block>
constexpr int BLOCK_WEIGHTS = sizeof(Block) <= sizeof(block_q8_0) ? SMALL_BLOCK : SUPER_BLOCK;

DEVICE uint32_t bits(uint32_t value, int first, int count) {
    return value >> first & ((1U << count) - 1);
}

/* Each type's fields, unsigned: weight i's code, and sub-block j's scale and minimum. */

DEVICE uint32_t code(const block_q4_0 &b, int i) {
    return bits(b.qs[i % 16], i / 16 * 4, 4);
}
DEVICE uint32_t code(const block_q5_0 &b, int i) {
    return bits(b.qs[i % 16], i / 16 * 4, 4) | bits(b.qh[i / 8], i % 8, 1) << 4;
}
DEVICE uint32_t code(const block_q8_0 &b, int i) {
    return b.qs[i] + 128;
}
DEVICE uint32_t code(const block_q2_k &b, int i) {
    return bits(b.qs[i / 128 * 32 + i % 32], i / 32 % 4 * 2, 2);
}
DEVICE uint32_t code(const block_q3_k &b, int i) {
    return bits(b.qs[i / 128 * 32 + i % 32], i / 32 % 4 * 2, 2) | bits(b.qh[i % 32], i / 32, 1)
                                                                      << 2;
}
DEVICE uint32_t code(const block_q4_k &b, int i) {
    return bits(b.qs[i / 64 * 32 + i % 32], i / 32 % 2 * 4, 4);
}
DEVICE uint32_t code(const block_q5_k &b, int i) {
    return bits(b.qs[i / 64 * 32 + i % 32], i / 32 % 2 * 4, 4) | bits(b.qh[i % 32], i / 32, 1) << 4;
}
DEVICE uint32_t code(const block_q6_k &b, int i) {
    return bits(b.ql[i / 128 * 64 + i % 64], i / 64 % 2 * 4, 4) |
           bits(b.qh[i / 128 * 32 + i % 32], i / 32 % 4 * 2, 2) << 4;
}

DEVICE uint32_t scale(const block_q3_k &b, int j) {
    return bits(b.sc[j % 8], j / 8 * 4, 4) | bits(b.sc[8 + j % 4], j / 4 * 2, 2) << 4;
}
DEVICE uint32_t scale(const block_q6_k &b, int j) {
    return b.sc[j] + 128;
}

/* The scale in the low half, the minimum in the high. */
DEVICE uint32_t scale_and_minimum(const block_q2_k &b, int j) {
    return bits(b.sc[j], 0, 4) | bits(b.sc[j], 4, 4) << 16;
}
template <class Block>
DEVICE uint32_t scale_and_minimum(const Block &b, int j) {
    if (j < 4)
        return bits(b.sc[j], 0, 6) | bits(b.sc[j + 4], 0, 6) << 16;
    return bits(b.sc[j + 4], 0, 4) | bits(b.sc[j - 4], 6, 2) << 4 | bits(b.sc[j + 4], 4, 4) << 16 |
           bits(b.sc[j], 6, 2) << 20;
}

/* ---- The types of a LevelTile. Codes below 8 stand for the negative levels. ---- */

DEVICE uint32_t nibble(const uint8_t *qs, int i) {
    return bits(qs[i / 32 * 16 + i % 16], i / 16 % 2 * 4, 4);
}

struct LevelWeight {
    uint32_t code;
    uint32_t scale; /* The field of its 32 columns. */
    Half d;         /* Only IQ4_XS has this. */
};

DEVICE LevelWeight level_weight(const block_q4_1 &b, int i) {
    return {nibble(b.qs, i), b.d | (uint32_t)b.m << 16};
}
DEVICE LevelWeight level_weight(const block_q5_1 &b, int i) {
    return {nibble(b.qs, i) | bits(b.qh[i / 8], i % 8, 1) << 4, b.d | (uint32_t)b.m << 16};
}
DEVICE LevelWeight level_weight(const block_iq4_nl &b, int i) {
    return {nibble(b.qs, i), b.d};
}
DEVICE LevelWeight level_weight(const block_mxfp4 &b, int i) {
    return {nibble(b.qs, i) ^ 8, b.e};
}
DEVICE LevelWeight level_weight(const block_iq4_xs &b, int i) {
    const int j = i / 32;
    return {nibble(b.qs, i), bits(b.sl[j / 2], j % 2 * 4, 4) | bits(b.sh, 2 * j, 2) << 4, b.d};
}

/* Weight number `at` of an array of blocks. */
DEVICE LevelWeight level_weight(const void *blocks, tensor_type type, size_t at) {
    const size_t small = at / SMALL_BLOCK;
    const int i = at % SMALL_BLOCK;
    switch (type) {
    case TYPE_Q4_1: return level_weight(((const block_q4_1 *)blocks)[small], i);
    case TYPE_Q5_1: return level_weight(((const block_q5_1 *)blocks)[small], i);
    case TYPE_IQ4_NL: return level_weight(((const block_iq4_nl *)blocks)[small], i);
    case TYPE_MXFP4: return level_weight(((const block_mxfp4 *)blocks)[small], i);
    default:
        return level_weight(((const block_iq4_xs *)blocks)[at / SUPER_BLOCK], at % SUPER_BLOCK);
    }
}

/* A GridTile's types: group g of 8 weights is d * (2 * scale + 1) times its entries. */

struct GridGroup {
    Half d;
    uint32_t scale, signs, indices[2];
};

DEVICE uint32_t word_of(const uint8_t (&bytes)[4]) {
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}
DEVICE uint32_t seven_signs(uint32_t field, int first) {
    return bits(field, first, 7) | __popc(bits(field, first, 7)) % 2 << 7;
}

DEVICE GridGroup grid_group(const block_iq1_s &b, int g) {
    const uint32_t high = b.qh[g / 4];
    return {b.d, bits(high, 12, 3), 0, b.qs[g] | bits(high, g % 4 * 3, 3) << 8 | high >> 15 << 11};
}
DEVICE GridGroup grid_group(const block_iq1_m &b, int g) {
    const Half d = b.sc[0] >> 12 | b.sc[1] >> 12 << 4 | b.sc[2] >> 12 << 8 | b.sc[3] >> 12 << 12;
    return {d, bits(b.sc[g / 8], g / 2 % 4 * 3, 3), 0,
            b.qs[g] | bits(b.qh[g / 2], g % 2 * 4, 4) << 8};
}
DEVICE GridGroup grid_group(const block_iq2_xxs &b, int g) {
    const uint32_t u = word_of(b.sub[g / 4].u);
    return {b.d, u >> 28, seven_signs(u, g % 4 * 7), b.sub[g / 4].qs[g % 4]};
}
DEVICE GridGroup grid_group(const block_iq2_xs &b, int g) {
    return {b.d, bits(b.sc[g / 4], g / 2 % 2 * 4, 4), seven_signs(b.qs[g], 9), bits(b.qs[g], 0, 9)};
}
DEVICE GridGroup grid_group(const block_iq2_s &b, int g) {
    return {b.d, bits(b.sc[g / 4], g / 2 % 2 * 4, 4), b.sg[g],
            b.qs[g] | bits(b.qh[g / 4], g % 4 * 2, 2) << 8};
}
DEVICE GridGroup grid_group(const block_iq3_xxs &b, int g) {
    const uint32_t u = word_of(b.u[g / 4]);
    return {b.d, u >> 28, seven_signs(u, g % 4 * 7), b.qs[2 * g], b.qs[2 * g + 1]};
}
DEVICE GridGroup grid_group(const block_iq3_s &b, int g) {
    const uint32_t high = bits(b.qh[g / 4], g % 4 * 2, 2);
    return {b.d, bits(b.sc[g / 8], g / 4 % 2 * 4, 4), b.sg[g], b.qs[2 * g] | high % 2 << 8,
            b.qs[2 * g + 1] | high / 2 << 8};
}

/* The group that holds weight number `at` of an array of blocks. */
DEVICE GridGroup grid_group(const void *blocks, tensor_type type, size_t at) {
    const size_t block = at / SUPER_BLOCK;
    const int g = at % SUPER_BLOCK / 8;
    switch (type) {
    case TYPE_IQ1_S: return grid_group(((const block_iq1_s *)blocks)[block], g);
    case TYPE_IQ1_M: return grid_group(((const block_iq1_m *)blocks)[block], g);
    case TYPE_IQ2_XXS: return grid_group(((const block_iq2_xxs *)blocks)[block], g);
    case TYPE_IQ2_XS: return grid_group(((const block_iq2_xs *)blocks)[block], g);
    case TYPE_IQ2_S: return grid_group(((const block_iq2_s *)blocks)[block], g);
    case TYPE_IQ3_XXS: return grid_group(((const block_iq3_xxs *)blocks)[block], g);
    default: return grid_group(((const block_iq3_s *)blocks)[block], g);
    }
}

/* Value number `at` of an F32, F16 or BF16 array. */
DEVICE float plain_value(const void *values, tensor_type type, size_t at) {
    if (type == TYPE_F32)
        return ((const float *)values)[at];
    const uint16_t half = ((const uint16_t *)values)[at];
    return type == TYPE_F16 ? half_to_float(half) : __uint_as_float((uint32_t)half << 16);
}
