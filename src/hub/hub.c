#include "hub/hub.h"

#include "hub/cache.h"
#include "hub/download.h"
#include "hub/inventory.h"
#include "hub/listing.h"
#include "model/vision.h"

enum { MAX_RETRIES = 5 }; /* As in huggingface_hub. */

typedef struct {
    const hub_settings *settings;
    const hub_options *options;
    snapshot cached, newest;
    bool is_cached;
    buffer token;
} lookup;

static gloam_status append_path(buffer *path, const snapshot *model, const char *cache,
                                gloam_error *error) {
    const char *file = model->is_checkpoint ? "" : snapshot_files(model)->path;
    buffer_append_text(path, hub_cache_file(cache, model, file).text);
    return buffer_status(path, error);
}

/* `error` says why the hub is of no use. */
static gloam_status fall_back_on_cache(buffer *path, const lookup *self, gloam_error *error) {
    if (!self->is_cached)
        return GLOAM_ERROR_IO;
    const snapshot *model = &self->cached;
    error_prefix(error, "using the cached %s",
                 model->is_checkpoint ? "checkpoint" : snapshot_files(model)->path);
    self->options->log(error->message);
    return append_path(path, model, self->settings->cache, error);
}

/* A short name keeps to the quant that is on disk, whatever would fit today. */
static void keep_cached_quant(lookup *self) {
    inventory cached = {0};
    inventory_add_repository(&cached, self->settings->cache, &self->cached.name);
    const stored_model *kept = inventory_default(&cached, &self->cached.name);
    if (kept)
        self->cached.name = self->newest.name = kept->name;
    buffer_free(&cached);
}

static gloam_status fit_quant(lookup *self, gloam_error *error) {
    const hub_options *options = self->options;
    free_memory memory;
    TRY(options->measure(&memory, options->machine, error));
    buffer reason = {0};
    fit_choose_quant(&self->newest, &reason, memory);
    if (reason.length > 0)
        options->log(reason.data);
    buffer_free(&reason);
    return GLOAM_OK;
}

/* Only the model's own file says whether gloam could use a vision encoder with it. */
static gloam_status download_mmproj(const snapshot *model, const char *cache,
                                    const http_client *client, gloam_error *error) {
    gguf *file = NULL;
    if (!model->is_checkpoint)
        gguf_open(&file, hub_cache_file(cache, model, snapshot_files(model)->path).text, NULL);
    const bool has_vision = file && vision_is_expected(file);
    gguf_close(file);
    snapshot encoder = *model;
    encoder.files = (buffer){0};
    gloam_status status = has_vision ? snapshot_choose_mmproj(&encoder, error) : GLOAM_OK;
    if (status == GLOAM_OK && snapshot_n_files(&encoder) > 0)
        status = download_snapshot(&encoder, cache, client, true, error);
    buffer_free(&encoder.files);
    return status;
}

static gloam_status locate(buffer *path, lookup *self, gloam_error *error) {
    const hub_settings *settings = self->settings;
    const hub_options *options = self->options;
    if (self->cached.name.is_quant_open && options->measure)
        keep_cached_quant(self);
    self->is_cached = hub_cache_find(&self->cached, settings->cache);
    if (self->is_cached && download_verify(&self->cached, settings->cache, error) != GLOAM_OK) {
        if (settings->is_offline)
            return GLOAM_ERROR_IO;
        self->is_cached = false;
    }
    if (self->is_cached && self->cached.is_exact && !options->wants_newest)
        return append_path(path, &self->cached, settings->cache, error);
    if (settings->is_offline && !self->is_cached) {
        const hub_name *name = &self->cached.name;
        return FAIL(error, GLOAM_ERROR_IO,
                    "HF_HUB_OFFLINE is set, and %s does not hold all of %s%s%s", settings->cache,
                    name->repository, name->quant[0] ? ":" : "", name->quant);
    }
    if (settings->is_offline) {
        error_format(error, "HF_HUB_OFFLINE is set");
        return fall_back_on_cache(path, self, error);
    }

    TRY(hub_read_token(&self->token, settings, error));
    /* A model that is about to run does not wait for a hub that it can do without. */
    http_client client = {settings->endpoint, self->token.length > 0 ? self->token.data : NULL,
                          self->is_cached && !options->wants_newest ? 0 : MAX_RETRIES,
                          options->progress, options->log};
    const gloam_status status = listing_fetch(&self->newest, &client, error);
    if (status == GLOAM_ERROR_IO)
        return fall_back_on_cache(path, self, error);
    TRY(status);
    if (self->newest.name.is_quant_open && options->measure)
        TRY(fit_quant(self, error));
    TRY(snapshot_choose_files(&self->newest, error));
    client.max_retries = MAX_RETRIES;
    TRY(download_snapshot(&self->newest, settings->cache, &client, options->any_architecture,
                          error));
    TRY(download_mmproj(&self->newest, settings->cache, &client, error));
    /* The model is whole, so a cache that is shared for reading only will do. */
    if (hub_cache_record(settings->cache, &self->newest, error) != GLOAM_OK)
        options->log(error->message);
    return append_path(path, &self->newest, settings->cache, error);
}

gloam_status hub_locate(buffer *path, const hub_name *name, const hub_settings *settings,
                        const hub_options *options, gloam_error *error) {
    lookup self = {settings, options, .cached.name = *name, .newest.name = *name};
    const gloam_status status = locate(path, &self, error);
    snapshot_free(&self.cached);
    snapshot_free(&self.newest);
    buffer_free(&self.token);
    return status;
}
