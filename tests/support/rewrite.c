#include "support/rewrite.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/gguf_writer.h"
#include "model/model.h"
#include "support/test.h"

enum { NAME_BYTES = 256 };

rewrite *rewrite_open(const char *path) {
    gloam_error error;
    rewrite *edit = test_calloc(1, sizeof *edit);
    assert_ok(gguf_open(&edit->source, path, &error), &error);
    edit->n_values = edit->source->n_values;
    edit->n_tensors = edit->source->n_tensors;
    memcpy(edit->values, edit->source->values, edit->n_values * sizeof(gguf_value));
    memcpy(edit->tensors, edit->source->tensors, edit->n_tensors * sizeof(gguf_tensor));
    return edit;
}

void rewrite_close(rewrite *edit) {
    for (size_t i = 0; i < edit->n_owned; i++)
        test_free(edit->owned[i]);
    gguf_close(edit->source);
    test_free(edit);
}

void *rewrite_allocate(rewrite *edit, size_t bytes) {
    assert_true(edit->n_owned < REWRITE_CAPACITY);
    return edit->owned[edit->n_owned++] = test_calloc(1, bytes);
}

static gguf_string join(rewrite *edit, gguf_string first, gguf_string second) {
    char *text = rewrite_allocate(edit, NAME_BYTES);
    snprintf(text, NAME_BYTES, "%.*s%.*s", GGUF_PRINTED(first), GGUF_PRINTED(second));
    return gguf_string_of(text);
}

static gguf_value *find_or_add(rewrite *edit, gguf_string key) {
    for (size_t i = 0; i < edit->n_values; i++)
        if (gguf_string_is(edit->values[i].key, key.data))
            return &edit->values[i];
    return &edit->values[edit->n_values++];
}

static gguf_string architecture_of(rewrite *edit) {
    const gguf_value *value = find_or_add(edit, gguf_string_of("general.architecture"));
    return (gguf_string){value->data, value->bytes};
}

static gguf_value *set(rewrite *edit, const char *key, gguf_type type, const void *data,
                       size_t bytes) {
    const gguf_string name =
        join(edit, key[0] == '.' ? architecture_of(edit) : gguf_string_of(""), gguf_string_of(key));
    gguf_value *value = find_or_add(edit, name);
    *value = (gguf_value){name, type, false, 1, memcpy(rewrite_allocate(edit, bytes), data, bytes),
                          bytes};
    return value;
}

void rewrite_integer(rewrite *edit, const char *key, gguf_type type, int64_t integer) {
    set(edit, key, type, &integer, gguf_type_bytes(type));
}

void rewrite_real(rewrite *edit, const char *key, float real) {
    set(edit, key, GGUF_F32, &real, sizeof real);
}

void rewrite_text(rewrite *edit, const char *key, const char *text) {
    set(edit, key, GGUF_STRING, text, strlen(text));
}

void rewrite_array(rewrite *edit, const char *key, gguf_type type, size_t count, const void *data,
                   size_t bytes) {
    gguf_value *value = set(edit, key, type, data, bytes);
    value->is_array = true;
    value->count = count;
}

void rewrite_architecture(rewrite *edit, const char *architecture) {
    const gguf_string old = architecture_of(edit);
    for (size_t i = 0; i < edit->n_values; i++) {
        gguf_string *key = &edit->values[i].key;
        if (key->length > old.length && memcmp(key->data, old.data, old.length) == 0)
            *key = join(edit, gguf_string_of(architecture),
                        (gguf_string){key->data + old.length, key->length - old.length});
    }
    rewrite_text(edit, "general.architecture", architecture);
}

/* Whether the text matches a pattern, in which * is any text and [abc] one of those characters. */
static bool fits(const char *pattern, const char *text) {
    if (*pattern == '*')
        return fits(pattern + 1, text) || (*text && fits(pattern, text + 1));
    if (!*pattern || !*text)
        return *pattern == *text;
    const size_t length = *pattern == '[' ? strcspn(pattern, "]") + 1 : 1;
    return memchr(pattern, *text, length) && fits(pattern + length, text + 1);
}

static bool matches(const char *pattern, gguf_string name) {
    char text[NAME_BYTES];
    snprintf(text, sizeof text, "%.*s", GGUF_PRINTED(name));
    return fits(pattern, text);
}

