#include "executor/worker.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/open.h"

/* An indexer key that overflows F16 gives no NaN, only a wrong selection, so it is ruled out here.
 * A normalised value is at most the root of the key's width, and RoPE can add two such values. */
static gloam_status check_index_range(const gloam_model *model, const engine_plan *plan,
                                      const backend *device, gloam_error *error) {
    const model_config *config = &model->config;
    if (device->host_memory &&
        (plan->index_cache_type == TYPE_F32 || plan->index_cache_type == TYPE_BF16))
        return GLOAM_OK;
    for (int32_t layer = 0; layer < config->n_layers; layer++) {
        const indexer_weights *indexer = &model->weights.layers[layer].indexer;
        for (int32_t i = 0; indexer->key_weight && i < config->index_dims; i++)
            if (M_SQRT2 * (sqrt(config->index_dims) * fabsf(indexer->key_weight[i]) +
                           fabsf(indexer->key_bias[i])) >
                65504)
                return FAIL(error, GLOAM_ERROR_NUMERIC,
                            "the indexer's keys in layer %d can overflow F16: run the model with "
                            "--backend cpu --index-cache-type f32",
                            layer);
    }
    return GLOAM_OK;
}

static gloam_status make_plan(worker *self, const engine_options *options, gloam_error *error) {
    const gloam_model *model = self->model;
    engine_plan *plan = &self->plan;
    const backend_options device_options = {options->n_threads, .gpu = options->stage.gpu};
    backend *device;
    TRY(backend_open(&device, &plan->passed_over, options->backend, &device_options, error));
    self->backend = self->programs.backend = device;
    self->programs.selector.backend = device;
    self->programs.plan = plan;
    self->programs.buffers = &self->buffers;
    self->placement = (placement){model, device, plan, &self->buffers, .programs = &self->programs};
    for (size_t i = 0; i < options->n_kernels; i++)
        TRY(selector_force(&self->programs.selector, options->kernels[i], error));
    TRY(plan_begin(plan, &model->config, device, options, error));
    TRY(check_index_range(model, plan, device, error));
    TRY(device_weights_create(&self->placement.resident, model, plan->layers, plan->mtp, error));

    network *net = &self->buffers.network;
    net->config = &model->config;
    net->weights = &self->placement.resident.weights;
    net->layers = plan->layers;
    net->n_candidates = tokenizer_n_candidates(model->tokenizer);
    net->min_expert_share = options->min_expert_weight;
    self->buffers.declare_regions = options->regions ? options->regions : model_regions;
    return placement_make(&self->placement, options, error);
}

static gloam_status self_test(worker *self, const engine_options *options, gloam_error *error) {
    gloam_error cause = {0};
    if (!self->backend->self_test_key || !options->self_test ||
        options->self_test(self, &cause) == GLOAM_OK)
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_DEVICE,
                "the %s failed its check: %s; use --backend cpu, and report this with the output "
                "of `gloam check`",
                self->backend->device, cause.message);
}

gloam_status worker_create(worker **created, const gloam_model *model,
                           const engine_options *options, gloam_error *error) {
    worker *self = calloc(1, sizeof *self);
    *created = NULL;
    if (!self)
        return FAIL_MEMORY(error);
    self->model = model;
    self->progress = options->progress;
    self->progress_user = options->user;
    gloam_status status = make_plan(self, options, error);
    if (status == GLOAM_OK)
        status = self_test(self, options, error);
    if (status == GLOAM_OK)
        *created = self;
    else
        worker_close(self);
    return status;
}

static void share_file(backend *device, const gguf *file) {
    for (size_t i = 0; device->share_file && file && i < file->n_parts; i++)
        device->share_file(device, file->parts[i].bytes, file->parts[i].size);
}

gloam_status worker_load(worker *self, gloam_error *error) {
    assert(!self->activation_block);
    backend *device = self->backend;
    engine_plan *plan = &self->plan;
    expert_split *split = &self->placement.split;
    self->host_io = calloc(1, pass_io_bytes(MAX(plan->chunk_rows, plan->decode_rows)));
    self->segments = calloc(plan->n_sequences, sizeof *self->segments);
    if (!self->host_io || !self->segments)
        return FAIL_MEMORY(error);
    TRY(device->allocate(device, &self->activation_block, plan->activation_bytes, error));
    for (int32_t i = 0; i < self->buffers.n_cache_blocks; i++)
        TRY(device->allocate(device, &self->cache_blocks[i], self->buffers.cache_block_bytes[i],
                             error));
    buffers_lay_out(&self->buffers, plan, device, self->activation_block, self->cache_blocks);
    TRY(programs_reserve(&self->programs, plan->scratch_bytes, error));
    share_file(device, self->model->file);
    share_file(device, self->model->draft_file);
    share_file(device, self->model->vision_file);
    TRY(device_weights_upload(&self->placement.resident, device, self->progress,
                              self->progress_user, error));
    if (split->layers) {
        TRY(split->cpu->reserve(split->cpu, split->cpu_scratch_bytes, error));
        TRY(device->start_split(device, split, error));
    }
    TRY(cache_memory_clear(&self->buffers.cache, error));
    TRY(device->finish(device, error));
    return model_check_files(self->model, error);
}

void worker_close(worker *self) {
    if (!self)
        return;
    backend *device = self->backend;
    if (device) {
        device->finish(device, NULL);
        programs_free(&self->programs);
        device_weights_free(&self->placement.resident, device);
        if (self->activation_block)
            device->release(device, self->activation_block);
        for (size_t i = 0; i < MAX_CACHE_BLOCKS && self->cache_blocks[i]; i++)
            device->release(device, self->cache_blocks[i]);
        device->close(device);
    }
    split_close(&self->placement.split);
    pager_close(self->placement.pager);
    free(self->host_io);
    free(self->segments);
    free(self);
}

gloam_status worker_apply(worker *self, cache_command command, gloam_error *error) {
    const gloam_status status =
        cache_memory_apply(&self->buffers.cache, command, &self->failure_error);
    if (status != GLOAM_OK && command.action == CACHE_READ)
        self->failure = status;
    if (status != GLOAM_OK)
        return FAIL(error, status, "%s", self->failure_error.message);
    /* The MTP block's rows may have been computed since the last batch was checked. */
    return command.action == CACHE_READ ? model_check_files(self->model, error) : GLOAM_OK;
}

stage_summary worker_summary(const worker *self) {
    stage_summary summary = {self->plan, self->buffers.cache.sizes,
                             .host_memory = self->backend->host_memory};
    snprintf(summary.backend, sizeof summary.backend, "%s", self->backend->name);
    snprintf(summary.device, sizeof summary.device, "%s", self->backend->device);
    return summary;
}
