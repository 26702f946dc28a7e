/* What each block format means. In F32 every product here is exact and only a final addition
 * rounds, so any correct decoder gives the same values. */
#include "quant/decode.h"

#include <math.h>

#include "quant/blocks.h"
#include "quant/codebooks.h"
#include "quant/subblocks.h"

/* Defines decode_<type> from a body that writes the weights `w` of one block `b`. The block is
 * copied first, because the source may be unaligned. */
#define DECODER(type, block_weights)                                                               \
    static void unpack_##type(float *restrict w, const block_##type *restrict b);                  \
    void decode_##type(float *values, const void *blocks, size_t n) {                              \
        for (size_t i = 0; i < n / (block_weights); i++) {                                         \
            block_##type block;                                                                    \
            memcpy(&block, (const char *)blocks + i * sizeof block, sizeof block);                 \
            unpack_##type(values + i * (block_weights), &block);                                   \
        }                                                                                          \
    }                                                                                              \
    static void unpack_##type(float *restrict w, const block_##type *restrict b)

static int bits(uint32_t field, int first, int count) {
    return (int)((field >> first) & ((1U << count) - 1));
}

static uint32_t word_of(const uint8_t bytes[4]) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

void decode_f32(float *values, const void *blocks, size_t n) {
    memcpy(values, blocks, n * sizeof *values);
}

DECODER(f16, 1) {
    *w = f16_to_f32(*b);
}

DECODER(bf16, 1) {
    *w = bf16_to_f32(*b);
}

/* Blocks of 32. */

/* w = scale * q + offset, where q has its low four bits in `qs` and its fifth in `high`. */
static void unpack_linear(float *restrict w, const uint8_t *restrict qs, uint32_t high, float scale,
                          float offset) {
    for (int i = 0; i < 16; i++) {
        w[i] = scale * (bits(qs[i], 0, 4) + 16 * bits(high, i, 1)) + offset;
        w[i + 16] = scale * (bits(qs[i], 4, 4) + 16 * bits(high, i + 16, 1)) + offset;
    }
}

static void unpack_levels(float *restrict w, const uint8_t *restrict qs, const int8_t levels[16],
                          float scale) {
    for (int i = 0; i < 16; i++) {
        w[i] = scale * levels[bits(qs[i], 0, 4)];
        w[i + 16] = scale * levels[bits(qs[i], 4, 4)];
    }
}

DECODER(q8_0, SMALL_BLOCK) {
    const float d = f16_to_f32(b->d);
    for (int i = 0; i < SMALL_BLOCK; i++)
        w[i] = d * b->qs[i];
}

DECODER(q4_0, SMALL_BLOCK) {
    const float d = f16_to_f32(b->d);
    unpack_linear(w, b->qs, 0, d, -8 * d);
}

DECODER(q4_1, SMALL_BLOCK) {
    unpack_linear(w, b->qs, 0, f16_to_f32(b->d), f16_to_f32(b->m));
}

DECODER(q5_0, SMALL_BLOCK) {
    const float d = f16_to_f32(b->d);
    unpack_linear(w, b->qs, word_of(b->qh), d, -16 * d);
}

DECODER(q5_1, SMALL_BLOCK) {
    unpack_linear(w, b->qs, word_of(b->qh), f16_to_f32(b->d), f16_to_f32(b->m));
}

DECODER(iq4_nl, SMALL_BLOCK) {
    unpack_levels(w, b->qs, iq4_levels, f16_to_f32(b->d));
}

DECODER(mxfp4, SMALL_BLOCK) {
    unpack_levels(w, b->qs, mxfp4_levels, ldexpf(1, b->e - 128));
}

/* Blocks of 256, in sub-blocks `j` of 16 or 32 weights that each have a scale. */

/* Two bits for weight `i` of sub-block `j` of 16. */
static int two_bits(const uint8_t qs[64], int j, int i) {
    return bits(qs[32 * (j / 8) + 16 * (j % 2) + i], 2 * (j / 2 % 4), 2);
}

DECODER(q2_k, SUPER_BLOCK) {
    const float d = f16_to_f32(b->d), dmin = f16_to_f32(b->dmin);
    for (int j = 0; j < 16; j++, w += 16) {
        const float scale = d * bits(b->sc[j], 0, 4), minimum = dmin * bits(b->sc[j], 4, 4);
        for (int i = 0; i < 16; i++)
            w[i] = scale * two_bits(b->qs, j, i) - minimum;
    }
}

DECODER(q3_k, SUPER_BLOCK) {
    const float d = f16_to_f32(b->d);
    for (int j = 0; j < 16; j++, w += 16) {
        const int low = bits(b->sc[j % 8], 4 * (j / 8), 4);
        const float scale = d * (low + 16 * bits(b->sc[8 + j % 4], 2 * (j / 4), 2) - 32);
        for (int i = 0; i < 16; i++)
            w[i] =
                scale * (two_bits(b->qs, j, i) + 4 * bits(b->qh[16 * (j % 2) + i], j / 2, 1) - 4);
    }
}

