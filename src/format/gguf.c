/* Opening a GGUF file, and joining the parts of a split one. */
#include "format/gguf.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "format/gguf_parse.h"

typedef struct {
    int64_t index, count; /* These count parts, the index from 0. */
    int64_t n_tensors;    /* The total of all parts, or -1 if it is not stated. */
} split_keys;

void gguf_close(gguf *file) {
    if (!file)
        return;
    for (size_t i = 0; i < file->n_parts; i++)
        os_unmap_file(&file->parts[i]);
    free(file->parts);
    free(file->values);
    free(file->tensors);
    free(file->sorted_keys);
    free(file->sorted_names);
    free(file);
}

static gloam_status parse_part(gguf *part, split_keys *split, const uint8_t *bytes, size_t size,
                               gloam_error *error) {
    *split = (split_keys){0, 1, -1};
    TRY(gguf_parse(part, bytes, size, error));
    TRY(gguf_get_integer(&split->index, part, "split.no", 0, UINT16_MAX, error));
    TRY(gguf_get_integer(&split->count, part, "split.count", 0, UINT16_MAX, error));
    return gguf_get_integer(&split->n_tensors, part, "split.tensors.count", 0, GGUF_MAX_ENTRIES,
                            error);
}

gloam_status gguf_check_unchanged(const gguf *file, gloam_error *error) {
    for (size_t i = 0; file && i < file->n_parts; i++)
        TRY(os_check_mapping(&file->parts[i], error));
    return GLOAM_OK;
}

/* Moves keys, values and names to a copy, so that the lengths that were checked cannot change. */
static gloam_status copy_header(gguf *part, gloam_error *error) {
    const char *mapped = (const char *)part->parts->bytes;
    const char *copy = (const char *)os_copy_header(part->parts, part->header_bytes);
    if (!copy)
        return FAIL_MEMORY(error);
    for (gguf_value *value = part->values; value < part->values + part->n_values; value++) {
        value->key.data = copy + (value->key.data - mapped);
        value->data = copy + ((const char *)value->data - mapped);
    }
    for (gguf_tensor *tensor = part->tensors; tensor < part->tensors + part->n_tensors; tensor++)
        tensor->name.data = copy + (tensor->name.data - mapped);
    return GLOAM_OK;
}

/* Whether the name ends as in "model.gguf.part1of3". */
static bool is_byte_range(const char *path) {
    const char *dot = strrchr(path, '.');
    char digit;
    return dot && sscanf(dot, ".part%*[0-9]of%c", &digit) == 1;
}

/* Close `*part` after a failure too. */
static gloam_status open_part(gguf **part, split_keys *split, const char *path,
                              gloam_error *error) {
    gguf *file = *part = calloc(1, sizeof *file);
    if (!file)
        return FAIL_MEMORY(error);
    file->parts = calloc(1, sizeof *file->parts);
    if (!file->parts)
        return FAIL_MEMORY(error);
    file->n_parts = 1;
    TRY(os_map_file(file->parts, path, error));
    gloam_status status = parse_part(file, split, file->parts->bytes, file->parts->size, error);
    if (status == GLOAM_OK)
        status = copy_header(file, error);
    TRY(gguf_check_unchanged(file, error));
    if (status == GLOAM_OK)
        return status;
    if (is_byte_range(path))
        error_format(error, "this is one piece of a file that was cut in several; join them in "
                            "order, as in `cat NAME.gguf.part* > NAME.gguf`");
    error_prefix(error, "%s", path);
    return status;
}

/* The parts of a split file, as they are opened. */
typedef struct {
    const char *given; /* The path that was given, of any part. */
    int prefix_length; /* The length of what the parts' paths have in common. */
    int n_parts;
    buffer path, tensors, mappings;
} split_set;

static gloam_status find_prefix(split_set *set, const split_keys *split, gloam_error *error) {
    char suffix[32];
    const int length =
        snprintf(suffix, sizeof suffix, GGUF_PART_SUFFIX, (int)split->index + 1, set->n_parts);
    set->prefix_length = (int)strlen(set->given) - length;
    if (set->prefix_length < 0 || strcmp(set->given + set->prefix_length, suffix) != 0)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "%s is part %d of %d of a split file, so its name must end in %s", set->given,
                    (int)split->index + 1, set->n_parts, suffix);
    return GLOAM_OK;
}

/* Opens a part, and moves its mapping and a copy of its tensors into the set. */
static gloam_status add_part(gguf **part, split_keys *split, split_set *set, int index,
                             gloam_error *error) {
    buffer_truncate(&set->path, 0);
    buffer_format(&set->path, "%.*s" GGUF_PART_SUFFIX, set->prefix_length, set->given, index + 1,
                  set->n_parts);
    TRY(buffer_status(&set->path, error));
    const gloam_status status = open_part(part, split, set->path.data, error);
    if (status != GLOAM_OK) {
        error_prefix(error, "part %d of %d", index + 1, set->n_parts);
        return status;
    }
    if (split->index != index || split->count != set->n_parts)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s says that it is part %d of %d", set->path.data,
                    (int)split->index + 1, (int)split->count);
    if (set->tensors.length / sizeof(gguf_tensor) + (*part)->n_tensors > GGUF_MAX_ENTRIES)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s: more than %d tensors", set->given,
                    GGUF_MAX_ENTRIES);
    buffer_append(&set->tensors, (*part)->tensors, (*part)->n_tensors * sizeof(gguf_tensor));
    buffer_append(&set->mappings, (*part)->parts, sizeof(mapped_file));
    TRY(buffer_status(&set->mappings, error));
    (*part)->n_parts = 0;
    return buffer_status(&set->tensors, error);
}

