#include "format/gguf_writer.h"

#include <assert.h>
#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/buffer.h"
#include "base/os/file.h"
#include "base/sizes.h"

enum { VERSION = 3 };

struct gguf_writer {
    os_file *file;
    XXH64_state_t hash;
    size_t values_end; /* An offset in the file. */
    size_t alignment;
    size_t at; /* Where the next byte goes. Padding is skipped, and reads as zeros. */
    size_t n_tensors, n_complete;
    size_t bytes_left[]; /* There is an entry for each tensor. */
};

static void put_u32(buffer *out, uint32_t number) {
    buffer_append(out, &number, sizeof number);
}

static void put_u64(buffer *out, uint64_t number) {
    buffer_append(out, &number, sizeof number);
}

static void put_string(buffer *out, gguf_string string) {
    put_u64(out, string.length);
    buffer_append(out, string.data, string.length);
}

static void put_value(buffer *out, const gguf_value *value) {
    put_string(out, value->key);
    if (value->is_array)
        put_u32(out, GGUF_ARRAY);
    put_u32(out, value->type);
    if (value->is_array || value->type == GGUF_STRING)
        put_u64(out, value->is_array ? value->count : value->bytes);
    buffer_append(out, value->data, value->bytes);
}

/* Returns the size of the tensor's data. */
static size_t put_tensor(buffer *out, const gguf_tensor *tensor, size_t offset) {
    size_t n_rows = 1;
    put_string(out, tensor->name);
    put_u32(out, tensor->n_dims);
    for (int i = 0; i < tensor->n_dims; i++) {
        put_u64(out, tensor->ne[i]);
        n_rows *= i > 0 ? tensor->ne[i] : 1;
    }
    put_u32(out, tensor->stored ? tensor->stored->id : tensor->type);
    put_u64(out, offset);
    const size_t n = tensor->n_dims > 0 ? tensor->ne[0] : 1;
    return n_rows * (tensor->stored ? stored_row_bytes(tensor->stored, n)
                                    : quant_row_bytes(tensor->type, n));
}

static gloam_status write_bytes(gguf_writer *writer, const char *bytes, size_t size,
                                gloam_error *error) {
    TRY(os_file_write(writer->file, writer->at, bytes, size, error));
    XXH64_update(&writer->hash, bytes, size);
    writer->at += size;
    return GLOAM_OK;
}

/* Moves on to the next tensor that lacks bytes. */
static void start_tensor(gguf_writer *writer) {
    writer->at = ROUND_UP(writer->at, writer->alignment);
    while (writer->n_complete < writer->n_tensors && writer->bytes_left[writer->n_complete] == 0)
        writer->n_complete++;
}

static gloam_status write_header(gguf_writer *writer, const gguf_value *values, size_t n_values,
                                 const gguf_tensor *tensors, gloam_error *error) {
    for (size_t i = 0; i < n_values; i++)
        if (gguf_string_is(values[i].key, GGUF_ALIGNMENT_KEY))
            TRY(gguf_alignment(&writer->alignment, &values[i], error));

    buffer header = {0};
    buffer_append_text(&header, "GGUF");
    put_u32(&header, VERSION);
    put_u64(&header, writer->n_tensors);
    put_u64(&header, n_values);
    for (size_t i = 0; i < n_values; i++)
        put_value(&header, &values[i]);
    writer->values_end = header.length;
    for (size_t i = 0, offset = 0; i < writer->n_tensors; i++) {
        writer->bytes_left[i] = put_tensor(&header, &tensors[i], offset);
        offset += ROUND_UP(writer->bytes_left[i], writer->alignment);
    }
    gloam_status status = buffer_status(&header, error);
    if (status == GLOAM_OK)
        status = write_bytes(writer, header.data, header.length, error);
    buffer_free(&header);
    start_tensor(writer);
    return status;
}

gloam_status gguf_writer_open(gguf_writer **writer, const char *path, const gguf_value *values,
                              size_t n_values, const gguf_tensor *tensors, size_t n_tensors,
                              gloam_error *error) {
    *writer = malloc(sizeof **writer + n_tensors * sizeof(size_t));
    if (!*writer)
        return FAIL_MEMORY(error);
    **writer = (gguf_writer){.alignment = GGUF_DEFAULT_ALIGNMENT, .n_tensors = n_tensors};
    XXH64_reset(&(*writer)->hash, 0);
    gloam_status status = os_replacement_open(&(*writer)->file, path, OS_DURABLE | OS_WAIT, error);
    if (status == GLOAM_OK)
        status = write_header(*writer, values, n_values, tensors, error);
    if (status != GLOAM_OK) {
        gguf_writer_close(*writer);
        *writer = NULL;
    }
    return status;
}

gloam_status gguf_writer_append(gguf_writer *writer, const void *bytes, size_t size,
                                gloam_error *error) {
    for (size_t done = 0; done < size;) {
        assert(writer->n_complete < writer->n_tensors);
        size_t *left = &writer->bytes_left[writer->n_complete];
        const size_t piece = MIN(size - done, *left);
        TRY(write_bytes(writer, (const char *)bytes + done, piece, error));
        done += piece;
        *left -= piece;
        if (*left == 0)
            start_tensor(writer);
    }
    return GLOAM_OK;
}

uint64_t gguf_writer_hash(const gguf_writer *writer) {
    return XXH64_digest(&writer->hash);
}

gloam_status gguf_writer_set_split_id(gguf_writer *writer, uint64_t id, gloam_error *error) {
    return os_file_write(writer->file, writer->values_end - sizeof id, &id, sizeof id, error);
}

gloam_status gguf_writer_commit(gguf_writer *writer, gloam_error *error) {
    assert(writer->n_complete == writer->n_tensors);
    TRY(os_file_resize(writer->file, writer->at, error));
    return os_replacement_commit(writer->file, error);
}

void gguf_writer_close(gguf_writer *writer) {
    if (!writer)
        return;
    os_file_close(writer->file);
    free(writer);
}
