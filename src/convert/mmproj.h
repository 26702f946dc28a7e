/* A checkpoint's vision encoder, written as the mmproj file that llama.cpp's converter makes. */
#ifndef GLOAM_CONVERT_MMPROJ_H
#define GLOAM_CONVERT_MMPROJ_H

#include "convert/checkpoint.h"
#include "convert/metadata.h"

/* It starts as {0}, and stays so if the checkpoint has no encoder. */
typedef struct {
    metadata keys;
    buffer tensors; /* gguf_tensor; each owns its name */
    buffer pieces;  /* scaled_matrix, one for each tensor */
    size_t bytes;
} mmproj;

/* Checks the encoder's settings and shapes. `name` is the model's, or NULL. The checkpoint must
 * outlive the result. Free it after a failure too. */
gloam_status mmproj_plan(mmproj *, checkpoint *, const char *name, gloam_error *);
void mmproj_free(mmproj *);

/* The file appears whole, or not at all. */
gloam_status mmproj_write(const mmproj *, const checkpoint *, const char *path, gloam_error *);

#endif
