/* Encoders for model files, which search for the scales with the least error. */
#ifndef GLOAM_QUANT_SEARCH_H
#define GLOAM_QUANT_SEARCH_H

#include "quant/quant.h"

/* The instruction sets of the search, which all give the same bytes. */
typedef enum { SEARCH_PORTABLE, SEARCH_AVX2, SEARCH_AVX512 } search_isa;

/* The widest instruction set that this processor supports. */
search_isa search_best_isa(void);

/* Whether search_encode writes the type: the K, 32-weight and IQ4 types. */
bool search_covers(tensor_type type);

/* Rows of whole blocks. The values are finite, and no larger than F16's. */
typedef struct {
    const float *values;
    size_t n_rows, n_columns;
    const float *importance; /* [n_columns], positive with a mean near 1; or NULL */
} search_rows;

void search_encode(void *blocks, tensor_type type, search_rows rows, search_isa isa);

#endif
