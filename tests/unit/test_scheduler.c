/* What goes into a batch. */
#include <math.h>

#include "base/os/clock.h"
#include "base/random.h"
#include "runtime/prefill.h"
#include "runtime/runtime.h"
#include "support/goldens.h"
#include "support/scratch.h"
#include "support/test.h"

#define RANDOM_GLM "tests/data/random-glm4moe.gguf"

enum { CHUNK_ROWS = 128 };

typedef struct {
    gloam_model *model;
    engine *engine;
    runtime *runtime;
    runtime_request requests[40];
    int n_requests;
} setting;

static void open_with(setting *self, const char *path, engine_options options, bool as_on_a_gpu) {
    gloam_error error;
    options.backend = options.backend ? options.backend : "cpu";
    options.n_threads = 1;
    options.n_sequences = 8;
    *self = (setting){0};
    assert_ok(model_open(&self->model, path, NULL, &error), &error);
    assert_ok(engine_open(&self->engine, self->model, &options, &error), &error);
    engine_backend(self->engine)->host_memory = !as_on_a_gpu;
    assert_ok(runtime_open(&self->runtime, self->model, self->engine,
                           &(runtime_options){.max_waiting = -1}, &error),
              &error);
    engine_backend(self->engine)->host_memory = true;
}

static void reopen_runtime(setting *self, runtime_options options) {
    gloam_error error;
    runtime_close(self->runtime);
    options.max_waiting = -1;
    engine_backend(self->engine)->host_memory = false;
    assert_ok(runtime_open(&self->runtime, self->model, self->engine, &options, &error), &error);
    engine_backend(self->engine)->host_memory = true;
}

static void open_runtime(setting *self, int32_t n_drafts, bool as_on_a_gpu) {
    open_with(self, TINY_FLASH,
              (engine_options){.context = 1024, .chunk_rows = CHUNK_ROWS, .draft = n_drafts},
              as_on_a_gpu);
}

static void close_runtime(setting *self) {
    for (int i = 0; i < self->n_requests; i++) {
        runtime_cancel(self->runtime, &self->requests[i]);
        request_free(&self->requests[i]);
    }
    const runtime_metrics left = runtime_metrics_of(self->runtime);
    assert_int_equal(left.n_free_pages + left.cache.n_resident,
                     engine_plan_of(self->engine)->n_pages);
    runtime_close(self->runtime);
    engine_close(self->engine);
    model_close(self->model);
}

/* Prompts have their first n_shared tokens in common, and no others. */
static runtime_request *make(setting *self, int32_t n_prompt, int32_t n_shared,
                             int32_t max_tokens) {
    runtime_request *request = &self->requests[self->n_requests++];
    request_init(request);
    request->max_tokens = max_tokens;
    request->ignores_stop_tokens = true;
    for (int32_t i = 0; i < n_prompt; i++) {
        const int32_t token = (300 + (37 * i + (i < n_shared ? 0 : self->n_requests)) % 1000) %
                              self->model->config.n_vocabulary;
        assert_int_equal(token_list_append(&request->tokens, &token, 1, NULL), GLOAM_OK);
    }
    return request;
}

static runtime_request *submit(setting *self, runtime_request *request) {
    gloam_error error;
    assert_ok(request_set_up(request, self->model->tokenizer, self->model->chat_format,
                             &(request_options){.is_raw = true}, &error),
              &error);
    assert_ok(runtime_submit(self->runtime, request, &error), &error);
    return request;
}

static void run_all(setting *self) {
    while (runtime_step(self->runtime))
        continue;
}

static void a_batch_has_every_decode_row_and_several_prompts(void **state) {
    (void)state;
    setting self;
    open_runtime(&self, 0, false);
    for (int i = 0; i < 4; i++)
        submit(&self, make(&self, 20 + i, 0, 100));
    assert_true(runtime_step(self.runtime));
    const runtime_request *late = submit(&self, make(&self, 300, 0, 1));
    for (int32_t n_passes = 1; !late->is_done; n_passes++) {
        for (int i = 0; i < 4; i++)
            assert_int_equal(self.requests[i].n_generated, n_passes);
        assert_true(runtime_step(self.runtime));
    }
    close_runtime(&self);
}

