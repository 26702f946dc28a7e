/* An interleaved block holds the same bits as the plain blocks of its rows, in another order. In
 * both, an item's place is a sum of strides, one for each bit of its index. So a type is a table of
 * fields, from which a list of masked moves between words is worked out. */
#include "quant/stored.h"

#include <assert.h>
#include <string.h>

#include "base/sizes.h"
#include "quant/blocks.h"

/* The offset of item 0, and how far each bit of an index moves it. All are in bits. */
typedef struct {
    int first, strides[8];
} bit_layout;

struct stored_field {
    int16_t n_items, n_bits;
    bit_layout plain, stored;
    int16_t row_bytes; /* The distance between two rows' stored fields. */
};

// clang-format off
#define AT(byte, ...) {8 * (byte), {__VA_ARGS__}}
#define AT_BIT(byte, bit, ...) {8 * (byte) + (bit), {__VA_ARGS__}}
#define PLAIN(name, field, ...) AT(offsetof(block_##name, field), __VA_ARGS__)

/* The strides of plain blocks. Codes lie in stripes of 16, 32 or 64 bytes. */
#define PACKED(n)  (n), 2 * (n), 4 * (n), 8 * (n), 16 * (n), 32 * (n), 64 * (n), 128 * (n)
#define NIBBLES_16 8, 16, 32, 64,   4, 128, 256, 512
#define NIBBLES_32 8, 16, 32, 64, 128,   4, 256, 512
#define NIBBLES_64 8, 16, 32, 64, 128, 256,   4, 512
#define PAIRS_32   8, 16, 32, 64, 128,   2,   4, 256
#define BITS_32    8, 16, 32, 64, 128,   1,   2,   4

/* The strides of interleaved codes, and their row_bytes. */
#define R4_NIBBLES(byte)  AT(byte, 8, 16, 256,   4, 128,  512, 1024, 2048), 4
#define R8_NIBBLES(byte)  AT(byte, 8, 16, 256, 512,   4), 4
#define R4_PAIRS(byte)    AT(byte, 8, 16,   2,   4, 128,  256,  512, 1024), 4
#define R4_BITS(byte)     AT(byte, 8, 16,   1,   2,   4,  128,  256,  512), 4
#define R4_FIFTHS(byte)   AT(byte, 8, 16,   4,   1,   2,  128,  256,  512), 4
#define R4_WORDS(byte)    AT(byte, 8, 16, 128, 256, 512), 4

/* And of interleaved scales. */
#define R4_BYTES(byte)        AT(byte, 32, 64, 128, 256), 1
#define R4_SCALE_NIBBLES(byte) AT(byte, 32, 64, 128,   4), 1
#define R4_SCALE_PAIRS(byte)  AT(byte, 32, 64,   2,   4), 1
#define R4_SCALE_BITS(byte)   AT(byte, 32,  1,   2,   4), 1

/* Every interleaved block starts with its rows' `d`. */
#define D(name)          {1, 16, PLAIN(name, d, 0), AT(0, 0), 2}
#define D_AND_DMIN(name) {2, 16, PLAIN(name, d, 16), AT(0, 64), 2}
#define EXTRA(name)      {16, 1, PLAIN(name, extra, PACKED(1)), R4_SCALE_BITS(8)}

/* The scales and minimums of Q4_K and Q5_K: low and high bits, for each half of the block. */
#define SIX_BIT_SCALES                                                 \
    {8, 4, AT(4, 8, 16, 32),        AT(32, 32, 64, 4), 1},             \
    {8, 2, AT_BIT(4, 4, 8, 16, 32), AT(16, 32, 64, 2), 1},             \
    {8, 4, AT(12, 8, 16, 4),        AT(48, 32, 64, 4), 1},             \
    {8, 2, AT_BIT(4, 6, 8, 16, 32), AT_BIT(16, 4, 32, 64, 2), 1}

/* Fields that overlap are XORed. A sign of IQ2_XXS, IQ2_XS or IQ3_XXS is stored as the parity of
 * the signs up to it, so it takes two stored bits. */
#define SIGNS_AND_SCALES(byte, ...)                                                \
    {32, 7, AT(byte, 7, 14, __VA_ARGS__),         AT_BIT(8, 1, 8, 16, 128, 256, 512), 4}, \
    {32, 6, AT_BIT(byte, 1, 7, 14, __VA_ARGS__),  AT_BIT(8, 1, 8, 16, 128, 256, 512), 4}, \
    {32, 1, AT_BIT(byte, 28, 1, 2, __VA_ARGS__),  R4_WORDS(8)}

