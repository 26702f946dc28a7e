#include "cli/models/library.h"

#include <stdlib.h>
#include <strings.h>

#include "cli/models/converted.h"
#include "hub/download.h"
#include "hub/storage.h"
#include "text/view.h"

cache_path library_name(const stored_model *model) {
    cache_path name = model->path;
    if (model->kind != STORED_CONVERSION)
        hub_format_name(name.text, sizeof name.text, &model->name);
    return name;
}

/* Whether the source of a conversion is any revision of that checkpoint. */
static bool is_source(const stored_model *model, const char *source) {
    buffer real = {0};
    const bool is_checkpoint =
        model->kind == STORED_CHECKPOINT && os_real_path(&real, model->path.text, NULL) == GLOAM_OK;
    buffer_truncate(&real, view_after_last(view_of_buffer(&real), '/'));
    const bool matches = is_checkpoint && view_starts_with(view_of(source), view_of_buffer(&real));
    buffer_free(&real);
    return matches;
}

static void add_conversion(void *models, const char *path, const char *source) {
    const os_file_info file = os_path_info(path);
    for (size_t i = 0; i < inventory_count(models); i++)
        if (is_source(&inventory_models(models)[i], source)) {
            inventory_models(models)[i].bytes += file.size;
            return;
        }
    stored_model found = {STORED_CONVERSION, .bytes = file.size, .modified_ns = file.modified_ns};
    snprintf(found.path.text, sizeof found.path.text, "%s", path);
    buffer_append(models, &found, sizeof found);
}

static int compare_names(const void *a, const void *b) {
    return strcasecmp(library_name(a).text, library_name(b).text);
}

gloam_status library_read(library *self, gloam_error *error) {
    self->models = (inventory){0};
    TRY(hub_settings_read(&self->settings, error));
    TRY(inventory_add_cache(&self->models, self->settings.cache, error));
    converted_list(self->settings.home, add_conversion, &self->models);
    if (inventory_count(&self->models) > 1)
        qsort(self->models.data, inventory_count(&self->models), sizeof(stored_model),
              compare_names);
    return buffer_status(&self->models, error);
}

void library_free(library *self) {
    buffer_free(&self->models);
}

static bool may_mean(const stored_model *model, const char *name, const hub_name *parsed) {
    if (!name)
        return true;
    return strcmp(model->name.repository, parsed->repository) == 0 && parsed->repository[0] &&
           (!parsed->quant[0] || parsed->is_quant_open ||
            strcasecmp(model->name.quant, parsed->quant) == 0);
}

gloam_status library_find(const stored_model **found, const library *self, const char *name,
                          bool to_run, gloam_error *error) {
    hub_name parsed = {0};
    if (name)
        (void)hub_parse_name(&parsed, name, NULL);
    buffer matches = {0};
    size_t n_matches = 0;
    for (size_t i = 0; i < inventory_count(&self->models); i++) {
        const stored_model *model = &inventory_models(&self->models)[i];
        const bool is_exact = name && strcmp(library_name(model).text, name) == 0;
        if ((to_run && model->kind == STORED_UNFINISHED) ||
            (!is_exact && !may_mean(model, name, &parsed)))
            continue;
        *found = model;
        n_matches = is_exact ? 1 : n_matches + 1;
        if (is_exact)
            break;
        buffer_format(&matches, " %s", library_name(model).text);
    }
    if (n_matches > 1 && to_run && name) {
        if (!parsed.quant[0])
            hub_set_quant(&parsed, view_of(DEFAULT_QUANT));
        *found = inventory_default(&self->models, &parsed);
        n_matches = 1;
    }
    if (n_matches > 1)
        error_format(error, "name one of these models:%s", buffer_text(&matches));
    else if (n_matches == 0)
        error_format(error, "there is no model %.200s%son disk; 'gloam list' shows what is",
                     name ? name : "", name ? " " : "");
    buffer_free(&matches);
    return n_matches == 1 ? GLOAM_OK : GLOAM_ERROR_INPUT;
}

static gloam_status verify(const library *self, const stored_model *model, gloam_error *error) {
    snapshot files = {.name = model->name};
    const bool is_cached =
        model->kind != STORED_CONVERSION && hub_cache_find(&files, self->settings.cache);
    const gloam_status status =
        is_cached ? download_verify(&files, self->settings.cache, error) : GLOAM_OK;
    snapshot_free(&files);
    return status;
}

gloam_status library_gguf(buffer *path, const library *self, const stored_model *model,
                          gloam_error *error) {
    TRY(verify(self, model, error));
    if (model->kind == STORED_CHECKPOINT)
        return converted_path(path, model->path.text, strchr(model->name.repository, '/') + 1, NULL,
                              error);
    buffer_append_text(path, model->path.text);
    return buffer_status(path, error);
}

typedef struct {
    const stored_model *model;
    size_t n_freed;
    gloam_status status;
    gloam_error *error;
} removal;

static void remove_conversion(void *user, const char *path, const char *source) {
    removal *self = user;
    if (self->status != GLOAM_OK ||
        (strcmp(path, self->model->path.text) != 0 && !is_source(self->model, source)))
        return;
    self->n_freed += os_path_info(path).size;
    self->status = converted_remove(path, self->error);
}

/* Conversions go first, since they are recognised by their checkpoint's folder. */
gloam_status library_remove(size_t *n_freed, const library *self, const stored_model *model,
                            gloam_error *error) {
    removal conversions = {model, .error = error};
    converted_list(self->settings.home, remove_conversion, &conversions);
    *n_freed = conversions.n_freed;
    if (conversions.status != GLOAM_OK || model->kind == STORED_CONVERSION)
        return conversions.status;
    snapshot files = {.name = model->name};
    size_t n_bytes = 0;
    const gloam_status status =
        model->kind == STORED_UNFINISHED || hub_cache_find(&files, self->settings.cache)
            ? storage_remove(&n_bytes, self->settings.cache, &files, error)
            : FAIL(error, GLOAM_ERROR_IO, "another process has changed %s", model->path.text);
    snapshot_free(&files);
    *n_freed += n_bytes;
    return status;
}
