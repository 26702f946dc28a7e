/* Each tensor type has a decoder for GGUF's own blocks, which quant/decode.c defines.
 * Each works on four weights at a time, a byte for each in a 32-bit word. */

/* A subblock is SUBBLOCK_WEIGHTS consecutive weights, each of which is scale * code + offset. */
struct Subblock {
    float4 codes[4];
    float scale, offset;
};

/* ---- Loads of 16 bytes, as wide as a block's alignment allows ---- */

INLINE uint4 load_words(device const uint8_t *bytes) {
    return uint4(*reinterpret_cast<device const packed_uint4 *>(bytes));
}

INLINE uint4 load_pairs(device const uint8_t *bytes) {
    device const packed_ushort4 *pairs = reinterpret_cast<device const packed_ushort4 *>(bytes);
    return uint4(as_type<uint2>(ushort4(pairs[0])), as_type<uint2>(ushort4(pairs[1])));
}

INLINE uint4 load_bytes(device const uint8_t *bytes) {
    device const packed_uchar4 *fours = reinterpret_cast<device const packed_uchar4 *>(bytes);
    return uint4(as_type<uint>(uchar4(fours[0])), as_type<uint>(uchar4(fours[1])),
                 as_type<uint>(uchar4(fours[2])), as_type<uint>(uchar4(fours[3])));
}

INLINE uint pair_at(device const uint8_t *bytes) {
    return *reinterpret_cast<device const ushort *>(bytes);
}

INLINE uint word_at(device const uint8_t *bytes) {
    return pair_at(bytes) | pair_at(bytes + 2) << 16;
}

/* ---- Bits ---- */

INLINE float from_f16(ushort bits) {
    return float(as_type<half>(bits));
}

INLINE uint field(uint word, uint first, uint count) {
    return word >> first & ((1U << count) - 1U);
}

/* Extracts the same field from each of 16 bytes. */
INLINE uint4 fields(uint4 words, uint first, uint count) {
    return words >> first & ((1U << count) - 1U) * 0x01010101U;
}

/* Expands each of the 16 lowest bits to a byte. */
INLINE uint4 spread_bits(uint bits) {
    return (uint4(bits) >> uint4(0U, 4U, 8U, 12U) & 15U) * 0x00204081U & 0x01010101U;
}

/* Expands the four `width`-bit fields of each word to a byte each. */
INLINE uint4 spread_fields(uint4 words, uint width) {
    const uint4 pairs =
        (words | words << (16U - 2U * width)) & ((1U << 2U * width) - 1U) * 0x10001U;
    return fields(pairs | pairs << (8U - width), 0U, width);
}

/* ---- Subblocks from codes ---- */

INLINE Subblock unsigned_subblock(uint4 codes, float scale, float offset) {
    Subblock subblock;
    FOR_UNROLLED (i, 4)
        subblock.codes[i] = float4(as_type<uchar4>(uint(codes[i])));
    subblock.scale = scale;
    subblock.offset = offset;
    return subblock;
}

INLINE Subblock signed_subblock(uint4 codes, float scale) {
    Subblock subblock;
    FOR_UNROLLED (i, 4)
        subblock.codes[i] = float4(as_type<char4>(uint(codes[i])));
    subblock.scale = scale;
    subblock.offset = 0.0F;
    return subblock;
}

INLINE Subblock centred_subblock(uint4 codes, float scale, float centre) {
    return unsigned_subblock(codes, scale, -centre * scale);
}

INLINE Subblock level_subblock(uint4 codes, constant int8_t *levels, float scale) {
    Subblock subblock;
    FOR_UNROLLED (i, 4) {
        const uchar4 at = as_type<uchar4>(uint(codes[i]));
        subblock.codes[i] = float4(float(levels[at.x]), float(levels[at.y]), float(levels[at.z]),
                                   float(levels[at.w]));
    }
    subblock.scale = scale;
    subblock.offset = 0.0F;
    return subblock;
}

