/* An engine's life: created, loaded and closed. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "backend/open.h"
#include "base/sizes.h"
#include "engine/state.h"

static gloam_status prepare(engine *self, const engine_options *options, gloam_error *error) {
    const gloam_model *model = self->model;
    const backend_options device_options = {options->n_threads, options->stage.gpu};
    backend *device;
    TRY(backend_open(&device, &self->plan.passed_over, options->backend, &device_options, error));
    self->backend = device;
    self->selector.backend = device;
    for (size_t i = 0; i < options->n_kernels; i++)
        TRY(selector_force(&self->selector, options->kernels[i], error));

    const layer_range all = {0, model->config.n_layers};
    self->ring = options->stage.ring;
    self->network.layers = self->ring ? options->stage.layers : all;
    self->draft = options->draft;
    self->progress = options->progress;
    self->progress_user = options->user;
    /* The block takes room from experts, so a fixed placement holds it with or without drafts. */
    self->plan.mtp = model->config.has_mtp && self->network.layers.end == all.end &&
                     (options->draft != 0 || (options->fixed_placement && device->start_split));
    TRY(resident_create(&self->resident, model, self->network.layers, self->plan.mtp, error));
    self->network.config = &model->config;
    self->network.weights = &self->resident.weights;
    self->network.n_candidates = tokenizer_n_candidates(model->tokenizer);
    self->network.min_expert_share = options->min_expert_weight;
    return plan_make(self, options, error);
}

/* Whether nothing in the options speaks of a GPU. */
static bool leaves_choice(const engine_options *options) {
    return (!options->backend || strcmp(options->backend, "auto") == 0) && !options->vram_bytes &&
           options->n_kernels == 0;
}

static gloam_status create(engine **created, bool *outgrows_gpu, const gloam_model *model,
                           const engine_options *options, gloam_error *error) {
    engine *self = calloc(1, sizeof *self);
    *created = NULL;
    if (!self)
        return FAIL_MEMORY(error);
    self->model = model;
    TAILQ_INIT(&self->flights);
    const gloam_status status = prepare(self, options, error);
    *outgrows_gpu = self->is_too_large && strcmp(self->backend->name, "cpu") != 0;
    if (status == GLOAM_OK)
        *created = self;
    else
        engine_close(self);
    return status;
}

gloam_status engine_create(engine **created, const gloam_model *model,
                           const engine_options *options, gloam_error *error) {
    if (options->stage.plan)
        return options->stage.plan(created, model, options, error);
    gloam_error refusal = {0};
    bool outgrows_gpu = false;
    const gloam_status status = create(created, &outgrows_gpu, model, options, &refusal);
    const bool is_faulty = status == GLOAM_OK && (*created)->backend->unproven && options->prove &&
                           options->prove(*created, &refusal) != GLOAM_OK;
    if (!is_faulty && (!outgrows_gpu || !leaves_choice(options)))
        return status == GLOAM_OK ? status : FAIL(error, status, "%s", refusal.message);
    engine_options on_cpu = *options;
    on_cpu.backend = "cpu";
    on_cpu.n_kernels = on_cpu.vram_bytes = 0;
    engine_close(*created);
    TRY(create(created, &outgrows_gpu, model, &on_cpu, error));
    (*created)->plan.passed_over = refusal;
    (*created)->plan.gpu_is_faulty = is_faulty;
    (*created)->plan.outgrew_gpu = !is_faulty;
    return GLOAM_OK;
}

static void share_file(backend *device, const gguf *file) {
    for (size_t i = 0; device->share_file && file && i < file->n_parts; i++)
        device->share_file(device, file->parts[i].bytes, file->parts[i].size);
}

gloam_status engine_load(engine *self, gloam_error *error) {
    assert(!self->activation_memory);
    backend *device = self->backend;
    const engine_plan *plan = &self->plan;
    pipeline_tell(self, (order){.kind = ORDER_LOAD}, NULL, 0);
    TRY(device->allocate(device, &self->activation_memory, plan->activation_bytes, error));
    TRY(device->allocate(device, &self->cache_memory, plan->cache_bytes, error));
    plan_lay_out(self, self->activation_memory, self->cache_memory);
    TRY(passes_reserve(self, plan->scratch_bytes, error));
    share_file(device, self->model->file);
    share_file(device, self->model->draft_file);
    TRY(resident_upload(&self->resident, device, self->progress, self->progress_user, error));
    self->staged_chunk = calloc(MAX(plan->chunk_rows, MAX_DECODE_ROWS), 3 * sizeof(int32_t));
    if (!self->staged_chunk)
        return FAIL_MEMORY(error);
    if (self->split.layers) {
        TRY(self->split.cpu->reserve(self->split.cpu, self->split.cpu_scratch_bytes, error));
        TRY(device->start_split(device, &self->split, error));
    }
    TRY(sequences_create(self, error));
    TRY(pipeline_wait(self, error));
    TRY(device->finish(device, error));
    return model_check_files(self->model, error);
}

gloam_status engine_open(engine **opened, const gloam_model *model, const engine_options *options,
                         gloam_error *error) {
    TRY(engine_create(opened, model, options, error));
    const gloam_status status = engine_load(*opened, error);
    if (status != GLOAM_OK) {
        engine_close(*opened);
        *opened = NULL;
    }
    return status;
}

void engine_close(engine *self) {
    if (!self)
        return;
    backend *device = self->backend;
    if (device) {
        pipeline_close(self);
        device->finish(device, NULL);
        sequences_free(self);
        passes_free(self);
        resident_free(&self->resident, device);
        if (self->activation_memory)
            device->release(device, self->activation_memory);
        if (self->cache_memory)
            device->release(device, self->cache_memory);
        device->close(device);
    }
    split_close(&self->split);
    pager_close(self->pager);
    free(self->staged_chunk);
    free(self);
}

const engine_plan *engine_plan_of(const engine *self) {
    return &self->plan;
}

split_counts engine_split_counts(const engine *self) {
    return self->split.counts;
}

backend *engine_backend(const engine *self) {
    return self->backend;
}

const selector *engine_selector(const engine *self) {
    return &self->selector;
}

void engine_observe(engine *self, const observer *watcher) {
    self->observer = watcher ? *watcher : (observer){0};
}

matrix engine_host_matrix(const engine *self, const matrix *uploaded) {
    return resident_host_matrix(&self->resident, uploaded);
}
