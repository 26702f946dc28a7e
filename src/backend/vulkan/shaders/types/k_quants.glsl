/* Q2_K to Q6_K, IQ4_XS and MXFP4. */

Subblock decode_q2_k(Block b) {
    const vec2 d = unpackHalf2x16(word_at(b.rest));
    const uint scales = byte_at(b.body + b.j);
    return scaled(striped_codes(b.body + 16, b, 2, 32), d.x * float(scales & 15U),
                  -d.y * float(scales >> 4));
}

Subblock decode_q3_k(Block b) {
    const uint scale = field(byte_at(b.rest + b.j % 8), 4 * (b.j / 8), 4) |
                       field(byte_at(b.rest + (8 + b.j % 4)), 2 * (b.j / 4), 2) << 4;
    return centred(striped_codes(b.body + 32, b, 2, 32) | striped_codes(b.body, b, 1, 32) << 2,
                   f16_at(b.rest + 12) * float(int(scale) - 32), 4.0);
}

/* Q4_K and Q5_K start with two F16 factors, and a scale and a minimum of 6 bits for each 32. */
Subblock with_six_bit_scales(Block b, uvec4 codes) {
    const uvec4 head = bytes_at(b.body);
    const uvec3 own = head.yzw >> 8 * (b.pair % 4);
    const uint scale = b.pair < 4 ? own.x & 63U : (own.z & 15U) | (own.x >> 2 & 48U);
    const uint least = b.pair < 4 ? own.y & 63U : (own.z >> 4 & 15U) | (own.y >> 2 & 48U);
    const vec2 d = unpackHalf2x16(head.x);
    return scaled(codes, d.x * float(scale), -d.y * float(least));
}

Subblock decode_q4_k(Block b) {
    return with_six_bit_scales(b, striped_codes(b.body + 16, b, 4, 32));
}

Subblock decode_q5_k(Block b) {
    return with_six_bit_scales(b, striped_codes(b.body + 48, b, 4, 32) |
                                      striped_codes(b.body + 16, b, 1, 32) << 4);
}

Subblock decode_q6_k(Block b) {
    return centred(striped_codes(b.body, b, 4, 64) | striped_codes(b.body + 128, b, 2, 32) << 4,
                   f16_at(b.rest) * float(signed_byte_at(b.body + (192 + b.j))), 32.0);
}

Subblock decode_iq4_xs(Block b) {
    const uvec2 head = ConstUvec2s(b.rest).at[0];
    const uint scale = field(head.y, 4 * b.pair, 4) | field(head.x, 16 + (b.j & 14U), 2) << 4;
    return scaled(looked_up(striped_codes(b.body, b, 4, 16), LEVELS_IQ4),
                  unpackHalf2x16(head.x).x * float(int(scale) - 32), 0.0);
}

/* The scale is 2^(e - 128). */
Subblock decode_mxfp4(Block b) {
    const uint e = byte_at(b.rest);
    return scaled(looked_up(nibbles(b), LEVELS_MXFP4),
                  uintBitsToFloat(e < 2 ? 0x00200000U << e : (e - 1) << 23), 0.0);
}