/* No size is 0, so negating a byte never carries into the next. */
INLINE Subblock sign_subblock(uint4 sizes, uint signs, float scale) {
    const uint4 negative = spread_bits(signs);
    return signed_subblock((sizes ^ negative * 255U) + negative, scale);
}

/* ---- Blocks of 32: `j` is 0 or 1 ---- */

INLINE Subblock decode(device const block_q8_0 &b, uint j) {
    return signed_subblock(load_pairs(reinterpret_cast<device const uint8_t *>(b.qs + 16 * j)),
                           from_f16(b.d));
}

INLINE Subblock decode(device const block_q4_0 &b, uint j) {
    return centred_subblock(fields(load_pairs(b.qs), 4 * j, 4), from_f16(b.d), 8.0F);
}

INLINE Subblock decode(device const block_q4_1 &b, uint j) {
    return unsigned_subblock(fields(load_words(b.qs), 4 * j, 4), from_f16(b.d), from_f16(b.m));
}

INLINE uint4 five_bits(uint4 low, device const uint8_t *high, uint j) {
    return fields(low, 4 * j, 4) | spread_bits(pair_at(high + 2 * j)) << 4U;
}

INLINE Subblock decode(device const block_q5_0 &b, uint j) {
    return centred_subblock(five_bits(load_pairs(b.qs), b.qh, j), from_f16(b.d), 16.0F);
}

INLINE Subblock decode(device const block_q5_1 &b, uint j) {
    return unsigned_subblock(five_bits(load_words(b.qs), b.qh, j), from_f16(b.d), from_f16(b.m));
}

INLINE Subblock decode(device const block_iq4_nl &b, uint j) {
    return level_subblock(fields(load_pairs(b.qs), 4 * j, 4), iq4_levels, from_f16(b.d));
}

INLINE Subblock decode(device const block_mxfp4 &b, uint j) {
    return level_subblock(fields(load_bytes(b.qs), 4 * j, 4), mxfp4_levels,
                          ldexp(1.0F, int(b.e) - 128));
}

/* ---- Blocks of 256: `j` is 0 to 15 ---- */

INLINE uint two_bit_offset(uint j) {
    return 32 * (j / 8) + 16 * (j % 2);
}

INLINE uint4 two_bits(uint4 words, uint j) {
    return fields(words, j & 6U, 2);
}

/* The codes stay where they are in their bytes, and the scale makes up for it. */
INLINE Subblock decode(device const block_q2_k &b, uint j) {
    const uint shift = j & 6U, scales = b.sc[j];
    const float unshift = as_type<float>((127U - shift) << 23);
    return unsigned_subblock(load_words(b.qs + two_bit_offset(j)) & 0x03030303U << shift,
                             from_f16(b.d) * unshift * float(scales & 15U),
                             -from_f16(b.dmin) * float(scales >> 4));
}

INLINE Subblock decode(device const block_q3_k &b, uint j) {
    const uint scale = field(b.sc[j % 8], 4 * (j / 8), 4) | field(b.sc[8 + j % 4], 2 * (j / 4), 2)
                                                                << 4;
    const uint4 high = fields(load_pairs(b.qh + 16 * (j % 2)), j / 2, 1);
    return centred_subblock(two_bits(load_pairs(b.qs + two_bit_offset(j)), j) | high << 2U,
                            from_f16(b.d) * float(int(scale) - 32), 4.0F);
}

/* Decodes Q4_K and Q5_K. Selecting, where lanes differ, is cheaper than branching. */
template <class Block>
INLINE Subblock six_bit_scaled(device const Block &b, uint j, uint4 high) {
    const uint4 head = load_words(reinterpret_cast<device const uint8_t *>(&b)) >>
                       uint4(0U, uint3(8 * (j / 2 % 4)));
    const uint scale = j < 8 ? head.y & 63U : (head.w & 15U) | (head.y >> 2 & 48U);
    const uint least = j < 8 ? head.z & 63U : (head.w >> 4 & 15U) | (head.z >> 2 & 48U);
    const float2 d = float2(as_type<half2>(uint(head.x)));
    const uint4 low = fields(load_words(b.qs + 32 * (j / 4) + 16 * (j % 2)), 2 * (j & 2U), 4);
    return unsigned_subblock(low | high << 4U, d.x * float(scale), -d.y * float(least));
}

