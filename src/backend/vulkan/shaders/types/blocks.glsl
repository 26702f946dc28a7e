/* Reading a block's bytes and bits. Decoders work on four weights at a time, a byte for each.
 *
 * A block is a body, which is a multiple of 16 bytes wherever the type allows, and the rest. In a
 * matrix, a row has all its bodies first, then all its rests, then its scale (vulkan/weights.c).
 * A cache has GGUF's own blocks, and its shaders define READS_CACHE. */

struct Row {
    uint64_t address;
    uint n_values;
};

struct Block {
    uint64_t body, rest;
    uint64_t row_scale;
    /* Sub-block j is wanted, which is 2 * pair + side. What follows from `pair` alone is computed
     * only once when both sides are decoded. */
    uint j, pair, side;
};

/* SUBBLOCK_WEIGHTS weights. Those of a quantised type are scale * code + offset, with a signed
 * byte for each code in words[0]. Those of F16, BF16 and F32 are in `words` as they are stored. */
struct Subblock {
    uvec4 words[4];
    float scale, offset;
};

/* An index past the row's end gives one of the last block, so that no load needs a branch. */
Block block_at(Row row, uint row_pair, uint side, uint n_weights, uint body_bytes, uint rest_bytes) {
    const uint n_blocks = row.n_values / n_weights, n_pairs = n_weights / (2 * SUBBLOCK_WEIGHTS);
    const uint i = min(row_pair / n_pairs, n_blocks - 1), pair = row_pair % n_pairs, j = 2 * pair + side;
#ifdef READS_CACHE
    const uint64_t start = row.address + i * (body_bytes + rest_bytes);
    return Block(start + rest_bytes, start, 0UL, j, pair, side);
#else
    return Block(row.address + i * body_bytes, row.address + (n_blocks * body_bytes + i * rest_bytes),
                 row.address + n_blocks * (body_bytes + rest_bytes), j, pair, side);
#endif
}

/* ---- Loads, each at a multiple of its size ---- */

uint byte_at(uint64_t address) {
    return uint(ConstBytes(address).at[0]);
}

int signed_byte_at(uint64_t address) {
    return bitfieldExtract(int(byte_at(address)), 0, 8);
}

uint short_at(uint64_t address) {
    return uint(ConstShorts(address).at[0]);
}

uint word_at(uint64_t address) {
    return ConstUints(address).at[0];
}

float f16_at(uint64_t address) {
    return unpackHalf2x16(short_at(address)).x;
}

float f32_at(uint64_t address) {
    return uintBitsToFloat(word_at(address));
}

#ifdef READS_CACHE
/* These 16 bytes may start in the middle of a word. The address is rounded by subtraction, since a
 * 64-bit mask crashes lavapipe's compiler when subgroups have 16 threads. */
uvec4 bytes_at(uint64_t address) {
    ConstUints words = ConstUints(address - (uint(address) & 3U));
    const bool is_odd = (uint(address) & 2U) != 0;
    const uvec4 low = uvec4(words.at[0], words.at[1], words.at[2], words.at[3]);
    const uvec4 high = uvec4(low.yzw, words.at[is_odd ? 4 : 3]);
    return is_odd ? low >> 16 | high << 16 : low;
}
#else
uvec4 bytes_at(uint64_t address) {
    return ConstUvec4s(address).at[0];
}
#endif

/* ---- Bits ---- */

const uint EACH_BYTE = 0x01010101U;

uint field(uint word, uint first, uint count) {
    return word >> first & ((1U << count) - 1U);
}

/* Item `index` of bytes that are packed with items of 1, 2 or 4 bits. */
uint item_at(uint64_t address, uint n_bits, uint index) {
    return field(byte_at(address + index * n_bits / 8), index * n_bits % 8, n_bits);
}

/* The same field of each of 16 bytes. */
uvec4 fields(uvec4 words, uint first, uint count) {
    return words >> first & ((1U << count) - 1U) * EACH_BYTE;
}

/* The sub-block's codes, when each `stripe` bytes hold as many weights in their low bits, the next
 * ones above those, and so on. */
uvec4 striped_codes(uint64_t address, Block b, uint n_bits, uint stripe) {
    const uint per_byte = 8 / n_bits;
    if (stripe == SUBBLOCK_WEIGHTS)
        return fields(bytes_at(address + b.pair / (per_byte / 2) * stripe), b.j % per_byte * n_bits, n_bits);
    const uint n_pairs = stripe / (2 * SUBBLOCK_WEIGHTS);
    const uint offset = b.pair / (n_pairs * per_byte) * stripe + b.pair % n_pairs * 2 * SUBBLOCK_WEIGHTS;
    return fields(bytes_at(address + offset + b.side * SUBBLOCK_WEIGHTS), b.pair / n_pairs % per_byte * n_bits, n_bits);
}

/* A byte for each of the 16 lowest bits. */
uvec4 spread_bits(uint bits) {
    return (uvec4(bits) >> uvec4(0, 4, 8, 12) & 15U) * 0x00204081U & EACH_BYTE;
}

/* A byte for each of the four `width`-bit fields of each word. */
uvec4 spread_fields(uvec4 words, uint width) {
    const uvec4 pairs = (words | words << (16 - 2 * width)) & ((1U << 2 * width) - 1U) * 0x10001U;
    return fields(pairs | pairs << (8 - width), 0, width);
}

/* Replaces each code with its entry in the table of levels that starts at `first`. */
uvec4 looked_up(uvec4 codes, uint first) {
    uvec4 levels = uvec4(0);
    FOR_UNROLLED (word, 4)
        FOR_UNROLLED (i, 4)
            levels[word] |= uint(codebooks.tables.levels[first + field(codes[word], 8 * i, 8)]) << 8 * i;
    return levels;
}

/* Negates the bytes for which `negative` has 1. They must not be 0, or that would carry. */
uvec4 with_signs(uvec4 codes, uvec4 negative) {
    return (codes ^ negative * 255U) + negative;
}

Subblock scaled(uvec4 codes, float scale, float offset) {
    return Subblock(uvec4[](codes, uvec4(0), uvec4(0), uvec4(0)), scale, offset);
}

/* The weights are scale * (code - centre). */
Subblock centred(uvec4 codes, float scale, float centre) {
    return scaled(codes, scale, -centre * scale);
}
