/* The product of some rows of terms and a strip of columns, as terms.h and amx.h take it. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_STRIPS_H
#define GLOAM_BACKEND_CPU_KERNELS_STRIPS_H

#include "backend/cpu/kernels/vector.h"

enum { STRIP_VECTORS = N_REGISTERS / 8, STRIP = STRIP_VECTORS * LANES };

/* out[r][c] += scale of row r * column_scales[c] * (n_words of row r . column c of the strip) */
typedef struct {
    float *out;
    size_t out_stride;
    const term_rows *rows;
    int32_t first_word, n_words;
    const words *strip;         /* [n_words, STRIP_VECTORS] */
    const float *column_scales; /* or NULL */
    key_list *later;
} strip_product;

/* Prefetches the line at offset `at` of a key, and moves on. Callers spread these over their
 * arithmetic, since a burst of them would stall it. */
INLINE void prefetch_keys(const key_list *keys, int32_t *key, size_t *at) {
    if (*key >= keys->n_keys)
        return;
    prefetch((uintptr_t)keys->rows[*key] + *at);
    *at = *at + CACHE_LINE < keys->row_bytes ? *at + CACHE_LINE : 0;
    *key += *at == 0;
}

#endif