INLINE Subblock decode(device const block_q4_k &b, uint j) {
    return six_bit_scaled(b, j, uint4(0U));
}

INLINE Subblock decode(device const block_q5_k &b, uint j) {
    return six_bit_scaled(b, j, fields(load_words(b.qh + 16 * (j % 2)), j / 2, 1));
}

INLINE Subblock decode(device const block_q6_k &b, uint j) {
    const uint4 low = fields(load_pairs(b.ql + 64 * (j / 8) + 16 * (j % 4)), j & 4U, 4);
    return centred_subblock(low | two_bits(load_pairs(b.qh + two_bit_offset(j)), j) << 4U,
                            from_f16(b.d) * float(b.sc[j]), 32.0F);
}

INLINE Subblock decode(device const block_iq4_xs &b, uint j) {
    const uint scale = field(b.sl[j / 4], 2 * (j & 2U), 4) | field(b.sh, j & 14U, 2) << 4;
    return level_subblock(fields(load_words(b.qs + 16 * (j / 2)), 4 * (j % 2), 4), iq4_levels,
                          from_f16(b.d) * float(int(scale) - 32));
}

/* ---- Grids. Their levels are nearly evenly spaced, and are computed instead of looked up. ---- */

INLINE float odd_scale(uint word, uint first, uint count) {
    return float(2U * field(word, first, count) + 1U);
}

/* Joins two sets of seven stored signs. An eighth sign makes the parity of each even. */
INLINE uint sixteen_signs(uint first, uint second) {
    return first | (popcount(first) & 1U) << 7 | second << 8 | (popcount(second) & 1U) << 15;
}

INLINE uint word_signs(uint word, uint j) {
    return sixteen_signs(field(word, 14 * (j % 2), 7), field(word, 14 * (j % 2) + 7, 7));
}

INLINE uint4 two_bit_entries(uint first, uint second) {
    return spread_fields(uint4(first & 255U, first >> 8, second & 255U, second >> 8), 2);
}

INLINE Subblock iq2_subblock(uint first, uint second, uint signs, float scale) {
    const uint4 at = two_bit_entries(first, second);
    return sign_subblock(at * 17U + fields(at, 1, 1) + 0x08080808U, signs, 0.125F * scale);
}

INLINE Subblock decode(device const block_iq2_xxs &b, uint j) {
    const uint word = word_at(b.sub[j / 2].u), at = pair_at(b.sub[j / 2].qs + 2 * (j % 2));
    return iq2_subblock(iq2_xxs_grid[at & 255U], iq2_xxs_grid[at >> 8], word_signs(word, j),
                        from_f16(b.d) * odd_scale(word, 28, 4));
}

INLINE Subblock decode(device const block_iq2_xs &b, uint j) {
    const uint first = b.qs[2 * j], second = b.qs[2 * j + 1];
    return iq2_subblock(iq2_xs_grid[first & 511U], iq2_xs_grid[second & 511U],
                        sixteen_signs(first >> 9, second >> 9),
                        from_f16(b.d) * odd_scale(b.sc[j / 2], 4 * (j % 2), 4));
}

INLINE Subblock decode(device const block_iq2_s &b, uint j) {
    const uint low = pair_at(b.qs + 2 * j), high = field(b.qh[j / 2], 4 * (j % 2), 4);
    return iq2_subblock(iq2_s_grid[(low & 255U) | (high & 3U) << 8],
                        iq2_s_grid[low >> 8 | high >> 2 << 8], pair_at(b.sg + 2 * j),
                        from_f16(b.d) * odd_scale(b.sc[j / 2], 4 * (j % 2), 4));
}