static void a_stream_of_new_requests_stalls_no_older_one(void **state) {
    (void)state;
    setting self;
    open_with(&self, RANDOM_GLM, (engine_options){.context = 512}, false);
    const runtime_request *first = submit(&self, make(&self, 4, 0, 100));
    for (int32_t n_passes = 1; n_passes <= 8; n_passes++) {
        assert_true(runtime_step(self.runtime));
        assert_int_equal(first->n_generated, n_passes);
        submit(&self, make(&self, 4, 0, 100));
    }
    close_runtime(&self);
}

static void neither_long_nor_short_prompts_starve(void **state) {
    (void)state;
    setting self;
    /* A model this small is quick enough for whole chunks, even on a busy machine. */
    open_with(&self, RANDOM_GLM, (engine_options){.context = 512, .chunk_rows = CHUNK_ROWS}, false);
    const runtime_request *first = submit(&self, make(&self, 2 * CHUNK_ROWS, 0, 1));
    for (int pass = 0; pass < 12; pass++) {
        const runtime_request *shortest = submit(&self, make(&self, 10, 0, 1));
        for (int i = 0; i < 2; i++)
            submit(&self, make(&self, CHUNK_ROWS / 4, 0, 1));
        assert_true(runtime_step(self.runtime));
        assert_true(shortest->is_done);
    }
    assert_true(first->is_done);
    close_runtime(&self);
}

static void a_shared_start_is_computed_once(void **state) {
    (void)state;
    setting self;
    open_runtime(&self, DRAFT_AUTO, false);
    for (int i = 0; i < 8; i++)
        submit(&self, make(&self, 5 * PAGE_ROWS + 10, 5 * PAGE_ROWS, 2));
    run_all(&self);
    assert_int_equal(runtime_metrics_of(self.runtime).requests.n_computed, 5 * PAGE_ROWS + 8 * 10);
    close_runtime(&self);
}

static void requests_that_share_a_start_share_the_pool_and_sit_together(void **state) {
    (void)state;
    enum { N_SHARED = 6 * PAGE_ROWS };
    setting self;
    open_with(&self, RANDOM_GLM, (engine_options){.context = 1024, .pool_tokens = 1024}, true);
    for (int i = 0; i < 5; i++)
        submit(&self, i % 2 ? make(&self, 4, 0, 30) : make(&self, N_SHARED + 4, N_SHARED, 30));
    assert_true(runtime_step(self.runtime));
    while (engine_oldest_batch(self.engine)->n_rows[PASS_DECODE] < 5)
        assert_true(runtime_step(self.runtime));
    const segment *rows = engine_oldest_batch(self.engine)->segments;
    int n_sharing_neighbours = 0;
    for (int i = 1; i < 5; i++)
        n_sharing_neighbours += rows[i].sequence->pages[0] == rows[i - 1].sequence->pages[0];
    assert_int_equal(n_sharing_neighbours, 2);
    run_all(&self);
    const scheduler_metrics totals = runtime_metrics_of(self.runtime).requests;
    assert_int_equal(totals.n_computed, N_SHARED + 5 * 4);
    assert_int_equal(totals.n_preempted, 0);
    close_runtime(&self);
}

static void run_with_penalty_and_scores(setting *self, int32_t n_drafts) {
    open_runtime(self, n_drafts, n_drafts > 0);
    for (int i = 0; i < 3; i++) {
        runtime_request *request = make(self, 12, 0, 40);
        request->constraints.frequency_penalty = i == 1 ? 1.5F : 0;
        request->n_top_logprobs = i == 2 ? 2 : NO_LOGPROBS;
        submit(self, request);
    }
    run_all(self);
}