static bool is_same_value(const gguf_value *a, const gguf_value *b) {
    int64_t x, y;
    if (!a || !b)
        return a == b;
    if (!a->is_array && !b->is_array && gguf_integer_at(&x, a, 0) && gguf_integer_at(&y, b, 0))
        return x == y;
    return a->type == b->type && a->bytes == b->bytes && memcmp(a->data, b->data, a->bytes) == 0;
}

/* NULL if it has none. A tool that joins gloam's parts and splits them anew copies the id to the
 * first part alone, where its own keys then follow it. */
static const gguf_value *split_id_of(const gguf *part) {
    const gguf_value *id = gguf_find(part, GGUF_SPLIT_ID_KEY);
    return id && id + 1 == part->values + part->n_values ? id : NULL;
}

/* A later part has the id of the first, and agrees with it in any other key that they share. */
static gloam_status check_same_model(const gguf *first, const gguf *part, const split_set *set,
                                     gloam_error *error) {
    gguf_string odd = {0};
    for (const gguf_value *value = part->values; value < part->values + part->n_values; value++) {
        char key[128];
        snprintf(key, sizeof key, "%.*s", GGUF_PRINTED(value->key));
        const gguf_value *twin = gguf_find(first, key);
        if (twin && !is_same_value(twin, value) && strcmp(key, "split.no") != 0 &&
            strcmp(key, GGUF_ALIGNMENT_KEY) != 0)
            odd = value->key;
    }
    if (!is_same_value(split_id_of(first), split_id_of(part)))
        odd = gguf_string_of(GGUF_SPLIT_ID_KEY);
    if (odd.data)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "%s and the first part do not belong together: they differ in %.*s",
                    set->path.data, GGUF_PRINTED(odd));
    return GLOAM_OK;
}

/* Makes the first part stand for the whole set. */
static void hand_over(gguf *first, split_set *set) {
    free(first->parts);
    free(first->tensors);
    first->parts = (mapped_file *)set->mappings.data;
    first->n_parts = set->mappings.length / sizeof(mapped_file);
    first->tensors = (gguf_tensor *)set->tensors.data;
    first->n_tensors = set->tensors.length / sizeof(gguf_tensor);
    first->bytes = 0;
    for (size_t i = 0; i < first->n_parts; i++)
        first->bytes += first->parts[i].size;
}

static gloam_status check_whole(gguf *file, int64_t n_tensors, const char *path,
                                gloam_error *error) {
    gloam_status status = gguf_index_tensors(file, error);
    if (status == GLOAM_OK && n_tensors >= 0 && (size_t)n_tensors != file->n_tensors)
        status = FAIL(error, GLOAM_ERROR_INPUT,
                      "they hold %zu tensors, but split.tensors.count is %" PRId64, file->n_tensors,
                      n_tensors);
    if (status != GLOAM_OK)
        error_prefix(error, "the parts of %s do not belong together", path);
    return status;
}

/* Close `*file` after a failure too. */
static gloam_status open_split(gguf **file, const char *path, split_keys split,
                               gloam_error *error) {
    split_set set = {.given = path, .n_parts = (int)split.count};
    TRY(find_prefix(&set, &split, error));
    gloam_status status = add_part(file, &split, &set, 0, error);
    for (int i = 1; status == GLOAM_OK && i < set.n_parts; i++) {
        gguf *part = NULL;
        status = add_part(&part, &(split_keys){0}, &set, i, error);
        if (status == GLOAM_OK)
            status = check_same_model(*file, part, &set, error);
        gguf_close(part);
    }
    if (*file && set.mappings.data)
        hand_over(*file, &set);
    else
        buffer_free(&set.tensors);
    buffer_free(&set.path);
    return status == GLOAM_OK ? check_whole(*file, split.n_tensors, path, error) : status;
}

static gloam_status close_on_failure(gloam_status status, gguf **file) {
    if (status != GLOAM_OK) {
        gguf_close(*file);
        *file = NULL;
    }
    return status;
}

gloam_status gguf_open(gguf **file, const char *path, gloam_error *error) {
    split_keys split;
    gloam_status status = open_part(file, &split, path, error);
    if (status == GLOAM_OK && split.count > 1) {
        gguf_close(*file);
        *file = NULL;
        status = open_split(file, path, split, error);
    }
    return close_on_failure(status, file);
}

gloam_status gguf_open_memory(gguf **file, const void *bytes, size_t size, gloam_error *error) {
    *file = calloc(1, sizeof **file);
    if (!*file)
        return FAIL_MEMORY(error);
    split_keys split;
    gloam_status status = parse_part(*file, &split, bytes, size, error);
    if (status == GLOAM_OK && split.count > 1)
        status = FAIL(error, GLOAM_ERROR_INPUT, "a split file can only be opened by its path");
    return close_on_failure(status, file);
}