INLINE uint4 three_bit_entries(constant uint16_t *grid, uint low, uint high) {
    const uint4 at = uint4(as_type<uchar4>(low)) | (uint4(high) >> uint4(0U, 1U, 2U, 3U) & 1U)
                                                       << 8U;
    return spread_fields(
        uint4(uint(grid[at.x]), uint(grid[at.y]), uint(grid[at.z]), uint(grid[at.w])), 3);
}

INLINE Subblock decode(device const block_iq3_xxs &b, uint j) {
    const uint word = word_at(b.u[j / 2]);
    const uint4 at = three_bit_entries(iq3_xxs_grid, word_at(b.qs + 4 * j), 0U);
    const uint4 is_last = fields(at + 0x01010101U, 3, 1);
    return sign_subblock(at * 8U + is_last * 2U + 0x04040404U, word_signs(word, j),
                         0.25F * from_f16(b.d) * odd_scale(word, 28, 4));
}

INLINE Subblock decode(device const block_iq3_s &b, uint j) {
    const uint4 at =
        three_bit_entries(iq3_s_grid, word_at(b.qs + 4 * j), field(b.qh[j / 2], 4 * (j % 2), 4));
    return sign_subblock(at * 2U + 0x01010101U, pair_at(b.sg + 2 * j),
                         from_f16(b.d) * odd_scale(b.sc[j / 4], 2 * (j & 2U), 4));
}

/* `high` has four bits for each eight weights: three of their entry, and one that shifts them down
 * instead of up. The codes count eighths from -9. */
INLINE Subblock iq1_subblock(uint low, uint high, float scale) {
    const uint4 at = two_bit_entries(iq1_grid[(low & 255U) | field(high, 0, 3) << 8],
                                     iq1_grid[low >> 8 | field(high, 4, 3) << 8]);
    const uint4 up = uint4(~high) >> uint4(3U, 3U, 7U, 7U) & 1U;
    return centred_subblock(at * 8U + up * 0x02020202U, 0.125F * scale, 9.0F);
}

INLINE Subblock decode(device const block_iq1_s &b, uint j) {
    const uint word = b.qh[j / 2], entries = word >> 6 * (j % 2);
    const uint high = field(entries, 0, 3) | field(entries, 3, 3) << 4 | (word >> 15) * 0x88U;
    return iq1_subblock(pair_at(b.qs + 2 * j), high, from_f16(b.d) * odd_scale(word, 12, 3));
}

INLINE Subblock decode(device const block_iq1_m &b, uint j) {
    uint d = 0U;
    FOR_UNROLLED (i, 4)
        d |= field(b.sc[i], 12, 4) << 4 * i;
    return iq1_subblock(pair_at(b.qs + 2 * j), b.qh[j],
                        from_f16(ushort(d)) * odd_scale(b.sc[j / 4], 3 * (j % 4), 3));
}

/* ---- The table and trellis types of quant/subblocks.h. `j` counts a row's sub-blocks. ---- */

template <class Block>
INLINE device const Block *block_after(device const uint8_t *row, uint scale_bytes, uint j) {
    return reinterpret_cast<device const Block *>(row + scale_bytes) + j / 16;
}

INLINE float row_f16(device const uint8_t *row) {
    return from_f16(ushort(pair_at(row)));
}

INLINE float row_f32(device const uint8_t *row) {
    return as_type<float>(word_at(row));
}

INLINE uint item(device const uint8_t *bytes, uint n_bits, uint index) {
    return field(bytes[index * n_bits / 8], index * n_bits % 8, n_bits);
}

/* Codes that lie in stripes of 32 bytes, or nibbles in stripes of 16. */
INLINE uint4 striped(device const uint8_t *bytes, uint n_bits, uint j) {
    const uint bit = j % 16 / 2 * n_bits;
    return fields(load_pairs(bytes + bit / 8 * 32 + j % 2 * 16), bit % 8, n_bits);
}

