/* A model that is about to be written: GGUF's keys and tensors, whose rows are read on demand from
 * a checkpoint or from another GGUF file. */
#ifndef GLOAM_CONVERT_SOURCE_H
#define GLOAM_CONVERT_SOURCE_H

#include "convert/metadata.h"
#include "format/safetensors.h"
#include "model/tensors.h"

enum { TENSOR_NAME_BYTES = 64 }; /* It includes the NUL. llama.cpp reads no longer name. */

typedef struct {
    char name[TENSOR_NAME_BYTES];
    size_t n_columns, n_rows, n_planes;
    int n_dims;
    tensor_role role;

    /* Where it lies among the rows of its pieces, which follow each other from the first. */
    size_t first_piece;
    size_t stored_plane_rows, first_stored_row; /* These apply within each plane. */
    bool is_transposed;
    size_t paired_head_dims; /* Unless 0, the two halves of each head are to be interleaved. */
    bool is_negated_exp;     /* See tensor_spec. */

    tensor_type type;        /* The type to write. */
    const float *importance; /* [n_planes, n_columns], or NULL */
} source_tensor;

typedef struct {
    metadata keys;
    buffer tensors; /* An array of source_tensor. */
    buffer pieces;  /* An array of scaled_matrix. */

    /* What a mix needs to know. */
    int n_blocks, heads_per_group;

    /* What the pieces point into. */
    gguf *file;
    struct checkpoint *checkpoint;
    buffer rope_divisors;
} model_source;

/* Fills a zeroed source, to be closed after a failure too. An `in_memory` that is not empty holds
 * the file. */
gloam_status source_open_gguf(model_source *, const char *path, text_view in_memory, gloam_error *);
void source_close(model_source *);

/* Fails if a file that the rows come from has changed since it was opened. */
gloam_status source_check_files(const model_source *, gloam_error *);

source_tensor *source_tensors(const model_source *);
size_t source_count(const model_source *);
size_t source_tensor_bytes(const source_tensor *);

/* Rows count on through the planes. Any number of threads may read at once. */
void source_read_row(float *values, const model_source *, const source_tensor *, size_t row);

/* The row's bytes if they are stored in the type to write; else NULL. */
const void *source_stored_row(const model_source *, const source_tensor *, size_t row);

#endif
