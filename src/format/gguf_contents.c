#include "format/gguf_contents.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

gguf_string gguf_string_of(const char *text) {
    return (gguf_string){text, strlen(text)};
}

static int compare_strings(gguf_string a, gguf_string b) {
    if (a.length != b.length)
        return a.length < b.length ? -1 : 1;
    return a.length == 0 ? 0 : memcmp(a.data, b.data, a.length);
}

bool gguf_string_is(gguf_string string, const char *text) {
    return compare_strings(string, gguf_string_of(text)) == 0;
}

gguf_string gguf_next_string(const void **cursor) {
    uint64_t length;
    memcpy(&length, *cursor, sizeof length);
    const gguf_string string = {(const char *)*cursor + sizeof length, length};
    *cursor = string.data + length;
    return string;
}

/* An index is a sorted array of pointers to values or tensors, each of which begins with its name.
 */

static int compare_entries(const void *a, const void *b) {
    return compare_strings(**(const gguf_string *const *)a, **(const gguf_string *const *)b);
}

static gloam_status build_index(const gguf_string ***index, const void *items, size_t count,
                                size_t item_bytes, const char *kind, gloam_error *error) {
    const gguf_string **entries = calloc(count + 1, sizeof(const gguf_string *));
    free(*index);
    *index = entries;
    if (!entries)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++)
        entries[i] = (const gguf_string *)((const char *)items + i * item_bytes);
    qsort(entries, count, sizeof(const gguf_string *), compare_entries);
    for (size_t i = 1; i < count; i++)
        if (compare_entries(&entries[i - 1], &entries[i]) == 0)
            return FAIL(error, GLOAM_ERROR_INPUT, "%s %.*s appears twice", kind,
                        GGUF_PRINTED(*entries[i]));
    return GLOAM_OK;
}

static const void *search_index(const gguf_string **index, size_t count, const char *name) {
    const gguf_string wanted = gguf_string_of(name), *entry = &wanted;
    const gguf_string **found =
        bsearch(&entry, index, count, sizeof(const gguf_string *), compare_entries);
    return found ? *found : NULL;
}

gloam_status gguf_index_values(gguf *file, gloam_error *error) {
    return build_index(&file->sorted_keys, file->values, file->n_values, sizeof(gguf_value), "key",
                       error);
}

gloam_status gguf_index_tensors(gguf *file, gloam_error *error) {
    return build_index(&file->sorted_names, file->tensors, file->n_tensors, sizeof(gguf_tensor),
                       "tensor", error);
}

const gguf_value *gguf_find(const gguf *file, const char *key) {
    return search_index(file->sorted_keys, file->n_values, key);
}

const gguf_tensor *gguf_find_tensor(const gguf *file, const char *name) {
    return search_index(file->sorted_names, file->n_tensors, name);
}

size_t gguf_type_bytes(gguf_type type) {
    static const uint8_t sizes[GGUF_TYPE_COUNT] = {
        [GGUF_U8] = 1,  [GGUF_I8] = 1,  [GGUF_BOOL] = 1, [GGUF_U16] = 2,
        [GGUF_I16] = 2, [GGUF_U32] = 4, [GGUF_I32] = 4,  [GGUF_F32] = 4,
        [GGUF_U64] = 8, [GGUF_I64] = 8, [GGUF_F64] = 8};
    return sizes[type];
}

typedef union {
    uint64_t u64;
    int64_t i64;
    int32_t i32;
    int16_t i16;
    int8_t i8;
    float f32;
    double f64;
} number;

static number number_at(const gguf_value *value, size_t index) {
    number element = {0};
    const size_t size = gguf_type_bytes(value->type);
    memcpy(&element, (const char *)value->data + index * size, size);
    return element;
}

bool gguf_integer_at(int64_t *integer, const gguf_value *value, size_t index) {
    const number element = number_at(value, index);
    switch (value->type) {
    case GGUF_I8: *integer = (int64_t)element.i8; return true;
    case GGUF_I16: *integer = element.i16; return true;
    case GGUF_I32: *integer = element.i32; return true;
    case GGUF_I64: *integer = element.i64; return true;
    case GGUF_BOOL:
    case GGUF_U8:
    case GGUF_U16:
    case GGUF_U32:
    case GGUF_U64: *integer = element.i64; return element.u64 <= INT64_MAX;
    default: return false;
    }
}

gloam_status gguf_get_integer(int64_t *integer, const gguf *file, const char *key, int64_t min,
                              int64_t max, gloam_error *error) {
    const gguf_value *value = gguf_find(file, key);
    if (!value)
        return GLOAM_OK;
    int64_t found;
    if (value->is_array || !gguf_integer_at(&found, value, 0))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s must be an integer from %" PRId64 " to %" PRId64,
                    key, min, max);
    if (found < min || found > max)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, key, found, min,
                    max);
    *integer = found;
    return GLOAM_OK;
}

gloam_status gguf_get_real(float *real, const gguf *file, const char *key, float min, float max,
                           gloam_error *error) {
    const gguf_value *value = gguf_find(file, key);
    if (!value)
        return GLOAM_OK;
    const bool is_real = value->type == GGUF_F32 || value->type == GGUF_F64;
    int64_t integer = 0;
    if (value->is_array || !(is_real || gguf_integer_at(&integer, value, 0)))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s must be a number", key);
    double found = (double)integer;
    if (is_real)
        found = value->type == GGUF_F32 ? number_at(value, 0).f32 : number_at(value, 0).f64;
    if (!(found >= min && found <= max))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is %g, but must be from %g to %g", key, found,
                    min, max);
    *real = (float)found;
    return GLOAM_OK;
}

gloam_status gguf_get_string(gguf_string *string, const gguf *file, const char *key,
                             gloam_error *error) {
    const gguf_value *value = gguf_find(file, key);
    if (!value)
        return GLOAM_OK;
    if (value->is_array || value->type != GGUF_STRING)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s must be a string", key);
    *string = (gguf_string){value->data, value->bytes};
    return GLOAM_OK;
}
