#include "hub/snapshot.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "base/os/file.h"
#include "base/sizes.h"
#include "format/gguf.h"
#include "text/json.h"

#define FIRST_PART "*-00001-of-#####.gguf"
#define ANY_PART "*-#####-of-#####.gguf"
#define PART_SUFFIX_BYTES (sizeof "-00001-of-00002.gguf" - 1)

bool is_hash(const char *text, size_t n_digits) {
    return strlen(text) == n_digits && strspn(text, "0123456789abcdef") == n_digits;
}

static const char *path_at(const snapshot *model, size_t index) {
    const json_t *entry = json_array_get(model->tree, index);
    return member_is(entry, "type", "file") ? view_of_json(json_object_get(entry, "path")).bytes
                                            : "";
}

/* No part of a safe path is empty or starts with a dot, and it has no control characters. */
static bool is_safe_path(const char *path) {
    for (const char *c = path; *c; c++)
        if ((unsigned char)*c < ' ' || *c == '\\' ||
            ((c == path || c[-1] == '/') && (*c == '.' || *c == '/')))
            return false;
    return strlen(path) < OS_MAX_PATH / 4;
}

static gloam_status add_file(snapshot *model, size_t index, gloam_error *error) {
    const json_t *entry = json_array_get(model->tree, index),
                 *large = json_object_get(entry, "lfs");
    const json_int_t size = json_integer_value(json_object_get(entry, "size"));
    const char *hash = view_of_json(json_object_get(large ? large : entry, "oid")).bytes;
    const hub_file file = {path_at(model, index),
                           is_hash(hash, large ? SHA256_DIGITS : SHA1_DIGITS) ? hash : NULL,
                           (size_t)size};
    if (!is_safe_path(file.path))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "%s has a file whose name could lead out of the cache", model->name.repository);
    if (size < 0 || size >> 44 > 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "the hub gives an impossible size for %s", file.path);
    buffer_append(&model->files, &file, sizeof file);
    return buffer_status(&model->files, error);
}

/* Ignores case. In the pattern, * stands for any text and # for a digit. */
static bool matches(const char *pattern, const char *text) {
    for (; *pattern && *pattern != '*'; pattern++, text++)
        if (*pattern == '#' ? !isdigit((unsigned char)*text)
                            : tolower((unsigned char)*text) != *pattern)
            return false;
    if (!*pattern)
        return !*text;
    while (!matches(pattern + 1, text))
        if (!*text++)
            return false;
    return true;
}

bool is_mmproj(const char *path) {
    const char *slash = strrchr(path, '/');
    return matches("*mmproj*.gguf", slash ? slash + 1 : path);
}

/* The path of a model's only or first part, without its suffix; else empty. */
static text_view gguf_stem(const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    if (!*path || !matches("*.gguf", name) || is_mmproj(name) || matches("*imatrix.gguf", name) ||
        matches("imatrix*", name) || matches("mtp-*", name) ||
        (matches(ANY_PART, name) && !matches(FIRST_PART, name)))
        return (text_view){path, 0};
    return (text_view){path, strlen(path) -
                                 (matches(FIRST_PART, name) ? PART_SUFFIX_BYTES : strlen(".gguf"))};
}

static bool has_quant(text_view stem, const char *quant) {
    const size_t length = strlen(quant);
    return stem.length >= length &&
           strncasecmp(stem.bytes + stem.length - length, quant, length) == 0 &&
           (stem.length == length || strchr("-_./", stem.bytes[stem.length - length - 1]));
}

static const char *wanted_quant(const snapshot *model) {
    return model->name.quant[0] ? model->name.quant : DEFAULT_QUANT;
}

/* Unsloth's UD-Q4_K_M is another mix than Q4_K_M, and stands in only where that does not exist. */
static bool is_exact_match(const snapshot *model, text_view stem) {
    char dynamic[MAX_NAME_BYTES + 4];
    snprintf(dynamic, sizeof dynamic, "UD-%s", wanted_quant(model));
    return has_quant(stem, wanted_quant(model)) && !has_quant(stem, dynamic);
}

/* The GGUF model of that quant with the shortest name, so that Q4_K_M is not UD-Q4_K_M. Without a
 * quant, the default or the only model. SIZE_MAX if there is none. */
static size_t choose_gguf(const snapshot *model) {
    const char *quant = wanted_quant(model);
    size_t best = SIZE_MAX, best_length = SIZE_MAX, last = SIZE_MAX, n_models = 0;
    for (size_t i = 0; i < json_array_size(model->tree); i++) {
        const text_view stem = gguf_stem(path_at(model, i));
        if (stem.length == 0)
            continue;
        last = i;
        n_models++;
        if (has_quant(stem, quant) && stem.length < best_length) {
            best = i;
            best_length = stem.length;
        }
    }
    return !model->name.quant[0] && n_models == 1 ? last : best;
}

