/* Any bits make a valid block once its scales are finite, so blocks are random bytes with their
 * scales written over them. */
#include "quant/synthetic.h"

#include <math.h>

#include "base/random.h"
#include "base/sizes.h"
#include "quant/half.h"
#include "quant/type_table.h"

/* These are the last columns of type_table.h. */
typedef struct {
    float unit_rms, offset_ratio;
    int scale_at;
} scale_rule;

#define SCALE_RULE(TYPE, name, block_weights, encode, row_scale_bytes, ...)                        \
    [TYPE_##TYPE] = {__VA_ARGS__},
static const scale_rule scale_rules[TYPE_ID_LIMIT] = {FOR_EACH_QUANTIZED_TYPE(SCALE_RULE)};

static void fill_bytes(uint8_t *bytes, size_t size, uint64_t *rng) {
    const uint64_t key = random_next(rng);
    size_t done = 0;
    for (; done + 8 <= size; done += 8)
        memcpy(bytes + done, &(uint64_t){random_at(key, done)}, 8);
    memcpy(bytes + done, &(uint64_t){random_at(key, done)}, size - done);
}

static void write_scale(uint8_t *block, tensor_type type, float scale) {
    const scale_rule *how = &scale_rules[type];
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
    const float typical = spread / scale_rules[type].unit_rms;
    fill_bytes(blocks, size, rng);
    for (size_t at = 0; at < size; at += step) {
        const float u = random_signed(rng);
        write_scale((uint8_t *)blocks + at, type, typical * (u + copysignf(0.5F, u)));
    }
}