/* Decodes Q5_K, and Q4_K, which is the same without the high bits. */
static void unpack_six_bit_scaled(float *restrict w, float d, float dmin, const uint8_t sc[12],
                                  const uint8_t *restrict qs, const uint8_t *restrict qh) {
    for (int j = 0; j < 8; j++, w += 32) {
        const int s =
            j < 4 ? bits(sc[j], 0, 6) : bits(sc[j + 4], 0, 4) + 16 * bits(sc[j - 4], 6, 2);
        const int m =
            j < 4 ? bits(sc[j + 4], 0, 6) : bits(sc[j + 4], 4, 4) + 16 * bits(sc[j], 6, 2);
        const float scale = d * s, minimum = dmin * m;
        for (int i = 0; i < 32; i++) {
            const int q = bits(qs[32 * (j / 2) + i], 4 * (j % 2), 4) + 16 * bits(qh[i], j, 1);
            w[i] = scale * q - minimum;
        }
    }
}

DECODER(q4_k, SUPER_BLOCK) {
    static const uint8_t no_high_bits[32];
    unpack_six_bit_scaled(w, f16_to_f32(b->d), f16_to_f32(b->dmin), b->sc, b->qs, no_high_bits);
}

DECODER(q5_k, SUPER_BLOCK) {
    unpack_six_bit_scaled(w, f16_to_f32(b->d), f16_to_f32(b->dmin), b->sc, b->qs, b->qh);
}

DECODER(q6_k, SUPER_BLOCK) {
    const float d = f16_to_f32(b->d);
    for (int j = 0; j < 16; j++, w += 16) {
        const float scale = d * b->sc[j];
        for (int i = 0; i < 16; i++) {
            const int low = bits(b->ql[64 * (j / 8) + 16 * (j % 4) + i], 4 * (j / 4 % 2), 4);
            w[i] = scale * (low + 16 * two_bits(b->qh, j, i) - 32);
        }
    }
}

DECODER(iq4_xs, SUPER_BLOCK) {
    const float d = f16_to_f32(b->d);
    const uint8_t *qs = b->qs;
    for (int j = 0; j < 8; j++, w += 32, qs += 16) {
        const int s = bits(b->sl[j / 2], 4 * (j % 2), 4) + 16 * bits(b->sh, 2 * j, 2) - 32;
        unpack_levels(w, qs, iq4_levels, d * s);
    }
}

/* Blocks of 256, in groups `g` of 8 weights that come from a grid. */

static int odd_scale(uint32_t field, int first, int count) {
    return 2 * bits(field, first, count) + 1;
}

/* Seven stored signs; the eighth makes their parity even. */
static int seven_signs(uint32_t field, int first) {
    const int signs = bits(field, first, 7);
    return signs + 128 * __builtin_parity(signs);
}

static void unpack_iq2(float *w, float scale, uint16_t entry, int signs) {
    for (int k = 0; k < 8; k++)
        w[k] = 0.125F * scale * (iq2_levels[bits(entry, 2 * k, 2)] * (1 - 2 * bits(signs, k, 1)));
}

/* `entries` holds two entries of the grid, of 12 bits each. */
static void unpack_iq3(float *w, float scale, const int8_t levels[8], uint32_t entries, int signs) {
    for (int k = 0; k < 8; k++)
        w[k] = scale * (levels[bits(entries, 3 * k, 3)] * (1 - 2 * bits(signs, k, 1)));
}

static void unpack_iq1(float *w, float scale, uint16_t entry, int shift_down) {
    for (int k = 0; k < 8; k++)
        w[k] = scale * (iq1_levels[bits(entry, 2 * k, 2)] + (shift_down ? -0.125F : 0.125F));
}

DECODER(iq2_xxs, SUPER_BLOCK) {
    const float d = f16_to_f32(b->d);
    for (int g = 0; g < 32; g++, w += 8) {
        const uint32_t u = word_of(b->sub[g / 4].u);
        unpack_iq2(w, d * odd_scale(u, 28, 4), iq2_xxs_grid[b->sub[g / 4].qs[g % 4]],
                   seven_signs(u, 7 * (g % 4)));
    }
}

DECODER(iq2_xs, SUPER_BLOCK) {
    const float d = f16_to_f32(b->d);
    for (int g = 0; g < 32; g++, w += 8)
        unpack_iq2(w, d * odd_scale(b->sc[g / 4], 4 * (g / 2 % 2), 4),
                   iq2_xs_grid[bits(b->qs[g], 0, 9)], seven_signs(b->qs[g], 9));
}

DECODER(iq2_s, SUPER_BLOCK) {
    const float d = f16_to_f32(b->d);
    for (int g = 0; g < 32; g++, w += 8)
        unpack_iq2(w, d * odd_scale(b->sc[g / 4], 4 * (g / 2 % 2), 4),
                   iq2_s_grid[b->qs[g] + 256 * bits(b->qh[g / 4], 2 * (g % 4), 2)], b->sg[g]);
}