#define FIELDS(...) (const struct stored_field[]){__VA_ARGS__, {0}}

static const stored_format formats[] = {
    {TYPE_NVFP4, "NVFP4", TYPE_NVFP4, 1, NVFP4_BLOCK, sizeof(block_nvfp4), 0, NULL},
    {202, "Q4_0_R8", TYPE_Q4_0, 8, SMALL_BLOCK, sizeof(block_q4_0), 0, FIELDS(
        D(q4_0),
        {32, 4, PLAIN(q4_0, qs, NIBBLES_16), R8_NIBBLES(16)})},
    {206, "Q5_0_R4", TYPE_Q5_0, 4, SMALL_BLOCK, sizeof(block_q5_0), 0, FIELDS(
        D(q5_0),
        {32, 1, PLAIN(q5_0, qh, PACKED(1)), AT(8, 8, 16, 2, 4, 1), 4},
        {32, 4, PLAIN(q5_0, qs, NIBBLES_16), R4_NIBBLES(24)})},
    {208, "Q8_0_R8", TYPE_Q8_0, 8, SMALL_BLOCK, sizeof(block_q8_0), 0, FIELDS(
        D(q8_0),
        {8, 32, PLAIN(q8_0, qs, PACKED(32)), AT(16, 256, 512, 1024), 4})},
    {210, "Q2_K_R4", TYPE_Q2_K, 4, SUPER_BLOCK, sizeof(block_q2_k), 0, FIELDS(
        D_AND_DMIN(q2_k),
        {16, 8, PLAIN(q2_k, sc, PACKED(8)), R4_BYTES(16)},
        {256, 2, PLAIN(q2_k, qs, PAIRS_32), R4_PAIRS(80)})},
    {211, "Q3_K_R4", TYPE_Q3_K, 4, SUPER_BLOCK, sizeof(block_q3_k), 0, FIELDS(
        D(q3_k),
        {16, 2, PLAIN(q3_k, sc[8], 8, 16, 2, 4), R4_SCALE_PAIRS(8)},
        {16, 4, PLAIN(q3_k, sc, 8, 16, 32, 4), R4_SCALE_NIBBLES(24)},
        {256, 1, PLAIN(q3_k, qh, BITS_32), R4_BITS(56)},
        {256, 2, PLAIN(q3_k, qs, PAIRS_32), R4_PAIRS(184)})},
    {212, "Q4_K_R4", TYPE_Q4_K, 4, SUPER_BLOCK, sizeof(block_q4_k), 0, FIELDS(
        D_AND_DMIN(q4_k), SIX_BIT_SCALES,
        {256, 4, PLAIN(q4_k, qs, NIBBLES_32), R4_NIBBLES(64)})},
    {213, "Q5_K_R4", TYPE_Q5_K, 4, SUPER_BLOCK, sizeof(block_q5_k), 0, FIELDS(
        D_AND_DMIN(q5_k), SIX_BIT_SCALES,
        {256, 1, PLAIN(q5_k, qh, BITS_32), AT(64, 8, 16, 2, 1, 4, 128, 256, 512), 4},
        {256, 4, PLAIN(q5_k, qs, NIBBLES_32), R4_NIBBLES(192)})},
    {214, "Q6_K_R4", TYPE_Q6_K, 4, SUPER_BLOCK, sizeof(block_q6_k), 0, FIELDS(
        D(q6_k),
        {16, 8, PLAIN(q6_k, sc, PACKED(8)), R4_BYTES(8)},
        {256, 2, PLAIN(q6_k, qh, PAIRS_32), AT(72, 8, 16, 4, 2, 128, 256, 512, 1024), 4},
        {256, 4, PLAIN(q6_k, ql, NIBBLES_64), R4_NIBBLES(328)})},
    {216, "IQ2_XXS_R4", TYPE_IQ2_XXS, 4, SUPER_BLOCK, sizeof(block_iq2_xxs), 0, FIELDS(
        D(iq2_xxs), SIGNS_AND_SCALES(6, 64, 128, 256),
        {32, 8, AT(2, 8, 16, 64, 128, 256), R4_WORDS(136)})},
    {217, "IQ2_XS_R4", TYPE_IQ2_XS, 4, SUPER_BLOCK, sizeof(block_iq2_xs), 0, FIELDS(
        D(iq2_xs),
        {32, 16, PLAIN(iq2_xs, qs, PACKED(16)), AT(8, 16, 32, 256, 512, 1024), 8},
        {32, 6, AT_BIT(2, 10, PACKED(16)), AT_BIT(8, 9, 16, 32, 256, 512, 1024), 8},
        {8, 8, PLAIN(iq2_xs, sc, PACKED(8)), R4_BYTES(264)})},
    {218, "IQ3_XXS_R4", TYPE_IQ3_XXS, 4, SUPER_BLOCK, sizeof(block_iq3_xxs), 0, FIELDS(
        D(iq3_xxs), SIGNS_AND_SCALES(66, 32, 64, 128),
        {8, 64, PLAIN(iq3_xxs, qs, PACKED(64)), AT(136, 256, 512, 1024), 8})},
    /* Eight stored blocks of 32 make a plain one, whose `d` is the row's scale. */
    {219, "IQ1_S_R4", TYPE_IQ1_S, 4, SUPER_BLOCK, 48, 2, FIELDS(
        {32, 8, PLAIN(iq1_s, qs, PACKED(8)), AT(0, 32, 64, 192, 384, 768), 1},
        {8, 16, PLAIN(iq1_s, qh, PACKED(16)), AT(16, 192, 384, 768), 2})},
    {220, "IQ4_NL_R4", TYPE_IQ4_NL, 4, SMALL_BLOCK, sizeof(block_iq4_nl), 0, FIELDS(
        D(iq4_nl),
        {32, 4, PLAIN(iq4_nl, qs, NIBBLES_16), R4_NIBBLES(8)})},
    {221, "IQ3_S_R4", TYPE_IQ3_S, 4, SUPER_BLOCK, sizeof(block_iq3_s), 0, FIELDS(
        D(iq3_s),
        {64, 8, PLAIN(iq3_s, qs, PACKED(8)), AT(8, 64, 128, 32, 256, 512, 1024), 1},
        {8, 8, PLAIN(iq3_s, qh, PACKED(8)), R4_BYTES(264)},
        {256, 1, PLAIN(iq3_s, sg, PACKED(1)), R4_BITS(296)},
        {8, 4, PLAIN(iq3_s, sc, PACKED(4)), AT(424, 32, 64, 4), 1})},
    {222, "IQ2_S_R4", TYPE_IQ2_S, 4, SUPER_BLOCK, sizeof(block_iq2_s), 0, FIELDS(
        D(iq2_s),
        {32, 8, PLAIN(iq2_s, qs, PACKED(8)), R4_WORDS(8)},
        {8, 8, PLAIN(iq2_s, qh, PACKED(8)), R4_BYTES(136)},
        {32, 8, PLAIN(iq2_s, sg, PACKED(8)), R4_WORDS(168)},
        {8, 8, PLAIN(iq2_s, sc, PACKED(8)), R4_BYTES(296)})},
    {223, "IQ4_XS_R8", TYPE_IQ4_XS, 8, SUPER_BLOCK, sizeof(block_iq4_xs), 0, FIELDS(
        D(iq4_xs),
        {8, 2, PLAIN(iq4_xs, sh, PACKED(2)), AT(16, 64, 2, 4), 1},
        {8, 4, PLAIN(iq4_xs, sl, PACKED(4)), AT(32, 64, 128, 4), 1},
        {256, 4, PLAIN(iq4_xs, qs, NIBBLES_16), AT(64, 8, 16, 4, 256, 512, 1024, 2048, 4096), 4})},
    {230, "BF16_R16", TYPE_BF16, 16, 2, 4, 0, FIELDS(
        {1, 32, AT(0, 0), AT(0, 0), 4})},
    {233, "Q6_0_R4", TYPE_Q6_0, 4, SMALL_BLOCK, sizeof(block_q6_0), 0, FIELDS(
        D(q6_0),
        {32, 2, PLAIN(q6_0, qh, 8, 16, 32, 4, 2), R4_PAIRS(8)},
        {32, 4, PLAIN(q6_0, qs, NIBBLES_16), R4_NIBBLES(40)})},
    {337, "IQ2_K_R4", TYPE_IQ2_K, 4, SUPER_BLOCK, sizeof(block_iq2_k), 0, FIELDS(
        D(iq2_k), EXTRA(iq2_k),
        {16, 4, PLAIN(iq2_k, sl, PACKED(4)), R4_SCALE_NIBBLES(16)},
        {256, 2, PLAIN(iq2_k, qs, PAIRS_32), R4_PAIRS(48)})},
    {338, "IQ3_K_R4", TYPE_IQ3_K, 4, SUPER_BLOCK, sizeof(block_iq3_k), 0, FIELDS(
        D(iq3_k), EXTRA(iq3_k),
        {16, 1, PLAIN(iq3_k, sh, PACKED(1)), R4_SCALE_BITS(16)},
        {16, 4, PLAIN(iq3_k, sl, PACKED(4)), R4_SCALE_NIBBLES(24)},
        {256, 2, PLAIN(iq3_k, qs, PAIRS_32), R4_PAIRS(56)},
        {256, 1, PLAIN(iq3_k, qh, BITS_32), R4_BITS(312)})},
    {339, "IQ4_K_R4", TYPE_IQ4_K, 4, SUPER_BLOCK, sizeof(block_iq4_k), 0, FIELDS(
        D(iq4_k), EXTRA(iq4_k),
        {16, 2, PLAIN(iq4_k, sh, PACKED(2)), R4_SCALE_PAIRS(16)},
        {16, 4, PLAIN(iq4_k, sl, PACKED(4)), R4_SCALE_NIBBLES(32)},
        {256, 4, PLAIN(iq4_k, qs, NIBBLES_16), R4_NIBBLES(64)})},
    {340, "IQ5_K_R4", TYPE_IQ5_K, 4, SUPER_BLOCK, sizeof(block_iq5_k), 0, FIELDS(
        D(iq5_k), EXTRA(iq5_k),
        {16, 2, PLAIN(iq5_k, sh, PACKED(2)), R4_SCALE_PAIRS(16)},
        {16, 4, PLAIN(iq5_k, sl, PACKED(4)), R4_SCALE_NIBBLES(32)},
        {256, 4, PLAIN(iq5_k, qs, NIBBLES_32), R4_NIBBLES(64)},
        {256, 1, PLAIN(iq5_k, qh, BITS_32), R4_FIFTHS(576)})},
    {344, "IQ4_KS_R4", TYPE_IQ4_KS, 4, SUPER_BLOCK, sizeof(block_iq4_ks), 4, FIELDS(
        {8, 8, PLAIN(iq4_ks, sc, PACKED(8)), R4_BYTES(0)},
        {256, 4, PLAIN(iq4_ks, qs, NIBBLES_16), R4_NIBBLES(32)})},
    {352, "IQ5_KS_R4", TYPE_IQ5_KS, 4, SUPER_BLOCK, sizeof(block_iq5_ks), 4, FIELDS(
        {8, 8, PLAIN(iq5_ks, sc, PACKED(8)), R4_BYTES(0)},
        {256, 4, PLAIN(iq5_ks, qs, NIBBLES_32), R4_NIBBLES(32)},
        {256, 1, PLAIN(iq5_ks, qh, BITS_32), R4_FIFTHS(544)})},
    {353, "MXFP4_R8", TYPE_MXFP4, 8, SMALL_BLOCK, sizeof(block_mxfp4), 0, FIELDS(
        {1, 8, PLAIN(mxfp4, e, 0), AT(0, 0), 1},
        {32, 4, PLAIN(mxfp4, qs, NIBBLES_16), R8_NIBBLES(8)})},
    /* A stored block makes eight plain ones with the same `d`. */
    {399, "Q8_K_R8", TYPE_Q8_0, 8, SUPER_BLOCK, 258, 0, FIELDS(
        {8, 16, PLAIN(q8_0, d, PACKED(272)), AT(0, 0), 2},
        {64, 32, PLAIN(q8_0, qs, 32, 64, 128, 272, 544, 1088), AT(16, PACKED(256)), 4})},
};
// clang-format on