bool snapshot_name_model(snapshot *model, size_t index) {
    const text_view stem = gguf_stem(path_at(model, index));
    const size_t name_start = view_after_last(stem, '/');
    for (size_t start = stem.length; start-- > name_start;) {
        if (start > name_start && !strchr("-.", stem.bytes[start - 1]))
            continue;
        if (!hub_set_quant(&model->name, view_from(stem, start)))
            return false;
        if (is_exact_match(model, stem) && choose_gguf(model) == index)
            return true;
    }
    return false;
}

static size_t find_path(const snapshot *model, const char *path) {
    for (size_t i = 0; i < json_array_size(model->tree); i++)
        if (strcmp(path_at(model, i), path) == 0)
            return i;
    return SIZE_MAX;
}

static gloam_status add_gguf(snapshot *model, size_t first, gloam_error *error) {
    const char *path = path_at(model, first);
    TRY(add_file(model, first, error));
    const int n_parts = matches(FIRST_PART, path) ? atoi(strrchr(path, '-') + 1) : 1;
    for (int part = 2; part <= n_parts; part++) {
        char sibling[OS_MAX_PATH];
        snprintf(sibling, sizeof sibling, "%.*s" GGUF_PART_SUFFIX, (int)gguf_stem(path).length,
                 path, part, n_parts);
        const size_t index = find_path(model, sibling);
        if (index == SIZE_MAX)
            return FAIL(error, GLOAM_ERROR_INPUT, "%s lacks %s", model->name.repository, sibling);
        TRY(add_file(model, index, error));
    }
    return GLOAM_OK;
}

static bool is_weights(const char *path) {
    return matches("*.safetensors", path) && !strchr(path, '/') && !matches("consolidated*", path);
}

static gloam_status add_checkpoint(snapshot *model, gloam_error *error) {
    static const char *const companions[] = {
        "config.json",           "generation_config.json",  "tokenizer.json",
        "tokenizer_config.json", "chat_template.jinja",     "model.safetensors.index.json",
        "processor_config.json", "preprocessor_config.json"};
    for (size_t i = 0; i < COUNT_OF(companions); i++)
        if (find_path(model, companions[i]) != SIZE_MAX)
            TRY(add_file(model, find_path(model, companions[i]), error));
    for (size_t i = 0; i < json_array_size(model->tree); i++)
        if (is_weights(path_at(model, i)))
            TRY(add_file(model, i, error));
    return GLOAM_OK;
}

static gloam_status fail_to_choose(const snapshot *model, gloam_error *error) {
    buffer offered = {0};
    for (size_t i = 0; i < json_array_size(model->tree); i++) {
        const text_view stem = gguf_stem(path_at(model, i));
        const text_view quant = view_from(stem, view_after_last(stem, '-'));
        if (stem.length > 0 && is_safe_path(stem.bytes))
            buffer_format(&offered, " %.*s", (int)quant.length, quant.bytes);
    }
    if (offered.length == 0)
        error_format(error, "%s holds neither GGUF files nor a safetensors checkpoint",
                     model->name.repository);
    else
        error_format(error, "%s has no %s; after a colon, name one of%s", model->name.repository,
                     wanted_quant(model), offered.data);
    buffer_free(&offered);
    return GLOAM_ERROR_INPUT;
}

gloam_status snapshot_choose_files(snapshot *model, gloam_error *error) {
    const size_t first_part = choose_gguf(model);
    if (first_part != SIZE_MAX) {
        model->is_exact = is_exact_match(model, gguf_stem(path_at(model, first_part)));
        return add_gguf(model, first_part, error);
    }
    model->is_exact = find_path(model, "tokenizer_config.json") != SIZE_MAX;
    for (size_t i = 0; i < json_array_size(model->tree); i++)
        model->is_checkpoint |= is_weights(path_at(model, i));
    if (model->is_checkpoint && find_path(model, "config.json") != SIZE_MAX)
        return add_checkpoint(model, error);
    return fail_to_choose(model, error);
}

gloam_status snapshot_choose_mmproj(snapshot *model, gloam_error *error) {
    static const char *const patterns[] = {"*bf16*", "*f16*", "*"};
    for (size_t p = 0; p < COUNT_OF(patterns); p++)
        for (size_t i = 0; i < json_array_size(model->tree); i++)
            if (is_mmproj(path_at(model, i)) && matches(patterns[p], path_at(model, i)))
                return add_file(model, i, error);
    return GLOAM_OK;
}

void snapshot_free(snapshot *model) {
    json_decref(model->tree);
    buffer_free(&model->files);
}
