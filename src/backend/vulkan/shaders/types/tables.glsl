/* NVFP4 and ik_llama.cpp's table types, whose codes are indices of levels. */

/* A sub-block that `is_shifted` adds `shift` to its levels. */
Subblock shifted(uvec4 levels, float scale, uint is_shifted, uint shift) {
    return scaled(levels, scale, scale * float(is_shifted * shift));
}

/* A scale is E4M3 without its sign, and is halved because the levels are doubled. */
Subblock decode_nvfp4(Block b) {
    const uvec2 words = ConstUvec2s(b.body).at[b.j];
    const uint bits = byte_at(b.rest + b.j);
    const float scale = bits == 0x7F ? 0.0 : 128.0 * unpackHalf2x16((bits & 0x7FU) << 7).x;
    return scaled(looked_up(fields(uvec4(words, words >> 4), 0, 4), LEVELS_MXFP4),
                  f32_at(b.row_scale) * scale, 0.0);
}

Subblock decode_q6_0(Block b) {
    const uvec2 high = uvec2(short_at(b.rest + 2) | short_at(b.rest + 4) << 16,
                             short_at(b.rest + 6) | short_at(b.rest + 8) << 16);
    return centred(nibbles(b) | fields(uvec4(high, high >> 4), 2 * b.j, 2) << 4, f16_at(b.rest), 32.0);
}

uvec4 two_bit_levels(Block b) {
    return looked_up(striped_codes(b.body, b, 2, 32), LEVELS_IQ2_K);
}

uvec4 three_bit_levels(Block b) {
    return looked_up(striped_codes(b.body, b, 2, 32) | striped_codes(b.body + 64, b, 1, 32) << 2,
                     LEVELS_IQ3_K);
}

uvec4 four_bit_levels(uint64_t codes, Block b) {
    return looked_up(striped_codes(codes, b, 4, 16), LEVELS_IQ4);
}

uvec4 five_bit_levels(uint64_t codes, Block b) {
    return looked_up(striped_codes(codes, b, 4, 32) | striped_codes(codes + 128, b, 1, 32) << 4,
                     LEVELS_IQ5_K);
}

/* IQ2_K to IQ6_K start with their scale and their sub-blocks' shifts. */
Subblock k_subblock(uvec4 levels, uint64_t head, uint j, int scale, uint shift) {
    return shifted(levels, f16_at(head) * float(scale), field(short_at(head + 2), j, 1), shift);
}

Subblock decode_iq2_k(Block b) {
    return k_subblock(two_bit_levels(b), b.rest, b.j, int(item_at(b.rest + 4, 4, b.j)) - 8, 5);
}

Subblock decode_iq3_k(Block b) {
    const int size = int(2 * item_at(b.rest + 6, 4, b.j) + 1);
    return k_subblock(three_bit_levels(b), b.rest, b.j, item_at(b.rest + 4, 1, b.j) != 0 ? -size : size, 4);
}

int six_bit_scale(Block b) {
    return int(item_at(b.body + 8, 4, b.j) | item_at(b.body + 4, 2, b.j) << 4) - 32;
}

Subblock decode_iq4_k(Block b) {
    return k_subblock(four_bit_levels(b.body + 16, b), b.body, b.j, six_bit_scale(b), 4);
}

Subblock decode_iq5_k(Block b) {
    return k_subblock(five_bit_levels(b.body + 16, b), b.body, b.j, six_bit_scale(b), 2);
}

Subblock decode_iq6_k(Block b) {
    const uvec4 codes =
        striped_codes(b.body + 16, b, 4, 32) | striped_codes(b.body + 144, b, 2, 32) << 4;
    return k_subblock(looked_up(codes, LEVELS_IQ6_K), b.rest, b.j, signed_byte_at(b.body + b.j), 1);
}

/* The other types have a scale for each row, and one for each 32 weights, which `k` counts. */

Subblock decode_iq2_ks(Block b) {
    const uint k = b.pair, bits = short_at(b.rest);
    const int scale = int(item_at(b.rest + 2, 4, k) | field(bits, 8 + k, 1) << 4) - 16;
    return shifted(two_bit_levels(b), f16_at(b.row_scale) * float(scale), field(bits, k, 1), 5);
}

Subblock decode_iq3_ks(Block b) {
    const uint k = b.pair, bits = short_at(b.rest);
    const int scale = int(item_at(b.rest + (2 + k % 4), 4, k / 4) | field(bits, k, 1) << 4) - 16;
    return shifted(three_bit_levels(b), f16_at(b.row_scale) * float(scale), field(bits, 8 + k, 1), 4);
}

Subblock ks_subblock(Block b, uvec4 levels, uint scale, uint shift) {
    return shifted(levels, f32_at(b.row_scale) * float(int(scale & 254U) - 127), scale & 1U, shift);
}

Subblock decode_iq4_ks(Block b) {
    return ks_subblock(b, four_bit_levels(b.body, b), byte_at(b.rest + b.pair), 4);
}

Subblock decode_iq5_ks(Block b) {
    return ks_subblock(b, five_bit_levels(b.body, b), byte_at(b.rest + b.pair), 2);
}

/* Each 16 bits hold one bit of the scale, and four codes in a Gray code. */
Subblock decode_iq4_kss(Block b) {
    const uvec4 words = bytes_at(b.body + 16 * b.pair), stored = words & 0xFFFEFFFEU;
    const uvec4 bits = ((words & 1U) | (words >> 15 & 2U)) << uvec4(0, 2, 4, 6);
    return ks_subblock(b, looked_up(fields(stored ^ stored >> 1, 4 * b.side, 4), LEVELS_IQ4),
                       bits.x | bits.y | bits.z | bits.w, 4);
}

/* A code of 5 bits names a pair of levels. */
Subblock decode_iq2_kl(Block b) {
    const uint k = b.pair;
    const uvec2 codes = (ConstUvec2s(b.body).at[k / 2 * 2 + b.side] >> 4 * (k % 2) & 15 * EACH_BYTE) |
                        (ConstUvec2s(b.body).at[8 + b.side] >> k & EACH_BYTE) << 4;
    uvec4 levels = uvec4(0);
    FOR_UNROLLED (i, 8)
        levels[i / 2] |= grid_entry(GRID_IQ2_KL, field(codes[i / 4], 8 * (i % 4), 8)) << 16 * (i % 2);
    const int scale = int(item_at(b.rest + (2 + k % 4), 4, k / 4) | item_at(b.rest, 2, k) << 4) - 32;
    return scaled(levels, f16_at(b.row_scale) * float(scale), 0.0);
}
