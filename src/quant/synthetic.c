/* Any bits make a valid block once its scales are finite, so blocks are random bytes with their
 * scales written over them. */
#include "quant/synthetic.h"

#include <math.h>
#include <stddef.h>

#include "base/random.h"
#include "base/sizes.h"
#include "quant/blocks.h"
#include "quant/half.h"

typedef struct {
    float unit_rms;     /* The root mean square of random weights whose scale is 1. */
    int scale_at;       /* The offset of `d` in the block, if rows have no scale. */
    float offset_ratio; /* The F16 after `d` is this multiple of it. 0 if there is none. */
} recipe;

static const recipe recipes[TYPE_ID_LIMIT] = {
    [TYPE_Q8_0] = {73.9F, 0, 0},
    [TYPE_Q4_0] = {4.64F, 0, 0},
    [TYPE_Q4_1] = {4.61F, 0, -7.5F},
    [TYPE_Q5_0] = {9.25F, 0, 0},
    [TYPE_Q5_1] = {9.23F, 0, -15.5F},
    [TYPE_IQ4_NL] = {67.4F, 0, 0},
    [TYPE_MXFP4] = {5.85F, 0, 0},
    [TYPE_Q2_K] = {13.9F, offsetof(block_q2_k, d), 1.5F},
    [TYPE_Q3_K] = {43.3F, offsetof(block_q3_k, d), 0},
    [TYPE_Q4_K] = {258, 0, 7.5F},
    [TYPE_Q5_K] = {527, 0, 15.5F},
    [TYPE_Q6_K] = {1366, offsetof(block_q6_k, d), 0},
    [TYPE_IQ4_XS] = {1246, 0, 0},
    [TYPE_IQ2_XXS] = {53.4F, 0, 0},
    [TYPE_IQ2_XS] = {55.9F, 0, 0},
    [TYPE_IQ2_S] = {56.4F, 0, 0},
    [TYPE_IQ3_XXS] = {142, 0, 0},
    [TYPE_IQ3_S] = {140, 0, 0},
    [TYPE_IQ1_S] = {7.2F, 0, 0},
    [TYPE_IQ1_M] = {7.2F, offsetof(block_iq1_m, sc), 0},
    [TYPE_NVFP4] = {305, 0, 0},
    [TYPE_Q6_0] = {18.5F, 0, 0},
    [TYPE_IQ2_K] = {85, 0, 0},
    [TYPE_IQ3_K] = {628, 0, 0},
    [TYPE_IQ4_K] = {1241, 0, 0},
    [TYPE_IQ5_K] = {1230, 0, 0},
    [TYPE_IQ6_K] = {4785, 0, 0},
    [TYPE_IQ2_KS] = {171, 0, 0},
    [TYPE_IQ3_KS] = {319, 0, 0},
    [TYPE_IQ4_KS] = {5000, 0, 0},
    [TYPE_IQ5_KS] = {4970, 0, 0},
    [TYPE_IQ4_KSS] = {5000, 0, 0},
    [TYPE_IQ2_KL] = {543, 0, 0},
    [TYPE_IQ1_KT] = {2500, 0, 0},
    [TYPE_IQ2_KT] = {2600, 0, 0},
    [TYPE_IQ3_KT] = {324, 0, 0},
    [TYPE_IQ4_KT] = {1373, 0, 0},
};

static void fill_bytes(uint8_t *bytes, size_t size, uint64_t *rng) {
    const uint64_t key = random_next(rng);
    size_t done = 0;
    for (; done + 8 <= size; done += 8)
        memcpy(bytes + done, &(uint64_t){random_at(key, done)}, 8);
    memcpy(bytes + done, &(uint64_t){random_at(key, done)}, size - done);
}

static void write_scale(uint8_t *block, tensor_type type, float scale) {
    const recipe *how = &recipes[type];
    uint8_t *field = block + how->scale_at;
    const uint16_t d = f32_to_f16(scale);
    if (type == TYPE_MXFP4) {
        /* The nearest power of two; its exponent is stored with a bias one above F32's. */
        *field = (uint8_t)((f32_to_bits(fabsf(scale) * (float)M_SQRT2) >> 23) + 1);
    } else if (quant_format_of(type)->row_scale_bytes == sizeof scale) {
        memcpy(field, &scale, sizeof scale);
    } else if (type == TYPE_IQ1_M) {
        for (int i = 0; i < 4; i++)
            field[2 * i + 1] = (field[2 * i + 1] & 15) | (d >> (4 * i) & 15) << 4;
    } else {
        memcpy(field, &d, sizeof d);
        if (how->offset_ratio != 0)
            memcpy(field + sizeof d, &(uint16_t){f32_to_f16(how->offset_ratio * scale)}, sizeof d);
    }
}

static void fill_floats(uint8_t *out, tensor_type type, size_t n, float spread, uint64_t *rng) {
    float values[SUPER_BLOCK];
    for (size_t done = 0; done < n; done += SUPER_BLOCK) {
        const size_t count = MIN(n - done, SUPER_BLOCK);
        for (size_t i = 0; i < count; i++)
            values[i] = sqrtf(3) * spread * random_signed(rng);
        quant_format_of(type)->encode(out + quant_row_bytes(type, done), values, count);
    }
}

void quant_fill_random_rows(void *blocks, tensor_type type, size_t n, size_t n_rows, float spread,
                            uint64_t *rng) {
    const quant_format *format = quant_format_of(type);
    if (format->block_weights == 1) {
        fill_floats(blocks, type, n * n_rows, spread, rng);
        return;
    }
    const size_t row_bytes = quant_row_bytes(type, n), size = n_rows * row_bytes;
    const size_t step = format->row_scale_bytes ? row_bytes : (size_t)format->block_bytes;
    const float typical = spread / recipes[type].unit_rms;
    fill_bytes(blocks, size, rng);
    for (size_t at = 0; at < size; at += step) {
        const float u = random_signed(rng);
        write_scale((uint8_t *)blocks + at, type, typical * (u + copysignf(0.5F, u)));
    }
}