static void requests_that_need_logits_draft_with_the_others(void **state) {
    (void)state;
    setting plain, drafted;
    run_with_penalty_and_scores(&plain, 0);
    run_with_penalty_and_scores(&drafted, 3);
    for (int i = 0; i < 3; i++) {
        const runtime_request *expected = &plain.requests[i], *given = &drafted.requests[i];
        assert_true(given->n_accepted > 0 && given->n_proposed == 3 * given->n_rounds);
        assert_int_equal(given->n_generated, 40);
        assert_memory_equal(given->tokens.ids, expected->tokens.ids, 52 * sizeof(int32_t));
    }
    assert_int_equal(drafted.requests[2].scores.length, 40 * sizeof(token_scores));
    assert_memory_equal(drafted.requests[2].scores.data, plain.requests[2].scores.data,
                        40 * sizeof(token_scores));
    close_runtime(&plain);
    close_runtime(&drafted);
}

static void a_new_request_starts_from_what_drafts_have_shown(void **state) {
    (void)state;
    setting self;
    open_runtime(&self, 1, false);
    const runtime_request *first = submit(&self, make(&self, 12, 0, 8));
    run_all(&self);
    const runtime_request *second = submit(&self, make(&self, 12, 0, 1));
    run_all(&self);
    assert_true(first->drafts.mtp.n_judged > 1);
    assert_memory_equal(&second->drafts.mtp, &first->drafts.mtp, sizeof first->drafts.mtp);
    close_runtime(&self);
}

/* The test holds a request's lock, which stalls its sampler as an ambiguous grammar would. */
static void a_stalled_sampler_holds_up_nobody_and_changes_nothing(void **state) {
    (void)state;
    setting plain, self;
    run_with_penalty_and_scores(&plain, 0);
    open_runtime(&self, 3, true);
    reopen_runtime(&self, (runtime_options){.has_thread = true});
    runtime_request *quick = make(&self, 12, 0, 40), *stalled = make(&self, 12, 0, 40);
    stalled->constraints.frequency_penalty = 1.5F;
    submit(&self, quick);
    submit(&self, stalled);
    assert_true(runtime_step(self.runtime));
    os_lock(&stalled->lock);
    while (!quick->is_done)
        assert_true(runtime_step(self.runtime));
    assert_true(stalled->n_generated <= 1 && quick->n_proposed == 3 * quick->n_rounds);
    os_unlock(&stalled->lock);
    while (!stalled->is_done)
        runtime_step(self.runtime);
    for (int i = 0; i < 2; i++)
        assert_memory_equal(self.requests[i].tokens.ids, plain.requests[i].tokens.ids,
                            52 * sizeof(int32_t));
    close_runtime(&plain);
    close_runtime(&self);
}

static size_t n_concurrent_reads;

static gloam_status read_concurrently(backend *device, void *to, const void *address, size_t bytes,
                                      gloam_error *error) {
    n_concurrent_reads++;
    return device->read(device, to, address, bytes, error);
}

static void pages_that_are_saved_beside_batches_can_be_restored(void **state) {
    (void)state;
    const scratch_name folder = scratch_path("cache");
    setting self;
    open_with(&self, RANDOM_GLM, (engine_options){.backend = "ref", .context = 256}, true);
    engine_backend(self.engine)->read_concurrently = read_concurrently;
    const runtime_options options = {.disk = {folder.text, 1 << 20, 3600}};
    reopen_runtime(&self, options);
    const runtime_request *first = submit(&self, make(&self, 130, 130, 100));
    assert_true(runtime_step(self.runtime));
    assert_int_equal(n_concurrent_reads, 0); /* Writes to the new pages could still be queued. */
    run_all(&self);
    assert_true(n_concurrent_reads > 0);
    reopen_runtime(&self, options);
    const runtime_request *second = submit(&self, make(&self, 130, 130, 100));
    run_all(&self);
    assert_int_equal(second->n_cached, 129);
    assert_memory_equal(second->tokens.ids, first->tokens.ids, 230 * sizeof(int32_t));
    close_runtime(&self);
}