INLINE uint4 nibbles(device const uint8_t *bytes, uint j) {
    return fields(load_pairs(bytes + j % 16 / 2 * 16), 4 * (j % 2), 4);
}

INLINE Subblock shifted_subblock(uint4 codes, constant int8_t *levels, float scale, uint shift) {
    Subblock subblock = level_subblock(codes, levels, scale);
    subblock.offset = scale * float(shift);
    return subblock;
}

/* The scale of IQ4_K and IQ5_K. */
template <class Block>
INLINE float six_bit_scale(device const Block *b, uint j) {
    return row_f16(b->d) * float(int(item(b->sl, 4, j % 16) | item(b->sh, 2, j % 16) << 4) - 32);
}

INLINE Subblock ks_subblock(uint4 codes, constant int8_t *levels, device const uint8_t *row,
                            uint scale, uint shift) {
    return shifted_subblock(codes, levels, row_f32(row) * float(int(scale & 254U) - 127),
                            shift * (scale & 1U));
}

INLINE Subblock iq4_kss_subblock(device const uint8_t *row, uint j) {
    const uint4 stored = load_pairs(block_after<block_iq4_kss>(row, 4, j)->qs + j % 16 / 2 * 16);
    const uint4 codes = stored & 0xFFFEFFFEU, spare = (stored ^ codes) << uint4(0U, 2U, 4U, 6U);
    const uint scale = spare.x | spare.y | spare.z | spare.w;
    return ks_subblock(fields(codes ^ codes >> 1U, 4 * (j % 2), 4), iq4_levels, row,
                       scale | scale >> 15, 4);
}

INLINE Subblock iq2_kl_subblock(device const uint8_t *row, uint j) {
    device const block_iq2_kl *b = block_after<block_iq2_kl>(row, 2, j);
    const uint k = j % 16 / 2, scale = item(b->sl + k % 4, 4, k / 4) | item(b->sh, 2, k) << 4;
    uint words[4] = {0U, 0U, 0U, 0U};
    FOR_UNROLLED (i, 8) {
        const uint at = j % 2 * 8 + i;
        const uint pair =
            iq2_kl_pairs[item(b->qs + k / 2 * 16 + at, 4, k % 2) | item(b->qh + at, 1, k) << 4];
        words[i / 2] |= ((pair | pair << 4) & 0x0F0FU) << 16 * (i % 2);
    }
    return level_subblock(uint4(words[0], words[1], words[2], words[3]), iq3_k_levels,
                          row_f16(row) * float(int(scale) - 32));
}

/* Four levels, from the state before them, which moves on. */
INLINE float4 trellis_levels(thread uint &state) {
    const uint m = TRELLIS_MULTIPLIER;
    const uint4 states = uint4(m, m * m, m * m * m, m * m * m * m) * state;
    state = states.w;
    return float4((states & uint(TRELLIS_MASK)) * 0x01010101U >> 24U) - float(TRELLIS_MEAN);
}

INLINE uint trellis_seed(int type, device const uint8_t *row, uint j, uint i) {
    const uint s = j % 16 * 2 + i / 2, quarter = j % 16 * 4 + i;
    if (type == TYPE_IQ2_KT)
        return pair_at(block_after<block_iq2_kt>(row, 4, j)->seeds + 2 * s);
    if (type == TYPE_IQ3_KT)
        return pair_at(block_after<block_iq3_kt>(row, 4, j)->seeds + 2 * s);
    if (type == TYPE_IQ1_KT) {
        device const block_iq1_kt *b = block_after<block_iq1_kt>(row, 4, j);
        return b->ql[s] | item(b->qh + s % 16, 4, s / 16) << 8 |
               field(b->sc[s / 4], 4 + s % 4, 1) << 12;
    }
    device const block_iq4_kt *b = block_after<block_iq4_kt>(row, 4, j);
    const uint u = word_at(b->u[quarter / 8]);
    return b->ql[quarter] | item(b->qh + quarter % 32, 4, quarter / 32) << 8 |
           field(u, 8 + quarter % 8 * 3, 3) << 12 | (u & 1U) << 15;
}

