#include "model/loader.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

loader loader_at(const loader *from, int32_t layer) {
    return (loader){from->model, from->file, layer, from->error, from->is_key_read, NULL};
}

void loader_warn(const loader *load, const char *format, ...) {
    gloam_model *model = load->model;
    if (model->n_warnings == MAX_MODEL_WARNINGS)
        return;
    char *warning = model->warnings[model->n_warnings];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(warning, sizeof model->warnings[0], format, arguments);
    va_end(arguments);
    for (int i = 0; i < model->n_warnings; i++)
        if (strcmp(model->warnings[i], warning) == 0)
            return;
    model->n_warnings++;
}

static full_name tensor_name(const loader *load, const char *name) {
    full_name full;
    if (load->layer == NO_LAYER)
        snprintf(full.text, sizeof full.text, "%s%s", load->prefix ? load->prefix : "", name);
    else
        snprintf(full.text, sizeof full.text, "blk.%d.%s", load->layer, name);
    return full;
}

const gguf_tensor *loader_find(const loader *load, const char *name) {
    const model_family *family = load->model->config.family;
    const gguf_tensor *found = NULL;
    const char *spelling;
    for (size_t i = 0; name && !found && (spelling = family_spelling(family, name, i)); i++)
        found = gguf_find_tensor(load->file, tensor_name(load, spelling).text);
    return found;
}

gloam_status loader_require(const gguf_tensor **tensor, const loader *load, const char *name) {
    *tensor = loader_find(load, name);
    if (!*tensor)
        return FAIL(load->error, GLOAM_ERROR_INPUT, "tensor %s is missing",
                    tensor_name(load, family_spelling(load->model->config.family, name, 0)).text);
    return GLOAM_OK;
}

static full_name key_name(const loader *load, const char *name) {
    full_name key;
    snprintf(key.text, sizeof key.text, "%s.%s", load->model->config.architecture, name);
    return key;
}

full_name loader_key(const loader *load, const char *name) {
    const gguf_value *first = NULL;
    full_name key = key_name(load, name);
    const char *spelling;
    for (size_t i = 0; (spelling = family_spelling(load->model->config.family, name, i)); i++) {
        const gguf_value *value = gguf_find(load->file, key_name(load, spelling).text);
        if (value && load->is_key_read)
            load->is_key_read[value - load->file->values] = true;
        if (value && !first) {
            first = value;
            key = key_name(load, spelling);
        }
    }
    return key;
}

void loader_warn_of_unread_keys(const loader *load, const char *const *harmless) {
    for (; *harmless; harmless++)
        loader_key(load, *harmless);
    const full_name prefix = key_name(load, "");
    const gguf_value *first = NULL;
    size_t n_unread = 0;
    for (size_t i = 0; i < load->file->n_values; i++) {
        const gguf_value *value = &load->file->values[i];
        const text_view key = {value->key.data, value->key.length};
        if (!load->is_key_read[i] && view_starts_with(key, view_of(prefix.text)) && n_unread++ == 0)
            first = value;
    }
    if (first)
        loader_warn(load,
                    "gloam does not know the key %.*s%s; if that changes the model's maths, "
                    "the answers will be wrong",
                    GGUF_PRINTED(first->key), n_unread > 1 ? ", among others" : "");
}

gloam_status loader_require_key(const loader *load, const char *name) {
    const full_name key = loader_key(load, name);
    if (!gguf_find(load->file, key.text))
        return FAIL(load->error, GLOAM_ERROR_INPUT, "key %s is missing", key.text);
    return GLOAM_OK;
}

gloam_status loader_integer(int32_t *integer, const loader *load, const char *name, int32_t min,
                            int32_t max) {
    int64_t wide = *integer;
    TRY(gguf_get_integer(&wide, load->file, loader_key(load, name).text, min, max, load->error));
    *integer = (int32_t)wide;
    return GLOAM_OK;
}

gloam_status loader_real(float *real, const loader *load, const char *name, float min, float max) {
    return gguf_get_real(real, load->file, loader_key(load, name).text, min, max, load->error);
}

gloam_status loader_measure(int32_t *size, const loader *load, const char *name, int axis,
                            const char *key) {
    const gguf_tensor *tensor;
    TRY(loader_require(&tensor, load, name));
    if (tensor->ne[axis] < 1 || tensor->ne[axis] > MAX_DIMENSION)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "tensor %.*s has a dimension of %" PRId64 ", but it must be from 1 to %d",
                    GGUF_PRINTED(tensor->name), tensor->ne[axis], MAX_DIMENSION);
    int32_t stated = *size = (int32_t)tensor->ne[axis];
    if (key)
        TRY(loader_integer(&stated, load, key, 0, INT32_MAX));
    if (stated != *size)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "%s is %d, but the shape of tensor %.*s says %d", loader_key(load, key).text,
                    stated, GGUF_PRINTED(tensor->name), *size);
    return GLOAM_OK;
}
