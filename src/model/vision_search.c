/* A folder can hold the encoders of several fine-tunes, all of one shape. So a file is taken only
 * if its name or its general.name ties it to the model, or if it names no model at all. */
#include "model/vision_search.h"

#include <ctype.h>
#include <stdio.h>

#include "base/os/file.h"
#include "model/loader.h"
#include "model/vision.h"

#define PART_SUFFIX_BYTES (sizeof "-00001-of-00002.gguf" - 1)

static text_view folder_of(text_view path) {
    char text[OS_MAX_PATH];
    snprintf(text, sizeof text, "%.*s", (int)path.length, path.bytes);
    return (text_view){path.bytes, os_file_name(text) - text};
}

void vision_default_path(buffer *path, const char *model_path) {
    const text_view folder = folder_of(view_of(model_path));
    const text_view name = view_from(view_of(model_path), folder.length);
    int end = 0;
    if (name.length > PART_SUFFIX_BYTES)
        sscanf(name.bytes + name.length - PART_SUFFIX_BYTES, "-%*5[0-9]-of-%*5[0-9].gguf%n", &end);
    buffer_format(path, "%.*smmproj-%.*s%s", (int)folder.length, folder.bytes,
                  (int)name.length - end, name.bytes, end ? ".gguf" : "");
}

typedef struct {
    char text[256];
} folded_name;

/* Writers spell one name as "GLM-5.3-Flash", "Glm 5.3 Flash" and more. */
static folded_name fold_name(text_view name) {
    folded_name kept = {0};
    for (size_t i = 0, n = 0; i < name.length && n + 1 < sizeof kept.text; i++)
        if (isalnum((unsigned char)name.bytes[i]))
            kept.text[n++] = (char)tolower((unsigned char)name.bytes[i]);
    return kept;
}

static bool is_nameless(const char *file_name) {
    static const char *const types[] = {"", "f16", "bf16", "f32", "q80", NULL};
    const folded_name name = fold_name(view_of(file_name));
    for (const char *const *type = types; *type; type++) {
        char plain[32];
        snprintf(plain, sizeof plain, "mmproj%sgguf", *type);
        if (strcmp(name.text, plain) == 0)
            return true;
    }
    return false;
}

typedef enum { MATCH_NONE, MATCH_NAMELESS, MATCH_NAME } match;

/* ds4 calls its file by the model's name and "Vision Encoder". */
static match match_of(const gloam_model *model, const gguf *file, const char *file_name) {
    gguf_string stated = gguf_string_of("");
    (void)gguf_get_string(&stated, file, "general.name", NULL);
    const folded_name own = fold_name(view_of(model->name));
    const folded_name other = fold_name((text_view){stated.data, stated.length});
    const size_t n = strlen(own.text);
    if (strncmp(other.text, own.text, n) == 0 &&
        (!other.text[n] || strcmp(other.text + n, "visionencoder") == 0))
        return MATCH_NAME;
    return is_nameless(file_name) ? MATCH_NAMELESS : MATCH_NONE;
}

typedef struct {
    const gloam_model *model;
    match best;
    buffer path;
} search;

/* Among equals the first by name wins, which puts BF16 before F16, F32 and Q8_0. */
static void consider(void *user, const char *name, const char *path) {
    search *self = user;
    const folded_name words = fold_name(view_of(name));
    gguf *file;
    if (!view_ends_with(view_of(name), view_of(".gguf")) ||
        (!strstr(words.text, "mmproj") && !strstr(words.text, "vision")) ||
        gguf_open(&file, path, NULL) != GLOAM_OK)
        return;
    const match found = vision_is_encoder(file) ? match_of(self->model, file, name) : MATCH_NONE;
    gguf_close(file);
    if (found > self->best || (found == self->best && strcmp(path, buffer_text(&self->path)) < 0)) {
        self->best = found;
        buffer_truncate(&self->path, 0);
        buffer_append_text(&self->path, path);
    }
}

static void search_folder(search *self, text_view folder) {
    char path[OS_MAX_PATH];
    snprintf(path, sizeof path, "%.*s.", (int)folder.length, folder.bytes);
    if (self->best == MATCH_NONE)
        os_list_folder(path, consider, self, NULL);
}

void vision_search(gloam_model *model, const char *model_path) {
    if (!model->config.family->has_vision)
        return;
    search self = {.model = model};
    vision_default_path(&self.path, model_path);
    if (!os_exists(buffer_text(&self.path))) {
        buffer_truncate(&self.path, 0);
        const text_view folder = folder_of(view_of(model_path));
        search_folder(&self, folder);
        /* On the hub, a split model has a folder that is named after its quant, as its parts are,
         * and the encoder lies above that. */
        const text_view above = folder_of((text_view){model_path, folder.length - !!folder.length});
        const folded_name quant = fold_name(view_from(folder, above.length));
        const folded_name name = fold_name(view_from(view_of(model_path), folder.length));
        if (quant.text[0] && strstr(name.text, quant.text))
            search_folder(&self, above);
    }
    gloam_error error;
    if (self.path.length > 0 && vision_attach(model, self.path.data, &error) != GLOAM_OK)
        loader_warn(&(loader){.model = model}, "%s", error.message);
    buffer_free(&self.path);
}