INLINE float trellis_scale(int type, device const uint8_t *row, uint j) {
    const uint k = j % 16 / 2;
    switch (type) {
    case TYPE_IQ1_KT: return float(iq4_levels[block_after<block_iq1_kt>(row, 4, j)->sc[k] & 15U]);
    case TYPE_IQ2_KT:
        return IQ2_KT_GAIN *
               float(iq4_levels[item(block_after<block_iq2_kt>(row, 4, j)->sc + k % 4, 4, k / 4)]);
    case TYPE_IQ3_KT:
        return IQ3_KT_GAIN *
               float(item(block_after<block_iq3_kt>(row, 4, j)->sc + k % 4, 4, k / 4));
    default: return float(int(block_after<block_iq4_kt>(row, 4, j)->u[k][0] >> 1) - 64);
    }
}

INLINE Subblock trellis_subblock(int type, device const uint8_t *row, uint j) {
    Subblock subblock;
    uint state = 0U;
    FOR_UNROLLED (i, 4) {
        if (i % 2 == 0 || type == TYPE_IQ4_KT)
            state = trellis_seed(type, row, j, i) + uint(TRELLIS_OFFSET);
        subblock.codes[i] = trellis_levels(state);
    }
    if (type == TYPE_IQ3_KT) {
        const uint4 signs = striped(block_after<block_iq3_kt>(row, 4, j)->sg, 1, j);
        FOR_UNROLLED (i, 4)
            subblock.codes[i] = as_type<float4>((as_type<uint4>(subblock.codes[i]) & 0x7FFFFFFFU) |
                                                uint4(as_type<uchar4>(uint(signs[i]))) << 31U);
    }
    subblock.scale = row_f32(row) * trellis_scale(type, row, j);
    subblock.offset = 0.0F;
    return subblock;
}

