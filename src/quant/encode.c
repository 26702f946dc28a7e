#include "quant/encode.h"

#include <math.h>

#include "base/sizes.h"
#include "quant/blocks.h"
#include "quant/codebooks.h"
#include "quant/half.h"

/* Defines encode_<type> from a body that fills one block `b` from the weights `w`. */
#define ENCODER(type, block_weights)                                                               \
    static void pack_##type(block_##type *restrict b, const float *restrict w);                    \
    void encode_##type(void *blocks, const float *values, size_t n) {                              \
        for (size_t i = 0; i < n / (block_weights); i++) {                                         \
            block_##type block;                                                                    \
            pack_##type(&block, values + i * (block_weights));                                     \
            memcpy((char *)blocks + i * sizeof block, &block, sizeof block);                       \
        }                                                                                          \
    }                                                                                              \
    static void pack_##type(block_##type *restrict b, const float *restrict w)

void encode_f32(void *blocks, const float *values, size_t n) {
    memcpy(blocks, values, n * sizeof *values);
}

ENCODER(f16, 1) {
    *b = f32_to_f16(*w);
}

ENCODER(bf16, 1) {
    *b = f32_to_bf16(*w);
}

/* The first weight of the largest magnitude, with its sign. */
static float extreme(const float *w) {
    float best = 0;
    for (int i = 0; i < SMALL_BLOCK; i++)
        if (fabsf(w[i]) > fabsf(best) || isnan(w[i]))
            best = w[i];
    return best;
}

static float reciprocal(float d) {
    return d == 0 ? 0 : 1 / d;
}

/* Truncates to an integer in [low, high]. A NaN gives a value in that range too. */
static int clamp(float x, int low, int high) {
    return x > (float)low ? (int)MIN(x, (float)high) : low;
}

/* Codes 0..top for w = d * (code - (top + 1) / 2). Returns d. */
static uint16_t fit_centred(uint8_t *codes, const float *w, int top) {
    const float centre = 0.5F * (float)(top + 1);
    const float d = extreme(w) / -centre, r = reciprocal(d);
    for (int i = 0; i < SMALL_BLOCK; i++)
        codes[i] = clamp(w[i] * r + (centre + 0.5F), 0, top);
    return f32_to_f16(d);
}

/* Codes 0..top for w = d * code + m. Returns d. */
static uint16_t fit_range(uint8_t *codes, uint16_t *m, const float *w, int top) {
    float low = w[0], high = w[0];
    for (int i = 1; i < SMALL_BLOCK; i++) {
        low = w[i] < low || isnan(w[i]) ? w[i] : low;
        high = MAX(w[i], high);
    }
    const float d = (high - low) / (float)top, r = reciprocal(d);
    for (int i = 0; i < SMALL_BLOCK; i++)
        codes[i] = clamp((w[i] - low) * r + 0.5F, 0, top);
    *m = f32_to_f16(low);
    return f32_to_f16(d);
}

static void pack_low_bits(uint8_t qs[16], const uint8_t *codes) {
    for (int i = 0; i < 16; i++)
        qs[i] = (codes[i] & 15) | (codes[i + 16] & 15) << 4;
}

static void pack_fifth_bits(uint8_t qh[4], const uint8_t *codes) {
    memset(qh, 0, 4);
    for (int i = 0; i < SMALL_BLOCK; i++)
        qh[i / 8] |= (codes[i] >> 4) << (i % 8);
}

ENCODER(q8_0, SMALL_BLOCK) {
    const float d = fabsf(extreme(w)) / 127, r = reciprocal(d);
    b->d = f32_to_f16(d);
    for (int i = 0; i < SMALL_BLOCK; i++)
        b->qs[i] = clamp(roundf(w[i] * r), -127, 127);
}

ENCODER(q4_0, SMALL_BLOCK) {
    uint8_t codes[SMALL_BLOCK];
    b->d = fit_centred(codes, w, 15);
    pack_low_bits(b->qs, codes);
}

ENCODER(q4_1, SMALL_BLOCK) {
    uint8_t codes[SMALL_BLOCK];
    b->d = fit_range(codes, &b->m, w, 15);
    pack_low_bits(b->qs, codes);
}

ENCODER(q5_0, SMALL_BLOCK) {
    uint8_t codes[SMALL_BLOCK];
    b->d = fit_centred(codes, w, 31);
    pack_low_bits(b->qs, codes);
    pack_fifth_bits(b->qh, codes);
}

ENCODER(q5_1, SMALL_BLOCK) {
    uint8_t codes[SMALL_BLOCK];
    b->d = fit_range(codes, &b->m, w, 31);
    pack_low_bits(b->qs, codes);
    pack_fifth_bits(b->qh, codes);
}

/* The weight of the largest magnitude gets the first level, and each other weight its nearest. */
ENCODER(iq4_nl, SMALL_BLOCK) {
    const float d = extreme(w) / iq4_levels[0], r = reciprocal(d);
    uint8_t codes[SMALL_BLOCK] = {0};
    for (int level = 1; level < 16; level++) {
        const float boundary = 0.5F * (float)(iq4_levels[level - 1] + iq4_levels[level]);
        for (int i = 0; i < SMALL_BLOCK; i++)
            codes[i] += w[i] * r >= boundary;
    }
    b->d = f32_to_f16(d);
    pack_low_bits(b->qs, codes);
}
