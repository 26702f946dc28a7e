/* The types with blocks of 32 weights, which caches can have too. */

Subblock decode_q8_0(Block b) {
    return scaled(bytes_at(b.body + 16 * b.j), f16_at(b.rest), 0.0);
}

uvec4 nibbles(Block b) {
    return fields(bytes_at(b.body), 4 * b.j, 4);
}

uvec4 five_bits(Block b, uint high_offset) {
    return nibbles(b) | spread_bits(short_at(b.rest + (high_offset + 2 * b.j))) << 4;
}

Subblock decode_q4_0(Block b) {
    return centred(nibbles(b), f16_at(b.rest), 8.0);
}

Subblock decode_q4_1(Block b) {
    return scaled(nibbles(b), f16_at(b.rest), f16_at(b.rest + 2));
}

Subblock decode_q5_0(Block b) {
    return centred(five_bits(b, 2), f16_at(b.rest), 16.0);
}

Subblock decode_q5_1(Block b) {
    return scaled(five_bits(b, 4), f16_at(b.rest), f16_at(b.rest + 2));
}

Subblock decode_iq4_nl(Block b) {
    return scaled(looked_up(nibbles(b), LEVELS_IQ4), f16_at(b.rest), 0.0);
}