static void a_batch_that_is_started_ahead_survives_cancelling_and_pausing(void **state) {
    (void)state;
    setting alone, self;
    open_runtime(&alone, 0, false);
    open_runtime(&self, DRAFT_AUTO, true);
    for (int i = 0; i < 3; i++) {
        submit(&alone, make(&alone, 150, 100, 30));
        submit(&self, make(&self, 150, 100, 30));
    }
    run_all(&alone);
    while (self.requests[2].n_generated < 3)
        assert_true(runtime_step(self.runtime));
    assert_non_null(engine_oldest_batch(self.engine));
    self.requests[1].is_paused = true;
    runtime_cancel(self.runtime, &self.requests[0]);
    run_all(&self);
    assert_int_equal(self.requests[0].status, GLOAM_ERROR_CANCELLED);
    assert_false(self.requests[1].is_done);
    self.requests[1].is_paused = false;
    run_all(&self);
    for (int i = 1; i < 3; i++)
        assert_memory_equal(self.requests[i].tokens.ids, alone.requests[i].tokens.ids,
                            180 * sizeof(int32_t));
    close_runtime(&alone);
    close_runtime(&self);
}

/* The first request needs another page while the second is still reading its prompt. */
static void a_preempted_prompt_does_not_count_its_own_pages_as_cached(void **state) {
    (void)state;
    setting self;
    open_with(&self, TINY_FLASH,
              (engine_options){.context = 512, .pool_tokens = 512, .chunk_rows = 32}, false);
    submit(&self, make(&self, 2 * PAGE_ROWS + 1, 2 * PAGE_ROWS, 1));
    run_all(&self);
    submit(&self, make(&self, PAGE_ROWS - MAX_DRAFTS - 3, 0, 8));
    const runtime_request *second = submit(&self, make(&self, 430, 2 * PAGE_ROWS, 1));
    run_all(&self);
    assert_int_equal(runtime_metrics_of(self.runtime).requests.n_preempted, 1);
    assert_int_equal(second->n_cached, 2 * PAGE_ROWS);
    close_runtime(&self);
}

static void a_running_requests_start_outlasts_newer_pages_that_nobody_uses(void **state) {
    (void)state;
    setting self;
    open_with(&self, TINY_FLASH, (engine_options){.context = 1024, .pool_tokens = 1024}, false);
    runtime_request *running = submit(&self, make(&self, 2 * PAGE_ROWS + 1, 2 * PAGE_ROWS, 100));
    assert_true(runtime_step(self.runtime));
    running->is_paused = true;
    for (int i = 0; i < 16; i++) {
        submit(&self, make(&self, 4, 0, 1));
        run_all(&self);
    }
    const runtime_request *late = submit(&self, make(&self, 2 * PAGE_ROWS + 1, 2 * PAGE_ROWS, 1));
    run_all(&self);
    assert_int_equal(late->n_cached, 2 * PAGE_ROWS);
    close_runtime(&self);
}

/* Requests come, leave and are preempted at random, in a pool that holds one context. A resumed
 * request must go on exactly as it would have, to the last bit of each log-probability. */
static void a_crowded_pool_changes_no_answer(void **state) {
    (void)state;
    size_t n_preempted = 0;
    for (uint64_t seed = 0; seed < 6; seed++) {
        uint64_t random = seed;
        setting alone, self;
        engine_options options = {.context = 4 * PAGE_ROWS, .chunk_rows = 48};
        open_with(&alone, RANDOM_GLM, options, false);
        options.pool_tokens = options.context;
        options.draft = (int32_t[]){DRAFT_AUTO, 3, 0}[seed % 3];
        open_with(&self, RANDOM_GLM, options, seed % 2);
        while (self.n_requests < 12) {
            const int32_t n_prompt = 1 + (int32_t)(random_next(&random) % 140);
            const int32_t n_shared = (int32_t)(random_next(&random) % 200);
            const int32_t max_tokens = (int32_t)(random_next(&random) % 60);
            for (int i = 0; i < 2; i++) {
                setting *where = i ? &self : &alone;
                runtime_request *request = make(where, n_prompt, n_shared, max_tokens);
                request->n_top_logprobs = n_prompt % 3 ? 0 : NO_LOGPROBS;
                submit(where, request);
            }
            for (uint64_t n = random_next(&random) % 8; n > 0; n--)
                runtime_step(self.runtime);
            if (random_next(&random) % 4 == 0)
                runtime_cancel(self.runtime,
                               &self.requests[random_next(&random) % self.n_requests]);
        }
        run_all(&alone);
        run_all(&self);
        for (int i = 0; i < self.n_requests; i++) {
            const runtime_request *given = &self.requests[i], *expected = &alone.requests[i];
            assert_true(given->is_done && given->n_cached < given->n_prompt);
            assert_true(given->is_cancelled || given->n_generated == given->max_tokens);
            assert_memory_equal(given->tokens.ids, expected->tokens.ids,
                                given->tokens.count * sizeof(int32_t));
            assert_memory_equal(given->scores.data, expected->scores.data, given->scores.length);
        }
        n_preempted += runtime_metrics_of(self.runtime).requests.n_preempted;
        close_runtime(&alone);
        close_runtime(&self);
    }
    assert_true(n_preempted > 0);
}