INLINE Subblock table_subblock(int type, device const uint8_t *row, uint j) {
    const uint own = j % 16, k = own / 2;
    switch (type) {
    case TYPE_NVFP4: {
        device const block_nvfp4 *b = reinterpret_cast<device const block_nvfp4 *>(row + 4) + j / 4;
        const uint first = word_at(b->qs + j % 4 * 8), second = word_at(b->qs + j % 4 * 8 + 4);
        const uint scale = b->sc[j % 4] == 0x7F ? 0U : b->sc[j % 4] & 0x7FU;
        return level_subblock(fields(uint4(first, second, first >> 4, second >> 4), 0, 4),
                              mxfp4_levels, row_f32(row) * 128.0F * from_f16(ushort(scale << 7)));
    }
    case TYPE_Q6_0: {
        device const block_q6_0 *b = reinterpret_cast<device const block_q6_0 *>(row) + j / 2;
        const uint first = word_at(b->qh), second = word_at(b->qh + 4);
        const uint4 high = fields(uint4(first, second, first >> 4, second >> 4), 2 * (j % 2), 2);
        return centred_subblock(nibbles(b->qs, j % 2) | high << 4U, row_f16(b->d), 32.0F);
    }
    case TYPE_IQ2_K: {
        device const block_iq2_k *b = block_after<block_iq2_k>(row, 0, j);
        return shifted_subblock(striped(b->qs, 2, j), iq2_k_levels,
                                row_f16(b->d) * float(int(item(b->sl, 4, own)) - 8),
                                5 * item(b->extra, 1, own));
    }
    case TYPE_IQ3_K: {
        device const block_iq3_k *b = block_after<block_iq3_k>(row, 0, j);
        const float scale = row_f16(b->d) * odd_scale(item(b->sl, 4, own), 0, 4);
        return shifted_subblock(striped(b->qs, 2, j) | striped(b->qh, 1, j) << 2U, iq3_k_levels,
                                item(b->sh, 1, own) != 0U ? -scale : scale,
                                4 * item(b->extra, 1, own));
    }
    case TYPE_IQ4_K: {
        device const block_iq4_k *b = block_after<block_iq4_k>(row, 0, j);
        return shifted_subblock(nibbles(b->qs, j), iq4_levels, six_bit_scale(b, j),
                                4 * item(b->extra, 1, own));
    }
    case TYPE_IQ5_K: {
        device const block_iq5_k *b = block_after<block_iq5_k>(row, 0, j);
        return shifted_subblock(striped(b->qs, 4, j) | striped(b->qh, 1, j) << 4U, iq5_k_levels,
                                six_bit_scale(b, j), 2 * item(b->extra, 1, own));
    }
    case TYPE_IQ6_K: {
        device const block_iq6_k *b = block_after<block_iq6_k>(row, 0, j);
        return shifted_subblock(striped(b->qs, 4, j) | striped(b->qh, 2, j) << 4U, iq6_k_levels,
                                row_f16(b->d) * float(b->sc[own]), item(b->extra, 1, own));
    }
    case TYPE_IQ2_KS: {
        device const block_iq2_ks *b = block_after<block_iq2_ks>(row, 2, j);
        const uint scale = item(b->sl, 4, k) | field(b->sh, k, 1) << 4;
        return shifted_subblock(striped(b->qs, 2, j), iq2_k_levels,
                                row_f16(row) * float(int(scale) - 16), 5 * field(b->extra, k, 1));
    }
    case TYPE_IQ3_KS: {
        device const block_iq3_ks *b = block_after<block_iq3_ks>(row, 2, j);
        const uint scale = item(b->sl + k % 4, 4, k / 4) | field(b->sh, k, 1) << 4;
        return shifted_subblock(striped(b->qs, 2, j) | striped(b->qh, 1, j) << 2U, iq3_k_levels,
                                row_f16(row) * float(int(scale) - 16), 4 * field(b->extra, k, 1));
    }
    case TYPE_IQ4_KS: {
        device const block_iq4_ks *b = block_after<block_iq4_ks>(row, 4, j);
        return ks_subblock(nibbles(b->qs, j), iq4_levels, row, b->sc[k], 4);
    }
    case TYPE_IQ5_KS: {
        device const block_iq5_ks *b = block_after<block_iq5_ks>(row, 4, j);
        return ks_subblock(striped(b->qs, 4, j) | striped(b->qh, 1, j) << 4U, iq5_k_levels, row,
                           b->sc[k], 2);
    }
    case TYPE_IQ4_KSS: return iq4_kss_subblock(row, j);
    case TYPE_IQ2_KL: return iq2_kl_subblock(row, j);
    default: return trellis_subblock(type, row, j);
    }
}

/* ---- Rows ---- */

INLINE bool is_plain(int type) {
    return type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16;
}

/* Only a row without blocks can end in the middle of a subblock. */
INLINE bool is_half_subblock(int type, int index, int n) {
    return is_plain(type) && SUBBLOCK_WEIGHTS * (index + 1) > n;
}

INLINE float4 plain_four(int type, device const uint8_t *row, int index) {
    if (type == TYPE_F32)
        return float4(reinterpret_cast<device const packed_float4 *>(row)[index]);
    const uint2 bits = uint2(reinterpret_cast<device const packed_uint2 *>(row)[index]);
    return type == TYPE_F16 ? float4(as_type<half4>(bits))
                            : as_type<float4>(uint4(as_type<ushort4>(bits)) << 16U);
}

INLINE Subblock plain_subblock(int type, device const uint8_t *row, int index, int n) {
    Subblock subblock;
    FOR_UNROLLED (i, 4)
        subblock.codes[i] = i >= 2 && is_half_subblock(type, index, n)
                                ? float4(0.0F)
                                : plain_four(type, row, 4 * index + i);
    subblock.scale = 1.0F;
    subblock.offset = 0.0F;
    return subblock;
}

