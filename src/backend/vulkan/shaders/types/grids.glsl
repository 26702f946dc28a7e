/* IQ1, IQ2 and IQ3, whose weights come from grids. Their levels are nearly evenly spaced, and are
 * computed instead of looked up. */

uint grid_entry(uint first, uint index) {
    return uint(codebooks.tables.grids[first + index]);
}

float odd_scale(uint word, uint first, uint count) {
    return float(2 * field(word, first, count) + 1);
}

/* Two sets of seven stored signs. An eighth makes the parity of each even. */
uint sixteen_signs(uint first, uint second) {
    return first | (bitCount(first) & 1U) << 7 | second << 8 | (bitCount(second) & 1U) << 15;
}

uint word_signs(uint word, uint j) {
    return sixteen_signs(field(word, 14 * (j % 2), 7), field(word, 14 * (j % 2) + 7, 7));
}

uvec4 two_bit_entries(uint grid, uint first_index, uint second_index) {
    const uint first = grid_entry(grid, first_index), second = grid_entry(grid, second_index);
    return spread_fields(uvec4(first & 255U, first >> 8, second & 255U, second >> 8), 2);
}

Subblock iq2_subblock(uvec4 entries, uint signs, float scale) {
    const uvec4 sizes = entries * 17U + fields(entries, 1, 1) + 8 * EACH_BYTE;
    return scaled(with_signs(sizes, spread_bits(signs)), 0.125 * scale, 0.0);
}

Subblock decode_iq2_xxs(Block b) {
    const uvec2 words = ConstUvec2s(b.body).at[b.pair];
    const uint indices = field(words.x, 16 * b.side, 16);
    return iq2_subblock(two_bit_entries(GRID_IQ2_XXS, indices & 255U, indices >> 8),
                        word_signs(words.y, b.j), f16_at(b.rest) * odd_scale(words.y, 28, 4));
}

Subblock decode_iq2_xs(Block b) {
    const uint word = word_at(b.body + 4 * b.j);
    return iq2_subblock(two_bit_entries(GRID_IQ2_XS, field(word, 0, 9), field(word, 16, 9)),
                        sixteen_signs(field(word, 9, 7), word >> 25),
                        f16_at(b.rest) * odd_scale(item_at(b.rest + 2, 4, b.j), 0, 4));
}

Subblock decode_iq2_s(Block b) {
    const uint low = short_at(b.body + 2 * b.j), high = item_at(b.body + 64, 4, b.j);
    return iq2_subblock(
        two_bit_entries(GRID_IQ2_S, (low & 255U) | (high & 3U) << 8, low >> 8 | high >> 2 << 8),
        short_at(b.body + (32 + 2 * b.j)),
        f16_at(b.rest) * odd_scale(item_at(b.body + 72, 4, b.j), 0, 4));
}

uvec4 three_bit_entries(uint grid, uint low, uint high) {
    uvec4 entries;
    FOR_UNROLLED (i, 4)
        entries[i] = grid_entry(grid, field(low, 8 * i, 8) | field(high, i, 1) << 8);
    return spread_fields(entries, 3);
}

Subblock decode_iq3_xxs(Block b) {
    const uint word = word_at(b.body + (64 + 4 * b.pair));
    const uvec4 entries = three_bit_entries(GRID_IQ3_XXS, word_at(b.body + 4 * b.j), 0);
    const uvec4 sizes = entries * 8U + fields(entries + EACH_BYTE, 3, 1) * 2U + 4 * EACH_BYTE;
    return scaled(with_signs(sizes, spread_bits(word_signs(word, b.j))),
                  0.25 * f16_at(b.rest) * odd_scale(word, 28, 4), 0.0);
}

Subblock decode_iq3_s(Block b) {
    const uvec4 entries =
        three_bit_entries(GRID_IQ3_S, word_at(b.body + 4 * b.j), item_at(b.body + 64, 4, b.j));
    return scaled(with_signs(entries * 2U + EACH_BYTE, spread_bits(short_at(b.body + (72 + 2 * b.j)))),
                  f16_at(b.rest) * odd_scale(item_at(b.rest + 2, 4, b.pair), 0, 4), 0.0);
}

/* `high` has four bits for each eight weights: three of their entry, and one that shifts them down
 * instead of up. The codes count eighths from -9. */
Subblock iq1_subblock(uint low, uint high, float scale) {
    const uvec4 entries = two_bit_entries(GRID_IQ1, (low & 255U) | field(high, 0, 3) << 8,
                                          low >> 8 | field(high, 4, 3) << 8);
    const uvec4 up = uvec4(~high) >> uvec4(3, 3, 7, 7) & 1U;
    return centred(entries * 8U + up * (2 * EACH_BYTE), 0.125 * scale, 9.0);
}

Subblock decode_iq1_s(Block b) {
    const uint word = short_at(b.body + (32 + (b.j & 14U))), entries = word >> 6 * b.side;
    const uint high = field(entries, 0, 3) | field(entries, 3, 3) << 4 | (word >> 15) * 0x88U;
    return iq1_subblock(short_at(b.body + 2 * b.j), high, f16_at(b.rest) * odd_scale(word, 12, 3));
}

Subblock decode_iq1_m(Block b) {
    const uvec2 scales = ConstUvec2s(b.rest).at[0];
    const uvec2 halves = (scales >> 12 & 15U) | (scales >> 24 & 0xF0U);
    const uint own = (b.pair < 4 ? scales.x : scales.y) >> 16 * (b.j / 4 % 2);
    return iq1_subblock(short_at(b.body + 2 * b.j), byte_at(b.body + (32 + b.j)),
                        unpackHalf2x16(halves.x | halves.y << 8).x * odd_scale(own, 3 * (b.j % 4), 3));
}
