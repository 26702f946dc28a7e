#include "support/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/open.h"

int rig_set_up(void **state) {
    rig *self = *state;
    gloam_error error;
    assert_ok(model_open(&self->model, self->path, NULL, &error), &error);
    self->golden = goldens_open(self->path);
    self->text = golden_tensor(&self->golden, "tokens");
    return 0;
}

int rig_tear_down(void **state) {
    rig *self = *state;
    rig_stop(self);
    goldens_close(&self->golden);
    model_close(self->model);
    return 0;
}

/* Whether the variant exists here, and is not the one that "cpu" runs anyway. */
static bool is_slower_variant(const backend *device, const char *name) {
    op embed = {.kind = OP_EMBED};
    const selector best = {.backend = device};
    gloam_error error;
    assert_ok(selector_choose(&embed, &best, &error), &error);
    for (const variant *later = embed.variant + 1; later->kind == OP_EMBED; later++)
        if (strcmp(later->name, name) == 0)
            return true;
    return false;
}

rig *rig_of(void **state) {
    rig *self = *state;
    backend *device;
    gloam_error error;
    if (backend_open(&device, NULL, self->backend,
                     &(backend_options){.n_threads = 1, .needs_gpu = needs_real_gpu()},
                     &error) == GLOAM_OK) {
        const bool is_wanted = !self->variant || is_slower_variant(device, self->variant);
        device->close(device);
        if (!is_wanted)
            skip();
    } else {
        assert_true(is_gpu(self->backend));
        print_message("%s\n", error.message);
        skip();
    }
    return self;
}

sequence *rig_new_sequence(rig *self) {
    sequence *created = NULL;
    gloam_error error;
    assert_ok(sequence_create(&created, self->engine, &error), &error);
    return created;
}

void rig_stop(rig *self) {
    rig_close_runtime(self);
    engine_close(self->engine);
    self->engine = NULL;
}

void rig_start(rig *self, engine_options options) {
    gloam_error error;
    rig_stop(self);
    options.backend = options.backend ? options.backend : self->backend;
    /* The tiny models gain nothing from more, and tests run side by side. */
    options.n_threads = options.n_threads ? options.n_threads : 1;
    char requests[OP_KIND_COUNT][32];
    const char *kernels[OP_KIND_COUNT];
    for (op_kind kind = 0;
         self->variant && strcmp(options.backend, "cpu") == 0 && kind < OP_KIND_COUNT; kind++) {
        snprintf(requests[kind], sizeof requests[kind], "%s=%s", op_kind_name(kind), self->variant);
        kernels[options.n_kernels++] = requests[kind];
        options.kernels = kernels;
    }
    assert_ok(engine_open(&self->engine, self->model, &options, &error), &error);
    self->sequence = rig_new_sequence(self);
}

void rig_start_in_f32(rig *self, engine_options options) {
    static const char *const kernels[] = {"project=f32", "experts=f32", "attend=f32", "grouped=f32",
                                          "index=f32"};
    options.cache_type = options.index_cache_type = "F32";
    if (strcmp(self->backend, "vulkan") == 0) {
        options.kernels = kernels;
        options.n_kernels = COUNT_OF(kernels);
    }
    rig_start(self, options);
}

float *rig_logits(rig *self, sequence *seq, const int32_t *tokens, int32_t n_tokens,
                  pass_kind pass) {
    float *logits = calloc(n_tokens, TINY_VOCABULARY * sizeof *logits);
    const segment seg = {seq, tokens, n_tokens, pass, OUTPUT_ALL, .logits = logits};
    gloam_error error;
    assert_ok(engine_step(self->engine, &seg, 1, &error), &error);
    return logits;
}

void rig_prefill(rig *self, sequence *seq, const int32_t *tokens, int32_t n_tokens) {
    const segment seg = {seq, tokens, n_tokens, .pass = PASS_PREFILL};
    gloam_error error;
    assert_ok(engine_step(self->engine, &seg, 1, &error), &error);
}

