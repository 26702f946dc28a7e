/* Products of term_rows, which attention and the indexer are made of.
 *
 * A word holds one F32 term or, where that doubles the rate, two of 16 bits: values i and i + LANES
 * of each 2 * LANES. Such a row is scaled to a length of SHORT_LIMIT, so no dot product of two rows
 * overflows, and a typical value is as precise as in F16. On AMX the two are BF16, unscaled. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_TERMS_H
#define GLOAM_BACKEND_CPU_KERNELS_TERMS_H

#include "backend/cpu/kernels/floats.h"
#include "backend/cpu/kernels/strips.h"

#ifdef HAS_TILES
#include "backend/cpu/kernels/amx.h"
#endif

enum {
    SHORT_LIMIT = 32767,
    TERM_ROWS = 5 /* Their sums with a strip fit the registers. */
};

INLINE bool is_paired(const term_rows *rows) {
#ifdef HAS_DOT_SHORTS
    return rows->type != TERMS_F32;
#else
    (void)rows;
    return false;
#endif
}

INLINE bool is_scaled(const term_rows *rows) {
    return is_paired(rows) && rows->type == TERMS_INT16;
}

/* Only one of the two is ever used. Kept in one vector, they would be copied at every step. */
typedef struct {
    ints paired;
    floats single;
} term_sums;

INLINE void add_terms(term_sums *sums, words a, words b, bool paired) {
#ifdef HAS_DOT_SHORTS
    if (paired)
        sums->paired = dot_shorts(sums->paired, a, b);
#endif
    if (!paired)
        sums->single = multiply_add((floats)a, (floats)b, sums->single);
}

/* The words of `n` terms, padded to whole strips. */
INLINE int32_t count_words(int32_t n, bool paired) {
    return ROUND_UP(n, STRIP) / (paired ? 2 : 1);
}

INLINE words join_shorts(words low, words high) {
    return (low & 0xFFFF) | high << 16;
}

INLINE floats round_pair(floats first, floats second, float factor, bool scaled) {
#ifdef HAS_TILES
    if (!scaled)
        return round_pair_to_bf16(first, second);
#endif
    (void)scaled;
    return (floats)join_shorts((words)multiply_add(first, splat(factor), splat(ROUNDER)),
                               (words)multiply_add(second, splat(factor), splat(ROUNDER)));
}

/* The factor that takes `size` to SHORT_LIMIT; 0 where that would overflow. */
INLINE float short_factor(float size) {
    return size > 0x1p-100F ? SHORT_LIMIT / size : 0;
}

/* A strip of a row of `n` values, with zeros after its end. */
INLINE void load_strip(floats strip[STRIP_VECTORS], tensor_type type, const void *row, ptrdiff_t i,
                       ptrdiff_t n) {
    uint8_t padded[STRIP * sizeof(float)];
    const uint8_t *from = (const uint8_t *)row + i * float_bytes(type);
    if (i + STRIP > n)
        from = memcpy(memset(padded, 0, sizeof padded), from, (n - i) * float_bytes(type));
    FOR_UNROLLED (ptrdiff_t v = 0; v < STRIP_VECTORS; v++)
        strip[v] = load_as(type, from, v * LANES);
}

INLINE float length_of(tensor_type type, const void *row, int32_t n) {
    floats strip[STRIP_VECTORS], squares[STRIP_VECTORS] = {{0}};
    for (int32_t i = 0; i < n; i += STRIP) {
        load_strip(strip, type, row, i, n);
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            squares[v] = multiply_add(strip[v], strip[v], squares[v]);
    }
    FOR_UNROLLED (int v = 1; v < STRIP_VECTORS; v++)
        squares[0] += squares[v];
    return sqrtf(add_lanes(squares[0]));
}

INLINE void set_terms_as(const term_rows *rows, int32_t row, tensor_type type, const void *values) {
    const bool paired = is_paired(rows), scaled = is_scaled(rows);
    const int32_t n = rows->width;
    const float length = scaled ? length_of(type, values, n) : 0, factor = short_factor(length);
    rows->scales[row] = scaled ? length * (1.0F / SHORT_LIMIT) : 1;
    float *terms = rows->terms + row * rows->stride;
    for (int32_t i = 0; i < n; i += STRIP) {
        floats strip[STRIP_VECTORS];
        load_strip(strip, type, values, i, n);
        if (paired)
            FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v += 2, terms += LANES)
                store(terms, round_pair(strip[v], strip[v + 1], factor, scaled));
        else
            FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++, terms += LANES)
                store(terms, strip[v]);
    }
}

static void set_terms(const term_rows *rows, int32_t row, tensor_type type, const void *values) {
    if (type == TYPE_F16)
        set_terms_as(rows, row, TYPE_F16, values);
    else
        set_terms_as(rows, row, TYPE_F32, values);
}

INLINE void multiply_terms(const strip_product *p, ptrdiff_t first, int n_rows, bool paired) {
    const size_t stride = p->rows->stride;
    const float *row = p->rows->terms + first * stride + p->first_word, *end = row + p->n_words;
    key_list *later = p->later;
    int32_t key = later->n_fetched;
    size_t at = later->fetched_bytes;
    term_sums sums[TERM_ROWS][STRIP_VECTORS];
    FOR_UNROLLED (int r = 0; r < n_rows; r++)
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            sums[r][v] = (term_sums){{0}, {0}};
    for (const words *strip = p->strip; row < end; row++, strip += STRIP_VECTORS) {
        prefetch_keys(later, &key, &at);
        FOR_UNROLLED (int r = 0; r < n_rows; r++) {
            const words term = splat_word(row + r * stride);
            FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                add_terms(&sums[r][v], term, strip[v], paired);
        }
    }
    later->n_fetched = key;
    later->fetched_bytes = at;
    const float *column_scales = p->column_scales, *scales = p->rows->scales + first;
    const size_t out_stride = p->out_stride;
    float *out = p->out + first * out_stride;
    FOR_UNROLLED (int r = 0; r < n_rows; r++, out += out_stride) {
        const floats scale = splat(scales[r]);
        FOR_UNROLLED (ptrdiff_t v = 0; v < STRIP_VECTORS; v++) {
            const floats dot = paired ? to_floats(sums[r][v].paired) : sums[r][v].single;
            const floats both = column_scales ? scale * load(column_scales + v * LANES) : scale;
            store(out + v * LANES, multiply_add(dot, both, load(out + v * LANES)));
        }
    }
}

INLINE void multiply_strip_as(const strip_product *p, bool paired) {
    ptrdiff_t r = 0;
    for (; r + TERM_ROWS <= p->rows->n_rows; r += TERM_ROWS)
        multiply_terms(p, r, TERM_ROWS, paired);
    for (; r + 2 <= p->rows->n_rows; r += 2)
        multiply_terms(p, r, 2, paired);
    if (r < p->rows->n_rows)
        multiply_terms(p, r, 1, paired);
}

static void multiply_strip(const strip_product *p) {
#ifdef HAS_TILES
    if (p->rows->type == TERMS_BF16) {
        multiply_strip_on_tiles(p);
        return;
    }
#endif
    if (is_paired(p->rows))
        multiply_strip_as(p, true);
    else
        multiply_strip_as(p, false);
}

#endif
