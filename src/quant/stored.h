/* Types whose rows a file stores otherwise than kernels read them: ik_llama.cpp's row-interleaved
 * types, and NVFP4, whose scale is a tensor of its own. Each is rearranged, without loss, into the
 * rows of a plain type. */
#ifndef GLOAM_QUANT_STORED_H
#define GLOAM_QUANT_STORED_H

#include "base/pool.h"
#include "quant/quant.h"

typedef struct {
    uint32_t id; /* GGUF's type id. */
    const char *name;
    tensor_type type;      /* The plain type that it becomes. */
    int32_t n_rows;        /* This many rows are interleaved. */
    int32_t block_weights; /* A row's length is a multiple of this. */
    int32_t block_bytes;   /* A block's size for each of those rows. */
    int32_t row_scale_bytes;
    const struct stored_field *fields; /* NULL if the blocks stay as they are. */
} stored_format;

/* NULL for a type that needs no rearranging, or that gloam cannot read. */
const stored_format *stored_format_of(uint32_t id);

/* What one row of `n` weights takes in the file. */
size_t stored_row_bytes(const stored_format *, size_t n);

typedef struct {
    const stored_format *format;
    const void *data;
    size_t n_in, n_rows; /* Multiples of the format's block_weights and n_rows. */
    /* NVFP4's scales, each for an equal share of the rows. With none, the scale is 1. */
    const float *scales;
    size_t n_scales;
} stored_tensor;

/* Writes the tensor as rows of format->type. */
void stored_rearrange(void *rows, const stored_tensor *, thread_pool *);

#endif
