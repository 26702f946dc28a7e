/* The block formats of GGUF tensors: one table row per type. */
#ifndef GLOAM_QUANT_QUANT_H
#define GLOAM_QUANT_QUANT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The values are GGUF's type ids. */
typedef enum {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ2_XXS = 16,
    TYPE_IQ2_XS = 17,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ1_S = 19,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ2_S = 22,
    TYPE_IQ4_XS = 23,
    TYPE_IQ1_M = 29,
    TYPE_BF16 = 30,
    TYPE_MXFP4 = 39,
    TYPE_ID_LIMIT
} tensor_type;

typedef struct {
    const char *name; /* "Q4_K" */
    int block_weights;
    int block_bytes;
    /* `n` is a multiple of block_weights. Blocks need no alignment. Decoding is exact. */
    void (*decode)(float *values, const void *blocks, size_t n);
    void (*encode)(void *blocks, const float *values, size_t n); /* NULL if it is only read. */
} quant_format;

/* NULL for an id that gloam cannot read. */
const quant_format *quant_format_of(uint32_t type);

/* Finds a type by its name, in either case. */
bool quant_type_named(tensor_type *type, const char *name);

size_t quant_row_bytes(tensor_type type, size_t n);

#endif