const stored_format *stored_format_of(uint32_t id) {
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (formats[i].id == id)
            return &formats[i];
    return NULL;
}

size_t stored_row_bytes(const stored_format *format, size_t n) {
    return format->row_scale_bytes + n / format->block_weights * format->block_bytes;
}

enum { MAX_MOVES = 512, MAX_BLOCK_BYTES = 272, MAX_ROWS = 8, TASK_ROWS = 64 };

/* words[to] ^= (the 64 bits at byte `from`, rotated right) & mask */
typedef struct {
    uint32_t mask;
    int16_t to, from, rotation, row_bytes;
} move;

typedef struct {
    const stored_tensor *tensor;
    uint8_t *rows;
    move moves[MAX_MOVES];
    size_t n_moves;
} rearrangement;

static int place_of(const bit_layout *where, int index) {
    int place = where->first;
    for (int bit = 0; index >> bit; bit++)
        place += (index >> bit & 1) * where->strides[bit];
    return place;
}

/* Bits share a move if they go equally far to the same word. */
static void add_bit(rearrangement *self, int to, int from, int16_t row_bytes) {
    const int first = MAX(from - to % 32, 0) / 8; /* This byte feeds the word's lowest bit. */
    const move wanted = {0, (int16_t)(to / 32), (int16_t)first,
                         (int16_t)((from - 8 * first - to % 32) & 63), row_bytes};
    move *found = self->moves + self->n_moves;
    for (move *m = found; m-- > self->moves && found->mask == 0;)
        if (m->to == wanted.to && m->from == wanted.from && m->rotation == wanted.rotation &&
            m->row_bytes == row_bytes)
            found = m;
    if (found->mask == 0)
        self->moves[self->n_moves++] = wanted;
    assert(self->n_moves < MAX_MOVES);
    found->mask |= 1U << to % 32;
}