void rewrite_drop(rewrite *edit, const char *pattern) {
    size_t n_values = 0, n_tensors = 0;
    for (size_t i = 0; i < edit->n_values; i++)
        if (!matches(pattern, edit->values[i].key))
            edit->values[n_values++] = edit->values[i];
    for (size_t i = 0; i < edit->n_tensors; i++)
        if (!matches(pattern, edit->tensors[i].name))
            edit->tensors[n_tensors++] = edit->tensors[i];
    assert_true(n_values + n_tensors < edit->n_values + edit->n_tensors);
    edit->n_values = n_values;
    edit->n_tensors = n_tensors;
}

gguf_tensor *rewrite_find(rewrite *edit, const char *name, int layer) {
    char text[NAME_BYTES];
    snprintf(text, sizeof text, name, layer);
    size_t i = 0;
    while (i < edit->n_tensors && !gguf_string_is(edit->tensors[i].name, text))
        i++;
    assert_true(i < edit->n_tensors);
    return &edit->tensors[i];
}

void rewrite_add(rewrite *edit, const char *name, int layer, gguf_tensor tensor) {
    char *text = rewrite_allocate(edit, NAME_BYTES);
    snprintf(text, NAME_BYTES, name, layer);
    tensor.name = gguf_string_of(text);
    edit->tensors[edit->n_tensors++] = tensor;
}

static size_t count_weights(const gguf_tensor *tensor) {
    return tensor->ne[0] * tensor->ne[1] * tensor->ne[2] * tensor->ne[3];
}

static size_t count_bytes(const gguf_tensor *t) {
    return t->ne[1] * t->ne[2] * t->ne[3] *
           (t->stored ? stored_row_bytes(t->stored, t->ne[0]) : quant_row_bytes(t->type, t->ne[0]));
}

float *rewrite_decode(rewrite *edit, const gguf_tensor *tensor) {
    float *weights = rewrite_allocate(edit, count_weights(tensor) * sizeof *weights);
    quant_format_of(tensor->type)->decode(weights, tensor->data, count_weights(tensor));
    return weights;
}

void rewrite_encode(rewrite *edit, gguf_tensor *tensor, tensor_type type, const float *weights) {
    void *blocks = rewrite_allocate(edit, quant_row_bytes(type, count_weights(tensor)));
    quant_format_of(type)->encode(blocks, weights, count_weights(tensor));
    tensor->type = type;
    tensor->data = blocks;
}

static scratch_name save(const char *name, const gguf_value *values, size_t n_values,
                         const gguf_tensor *tensors, size_t n_tensors) {
    const scratch_name path = scratch_path(name);
    gloam_error error;
    gguf_writer *writer;
    assert_ok(gguf_writer_open(&writer, path.text, values, n_values, tensors, n_tensors, &error),
              &error);
    for (const gguf_tensor *t = tensors; t < tensors + n_tensors; t++)
        assert_ok(gguf_writer_append(writer, t->data, count_bytes(t), &error), &error);
    assert_ok(gguf_writer_commit(writer, &error), &error);
    gguf_writer_close(writer);
    return path;
}

scratch_name rewrite_save(const rewrite *edit, const char *name) {
    return save(name, edit->values, edit->n_values, edit->tensors, edit->n_tensors);
}

scratch_name rewrite_save_split(rewrite *edit, int n_parts) {
    const size_t n_own_values = edit->n_values;
    rewrite_integer(edit, "split.count", GGUF_U16, n_parts);
    rewrite_integer(edit, "split.tensors.count", GGUF_I32, (int64_t)edit->n_tensors);
    char name[NAME_BYTES];
    for (int part = n_parts - 1; part >= 0; part--) {
        rewrite_integer(edit, "split.no", GGUF_U16, part);
        snprintf(name, sizeof name, "split-%05d-of-%05d.gguf", part + 1, n_parts);
        const size_t first_value = part == 0 ? 0 : n_own_values;
        const size_t first = part == 0 ? 0 : edit->n_tensors * (part - 1) / (n_parts - 1);
        const size_t end = part == 0 ? 0 : edit->n_tensors * part / (n_parts - 1);
        save(name, edit->values + first_value, edit->n_values - first_value, edit->tensors + first,
             end - first);
    }
    edit->n_values = n_own_values;
    return scratch_path(name);
}

void assert_paths_refused(const char *path, const char *draft_path, const char *words) {
    gloam_error error;
    gloam_model *model;
    assert_fails_with(model_open(&model, path, draft_path, &error), &error, words);
    assert_null(model);
}

void assert_edit_is_refused(rewrite *edit, const char *words) {
    assert_paths_refused(rewrite_save(edit, "bad.gguf").text, NULL, words);
    rewrite_close(edit);
}
