/* What the blocks of NVFP4 and of ik_llama.cpp's types mean. In all of them, a sub-block of 16
 * weights is d * scale * level, with levels that fit a signed byte. A table type looks its levels
 * up, and a trellis type computes them. The scalar decoders and CUDA's repacking share this file.
 */
#ifndef GLOAM_QUANT_SUBBLOCKS_H
#define GLOAM_QUANT_SUBBLOCKS_H

#include <stdbool.h>
#include <stdlib.h>

#include "quant/blocks.h"
#include "quant/codebooks.h"
#include "quant/half.h"
#include "quant/tensor_type.h"

enum { SUBBLOCK = 16, N_SUBBLOCKS = SUPER_BLOCK / SUBBLOCK };

/* Item `index` of bytes that are packed with items of 1, 2 or 4 bits. */
QUANT_INLINE int packed_item(const uint8_t *data, int n_bits, int index) {
    return data[index * n_bits / 8] >> (index * n_bits % 8) & ((1 << n_bits) - 1);
}

QUANT_INLINE uint32_t short_from(const uint8_t *data) {
    return data[0] | (uint32_t)data[1] << 8;
}

QUANT_INLINE uint32_t word_from(const uint8_t *data) {
    return short_from(data) | short_from(data + 2) << 16;
}

QUANT_INLINE float f16_from(const uint8_t *data) {
    return f16_to_f32((uint16_t)short_from(data));
}