DECODER(iq3_xxs, SUPER_BLOCK) {
    const float d = 0.25F * f16_to_f32(b->d);
    const uint8_t *qs = b->qs;
    for (int g = 0; g < 32; g++, w += 8, qs += 2) {
        const uint32_t u = word_of(b->u[g / 4]);
        const uint32_t entries = iq3_xxs_grid[qs[0]] | iq3_xxs_grid[qs[1]] << 12;
        unpack_iq3(w, d * odd_scale(u, 28, 4), iq3_xxs_levels, entries,
                   seven_signs(u, 7 * (g % 4)));
    }
}

DECODER(iq3_s, SUPER_BLOCK) {
    const float d = f16_to_f32(b->d);
    const uint8_t *qs = b->qs;
    for (int g = 0; g < 32; g++, w += 8, qs += 2) {
        const int high = bits(b->qh[g / 4], 2 * (g % 4), 2);
        const uint32_t entries =
            iq3_s_grid[qs[0] + 256 * (high % 2)] | iq3_s_grid[qs[1] + 256 * (high / 2)] << 12;
        unpack_iq3(w, d * odd_scale(b->sc[g / 8], 4 * (g / 4 % 2), 4), iq3_s_levels, entries,
                   b->sg[g]);
    }
}

DECODER(iq1_s, SUPER_BLOCK) {
    const float d = f16_to_f32(b->d);
    for (int g = 0; g < 32; g++, w += 8) {
        const uint16_t high = b->qh[g / 4];
        unpack_iq1(w, d * odd_scale(high, 12, 3),
                   iq1_grid[b->qs[g] + 256 * bits(high, 3 * (g % 4), 3)], bits(high, 15, 1));
    }
}

DECODER(iq1_m, SUPER_BLOCK) {
    uint16_t d_bits = 0;
    for (int i = 0; i < 4; i++)
        d_bits |= bits(b->sc[i], 12, 4) << (4 * i);
    const float d = f16_to_f32(d_bits);
    for (int g = 0; g < 32; g++, w += 8) {
        const int high = bits(b->qh[g / 2], 4 * (g % 2), 4);
        unpack_iq1(w, d * odd_scale(b->sc[g / 8], 3 * (g / 2 % 4), 3),
                   iq1_grid[b->qs[g] + 256 * bits(high, 0, 3)], bits(high, 3, 1));
    }
}

/* The table types and the trellis types. A row's scale is F32 in some, so their products round. */

static void decode_table_row(float *w, tensor_type type, const void *row, size_t n) {
    for (int j = 0; j < (int)(n / SUBBLOCK); j++) {
        const table_subblock sub = table_subblock_at(type, row, j, iq2_kl_pairs);
        const int shift = sub.is_shifted ? table_format_of(type).shift : 0;
        for (int i = 0; i < SUBBLOCK; i++)
            *w++ = sub.d * sub.scale * (table_level(type, sub.codes[i]) + shift);
    }
}

static void decode_trellis_row(float *w, tensor_type type, const void *row, size_t n) {
    for (int j = 0; j < (int)(n / SUBBLOCK); j++) {
        const trellis_subblock sub = trellis_subblock_at(type, row, j, iq4_levels);
        for (int i = 0; i < SUBBLOCK; i++)
            *w++ = sub.d * sub.scale * trellis_level(type, &sub, i);
    }
}

#define ROW_DECODER(name, type, kind)                                                              \
    void decode_##name(float *values, const void *blocks, size_t n) {                              \
        decode_##kind##_row(values, type, blocks, n);                                              \
    }

ROW_DECODER(nvfp4, TYPE_NVFP4, table)
ROW_DECODER(q6_0, TYPE_Q6_0, table)
ROW_DECODER(iq2_k, TYPE_IQ2_K, table)
ROW_DECODER(iq3_k, TYPE_IQ3_K, table)
ROW_DECODER(iq4_k, TYPE_IQ4_K, table)
ROW_DECODER(iq5_k, TYPE_IQ5_K, table)
ROW_DECODER(iq6_k, TYPE_IQ6_K, table)
ROW_DECODER(iq2_ks, TYPE_IQ2_KS, table)
ROW_DECODER(iq3_ks, TYPE_IQ3_KS, table)
ROW_DECODER(iq4_ks, TYPE_IQ4_KS, table)
ROW_DECODER(iq5_ks, TYPE_IQ5_KS, table)
ROW_DECODER(iq4_kss, TYPE_IQ4_KSS, table)
ROW_DECODER(iq2_kl, TYPE_IQ2_KL, table)
ROW_DECODER(iq1_kt, TYPE_IQ1_KT, trellis)
ROW_DECODER(iq2_kt, TYPE_IQ2_KT, trellis)
ROW_DECODER(iq3_kt, TYPE_IQ3_KT, trellis)
ROW_DECODER(iq4_kt, TYPE_IQ4_KT, trellis)
