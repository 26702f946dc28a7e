/* The vectors of arm64 with the dot product of bytes, which its two sets of kernels share. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_NEON_H
#define GLOAM_BACKEND_CPU_KERNELS_NEON_H

#include <arm_neon.h>

enum { LANES = 4, N_REGISTERS = 32, WIDE_FLIP = 0 };

#include "backend/cpu/kernels/vector.h"

INLINE words load_quads(const uint8_t *const *rows, size_t at) {
    return (words)vld1q_u8(rows[0] + at);
}

INLINE void load_quad_pairs(words *first, words *second, const uint8_t *const *rows, size_t at) {
    *first = load_quads(rows, at);
    *second = load_quads(rows, at + 16);
}

INLINE words low_halves(words a, words b) {
    return (words)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
}

INLINE words high_halves(words a, words b) {
    return (words)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
}

INLINE void transpose_quads(words v[4]) {
    const words low01 = vzip1q_u32(v[0], v[1]), high01 = vzip2q_u32(v[0], v[1]);
    const words low23 = vzip1q_u32(v[2], v[3]), high23 = vzip2q_u32(v[2], v[3]);
    v[0] = low_halves(low01, low23);
    v[1] = high_halves(low01, low23);
    v[2] = low_halves(high01, high23);
    v[3] = high_halves(high01, high23);
}

INLINE quad add_quads(floats v) {
    return v;
}

INLINE ints load_signed_bytes(const void *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_word(from)))));
}

INLINE floats load_f16(const void *from) {
    return vcvt_f32_f16((float16x4_t)vld1_u8(from));
}

INLINE floats load_bf16(const void *from) {
    return (floats)vshll_n_u16((uint16x4_t)vld1_u8(from), 16);
}

INLINE floats low_f16(words v) {
    return vcvt_f32_f16((float16x4_t)vmovn_u32(v));
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return vfmaq_f32(c, a, b);
}

INLINE words pick_bytes(words from, words indices) {
    return (words)vqtbl1q_u8((uint8x16_t)from, (uint8x16_t)indices & (NO_BYTE | 15));
}

/* One load serves four steps. An intrinsic's lane must be a literal. */
INLINE ints dot_step(ints sums, words weights, const int8_t *inputs, ptrdiff_t word,
                     byte_range range) {
    (void)range;
    const int8x16_t w = (int8x16_t)weights, x = vld1q_s8(inputs + word / 4 * 16);
    switch (word % 4) {
    case 0: return vdotq_laneq_s32(sums, w, x, 0);
    case 1: return vdotq_laneq_s32(sums, w, x, 1);
    case 2: return vdotq_laneq_s32(sums, w, x, 2);
    default: return vdotq_laneq_s32(sums, w, x, 3);
    }
}

#endif