template <class Block, uint WEIGHTS>
INLINE Subblock block_subblock(device const uint8_t *row, int index) {
    const uint n_subblocks = WEIGHTS / SUBBLOCK_WEIGHTS;
    return decode(reinterpret_cast<device const Block *>(row)[uint(index) / n_subblocks],
                  uint(index) % n_subblocks);
}

/* Decodes subblock `index` of a row of `n` values, with zeros after its end. */
INLINE Subblock cache_subblock(int type, device const uint8_t *row, int index, int n) {
    switch (type) {
    case TYPE_Q8_0: return block_subblock<block_q8_0, SMALL_BLOCK>(row, index);
    case TYPE_Q4_0: return block_subblock<block_q4_0, SMALL_BLOCK>(row, index);
    case TYPE_Q4_1: return block_subblock<block_q4_1, SMALL_BLOCK>(row, index);
    case TYPE_Q5_0: return block_subblock<block_q5_0, SMALL_BLOCK>(row, index);
    case TYPE_Q5_1: return block_subblock<block_q5_1, SMALL_BLOCK>(row, index);
    case TYPE_IQ4_NL: return block_subblock<block_iq4_nl, SMALL_BLOCK>(row, index);
    default: return plain_subblock(type, row, index, n);
    }
}

/* Does the same for any type that weights can have. */
INLINE Subblock weight_subblock(int type, device const uint8_t *row, int index, int n) {
    switch (type) {
    case TYPE_MXFP4: return block_subblock<block_mxfp4, SMALL_BLOCK>(row, index);
    case TYPE_Q2_K: return block_subblock<block_q2_k, SUPER_BLOCK>(row, index);
    case TYPE_Q3_K: return block_subblock<block_q3_k, SUPER_BLOCK>(row, index);
    case TYPE_Q4_K: return block_subblock<block_q4_k, SUPER_BLOCK>(row, index);
    case TYPE_Q5_K: return block_subblock<block_q5_k, SUPER_BLOCK>(row, index);
    case TYPE_Q6_K: return block_subblock<block_q6_k, SUPER_BLOCK>(row, index);
    case TYPE_IQ4_XS: return block_subblock<block_iq4_xs, SUPER_BLOCK>(row, index);
    case TYPE_IQ2_XXS: return block_subblock<block_iq2_xxs, SUPER_BLOCK>(row, index);
    case TYPE_IQ2_XS: return block_subblock<block_iq2_xs, SUPER_BLOCK>(row, index);
    case TYPE_IQ2_S: return block_subblock<block_iq2_s, SUPER_BLOCK>(row, index);
    case TYPE_IQ3_XXS: return block_subblock<block_iq3_xxs, SUPER_BLOCK>(row, index);
    case TYPE_IQ3_S: return block_subblock<block_iq3_s, SUPER_BLOCK>(row, index);
    case TYPE_IQ1_S: return block_subblock<block_iq1_s, SUPER_BLOCK>(row, index);
    case TYPE_IQ1_M: return block_subblock<block_iq1_m, SUPER_BLOCK>(row, index);
    default:
        return type >= TYPE_NVFP4 ? table_subblock(type, row, uint(index))
                                  : cache_subblock(type, row, index, n);
    }
}

INLINE Subblock zero_subblock() {
    return signed_subblock(uint4(0U), 0.0F);
}

INLINE float4 subblock_values(thread const Subblock &subblock, int i) {
    return fma(subblock.codes[i], float4(subblock.scale), float4(subblock.offset));
}

INLINE void stage_subblock(threadgroup float *to, thread const Subblock &subblock) {
    FOR_UNROLLED (i, 4)
        reinterpret_cast<threadgroup float4 *>(to)[i] = subblock_values(subblock, i);
}

/* An index past the end gives the last row, so that a ragged edge needs no branch. */
INLINE device const uint8_t *weight_row(device const uint8_t *weights,
                                        constant weights_layout &layout, int plane, int row) {
    return weights + layout.skipped_bytes + ulong(plane) * layout.plane_bytes +
           ulong(min(row, layout.n_out - 1)) * layout.row_bytes;
}