/* The rows that a GPU's batch gives three prompts of n_rows at that depth, beside one request.
 * A row takes 0.1 ms, and a decode step 5 ms. */
static int32_t rows_beside(int32_t n_generated, double own_work, int32_t n_rows, int32_t depth,
                           double waited) {
    runtime_request decoding = {.n_generated = n_generated,
                                .first_token_at = clock_seconds() + 1e3};
    runtime_request waiting = {.tokens.count = depth + n_rows,
                               .started_at = clock_seconds() - waited};
    /* A sequence that has started rows is not looked up in the prefix cache. */
    slot prompts[3], decode = {.request = &decoding, .prefill_work = own_work};
    sequence seq = {.started_length = depth};
    for (int i = 0; i < 3; i++)
        prompts[i] = (slot){&seq, &waiting, .is_restored = true};
    const engine_plan plan = {.n_sequences = 8, .chunk_rows = 8192, .shares_chunks = true};
    prefill_planner planner = {
        &plan,
        .usual_rows = 4096,
        .alignment = 1,
        .budget = {1e9, .seconds_per_work = 1e-4, .decode_seconds = 0.005, .n_decoding = 1},
        .prompts = (slot *[]){&prompts[0], &prompts[1], &prompts[2]},
        .n_prompts = 3};
    prefill_choose(&planner, &(slot *){&decode}, 1);
    return prompts[0].chunk_rows + prompts[1].chunk_rows + prompts[2].chunk_rows;
}

static void only_a_burst_of_deep_prompts_gets_long_batches(void **state) {
    (void)state;
    assert_int_equal(rows_beside(1, 1000, 1000, 20000, 1), 3000);
    assert_int_equal(rows_beside(20, 1000, 1000, 20000, 1), 3000); /* A large burst goes on. */
    assert_int_equal(rows_beside(100, 1000, 1000, 20000, 1),
                     1000); /* The request has been streaming. */
    assert_int_equal(rows_beside(1, 100, 1000, 20000, 1), 1000); /* Its prompt was much shorter. */
    assert_int_equal(rows_beside(1, 1000, 1000, 64, 1), 500); /* Short chunks cost little more. */
    assert_int_equal(rows_beside(100, 1000, 1000, 20000, -1e3),
                     0); /* The prompts have only just come. */
    assert_int_equal(rows_beside(100, 1000, 9000, 20000, 1), 3 * 1024);
}

/* The times are an H100's, where the chat before took 20 ms for 128 rows. */
static void a_long_prompt_after_a_short_one_gets_whole_chunks(void **state) {
    (void)state;
    const engine_plan plan = {.n_sequences = 8, .chunk_rows = 8192, .shares_chunks = true};
    prefill_planner planner = {&plan, .usual_rows = 4096, .alignment = 1,
                               .budget = {4915, .seconds_per_work = 0.02 / 128}, .n_prompts = 1};
    runtime_request request = {.tokens.count = 30000};
    for (sequence seq = {.length = -1}; seq.started_length < 30000;) {
        slot prompt = {&seq, &request, .is_restored = true}, *prompts = &prompt;
        planner.prompts = &prompts;
        prefill_choose(&planner, NULL, 0);
        assert_int_equal(prompt.chunk_rows, MIN(8192, 30000 - seq.started_length));
        const double work = budget_work(&planner.budget, seq.started_length, prompt.chunk_rows);
        budget_record(&planner.budget, 0, work, work * 11e-6);
        seq.started_length += prompt.chunk_rows;
    }
}