static void move_bits(uint32_t *words, const rearrangement *self, const uint8_t *block,
                      size_t row) {
    for (const move *m = self->moves; m < self->moves + self->n_moves; m++) {
        uint64_t bits;
        memcpy(&bits, block + m->from + row * m->row_bytes, sizeof bits);
        words[m->to] ^= (uint32_t)(bits >> m->rotation | bits << (-m->rotation & 63)) & m->mask;
    }
}

/* Separates the rows that are interleaved with each other at `stored`. */
static void separate_rows(uint8_t *rows, const rearrangement *self, const uint8_t *stored) {
    const stored_format *format = self->tensor->format;
    const size_t n_rows = format->n_rows, scale_bytes = format->row_scale_bytes;
    const size_t row_bytes = quant_row_bytes(format->type, self->tensor->n_in);
    const size_t start = quant_row_bytes(format->type, 0);
    const size_t block_bytes = quant_row_bytes(format->type, format->block_weights) - start;
    const uint8_t *next = stored + n_rows * scale_bytes;
    uint8_t block[MAX_ROWS * MAX_BLOCK_BYTES] = {0}; /* Moves may read past its end. */
    for (size_t row = 0; row < n_rows; row++)
        memcpy(rows + row * row_bytes, stored + row * scale_bytes, start);
    for (size_t at = start; at < row_bytes; at += block_bytes) {
        memcpy(block, next, n_rows * format->block_bytes);
        next += n_rows * format->block_bytes;
        for (size_t row = 0; row < n_rows; row++) {
            uint32_t words[MAX_BLOCK_BYTES / 4] = {0};
            memcpy(words, stored + row * scale_bytes, scale_bytes - start);
            move_bits(words, self, block, row);
            memcpy(rows + row * row_bytes + at, words, block_bytes);
        }
    }
}

