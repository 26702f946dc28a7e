#include "convert/source.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "convert/checkpoint.h"
#include "model/model.h"

source_tensor *source_tensors(const model_source *self) {
    return (source_tensor *)self->tensors.data;
}

size_t source_count(const model_source *self) {
    return self->tensors.length / sizeof(source_tensor);
}

size_t source_tensor_bytes(const source_tensor *tensor) {
    return quant_row_bytes(tensor->type, tensor->n_columns) * tensor->n_rows * tensor->n_planes;
}

void source_close(model_source *self) {
    metadata_free(&self->keys);
    buffer_free(&self->tensors);
    buffer_free(&self->pieces);
    gguf_close(self->file);
    checkpoint_close(self->checkpoint);
    free(self->rope_divisors);
}

gloam_status source_check_files(const model_source *self, gloam_error *error) {
    const buffer shards = self->checkpoint ? self->checkpoint->shards : (buffer){0};
    for (size_t i = 0; i < shards.length / sizeof(safetensors); i++)
        TRY(os_check_mapping(&((const safetensors *)shards.data)[i].file, error));
    return gguf_check_unchanged(self->file, error);
}

static const source_piece *pieces_of(const model_source *self, const source_tensor *tensor) {
    return (const source_piece *)self->pieces.data + tensor->first_piece;
}

static void read_piece(float *values, const source_piece *piece, size_t row, size_t column,
                       size_t n) {
    stored_matrix_read(values, &piece->values, row, column, n);
    for (size_t i = 0; piece->scales.data && i < n;) {
        const size_t block = (column + i) / piece->block_columns;
        float scale;
        stored_matrix_read(&scale, &piece->scales, row / piece->block_rows, block, 1);
        for (; i < MIN(n, (block + 1) * piece->block_columns - column); i++)
            values[i] *= scale;
    }
}

static size_t paired_place(size_t index, size_t head_rows) {
    const size_t within = index % head_rows;
    return index - within + within / 2 + within % 2 * (head_rows / 2);
}

void source_read_row(float *values, const model_source *self, const source_tensor *tensor,
                     size_t row) {
    const source_piece *piece = pieces_of(self, tensor);
    const size_t n = tensor->n_columns, head_rows = tensor->head_rows;
    const size_t head_start = row / tensor->n_rows * head_rows, within = row % tensor->n_rows;
    switch (tensor->layout) {
    case LAYOUT_STACKED:
        read_piece(values, piece + row / piece->values.n_rows, row % piece->values.n_rows, 0, n);
        break;
    case LAYOUT_PAIRED:
        if (tensor->n_dims > 1)
            read_piece(values, piece, paired_place(row, head_rows), 0, n);
        for (size_t i = 0; tensor->n_dims == 1 && i < n; i++)
            read_piece(values + i, piece, 0, paired_place(i, head_rows), 1);
        break;
    case LAYOUT_HEAD_FRONT:
        for (size_t i = 0; i < n; i++)
            read_piece(values + i, piece, head_start + i, within, 1);
        break;
    case LAYOUT_HEAD_BACK:
        read_piece(values, piece, head_start + head_rows - tensor->n_rows + within, 0, n);
        break;
    }
}

const void *source_stored_row(const model_source *self, const source_tensor *tensor, size_t row) {
    const source_piece *first = pieces_of(self, tensor);
    if (tensor->layout != LAYOUT_STACKED)
        return NULL;
    const stored_matrix *stored = &first[row / first->values.n_rows].values;
    if (stored->is_fp8 || stored->type != tensor->type)
        return NULL;
    return stored->data + row % stored->n_rows * quant_row_bytes(stored->type, stored->n_columns);
}

static gloam_status add_gguf_tensor(model_source *self, const gguf_tensor *stored,
                                    gloam_error *error) {
    if (stored->name.length >= TENSOR_NAME_BYTES || stored->ne[3] != 1 || stored->bytes == 0 ||
        stored->ne[0] > MAX_DIMENSION)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "tensor %.*s is empty, has four dimensions, or has too long a name or rows",
                    GGUF_PRINTED(stored->name));
    source_tensor tensor = {.n_columns = stored->ne[0],
                            .n_rows = stored->ne[1],
                            .n_planes = stored->ne[2],
                            .n_dims = stored->n_dims,
                            .first_piece = source_count(self),
                            .type = stored->type};
    memcpy(tensor.name, stored->name.data, stored->name.length);
    const source_piece piece = {.values = {stored->data, tensor.n_rows * tensor.n_planes,
                                           tensor.n_columns, stored->type, false}};
    buffer_append(&self->tensors, &tensor, sizeof tensor);
    buffer_append(&self->pieces, &piece, sizeof piece);
    TRY(buffer_status(&self->tensors, error));
    return buffer_status(&self->pieces, error);
}

/* Leaves `count` as it is if the key is absent. */
static gloam_status read_count(int64_t *count, const gguf *file, gguf_string architecture,
                               const char *name, gloam_error *error) {
    char key[160];
    snprintf(key, sizeof key, "%.*s.%s", GGUF_PRINTED(architecture), name);
    return gguf_get_integer(count, file, key, 1, MAX_DIMENSION, error);
}

gloam_status source_open_gguf(model_source *self, const char *path, text_view image,
                              gloam_error *error) {
    TRY(image.length ? gguf_open_memory(&self->file, image.bytes, image.length, error)
                     : gguf_open(&self->file, path, error));
    const gguf *file = self->file;
    gguf_string architecture = gguf_string_of("");
    TRY(gguf_get_string(&architecture, file, "general.architecture", error));
    int64_t n_blocks = 0, n_heads = 1;
    TRY(read_count(&n_blocks, file, architecture, "block_count", error));
    TRY(read_count(&n_heads, file, architecture, "attention.head_count", error));
    int64_t n_groups = n_heads;
    TRY(read_count(&n_groups, file, architecture, "attention.head_count_kv", error));
    if (n_blocks == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is not a model: it has no block_count", path);
    self->n_blocks = (int)n_blocks;
    self->heads_per_group = (int)(n_heads / n_groups);

    for (size_t i = 0; i < file->n_values; i++)
        metadata_add(&self->keys, file->values[i]);
    for (size_t i = 0; i < file->n_tensors; i++)
        TRY(add_gguf_tensor(self, &file->tensors[i], error));
    return metadata_status(&self->keys, error);
}
