#include "convert/source.h"

#include <math.h>
#include <stdio.h>

#include "base/sizes.h"
#include "convert/checkpoint.h"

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
    buffer_free(&self->rope_divisors);
}

gloam_status source_check_files(const model_source *self, gloam_error *error) {
    return self->file ? gguf_check_unchanged(self->file, error)
                      : checkpoint_check_unchanged(self->checkpoint, error);
}

/* The piece that holds a stored row of a plane. `row` becomes its index in that piece. */
static const scaled_matrix *find_row(size_t *row, const model_source *self,
                                     const source_tensor *tensor, size_t plane) {
    const scaled_matrix *first = (const scaled_matrix *)self->pieces.data + tensor->first_piece;
    const size_t index = plane * tensor->stored_plane_rows + tensor->first_stored_row + *row;
    *row = index % first->values.n_rows;
    return first + index / first->values.n_rows;
}

/* A checkpoint's RoPE turns dimensions half a head apart, and that of Llama's GGUF neighbours. */
static size_t unpaired(size_t index, size_t head_dims) {
    if (head_dims == 0)
        return index;
    const size_t within = index % head_dims;
    return index - within + within / 2 + within % 2 * (head_dims / 2);
}

void source_read_row(float *values, const model_source *self, const source_tensor *tensor,
                     size_t row) {
    const size_t plane = row / tensor->n_rows, within = row % tensor->n_rows;
    const bool is_paired_vector = tensor->paired_head_dims > 0 && tensor->n_dims == 1;
    if (!tensor->is_transposed && !is_paired_vector) {
        size_t stored = unpaired(within, tensor->paired_head_dims);
        const scaled_matrix *piece = find_row(&stored, self, tensor, plane);
        scaled_matrix_read(values, piece, stored, 0, tensor->n_columns);
        for (size_t i = 0; tensor->is_negated_exp && i < tensor->n_columns; i++)
            values[i] = -expf(values[i]);
        return;
    }
    for (size_t i = 0; i < tensor->n_columns; i++) {
        size_t stored = is_paired_vector ? 0 : i;
        const scaled_matrix *piece = find_row(&stored, self, tensor, plane);
        scaled_matrix_read(values + i, piece, stored,
                           is_paired_vector ? unpaired(i, tensor->paired_head_dims) : within, 1);
    }
}

const void *source_stored_row(const model_source *self, const source_tensor *tensor, size_t row) {
    size_t index = row % tensor->n_rows;
    if (tensor->is_transposed || tensor->paired_head_dims > 0 || tensor->is_negated_exp)
        return NULL;
    const stored_matrix *stored = &find_row(&index, self, tensor, row / tensor->n_rows)->values;
    if (stored->is_fp8 || stored->type != tensor->type)
        return NULL;
    return stored->data + index * quant_row_bytes(stored->type, stored->n_columns);
}

static gloam_status add_gguf_tensor(model_source *self, const gguf_tensor *stored,
                                    gloam_error *error) {
    if (stored->name.length >= TENSOR_NAME_BYTES || stored->ne[3] != 1 || stored->bytes == 0 ||
        stored->ne[0] > MAX_DIMENSION)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "tensor %.*s is empty, has four dimensions, or has too long a name or rows",
                    GGUF_PRINTED(stored->name));
    if (stored->stored || quant_format_of(stored->type)->row_scale_bytes)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "tensor %.*s is %s, which gloam runs but does not requantise",
                    GGUF_PRINTED(stored->name),
                    stored->stored ? stored->stored->name : quant_format_of(stored->type)->name);
    source_tensor tensor = {.n_columns = stored->ne[0],
                            .n_rows = stored->ne[1],
                            .n_planes = stored->ne[2],
                            .n_dims = stored->n_dims,
                            .role =
                                tensor_role_of((text_view){stored->name.data, stored->name.length}),
                            .first_piece = source_count(self),
                            .stored_plane_rows = stored->ne[1],
                            .type = stored->type};
    memcpy(tensor.name, stored->name.data, stored->name.length);
    const scaled_matrix piece = {.values = {.data = stored->data,
                                            .n_rows = tensor.n_rows * tensor.n_planes,
                                            .n_columns = tensor.n_columns,
                                            .type = stored->type}};
    buffer_append(&self->tensors, &tensor, sizeof tensor);
    buffer_append(&self->pieces, &piece, sizeof piece);
    TRY(buffer_status(&self->tensors, error));
    return buffer_status(&self->pieces, error);
}

/* Leaves `count` as it is if the key is absent. A hybrid lists a count for each layer, and its
 * latent layers have one head of keys. */
static gloam_status read_count(int64_t *count, const gguf *file, gguf_string architecture,
                               const char *name, gloam_error *error) {
    char key[160];
    snprintf(key, sizeof key, "%.*s.%s", GGUF_PRINTED(architecture), name);
    const gguf_value *value = gguf_find(file, key);
    if (value && value->is_array && strcmp(name, "attention.head_count_kv") == 0) {
        *count = 1;
        return GLOAM_OK;
    }
    return gguf_get_integer(count, file, key, 1, MAX_DIMENSION, error);
}

gloam_status source_open_gguf(model_source *self, const char *path, text_view in_memory,
                              gloam_error *error) {
    TRY(in_memory.length ? gguf_open_memory(&self->file, in_memory.bytes, in_memory.length, error)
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
