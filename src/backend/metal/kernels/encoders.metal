/* These write the nine cache types, which quant/encode.c defines. A thread encodes a block. */

INLINE ushort to_f16(float value) {
    return as_type<ushort>(half(value));
}

INLINE ushort to_bf16(float value) {
    const uint bits = as_type<uint>(value);
    return ushort(isnan(value) ? bits >> 16 | 0x40U : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

/* Returns the first value of the largest magnitude, with its sign. */
INLINE float block_extreme(threadgroup const float *w) {
    float best = 0.0F;
    for (int i = 0; i < SMALL_BLOCK; i++)
        best = fabs(w[i]) > fabs(best) || isnan(w[i]) ? w[i] : best;
    return best;
}

INLINE float inverse_of(float d) {
    return d == 0.0F ? 0.0F : 1.0F / d;
}

/* Truncates into [low, high], NaN included. */
INLINE int code_within(float x, int low, int high) {
    return x > float(low) ? int(fmin(x, float(high))) : low;
}

/* A weight's code is (w - low) / d + rounding, and at most `top`. */
struct Fit {
    float d, low, rounding;
    int top;
};

INLINE Fit fit_centred(threadgroup const float *w, int top) {
    const float centre = 0.5F * float(top + 1);
    return Fit{block_extreme(w) / -centre, 0.0F, centre + 0.5F, top};
}

INLINE Fit fit_range(threadgroup const float *w, int top) {
    float low = w[0], high = w[0];
    for (int i = 1; i < SMALL_BLOCK; i++) {
        low = w[i] < low || isnan(w[i]) ? w[i] : low;
        high = fmax(w[i], high);
    }
    return Fit{(high - low) / float(top), low, 0.5F, top};
}

/* Writes the scale and the codes' low bits, and returns their fifth bits. */
template <class Block>
INLINE uint pack_codes(device Block &b, threadgroup const float *w, Fit fit) {
    const float r = inverse_of(fit.d);
    uint fifth = 0U;
    for (int i = 0; i < 16; i++) {
        const uint first = uint(code_within((w[i] - fit.low) * r + fit.rounding, 0, fit.top));
        const uint second = uint(code_within((w[i + 16] - fit.low) * r + fit.rounding, 0, fit.top));
        b.qs[i] = uint8_t((first & 15U) | (second & 15U) << 4);
        fifth |= first >> 4 << i | second >> 4 << (i + 16);
    }
    b.d = to_f16(fit.d);
    return fifth;
}

INLINE void store_word(device uint8_t *bytes, uint word) {
    FOR_UNROLLED (i, 4)
        bytes[i] = uint8_t(word >> 8 * i);
}

INLINE void encode(device block_q8_0 &b, threadgroup const float *w) {
    const float d = fabs(block_extreme(w)) / 127.0F, r = inverse_of(d);
    b.d = to_f16(d);
    for (int i = 0; i < SMALL_BLOCK; i++)
        b.qs[i] = int8_t(code_within(round(w[i] * r), -127, 127));
}

INLINE void encode(device block_q4_0 &b, threadgroup const float *w) {
    pack_codes(b, w, fit_centred(w, 15));
}

INLINE void encode(device block_q5_0 &b, threadgroup const float *w) {
    store_word(b.qh, pack_codes(b, w, fit_centred(w, 31)));
}

INLINE void encode(device block_q4_1 &b, threadgroup const float *w) {
    const Fit fit = fit_range(w, 15);
    b.m = to_f16(fit.low);
    pack_codes(b, w, fit);
}

INLINE void encode(device block_q5_1 &b, threadgroup const float *w) {
    const Fit fit = fit_range(w, 31);
    b.m = to_f16(fit.low);
    store_word(b.qh, pack_codes(b, w, fit));
}

INLINE uint nearest_level(float x) {
    uint code = 0U;
    for (int i = 1; i < 16; i++)
        code += x >= 0.5F * float(iq4_levels[i - 1] + iq4_levels[i]) ? 1U : 0U;
    return code;
}

INLINE void encode(device block_iq4_nl &b, threadgroup const float *w) {
    const float d = block_extreme(w) / float(iq4_levels[0]), r = inverse_of(d);
    b.d = to_f16(d);
    for (int i = 0; i < 16; i++)
        b.qs[i] = uint8_t(nearest_level(w[i] * r) | nearest_level(w[i + 16] * r) << 4);
}

template <class Block>
INLINE void encode_blocks(device uint8_t *row, threadgroup const float *values, int n, int lane) {
    for (int i = lane; i < n / SMALL_BLOCK; i += SIMD_LANES)
        encode(reinterpret_cast<device Block *>(row)[i], values + i * SMALL_BLOCK);
}

/* One simdgroup encodes the row. */
INLINE void encode_row(int type, device uint8_t *row, threadgroup const float *values, int n,
                       int lane) {
    switch (type) {
    case TYPE_Q8_0: encode_blocks<block_q8_0>(row, values, n, lane); break;
    case TYPE_Q4_0: encode_blocks<block_q4_0>(row, values, n, lane); break;
    case TYPE_Q4_1: encode_blocks<block_q4_1>(row, values, n, lane); break;
    case TYPE_Q5_0: encode_blocks<block_q5_0>(row, values, n, lane); break;
    case TYPE_Q5_1: encode_blocks<block_q5_1>(row, values, n, lane); break;
    case TYPE_IQ4_NL: encode_blocks<block_iq4_nl>(row, values, n, lane); break;
    case TYPE_F32:
        for (int i = lane; i < n; i += SIMD_LANES)
            reinterpret_cast<device float *>(row)[i] = values[i];
        break;
    default:
        for (int i = lane; i < n; i += SIMD_LANES)
            reinterpret_cast<device ushort *>(row)[i] =
                type == TYPE_F16 ? to_f16(values[i]) : to_bf16(values[i]);
        break;
    }
}
