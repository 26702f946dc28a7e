/* The block formats of GGUF tensors: one table row per type. */
#ifndef GLOAM_QUANT_QUANT_H
#define GLOAM_QUANT_QUANT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "quant/tensor_type.h"

typedef struct {
    const char *name; /* "Q4_K" */
    int block_weights;
    int block_bytes;
    /* `n` is a multiple of block_weights, and at most one row if rows have a scale. Blocks need no
     * alignment. Decoding is exact. */
    void (*decode)(float *values, const void *blocks, size_t n);
    void (*encode)(void *blocks, const float *values, size_t n); /* NULL if it is only read. */
    int row_scale_bytes; /* A row's blocks follow its scale: 0 for none, 2 for F16, 4 for F32. */
} quant_format;

/* NULL for an id that gloam cannot read. */
const quant_format *quant_format_of(uint32_t type);

/* Finds a type by its name, in either case. */
bool quant_type_named(tensor_type *type, const char *name);

/* The size of one row of `n` weights. */
size_t quant_row_bytes(tensor_type type, size_t n);

#endif
