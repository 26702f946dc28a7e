/* Reading safetensors files. A file is checked in full when it is opened. */
#ifndef GLOAM_FORMAT_SAFETENSORS_H
#define GLOAM_FORMAT_SAFETENSORS_H

#include <jansson.h>

#include "base/os/mapping.h"
#include "quant/quant.h"

/* A matrix in host memory, of any alignment. A vector is one row, and a scalar one value. */
typedef struct {
    const uint8_t *data;
    size_t n_rows, n_columns; /* Rows count on through the planes. */
    tensor_type type;         /* It is unused if is_fp8 is set. */
    bool is_fp8;              /* E4M3 */
    size_t n_dims, n_planes;  /* These are as the file states them. */
} stored_matrix;

/* Each block of the values is multiplied by one of the scales, if there are any. */
typedef struct {
    stored_matrix values, scales;
    size_t block_rows, block_columns;
} scaled_matrix;

typedef struct {
    mapped_file file;
    json_t *header; /* Its keys are the names of the tensors. */
    const uint8_t *data;
} safetensors;

/* Close it after a failure too. Errors name the path. */
gloam_status safetensors_open(safetensors *, const char *path, gloam_error *);
void safetensors_close(safetensors *);

/* `name` is in the header. Fails unless it is F32, F16, BF16 or FP8. A convolution's kernel,
 * which has over three dimensions, is read as a matrix with a row for each output. */
gloam_status safetensors_get(stored_matrix *, const safetensors *, const char *name, gloam_error *);

stored_matrix stored_matrix_plane(const stored_matrix *, size_t plane);

/* `n` values of a row, from `column` on; of a block type, whole blocks. */
void stored_matrix_read(float *values, const stored_matrix *, size_t row, size_t column, size_t n);
void scaled_matrix_read(float *values, const scaled_matrix *, size_t row, size_t column, size_t n);

#endif