/* Simulates a machine, and returns the time of prefill in a pass once the budget has settled. */
static double settled_pause(double decode_seconds, double fixed_seconds, double row_seconds,
                            int32_t depth) {
    prefill_budget budget = {.doubling_depth = 5000};
    double pause = 0;
    for (int pass = 0; pass < 20 || pause == 0; pass++) {
        const int32_t n_rows =
            budget_rows(&budget, depth, budget_allowance(&budget, 8, 1, INFINITY));
        pause = n_rows > 0 ? fixed_seconds + n_rows * row_seconds * (1 + depth / 2000.0) : 0;
        budget_record(&budget, 8, budget_work(&budget, depth, n_rows), decode_seconds + pause);
    }
    return pause;
}

static void prefill_is_sized_by_time_on_any_machine_and_at_any_depth(void **state) {
    (void)state;
    for (int32_t depth = 0; depth <= 100000; depth += 50000) {
        assert_true(fabs(settled_pause(0.006, 0.008, 20e-6, depth) - 0.025) < 0.0025);
        assert_true(fabs(settled_pause(0.0005, 0, 2e-6, depth) - 0.003) < 0.0003);
        assert_true(fabs(settled_pause(0.2, 0.1, 1e-3, depth) - 0.4) < 0.04);
    }
    prefill_budget slow = {.doubling_depth = 5000, .seconds_per_work = 1};
    assert_true(budget_allowance(&slow, 0, 1, 512) >= 512); /* One user's chunks are whole. */
}

static void a_chunk_that_takes_too_long_is_paid_for_by_the_next_batches(void **state) {
    (void)state;
    prefill_budget budget = {.doubling_depth = 5000};
    int n_chunks = 0;
    for (int pass = 0; pass < 100; pass++) {
        const bool reads = budget_allowance(&budget, 1, 1, INFINITY) > 0;
        budget_record(&budget, 1, reads ? 32 : 0, reads ? 31 : 1);
        n_chunks += reads;
    }
    assert_in_range(n_chunks, 6, 7);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_batch_has_every_decode_row_and_several_prompts),
        cmocka_unit_test(a_stream_of_new_requests_stalls_no_older_one),
        cmocka_unit_test(neither_long_nor_short_prompts_starve),
        cmocka_unit_test(a_shared_start_is_computed_once),
        cmocka_unit_test(a_preempted_prompt_does_not_count_its_own_pages_as_cached),
        cmocka_unit_test(a_running_requests_start_outlasts_newer_pages_that_nobody_uses),
        cmocka_unit_test(a_crowded_pool_changes_no_answer),
        cmocka_unit_test(requests_that_need_logits_draft_with_the_others),
        cmocka_unit_test(a_new_request_starts_from_what_drafts_have_shown),
        cmocka_unit_test(a_batch_that_is_started_ahead_survives_cancelling_and_pausing),
        cmocka_unit_test(requests_that_share_a_start_share_the_pool_and_sit_together),
        cmocka_unit_test(a_stalled_sampler_holds_up_nobody_and_changes_nothing),
        scratch_test(pages_that_are_saved_beside_batches_can_be_restored),
        cmocka_unit_test(only_a_burst_of_deep_prompts_gets_long_batches),
        cmocka_unit_test(a_long_prompt_after_a_short_one_gets_whole_chunks),
        cmocka_unit_test(a_chunk_that_takes_too_long_is_paid_for_by_the_next_batches),
        cmocka_unit_test(prefill_is_sized_by_time_on_any_machine_and_at_any_depth),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
