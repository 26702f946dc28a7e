#include "convert/importance.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"

/* A column whose input was always zero still gets this share of the mean importance. */
#define LEAST_IMPORTANCE 1e-3F

/* Only proportions within a plane matter, so counts are not needed. A plane that no token reached
 * becomes uniform. False if a value is not a sum of squares. */
static bool normalize(float *values, size_t n) {
    double total = 0;
    for (size_t i = 0; i < n; i++) {
        if (!(values[i] >= 0 && isfinite(values[i])))
            return false;
        total += values[i];
    }
    for (size_t i = 0; i < n; i++)
        values[i] = total > 0 ? (float)(values[i] / total * (double)n) + LEAST_IMPORTANCE : 1;
    return true;
}

static gloam_status attach(importance_matrix *self, source_tensor *tensor, const void *sums,
                           size_t n_sums, gloam_error *error) {
    if (n_sums != tensor->n_columns * tensor->n_planes)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "it has %zu values for tensor %s, which needs %zu: is it another model's?",
                    n_sums, tensor->name, tensor->n_columns * tensor->n_planes);
    buffer_append(&self->vectors, &(float *){NULL}, sizeof(float *));
    TRY(buffer_status(&self->vectors, error));
    float **values = (float **)(self->vectors.data + self->vectors.length) - 1;
    *values = malloc(n_sums * sizeof **values);
    if (!*values)
        return FAIL_MEMORY(error);
    tensor->importance = memcpy(*values, sums, n_sums * sizeof **values);
    self->n_entries++;
    for (size_t plane = 0; plane < tensor->n_planes; plane++)
        if (!normalize(*values + plane * tensor->n_columns, tensor->n_columns))
            return FAIL(error, GLOAM_ERROR_NUMERIC,
                        "the entry of tensor %s holds a NaN, an infinity or a negative number",
                        tensor->name);
    return GLOAM_OK;
}

static gloam_status read_entries(importance_matrix *self, model_source *source, const gguf *file,
                                 gloam_error *error) {
    for (size_t i = 0; i < source_count(source); i++) {
        source_tensor *tensor = &source_tensors(source)[i];
        char name[TENSOR_NAME_BYTES + sizeof IMPORTANCE_SUMS];
        snprintf(name, sizeof name, "%s" IMPORTANCE_SUMS, tensor->name);
        const gguf_tensor *sums = gguf_find_tensor(file, name);
        if (sums && sums->type != TYPE_F32)
            return FAIL(error, GLOAM_ERROR_INPUT, "tensor %s is not F32", name);
        if (sums)
            TRY(attach(self, tensor, sums->data, sums->bytes / sizeof(float), error));
    }
    const gguf_value *datasets = gguf_find(file, "imatrix.datasets");
    if (datasets && datasets->is_array && datasets->type == GGUF_STRING && datasets->count > 0) {
        /* The length is read from the file again, which may have changed since it was checked. */
        const gguf_string first = gguf_next_string(&(const void *){datasets->data});
        buffer_append(&self->dataset, first.data,
                      MIN(first.length, datasets->bytes - sizeof(uint64_t)));
    }
    return gguf_get_integer(&self->n_chunks, file, "imatrix.chunk_count", 0, UINT32_MAX, error);
}

static gloam_status read_gguf(importance_matrix *self, model_source *source, gloam_error *error) {
    gguf *file;
    TRY(gguf_open_memory(&file, self->file.bytes, self->file.size, error));
    const gloam_status status = read_entries(self, source, file, error);
    gguf_close(file);
    return status;
}

static bool take_count(uint32_t *count, text_view *rest) {
    if (rest->length < sizeof *count)
        return false;
    memcpy(count, rest->bytes, sizeof *count);
    *rest = view_from(*rest, sizeof *count);
    return true;
}

/* A count, and then that many items. */
static bool take_items(text_view *items, text_view *rest, size_t item_bytes) {
    uint32_t count;
    if (!take_count(&count, rest) || count > rest->length / item_bytes)
        return false;
    *items = (text_view){rest->bytes, count * item_bytes};
    *rest = view_from(*rest, items->length);
    return true;
}

static gloam_status read_old_form(importance_matrix *self, model_source *source,
                                  gloam_error *error) {
    text_view rest = {(const char *)self->file.bytes, self->file.size}, name, sums;
    uint32_t n_entries = 0, n_calls, n_chunks;
    bool is_sound = take_count(&n_entries, &rest) && n_entries <= GGUF_MAX_ENTRIES;
    for (uint32_t entry = 0; is_sound && entry < n_entries; entry++) {
        is_sound = take_items(&name, &rest, 1) && take_count(&n_calls, &rest) &&
                   take_items(&sums, &rest, sizeof(float));
        for (size_t i = 0; is_sound && i < source_count(source); i++)
            if (view_equals(name, view_of(source_tensors(source)[i].name)))
                TRY(attach(self, &source_tensors(source)[i], sums.bytes,
                           sums.length / sizeof(float), error));
    }
    if (!is_sound)
        return FAIL(error, GLOAM_ERROR_INPUT, "not an importance matrix, or cut off");
    if (take_count(&n_chunks, &rest) && take_items(&name, &rest, 1)) {
        self->n_chunks = n_chunks;
        buffer_append(&self->dataset, name.bytes, name.length);
    }
    return GLOAM_OK;
}

gloam_status importance_read(importance_matrix *self, model_source *source, const char *path,
                             gloam_error *error) {
    TRY(os_map_file(&self->file, path, error));
    const bool is_gguf = self->file.size >= 4 && memcmp(self->file.bytes, "GGUF", 4) == 0;
    gloam_status status =
        is_gguf ? read_gguf(self, source, error) : read_old_form(self, source, error);
    TRY(os_check_mapping(&self->file, error));
    if (status == GLOAM_OK && self->n_entries == 0)
        status = FAIL(error, GLOAM_ERROR_INPUT, "it has no entry for any tensor of this model");
    if (status != GLOAM_OK)
        error_prefix(error, "%s", path);
    return status;
}

void importance_close(importance_matrix *self) {
    for (size_t i = 0; i < self->vectors.length / sizeof(float *); i++)
        free(((float **)self->vectors.data)[i]);
    buffer_free(&self->vectors);
    buffer_free(&self->dataset);
    os_unmap_file(&self->file);
}