/* In the two functions below: the block that follows a row's scale of that many bytes. */
#define BLOCK_AFTER(scale_bytes, name)                                                             \
    ((const block_##name *)(row + (scale_bytes)) + index / N_SUBBLOCKS)

/* ---- Table types ---- */

typedef struct {
    uint8_t code_bits;     /* 0 if it is not a table type. */
    uint8_t scale_weights; /* 16, or 32 if two sub-blocks share their scale and their shift. */
    uint8_t shift;         /* What a sub-block may add to its levels. */
} table_format;

static inline table_format table_format_with(uint8_t code_bits, uint8_t scale_weights,
                                             uint8_t shift) {
    const table_format format = {code_bits, scale_weights, shift};
    return format;
}

static inline table_format table_format_of(tensor_type type) {
    switch (type) {
    case TYPE_NVFP4: return table_format_with(4, 16, 0);
    case TYPE_Q6_0: return table_format_with(6, 32, 0);
    case TYPE_IQ2_K: return table_format_with(2, 16, 5);
    case TYPE_IQ3_K: return table_format_with(3, 16, 4);
    case TYPE_IQ4_K: return table_format_with(4, 16, 4);
    case TYPE_IQ5_K: return table_format_with(5, 16, 2);
    case TYPE_IQ6_K: return table_format_with(6, 16, 1);
    case TYPE_IQ2_KS: return table_format_with(2, 32, 5);
    case TYPE_IQ2_KL: return table_format_with(3, 32, 0); /* Its pairs are looked up first. */
    case TYPE_IQ3_KS: return table_format_with(3, 32, 4);
    case TYPE_IQ4_KS:
    case TYPE_IQ4_KSS: return table_format_with(4, 32, 4);
    case TYPE_IQ5_KS: return table_format_with(5, 32, 2);
    default: return table_format_with(0, 0, 0);
    }
}

static inline int table_level(tensor_type type, int code) {
    switch (table_format_of(type).code_bits) {
    case 2: return iq2_k_levels[code];
    case 3: return iq3_k_levels[code];
    case 4: return type == TYPE_NVFP4 ? mxfp4_levels[code] : iq4_levels[code];
    case 5: return iq5_k_levels[code];
    default: return type == TYPE_Q6_0 ? code - 32 : iq6_k_levels[code];
    }
}

typedef struct {
    float d, scale;
    bool is_shifted;
    uint8_t codes[SUBBLOCK];
} table_subblock;

/* Takes `n_bits` of each code of sub-block `j`, and puts them at bit `to`. Weights lie in stripes
 * of `stripe` bytes: the first in the bytes' low bits, the next ones above them. */
QUANT_INLINE void take_codes(table_subblock *sub, int to, const uint8_t *data, int n_bits,
                             int stripe, int j) {
    const int first = j * SUBBLOCK, per_byte = 8 / n_bits;
    data += (size_t)(first / (stripe * per_byte)) * stripe;
    for (int i = 0; i < SUBBLOCK; i++)
        sub->codes[i] |=
            packed_item(data + (first + i) % stripe, n_bits, (first + i) / stripe % per_byte) << to;
}

QUANT_INLINE void set_scales(table_subblock *sub, float d, int scale, int is_shifted) {
    sub->d = d, sub->scale = (float)scale, sub->is_shifted = is_shifted;
}

/* The scale byte of IQ4_KS and its relatives. */
QUANT_INLINE void set_ks_scales(table_subblock *sub, const uint8_t *row, int byte) {
    set_scales(sub, f32_from_bits(word_from(row)), (byte & 254) - 127, byte & 1);
}

/* NVFP4's scales are E4M3 without its sign, and its NaN counts as 0. They are halved here, because
 * the levels are doubled. */
QUANT_INLINE float nvfp4_scale(int byte) {
    return byte == 0x7F ? 0 : 128 * f16_to_f32((uint16_t)((byte & 0x7F) << 7));
}

/* Sub-block `index` of a row. `pairs` is iq2_kl_pairs, where the caller can read it. */
QUANT_INLINE table_subblock table_subblock_at(tensor_type type, const uint8_t *row, int index,
                                              const uint8_t *pairs) {
    const int j = index % N_SUBBLOCKS, k = j / 2; /* k counts runs of 32 weights. */
    table_subblock sub = {0, 0, false, {0}};
    switch (type) {
    case TYPE_NVFP4: {
        const block_nvfp4 *b = (const block_nvfp4 *)(row + 4) + index / 4;
        take_codes(&sub, 0, b->qs, 4, 8, j % 4);
        sub.d = f32_from_bits(word_from(row)), sub.scale = nvfp4_scale(b->sc[j % 4]);
        break;
    }
    case TYPE_Q6_0: {
        const block_q6_0 *b = (const block_q6_0 *)row + index / 2;
        take_codes(&sub, 0, b->qs, 4, 16, j % 2);
        for (int i = 0; i < SUBBLOCK; i++)
            sub.codes[i] |= packed_item(b->qh + i % 8, 2, i / 8 * 2 + j % 2) << 4;
        sub.d = 1, sub.scale = f16_from(b->d);
        break;
    }
    case TYPE_IQ2_K: {
        const block_iq2_k *b = BLOCK_AFTER(0, iq2_k);
        take_codes(&sub, 0, b->qs, 2, 32, j);
        set_scales(&sub, f16_from(b->d), packed_item(b->sl, 4, j) - 8, packed_item(b->extra, 1, j));
        break;
    }
    case TYPE_IQ3_K: {
        const block_iq3_k *b = BLOCK_AFTER(0, iq3_k);
        const int scale = (2 * packed_item(b->sl, 4, j) + 1) * (1 - 2 * packed_item(b->sh, 1, j));
        take_codes(&sub, 0, b->qs, 2, 32, j);
        take_codes(&sub, 2, b->qh, 1, 32, j);
        set_scales(&sub, f16_from(b->d), scale, packed_item(b->extra, 1, j));
        break;
    }
    case TYPE_IQ4_K: {
        const block_iq4_k *b = BLOCK_AFTER(0, iq4_k);
        const int scale = packed_item(b->sl, 4, j) + 16 * packed_item(b->sh, 2, j) - 32;
        take_codes(&sub, 0, b->qs, 4, 16, j);
        set_scales(&sub, f16_from(b->d), scale, packed_item(b->extra, 1, j));
        break;
    }
    case TYPE_IQ5_K: {
        const block_iq5_k *b = BLOCK_AFTER(0, iq5_k);
        const int scale = packed_item(b->sl, 4, j) + 16 * packed_item(b->sh, 2, j) - 32;
        take_codes(&sub, 0, b->qs, 4, 32, j);
        take_codes(&sub, 4, b->qh, 1, 32, j);
        set_scales(&sub, f16_from(b->d), scale, packed_item(b->extra, 1, j));
        break;
    }
    case TYPE_IQ6_K: {
        const block_iq6_k *b = BLOCK_AFTER(0, iq6_k);
        take_codes(&sub, 0, b->qs, 4, 32, j);
        take_codes(&sub, 4, b->qh, 2, 32, j);
        set_scales(&sub, f16_from(b->d), b->sc[j], packed_item(b->extra, 1, j));
        break;
    }
    case TYPE_IQ2_KS: {
        const block_iq2_ks *b = BLOCK_AFTER(2, iq2_ks);
        const int scale = packed_item(b->sl, 4, k) + 16 * (b->sh >> k & 1) - 16;
        take_codes(&sub, 0, b->qs, 2, 32, j);
        set_scales(&sub, f16_from(row), scale, b->extra >> k & 1);
        break;
    }
    case TYPE_IQ3_KS: {
        const block_iq3_ks *b = BLOCK_AFTER(2, iq3_ks);
        const int scale = packed_item(b->sl + k % 4, 4, k / 4) + 16 * (b->sh >> k & 1) - 16;
        take_codes(&sub, 0, b->qs, 2, 32, j);
        take_codes(&sub, 2, b->qh, 1, 32, j);
        set_scales(&sub, f16_from(row), scale, b->extra >> k & 1);
        break;
    }
    case TYPE_IQ4_KS: {
        const block_iq4_ks *b = BLOCK_AFTER(4, iq4_ks);
        take_codes(&sub, 0, b->qs, 4, 16, j);
        set_ks_scales(&sub, row, b->sc[k]);
        break;
    }
    case TYPE_IQ5_KS: {
        const block_iq5_ks *b = BLOCK_AFTER(4, iq5_ks);
        take_codes(&sub, 0, b->qs, 4, 32, j);
        take_codes(&sub, 4, b->qh, 1, 32, j);
        set_ks_scales(&sub, row, b->sc[k]);
        break;
    }
    case TYPE_IQ4_KSS: {
        const uint8_t *qs = BLOCK_AFTER(4, iq4_kss)->qs + (size_t)k * 16;
        int scale_byte = 0;
        for (int i = 0; i < SUBBLOCK; i += 2) {
            const uint32_t stored = short_from(qs + i) & ~1U, codes = stored ^ stored >> 1;
            sub.codes[i] = codes >> (j % 2 * 4) & 15;
            sub.codes[i + 1] = codes >> (j % 2 * 4 + 8) & 15;
            scale_byte |= (qs[i] & 1) << i / 2;
        }
        set_ks_scales(&sub, row, scale_byte);
        break;
    }
    default: {
        const block_iq2_kl *b = BLOCK_AFTER(2, iq2_kl);
        const int scale = packed_item(b->sl + k % 4, 4, k / 4) + 16 * packed_item(b->sh, 2, k) - 32;
        for (int i = 0; i < SUBBLOCK; i++) {
            const int at = j % 2 * 8 + i / 2;
            const int pair =
                packed_item(&b->qs[k / 2 * 16 + at], 4, k % 2) + 16 * (b->qh[at] >> k & 1);
            sub.codes[i] = (uint8_t)packed_item(pairs + pair, 4, i % 2);
        }
        set_scales(&sub, f16_from(row), scale, false);
    }
    }
    return sub;
}

/* ---- Trellis types ---- */

QUANT_INLINE bool is_trellis_type(tensor_type type) {
    return type == TYPE_IQ1_KT || type == TYPE_IQ2_KT || type == TYPE_IQ3_KT || type == TYPE_IQ4_KT;
}

QUANT_INLINE float trellis_gain(tensor_type type) {
    return type == TYPE_IQ2_KT ? IQ2_KT_GAIN : type == TYPE_IQ3_KT ? IQ3_KT_GAIN : 1;
}

QUANT_INLINE int trellis_seed_weights(tensor_type type) {
    return type == TYPE_IQ4_KT ? 4 : 8;
}

typedef struct {
    float d, scale;
    uint16_t seeds[4];
    uint16_t signs; /* In IQ3_KT, these replace the signs of the levels. */
} trellis_subblock;

/* Sub-block `index` of a row. `scales` is iq4_levels, where the caller can read it. */
QUANT_INLINE trellis_subblock trellis_subblock_at(tensor_type type, const uint8_t *row, int index,
                                                  const int8_t *scales) {
    const int j = index % N_SUBBLOCKS, k = j / 2;
    trellis_subblock sub = {f32_from_bits(word_from(row)) * trellis_gain(type), 0, {0}, 0};
    if (type == TYPE_IQ1_KT) {
        const block_iq1_kt *b = BLOCK_AFTER(4, iq1_kt);
        sub.scale = scales[b->sc[k] & 15];
        for (int s = 2 * j; s < 2 * j + 2; s++)
            sub.seeds[s % 2] = (uint16_t)(b->ql[s] | packed_item(b->qh + s % 16, 4, s / 16) << 8 |
                                          (b->sc[k] >> (4 + s % 4) & 1) << 12);
    } else if (type == TYPE_IQ4_KT) {
        const block_iq4_kt *b = BLOCK_AFTER(4, iq4_kt);
        const uint32_t u = word_from(b->u[k]);
        sub.scale = (float)(u >> 1 & 127) - 64;
        for (int s = 4 * j; s < 4 * j + 4; s++)
            sub.seeds[s % 4] = (uint16_t)(b->ql[s] | packed_item(b->qh + s % 32, 4, s / 32) << 8 |
                                          (u >> (8 + s % 8 * 3) & 7) << 12 | (u & 1) << 15);
    } else {
        const bool has_signs = type == TYPE_IQ3_KT; /* They follow what it shares with IQ2_KT. */
        const block_iq2_kt *b =
            has_signs ? (const block_iq2_kt *)BLOCK_AFTER(4, iq3_kt) : BLOCK_AFTER(4, iq2_kt);
        const int scale = packed_item(b->sc + k % 4, 4, k / 4);
        sub.scale = (float)(has_signs ? scale : scales[scale]);
        for (int s = 2 * j; s < 2 * j + 2; s++)
            sub.seeds[s % 2] = (uint16_t)short_from(b->seeds + (size_t)s * 2);
        for (int i = 0; has_signs && i < SUBBLOCK; i++)
            sub.signs |= (BLOCK_AFTER(4, iq3_kt)->sg[j % 2 * SUBBLOCK + i] >> k & 1) << i;
    }
    return sub;
}

QUANT_INLINE int trellis_level(tensor_type type, const trellis_subblock *sub, int i) {
    const int n = trellis_seed_weights(type);
    uint32_t state = sub->seeds[i / n] + TRELLIS_OFFSET;
    for (int step = 0; step <= i % n; step++)
        state *= TRELLIS_MULTIPLIER;
    const int level = (int)((state & TRELLIS_MASK) * 0x01010101U >> 24) - TRELLIS_MEAN;
    /* GCC 12 miscompiles the shorter form, a negation if the two signs differ. */
    return type == TYPE_IQ3_KT ? abs(level) * (1 - 2 * (sub->signs >> i & 1)) : level;
}

#undef BLOCK_AFTER

#endif
