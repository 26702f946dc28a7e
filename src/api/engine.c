#include "api/engine.h"

#include <math.h>
#include <stdlib.h>

#include "api/options.h"
#include "check/self_test.h"

gloam_status gloam_engine_open(gloam_engine **opened, const gloam_model *model,
                               const gloam_engine_options *options, gloam_error *error) {
    gloam_engine_options wanted;
    *opened = NULL;
    TRY(options_read(&wanted, sizeof wanted, options, error));
    const engine_options settings = {.backend = wanted.backend,
                                     .n_threads = wanted.n_threads,
                                     .context = wanted.context,
                                     .n_sequences = wanted.n_sequences,
                                     .cache_type = wanted.cache_type,
                                     .self_test = self_test_kernels,
                                     .draft = wanted.no_drafts ? 0 : DRAFT_AUTO,
                                     .vram_bytes = wanted.vram_bytes,
                                     .ram_bytes = wanted.ram_bytes,
                                     .fixed_placement = wanted.fixed_placement};
    gloam_engine *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (gloam_engine){.model = model, .requests = TAILQ_HEAD_INITIALIZER(self->requests)};
    gloam_status status = engine_open(&self->inner, model, &settings, error);
    if (status == GLOAM_OK)
        status = runtime_open(&self->runtime, model, self->inner,
                              &(runtime_options){.max_waiting = -1}, error);
    if (status == GLOAM_OK)
        *opened = self;
    else
        gloam_engine_close(self);
    return status;
}

void gloam_engine_close(gloam_engine *self) {
    if (!self)
        return;
    runtime_close(self->runtime);
    engine_close(self->inner);
    image_list_free(&self->images);
    free(self);
}

const gloam_engine_info *gloam_engine_describe(gloam_engine *self) {
    const engine_plan *plan = engine_plan_of(self->inner);
    const backend *device = engine_backend(self->inner);
    const scheduler_metrics now = runtime_metrics_of(self->runtime).requests;
    self->info = (gloam_engine_info){.backend = device->name,
                                     .device = device->device,
                                     .no_gpu_reason = plan->passed_over.message,
                                     .context = plan->context,
                                     .n_sequences = plan->n_sequences,
                                     .n_running = (int32_t)now.n_running,
                                     .n_waiting = (int32_t)now.n_waiting,
                                     .n_prompt_tokens_computed = now.n_computed,
                                     .n_prompt_tokens_cached = now.n_cached,
                                     .n_tokens_generated = now.n_generated,
                                     .n_drafts_proposed = now.n_proposed,
                                     .n_drafts_accepted = now.n_accepted};
    return &self->info;
}

gloam_status api_begin_request(runtime_request *request, const gloam_engine *owner,
                               const int32_t *prompt, size_t n_prompt,
                               const gloam_sampling_options *options, gloam_error *error) {
    gloam_sampling_options wanted;
    TRY(options_read(&wanted, sizeof wanted, options, error));
    const bool are_shares =
        wanted.top_p >= 0 && wanted.top_p <= 1 && wanted.min_p >= 0 && wanted.min_p <= 1;
    if (!are_shares || !isfinite(wanted.temperature) || wanted.temperature < 0 || wanted.top_k < 0)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "temperature and top_k must be 0 or more, and top_p and min_p from 0 to 1");
    request->constraints.how = (sampling){.seed = wanted.seed,
                                          .temperature = wanted.temperature,
                                          .top_p = wanted.top_p > 0 ? wanted.top_p : 1,
                                          .min_p = wanted.min_p,
                                          .top_k = wanted.top_k};
    if (n_prompt == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "the prompt is empty");
    TRY(image_list_place(&request->images, &owner->images, prompt, n_prompt, error));
    return token_list_append(&request->tokens, prompt, n_prompt, error);
}

gloam_status api_step(gloam_engine *self, gloam_error *error) {
    return runtime_step(self->runtime)
               ? GLOAM_OK
               : FAIL(error, GLOAM_ERROR_INPUT,
                      "a request cannot start while open sequences take all %d of the engine's",
                      engine_plan_of(self->inner)->n_sequences);
}
