/* A decoder for each tensor type; quant/decode.c is their definition. A type is always a
 * specialization constant, so a pipeline keeps only the decoders that it uses. */
#include "types/blocks.glsl"
#include "types/small.glsl"
#ifndef READS_CACHE
#include "types/grids.glsl"
#include "types/k_quants.glsl"
#include "types/tables.glsl"
#include "types/trellis.glsl"
#endif

bool is_quantized(int type) {
    return type != TYPE_F32 && type != TYPE_F16 && type != TYPE_BF16;
}

/* Such a row may end in the middle of a sub-block, and then its last eight values are repeated. */
Subblock load_floats(int type, Row row, uint index) {
    ConstUvec4s from = ConstUvec4s(row.address);
    Subblock s = scaled(uvec4(0), 1.0, 0.0);
    FOR_UNROLLED (i, 2) {
        const uint eight = min(2 * index + i, row.n_values / 8 - 1);
        if (type == TYPE_F32) {
            s.words[2 * i] = from.at[2 * eight];
            s.words[2 * i + 1] = from.at[2 * eight + 1];
        } else {
            s.words[i] = from.at[eight];
        }
    }
    return s;
}

#define DECODE(TYPE_NAME, name, n_weights, body_bytes, rest_bytes)                                 \
    if (type == TYPE_NAME)                                                                         \
        s = decode_##name(block_at(row, pair, side, n_weights, body_bytes, rest_bytes))

/* Sub-block 2 * pair + side of a row. One past the row's end holds other values of the row. */
Subblock load_subblock(int type, Row row, uint pair, uint side) {
    Subblock s;
    if (!is_quantized(type))
        s = load_floats(type, row, 2 * pair + side);
    DECODE(TYPE_Q8_0, q8_0, 32, 32, 2);
    DECODE(TYPE_Q4_0, q4_0, 32, 16, 2);
    DECODE(TYPE_Q4_1, q4_1, 32, 16, 4);
    DECODE(TYPE_Q5_0, q5_0, 32, 16, 6);
    DECODE(TYPE_Q5_1, q5_1, 32, 16, 8);
    DECODE(TYPE_IQ4_NL, iq4_nl, 32, 16, 2);
#ifndef READS_CACHE
    DECODE(TYPE_MXFP4, mxfp4, 32, 16, 1);
    DECODE(TYPE_Q2_K, q2_k, 256, 80, 4);
    DECODE(TYPE_Q3_K, q3_k, 256, 96, 14);
    DECODE(TYPE_Q4_K, q4_k, 256, 144, 0);
    DECODE(TYPE_Q5_K, q5_k, 256, 176, 0);
    DECODE(TYPE_Q6_K, q6_k, 256, 208, 2);
    DECODE(TYPE_IQ4_XS, iq4_xs, 256, 128, 8);
    DECODE(TYPE_IQ2_XXS, iq2_xxs, 256, 64, 2);
    DECODE(TYPE_IQ2_XS, iq2_xs, 256, 64, 10);
    DECODE(TYPE_IQ2_S, iq2_s, 256, 80, 2);
    DECODE(TYPE_IQ3_XXS, iq3_xxs, 256, 96, 2);
    DECODE(TYPE_IQ3_S, iq3_s, 256, 104, 6);
    DECODE(TYPE_IQ1_S, iq1_s, 256, 48, 2);
    DECODE(TYPE_IQ1_M, iq1_m, 256, 48, 8);
    DECODE(TYPE_NVFP4, nvfp4, 64, 32, 4);
    DECODE(TYPE_Q6_0, q6_0, 32, 16, 10);
    DECODE(TYPE_IQ2_K, iq2_k, 256, 64, 12);
    DECODE(TYPE_IQ3_K, iq3_k, 256, 96, 14);
    DECODE(TYPE_IQ4_K, iq4_k, 256, 144, 0);
    DECODE(TYPE_IQ5_K, iq5_k, 256, 176, 0);
    DECODE(TYPE_IQ6_K, iq6_k, 256, 208, 4);
    DECODE(TYPE_IQ2_KS, iq2_ks, 256, 64, 6);
    DECODE(TYPE_IQ3_KS, iq3_ks, 256, 96, 6);
    DECODE(TYPE_IQ4_KS, iq4_ks, 256, 128, 8);
    DECODE(TYPE_IQ5_KS, iq5_ks, 256, 160, 8);
    DECODE(TYPE_IQ4_KSS, iq4_kss, 256, 128, 0);
    DECODE(TYPE_IQ2_KL, iq2_kl, 256, 80, 6);
    DECODE(TYPE_IQ1_KT, iq1_kt, 256, 48, 8);
    DECODE(TYPE_IQ2_KT, iq2_kt, 256, 64, 4);
    DECODE(TYPE_IQ3_KT, iq3_kt, 256, 96, 4);
    DECODE(TYPE_IQ4_KT, iq4_kt, 256, 128, 0);
#endif
    return s;
}

Subblock load_subblock(int type, Row row, uint index) {
    return load_subblock(type, row, index / 2, index % 2);
}

/* Values 4i to 4i + 3 of a sub-block. */
vec4 four_values(int type, Subblock s, int i) {
    if (type == TYPE_F32)
        return uintBitsToFloat(s.words[i]);
    const uvec2 pairs = i % 2 == 0 ? s.words[i / 2].xy : s.words[i / 2].zw;
    if (type == TYPE_F16)
        return unpack_f16(pairs);
    if (type == TYPE_BF16)
        return uintBitsToFloat(pairs.xxyy << uvec4(16, 0, 16, 0) & 0xFFFF0000U);
    /* A byte in the mantissa of 2^23 is its value, which spares a slow conversion. */
    const uvec4 bits = (uvec4(s.words[0][i]) >> uvec4(0, 8, 16, 24) & 255U) ^ 0x4B000080U;
    precise const vec4 codes = uintBitsToFloat(bits) - 8388736.0;
    precise const vec4 values = fma(codes, vec4(s.scale), vec4(s.offset));
    return values;
}

#ifndef READS_CACHE
/* A matrix too large for one allocation has an odd address: that of its planes' addresses, plus 1. */
uint64_t plane_address(uint64_t weights, weights_layout shape, int plane) {
    if ((uint(weights) & 1U) == 0)
        return weights + uint(plane) * shape.plane_bytes;
    return packUint2x32(ConstUvec2s(weights & ~1UL).at[plane]);
}

/* A row past the last is the last, so that a ragged edge needs no branch. */
Row weight_row(uint64_t plane, weights_layout shape, int row) {
    const uint stride = (shape.row_bytes + ROW_ALIGNMENT - 1) & ~uint(ROW_ALIGNMENT - 1);
    return Row(plane + uint64_t(uint(min(row, shape.n_out - 1))) * stride, shape.n_in);
}
#endif
