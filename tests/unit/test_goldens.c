/* The forward pass against transformers, on the two tiny models. */
#include <stdlib.h>

#include "base/sizes.h"
#include "support/rig.h"

#define NEAR_TIE 1e-4F

typedef struct {
    const goldens *golden;
    int32_t n_rows_before; /* of the passes that are over */
    int32_t n_routes, n_selections;
} choice_audit;

static void audit_route(choice_audit *audit, const op *operation) {
    const routing *routes = &operation->route.routes;
    const int32_t *experts = golden_tensor(audit->golden, "layer.%d.experts", operation->layer);
    const float *weights =
        golden_tensor(audit->golden, "layer.%d.expert_weights", operation->layer);
    const float *margins = golden_tensor(audit->golden, "layer.%d.expert_margin", operation->layer);
    assert_int_equal(routes->n_slots, 2);
    for (size_t r = 0; r < (size_t)operation->n_rows; r++) {
        const size_t position = audit->n_rows_before + r;
        if (margins[position] < NEAR_TIE)
            continue;
        /* The goldens are sorted by expert. */
        const size_t swap = routes->experts[2 * r] > routes->experts[2 * r + 1];
        for (size_t slot = 0; slot < 2; slot++) {
            assert_int_equal(routes->experts[2 * r + (slot ^ swap)], experts[2 * position + slot]);
            assert_float_equal(routes->weights[2 * r + (slot ^ swap)], weights[2 * position + slot],
                               1e-3);
        }
        audit->n_routes++;
    }
}

static void audit_selection(choice_audit *audit, const op *operation) {
    const selection *selected = &operation->index.selected;
    const int16_t *sets = golden_tensor(audit->golden, "layer.%d.index_sets", operation->layer);
    const float *margins = golden_tensor(audit->golden, "layer.%d.index_margin", operation->layer);
    for (int32_t r = 0; r < operation->n_rows; r++) {
        const int32_t position = audit->n_rows_before + r, top_k = selected->top_k;
        if (margins[position] < NEAR_TIE)
            continue;
        int32_t n_seen = 0;
        for (int32_t i = 0; i < top_k; i++)
            if (sets[position * top_k + i] >= 0)
                assert_int_equal(selected->positions[r * top_k + n_seen++],
                                 sets[position * top_k + i]);
        assert_int_equal(selected->counts[r], n_seen);
        audit->n_selections++;
    }
}

static void audit_choices(void *user, backend *device, const op *operation) {
    (void)device;
    choice_audit *audit = user;
    if (operation->kind == OP_ATTEND)
        audit->n_rows_before = operation->attend.places.positions[0];
    if (operation->kind == OP_ROUTE)
        audit_route(audit, operation);
    if (operation->kind == OP_INDEX && operation->index.queries) {
        audit->n_rows_before = operation->index.places.positions[0];
        audit_selection(audit, operation);
    }
}

static void logits_experts_and_keys_are_the_goldens(void **state) {
    rig *self = rig_of(state);
    const model_config *config = &self->model->config;
    choice_audit audit = {.golden = &self->golden};
    rig_start(self, (engine_options){0});
    engine_observe(self->engine, &(observer){.after = audit_choices, .user = &audit});
    float *logits = rig_logits(self, self->sequence, self->text, N_GOLDEN_ROWS, PASS_PREFILL);
    const float worst = rig_golden_error(self, logits);
    free(logits);
    print_message("largest difference of a logit: %g\n", worst);
    assert_true(worst < 1e-3);
    const int32_t n_routed_layers = config->n_layers - config->n_dense_layers;
    assert_true(audit.n_routes > 0.95 * N_GOLDEN_ROWS * n_routed_layers);
    assert_true(!config->index_top_k || audit.n_selections > 0.9 * N_GOLDEN_ROWS * 2);
}

static void alice_is_replayed(void **state) {
    rig *self = rig_of(state);
    const golden_case alice = golden_case_named(&self->golden, "alice");
    int32_t answer[256];
    rig_start(self, (engine_options){0});
    assert_int_equal(rig_generate(answer, self, request_for(&alice))->n_generated, 256);
    assert_memory_equal(answer, alice.tokens + alice.n_prompt, sizeof answer);
}

static double surprise(const float *logits, int32_t token) {
    double total = 0;
    for (int32_t i = 0; i < TINY_VOCABULARY; i++)
        total += expf(logits[i] - logits[token]);
    return log(total);
}