int32_t rig_share(sequence *to, const sequence *from, int32_t length) {
    length = MIN(length, sequence_settled_length(from));
    sequence_truncate(to, 0);
    for (int32_t first = 0; first < length; first += PAGE_ROWS) {
        const int32_t page = sequence_hold_page(from, first / PAGE_ROWS);
        sequence_put_page(to, first / PAGE_ROWS, page, sequence_tokens(from) + first,
                          MIN(length - first, PAGE_ROWS));
        cache_release_page(to->cache, page);
    }
    return sequence_truncate(to, length);
}

int32_t common_prefix(const sequence *seq, const int32_t *tokens, int32_t n_tokens) {
    int32_t n = 0;
    while (n < MIN(sequence_length(seq), n_tokens) && sequence_tokens(seq)[n] == tokens[n])
        n++;
    return n;
}

static runtime_request *submit(rig *self, rig_request wanted) {
    gloam_error error;
    if (!self->runtime) {
        sequence_free(self->sequence);
        assert_ok(runtime_open(&self->runtime, self->model, self->engine,
                               &(runtime_options){.max_waiting = -1}, &error),
                  &error);
    }
    assert_true(self->n_requests < MAX_RIG_REQUESTS);
    runtime_request *request = self->requests[self->n_requests++] = malloc(sizeof *request);
    request_init(request);
    request->max_tokens = wanted.max_tokens;
    request->ignores_stop_tokens = !wanted.obeys_stop_tokens;
    request->constraints.how = wanted.how;
    request->constraints.presence_penalty = wanted.presence_penalty;
    assert_ok(token_list_append(&request->tokens, wanted.prompt, wanted.n_prompt, &error), &error);
    assert_ok(request_set_up(request, self->model->tokenizer, self->model->chat_format,
                             &(request_options){.is_raw = true}, &error),
              &error);
    assert_ok(runtime_submit(self->runtime, request, &error), &error);
    return request;
}

const runtime_request *rig_submit(rig *self, rig_request wanted) {
    return submit(self, wanted);
}

void rig_run(rig *self) {
    while (runtime_step(self->runtime))
        continue;
}

const runtime_request *rig_generate(int32_t *answer, rig *self, rig_request wanted) {
    if (self->n_requests > 0)
        runtime_cancel(self->runtime, self->requests[self->n_requests - 1]);
    runtime_request *request = submit(self, wanted);
    request->stays_active = true;
    rig_run(self);
    assert_ok(request->status, &request->error);
    memcpy(answer, answer_of(request), request->n_generated * sizeof *answer);
    return request;
}

void rig_close_runtime(rig *self) {
    if (!self->runtime)
        return;
    while (self->n_requests > 0) {
        runtime_request *request = self->requests[--self->n_requests];
        runtime_cancel(self->runtime, request);
        request_free(request);
        free(request);
    }
    runtime_close(self->runtime);
    self->runtime = NULL;
    self->sequence = rig_new_sequence(self);
}

rig_request request_for(const golden_case *example) {
    return (rig_request){example->tokens, example->n_prompt, .max_tokens = example->n_answer};
}

float largest_difference(const float *a, const float *b, size_t n) {
    float largest = 0;
    for (size_t i = 0; i < n; i++) {
        assert_true(isfinite(a[i]) && isfinite(b[i]));
        largest = fmaxf(largest, fabsf(a[i] - b[i]));
    }
    return largest;
}

float rig_golden_error(const rig *self, const float *logits) {
    const int32_t *positions = golden_tensor(&self->golden, "logit_positions");
    const float *expected = golden_tensor(&self->golden, "logits");
    float worst = 0;
    for (size_t i = 0; i < (size_t)golden_length(&self->golden, "logit_positions"); i++)
        worst = fmaxf(worst, largest_difference(logits + (size_t)positions[i] * TINY_VOCABULARY,
                                                expected + i * TINY_VOCABULARY, TINY_VOCABULARY));
    return worst;
}