static void rearrange_rows(void *context, size_t task, int thread) {
    (void)thread;
    const rearrangement *self = context;
    const stored_tensor *tensor = self->tensor;
    const size_t row_bytes = quant_row_bytes(tensor->format->type, tensor->n_in);
    const size_t stored_bytes = stored_row_bytes(tensor->format, tensor->n_in);
    const size_t end = MIN((task + 1) * TASK_ROWS, tensor->n_rows);
    for (size_t row = task * TASK_ROWS; row < end; row += tensor->format->n_rows) {
        uint8_t *to = self->rows + row * row_bytes;
        const uint8_t *from = (const uint8_t *)tensor->data + row * stored_bytes;
        if (tensor->format->fields) {
            separate_rows(to, self, from);
            continue;
        }
        const float scale =
            tensor->n_scales ? tensor->scales[row / (tensor->n_rows / tensor->n_scales)] : 1;
        memcpy(to, &scale, sizeof scale);
        memcpy(to + sizeof scale, from, stored_bytes);
    }
}

void stored_rearrange(void *rows, const stored_tensor *tensor, thread_pool *pool) {
    rearrangement self = {.tensor = tensor, .rows = rows};
    for (const struct stored_field *f = tensor->format->fields; f && f->n_items; f++)
        for (int i = 0; i < f->n_items; i++)
            for (int bit = 0; bit < f->n_bits; bit++)
                add_bit(&self, place_of(&f->plain, i) + bit, place_of(&f->stored, i) + bit,
                        f->row_bytes);
    pool_for(pool, CEIL_DIV(tensor->n_rows, TASK_ROWS), rearrange_rows, &self);
}
