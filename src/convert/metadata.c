#include "convert/metadata.h"

#include <stdlib.h>

void metadata_add(metadata *self, gguf_value value) {
    char *copy = malloc(value.key.length + value.bytes + 1);
    if (!copy) {
        self->failed = true;
        return;
    }
    value.key.data = memcpy(copy, value.key.data, value.key.length);
    value.data = memcpy(copy + value.key.length, value.data, value.bytes);
    buffer_append(&self->values, &value, sizeof value);
    if (self->values.failed)
        free(copy);
} // NOLINT(clang-analyzer-unix.Malloc): the buffer holds the copy

void metadata_add_number(metadata *self, const char *key, gguf_type type, const void *number) {
    metadata_add(self,
                 (gguf_value){gguf_string_of(key), type, false, 1, number, gguf_type_bytes(type)});
}

void metadata_add_count(metadata *self, const char *key, uint32_t count) {
    metadata_add_number(self, key, GGUF_U32, &count);
}

void metadata_add_text(metadata *self, const char *key, text_view text) {
    metadata_add(self,
                 (gguf_value){gguf_string_of(key), GGUF_STRING, false, 1, text.bytes, text.length});
}

void metadata_add_array(metadata *self, const char *key, gguf_type type, size_t count,
                        buffer *elements) {
    metadata_add(self, (gguf_value){gguf_string_of(key), type, true, count, buffer_text(elements),
                                    elements->length});
    self->failed |= elements->failed;
    buffer_free(elements);
}

void metadata_spell(buffer *elements, text_view text) {
    buffer_append(elements, &(uint64_t){text.length}, sizeof(uint64_t));
    buffer_append(elements, text.bytes, text.length);
}

const gguf_value *metadata_values(const metadata *self) {
    return (const gguf_value *)self->values.data;
}

size_t metadata_count(const metadata *self) {
    return self->values.length / sizeof(gguf_value);
}

gloam_status metadata_status(const metadata *self, gloam_error *error) {
    return self->failed ? FAIL_MEMORY(error) : buffer_status(&self->values, error);
}

void metadata_free(metadata *self) {
    for (size_t i = 0; i < metadata_count(self); i++)
        free((void *)metadata_values(self)[i].key.data);
    buffer_free(&self->values);
}
