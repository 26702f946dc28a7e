/* The fields of GGUF blocks, for the types that have tiles of their own. */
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

/* Value number `at` of an F32, F16 or BF16 array. */
DEVICE float plain_value(const void *values, tensor_type type, size_t at) {
    if (type == TYPE_F32)
        return ((const float *)values)[at];
    const uint16_t half = ((const uint16_t *)values)[at];
    return type == TYPE_F16 ? half_to_float(half) : __uint_as_float((uint32_t)half << 16);
}
