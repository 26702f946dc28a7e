/* The kernels for any processor, in the 128-bit vectors that GCC and Clang provide everywhere. */
#define KERNEL_SET portable_kernels
#define PICKS_SLOWLY
enum { LANES = 4, N_REGISTERS = 16 };

#include "backend/cpu/kernels/pairs.h"

INLINE words load_quads(const uint8_t *const *rows, size_t at) {
    return (words)load(rows[0] + at);
}

INLINE void load_quad_pairs(words *first, words *second, const uint8_t *const *rows, size_t at) {
    *first = load_quads(rows, at);
    *second = load_quads(rows, at + 16);
}

INLINE void transpose_quads(words v[4]) {
    const words a = v[0], b = v[1], c = v[2], d = v[3];
    FOR_UNROLLED (int i = 0; i < 4; i += 2) {
        const longs ab = (longs)(words){a[i], b[i], a[i + 1], b[i + 1]};
        const longs cd = (longs)(words){c[i], d[i], c[i + 1], d[i + 1]};
        v[i] = (words)(longs){ab[0], cd[0]};
        v[i + 1] = (words)(longs){ab[1], cd[1]};
    }
}

INLINE quad add_quads(floats v) {
    return v;
}

INLINE ints load_signed_bytes(const void *from) {
    const int8_t *b = from;
    return (ints){b[0], b[1], b[2], b[3]};
}

INLINE words load_halves(const void *from) {
    uint16_t h[4];
    memcpy(h, from, sizeof h);
    return (words){h[0], h[1], h[2], h[3]};
}

INLINE floats load_f16(const void *from) {
    return low_f16(load_halves(from));
}

INLINE floats load_bf16(const void *from) {
    return (floats)(load_halves(from) << 16);
}

INLINE floats low_f16(words v) {
    const ints magnitude = (ints)(v & 0x7FFF);
    const ints normal =
        ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7C00) & 0x7F800000);
    const floats value =
        choose(magnitude < 0x0400, to_floats(magnitude) * 0x1p-24F, (floats)normal);
    return (floats)((words)value | ((v & 0x8000) << 16));
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return a * b + c;
}

static words pick_bytes(words from, words indices) {
    uint8_t table[sizeof from];
    memcpy(table, &from, sizeof table);
    uint64_t halves[2] = {0};
    FOR_UNROLLED (int i = 0; i < 16; i++)
        halves[i / 8] |= (uint64_t)table[((longs)indices)[i / 8] >> i % 8 * 8 & 15] << i % 8 * 8;
    return splat_table(halves[0], halves[1]) & (words)((bytes)indices < NO_BYTE);
}

INLINE shorts even_bytes(words v) {
    return (shorts)((unsigned_shorts)v << 8) >> 8;
}

INLINE shorts multiply_pairs(words weights, words inputs, byte_range range) {
    const shorts even = range == WIDE ? even_bytes(weights) : (shorts)weights & 0xFF;
    return even * even_bytes(inputs) + ((shorts)weights >> 8) * ((shorts)inputs >> 8);
}

INLINE ints add_pairs(shorts pairs, int16_t factor) {
    return add_halves((words)pairs) * factor;
}

#include "backend/cpu/kernels/set.h"
