/* ik_llama.cpp's trellis types, whose levels are generated from seeds. */

const uint TRELLIS_MULTIPLIER = 0xCBAC1FEDU;

/* Each seed yields `n_each` levels. With `sizes_only` they lose their signs. */
uvec4 trellis_levels(uvec4 seeds, int n_each, bool sizes_only) {
    uvec4 levels = uvec4(0);
    uint state = 0;
    FOR_UNROLLED (i, SUBBLOCK_WEIGHTS) {
        state = (i % n_each == 0 ? seeds[i / n_each] + TRELLIS_OFFSET : state) * TRELLIS_MULTIPLIER;
        const int level = int((state & TRELLIS_MASK) * EACH_BYTE >> 24) - TRELLIS_MEAN;
        levels[i / 4] |= (uint(sizes_only ? abs(level) : level) & 255U) << 8 * (i % 4);
    }
    return levels;
}

float iq4_level(uint code) {
    return float(bitfieldExtract(int(uint(codebooks.tables.levels[LEVELS_IQ4 + code])), 0, 8));
}

Subblock decode_iq1_kt(Block b) {
    const uint scale = byte_at(b.rest + b.pair), low = short_at(b.body + 2 * b.j);
    const uint middle = short_at(b.body + (32 + 2 * (b.j % 8))) >> 4 * (b.j / 8);
    uvec4 seeds = uvec4(0);
    FOR_UNROLLED (i, 2)
        seeds[i] = field(low, 8 * i, 8) | field(middle, 8 * i, 4) << 8 |
                   field(scale, 4 + 2 * b.side + i, 1) << 12;
    return scaled(trellis_levels(seeds, 8, false), f32_at(b.row_scale) * iq4_level(scale & 15U), 0.0);
}

uvec4 two_seeds(Block b) {
    const uint word = word_at(b.body + 4 * b.j);
    return uvec4(word & 0xFFFFU, word >> 16, 0, 0);
}

uint four_bit_scale(Block b) {
    return item_at(b.rest + b.pair % 4, 4, b.j / 8);
}

Subblock decode_iq2_kt(Block b) {
    return scaled(trellis_levels(two_seeds(b), 8, false),
                  f32_at(b.row_scale) * 1.05 * iq4_level(four_bit_scale(b)), 0.0);
}

/* A size may be 0, so the bytes are negated without carrying into their neighbours. */
Subblock decode_iq3_kt(Block b) {
    const uvec4 negative = striped_codes(b.body + 64, b, 1, 32);
    const uvec4 sizes = trellis_levels(two_seeds(b), 8, true);
    return scaled(((sizes ^ negative * 127U) + negative) ^ negative * 128U,
                  f32_at(b.row_scale) * 1.01 * float(four_bit_scale(b)), 0.0);
}

Subblock decode_iq4_kt(Block b) {
    const uint word = word_at(b.body + 4 * b.pair), low = word_at(b.body + (32 + 4 * b.j));
    const uint middle = word_at(b.body + (96 + 4 * (b.j % 8))) >> 4 * (b.j / 8);
    uvec4 seeds;
    FOR_UNROLLED (i, 4)
        seeds[i] = field(low, 8 * i, 8) | field(middle, 8 * i, 4) << 8 |
                   field(word, 8 + 3 * (4 * b.side + i), 3) << 12 | (word & 1U) << 15;
    return scaled(trellis_levels(seeds, 4, false),
                  f32_at(b.row_scale) * float(int(field(word, 1, 7)) - 64), 0.0);
}