static void assert_perplexity(rig *self, engine_options options, pass_kind pass) {
    enum { WINDOW = 512 };
    mapped_file file;
    token_list text = {0};
    gloam_error error;
    assert_ok(os_map_file(&file, "tests/data/heldout.txt", &error), &error);
    const text_view view = {(const char *)file.bytes, file.size};
    assert_ok(tokenizer_encode(&text, self->model->tokenizer, view, &error), &error);
    rig_start(self, options);

    const size_t n_windows = text.count / WINDOW;
    double total = 0;
    for (size_t window = 0; window < n_windows; window++) {
        const int32_t *tokens = text.ids + window * WINDOW;
        sequence_truncate(self->sequence, 0);
        float *logits = rig_logits(self, self->sequence, tokens, WINDOW - 1, pass);
        for (size_t i = 0; i < WINDOW - 1; i++)
            total += surprise(logits + i * TINY_VOCABULARY, tokens[i + 1]);
        free(logits);
    }
    const double perplexity = exp(total / (double)(n_windows * (WINDOW - 1)));
    const double expected = json_number_value(
        json_object_get(json_object_get(self->golden.facts, "perplexity"), "all"));
    token_list_free(&text);
    os_unmap_file(&file);
    print_message("perplexity %.4f, against %.4f\n", perplexity, expected);
    assert_float_equal(perplexity, expected, 0.01 * expected);
}

static void perplexity_is_within_a_hundredth(void **state) {
    assert_perplexity(rig_of(state), (engine_options){0}, PASS_PREFILL);
}

static void perplexity_holds_at_every_split(void **state) {
    rig *self = rig_of(state);
    const model_config *config = &self->model->config;
    const int32_t n_routed = (config->n_layers - config->n_dense_layers) * config->n_experts;
    for (int32_t n_absent = 0; n_absent <= n_routed; n_absent++)
        for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
            /* Short chunks give the CPU a share. */
            assert_perplexity(
                self, (engine_options){.chunk_rows = 24, .n_absent_experts = n_absent}, pass);
            assert_int_equal(engine_plan_of(self->engine)->n_resident_experts, n_routed - n_absent);
        }
}

static void golden_tokens_are_picked_in_prefill_and_decode(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.context = MAX_CASE_TOKENS});
    int32_t n_clear = 0, n_right[2] = {0};
    for (size_t c = 0; c < golden_case_count(&self->golden); c++) {
        const golden_case example = golden_case_at(&self->golden, c);
        const int32_t start = example.n_prompt - 1;
        sequence_truncate(self->sequence, 0);
        rig_prefill(self, self->sequence, example.tokens, start);
        for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
            int32_t chosen[MAX_CASE_TOKENS];
            const segment answer = {self->sequence, example.tokens + start, example.n_answer, pass,
                                    OUTPUT_ALL,     .chosen = chosen};
            gloam_error error;
            sequence_truncate(self->sequence, start);
            assert_ok(engine_step(self->engine, &answer, 1, &error), &error);
            for (int32_t i = 0; i < example.n_answer; i++) {
                n_clear += pass == PASS_DECODE && example.margins[i] > 0.5F;
                n_right[pass] += example.margins[i] > 0.5F && chosen[i] == answer.tokens[i + 1];
            }
        }
    }
    print_message("of %d clear steps, %d are right in decode and %d in prefill\n", n_clear,
                  n_right[PASS_DECODE], n_right[PASS_PREFILL]);
    assert_true(n_clear > 500);
    assert_true(MIN(n_right[PASS_DECODE], n_right[PASS_PREFILL]) >= 0.99 * n_clear);
}

static void assert_finds_passkey(rig *self, engine_options options) {
    const golden_case passkey = golden_case_named(&self->golden, "passkey");
    int32_t answer[MAX_CASE_TOKENS];
    rig_start(self, options);
    rig_generate(answer, self, request_for(&passkey));
    assert_memory_equal(answer, passkey.tokens + passkey.n_prompt,
                        passkey.n_answer * sizeof *answer);
}

/* Each latent type meets an indexer type or two, so nine runs cover all of both. */
static void the_passkey_is_found_with_every_cache_type(void **state) {
    static const char *const latent_types[] = {"F32", "F16", "BF16", "Q8_0", "Q4_0"};
    static const char *const index_types[] = {"F32",  "F16",  "BF16", "Q8_0",  "Q4_0",
                                              "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"};
    rig *self = rig_of(state);
    for (size_t i = 0; i < COUNT_OF(index_types); i++)
        assert_finds_passkey(
            self, (engine_options){.cache_type = latent_types[i % COUNT_OF(latent_types)],
                                   .index_cache_type = index_types[i]});
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON_BOTH(logits_experts_and_keys_are_the_goldens, "ref"),
        ON_BOTH(alice_is_replayed, "ref"),
        ON_TUNED(perplexity_is_within_a_hundredth),
        ON_BOTH(perplexity_holds_at_every_split, "cuda"),
        ON_TUNED(golden_tokens_are_picked_in_prefill_and_decode),
#ifndef __SANITIZE_ADDRESS__ /* There these take a minute, and shorter tests run those kernels. */
        ON_SLOWER_CPUS(perplexity_is_within_a_hundredth, TINY_DSA),
        ON_SLOWER_CPUS(golden_tokens_are_picked_in_prefill_and_decode, TINY_FLASH),
#endif
        ON(the_passkey_is_found_with_every_cache_type, "cpu", TINY_DSA),
        ON(the_passkey_is_found_with_every_cache_type, "cuda", TINY_DSA),
        ON(the_passkey_is_found_with_every_cache_type, "metal", TINY_DSA),
        ON(the_passkey_is_found_with_every_cache_type, "vulkan", TINY_DSA),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
