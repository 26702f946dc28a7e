/* Routed experts shared between a GPU and the CPU: the plan, the results, and the swaps. */
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/sizes.h"
#include "support/rig.h"

#define RANDOM_GLM "tests/data/random-glm4moe.gguf"

enum { WIDTH = 32, HIDDEN = 48, VOCABULARY = 272, N_EXPERTS = 24, N_TOKENS = 40 };
enum { N_TRUNK_EXPERTS = 2 * N_EXPERTS, N_FAVOURITES = 3 };

typedef struct {
    float router[N_EXPERTS * WIDTH], bias[N_EXPERTS];
    float matrices[3][N_EXPERTS * HIDDEN * WIDTH];
} mixture;

static void fill(float *values, size_t n, uint64_t *random) {
    for (size_t i = 0; i < n; i++)
        values[i] = (float)(random_next(random) % 2001) / 3000 - 1.0F / 3;
}

/* Gives all three layers more experts than a transfer takes. */
static mixture *add_experts(rig *self) {
    mixture *all = test_calloc(3, sizeof *all);
    uint64_t random = 1;
    self->model->config.n_experts = N_EXPERTS;
    for (mixture *m = all; m < all + 3; m++) {
        layer_weights *layer = &self->model->weights.layers[m - all];
        matrix *parts[] = {&layer->routed.gate, &layer->routed.up, &layer->routed.down};
        self->model->config.layers[m - all].ffn = FFN_EXPERTS;
        fill(m->router, COUNT_OF(m->router), &random);
        layer->router = m->router, layer->router_bias = m->bias;
        for (size_t i = 0; i < 3; i++) {
            fill(m->matrices[i], COUNT_OF(m->matrices[i]), &random);
            *parts[i] = (matrix){m->matrices[i],
                                 TYPE_F32,
                                 i < 2 ? WIDTH : HIDDEN,
                                 i < 2 ? HIDDEN : WIDTH,
                                 N_EXPERTS,
                                 .plane_bytes = sizeof m->matrices[i] / N_EXPERTS};
        }
    }
    return all;
}

static float *logits_of(rig *self, pass_kind pass) {
    sequence_truncate(self->sequence, 0);
    return rig_logits(self, self->sequence, self->text, N_TOKENS, pass);
}

/* The logits have a spread of 1, and the card multiplies in F16. Frees `logits`. */
static void assert_close(float *logits, const float *expected) {
    assert_true(largest_difference(logits, expected, (size_t)N_TOKENS * VOCABULARY) < 0.03F);
    free(logits);
}

static float *reference_logits(rig *self) {
    rig_start(self, (engine_options){.backend = "ref"});
    return logits_of(self, PASS_PREFILL);
}

static void every_split_gives_the_reference_logits(void **state) {
    static const int32_t absent[] = {1, 23, N_TRUNK_EXPERTS};
    rig *self = rig_of(state);
    mixture *experts = add_experts(self);
    float *expected = reference_logits(self);
    for (size_t i = 0; i < COUNT_OF(absent); i++) {
        rig_start(self, (engine_options){.n_absent_experts = absent[i], .chunk_rows = 36});
        assert_int_equal(engine_plan_of(self->engine)->n_resident_experts,
                         N_TRUNK_EXPERTS - absent[i]);
        assert_close(logits_of(self, PASS_PREFILL), expected);
        const split_counts prefill = engine_split_counts(self->engine);
        assert_close(logits_of(self, PASS_DECODE), expected);
        const split_counts both = engine_split_counts(self->engine);
        /* Prefill sends some and computes some, and decode computes all. */
        if (absent[i] > 1)
            assert_in_range(prefill.n_computed_uses, 1, prefill.n_absent_uses - 1);
        assert_int_equal(both.n_computed_uses - prefill.n_computed_uses,
                         both.n_absent_uses - prefill.n_absent_uses);
    }
    free(expected);
    test_free(experts);
}

static void favourite_experts_move_in_unless_the_placement_is_fixed(void **state) {
    rig *self = rig_of(state);
    mixture *experts = add_experts(self);
    for (size_t i = 0; i < (size_t)2 * N_FAVOURITES; i++)
        experts[i % 2].bias[N_EXPERTS - 1 - i] = 1;
    float *expected = reference_logits(self);
    for (int fixed = 0; fixed < 2; fixed++) {
        rig_start(self, (engine_options){.n_absent_experts = 40, .fixed_placement = fixed});
        split_counts before = {0}, after = {0};
        for (int turn = 0; turn < (fixed ? 2 : 5); turn++) {
            before = after;
            assert_close(logits_of(self, turn == 1 ? PASS_PREFILL : PASS_DECODE), expected);
            after = engine_split_counts(self->engine);
        }
        assert_int_equal(after.n_swaps, fixed ? 0 : 2 * N_FAVOURITES);
        assert_int_equal(after.n_absent_uses - before.n_absent_uses,
                         fixed ? after.n_uses - before.n_uses : 0);
    }
    free(expected);
    test_free(experts);
}

static void a_fixed_placement_repeats_its_bits(void **state) {
    rig *self = rig_of(state);
    mixture *experts = add_experts(self);
    const size_t row_bytes = VOCABULARY * sizeof(float);
    rig_start(self, (engine_options){.n_absent_experts = 40, .fixed_placement = true});
    float *first = logits_of(self, PASS_PREFILL), *together = logits_of(self, PASS_DECODE);
    float *second = logits_of(self, PASS_PREFILL);
    assert_memory_equal(first, second, N_TOKENS * row_bytes);
    sequence_truncate(self->sequence, 0);
    for (size_t i = 0; i < 6; i++) {
        float *alone = rig_logits(self, self->sequence, self->text + i, 1, PASS_DECODE);
        assert_memory_equal(alone, together + i * VOCABULARY, row_bytes);
        free(alone);
    }
    free(first), free(second), free(together);
    test_free(experts);
}

/* Each start has other experts on the card, which then move. */
static void the_default_placement_changes_no_bit(void **state) {
    rig *self = rig_of(state);
    mixture *experts = add_experts(self);
    for (size_t i = 0; i < (size_t)2 * N_FAVOURITES; i++)
        experts[i % 2].bias[N_EXPERTS - 1 - i] = 0.2F;
    float *first[2] = {0};
    for (int32_t start = 0; start < 2; start++) {
        rig_start(self, (engine_options){.n_absent_experts = start ? 14 : 40});
        for (int turn = 0; turn < 3 - start; turn++) {
            const pass_kind pass = turn % 2 ? PASS_DECODE : PASS_PREFILL;
            float *logits = logits_of(self, pass);
            if (!first[pass]) {
                first[pass] = logits;
                continue;
            }
            assert_memory_equal(logits, first[pass],
                                (size_t)N_TOKENS * VOCABULARY * sizeof *logits);
            free(logits);
        }
        assert_true(start > 0 || engine_split_counts(self->engine).n_swaps > 0);
    }
    free(first[0]), free(first[1]);
    test_free(experts);
}

static void the_last_layer_takes_only_the_rows_that_are_read(void **state) {
    enum { N_ROWS = 2 };
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.n_absent_experts = 8});
    float *all = rig_logits(self, self->sequence, self->text, N_ROWS, PASS_PREFILL);
    const uint64_t n_uses = engine_split_counts(self->engine).n_uses;
    sequence_truncate(self->sequence, 0);
    float last[TINY_VOCABULARY];
    const segment prompt = {self->sequence, self->text,  N_ROWS,
                            PASS_PREFILL,   OUTPUT_LAST, .logits = last};
    gloam_error error;
    assert_ok(engine_step(self->engine, &prompt, 1, &error), &error);
    assert_memory_equal(last, all + (size_t)(N_ROWS - 1) * TINY_VOCABULARY, sizeof last);
    assert_int_equal(engine_split_counts(self->engine).n_uses - n_uses,
                     n_uses -
                         (uint64_t)(N_ROWS - 1) * engine_plan_of(self->engine)->n_experts_used);
    free(all);
}

static engine_plan plan_with(rig *self, engine_options options) {
    gloam_error error;
    rig_stop(self);
    assert_ok(engine_create(&self->engine, self->model, &options, &error), &error);
    return *engine_plan_of(self->engine);
}

static size_t cap_for(rig *self, engine_options options) {
    const engine_plan plan = plan_with(self, options);
    return plan_own_bytes(&plan) + engine_backend(self->engine)->driver_bytes;
}

static void drafts_do_not_change_a_fixed_placement_or_its_text(void **state) {
    rig *self = rig_of(state);
    mixture *experts = add_experts(self);
    const rig_request request = {self->text, 10, .max_tokens = 8};
    engine_options options = {
        .context = 64, .chunk_rows = 32, .fixed_placement = true, .n_absent_experts = 36};
    options.vram_bytes = cap_for(self, options), options.n_absent_experts = 0;
    int32_t answers[2][8] = {0};
    for (int i = 0; i < 2; i++) {
        options.draft = 2 * i;
        rig_start(self, options);
        assert_int_equal(engine_plan_of(self->engine)->n_resident_experts, 36);
        assert_int_equal(rig_generate(answers[i], self, request)->n_proposed > 0, i);
    }
    assert_memory_equal(answers[0], answers[1], sizeof *answers);
    test_free(experts);
}

static void a_cap_keeps_as_many_experts_as_fit(void **state) {
    rig *self = rig_of(state);
    mixture *experts = add_experts(self);
    engine_options options = {self->backend, .n_threads = 1, .context = 64, .chunk_rows = 32};
    const size_t whole = cap_for(self, options);
    options.n_absent_experts = N_TRUNK_EXPERTS;
    const size_t least = cap_for(self, options);
    options.n_absent_experts = 2; /* one in each layer, which is the fewest */
    const size_t most = cap_for(self, options);
    options.n_absent_experts = 0;
    int32_t n_before = 0;
    for (size_t step = 0; step <= 8; step++) {
        options.vram_bytes = step < 8 ? least + (most - least) * step / 7 : whole;
        assert_true(cap_for(self, options) <= options.vram_bytes);
        const int32_t n_resident = engine_plan_of(self->engine)->n_resident_experts;
        assert_true(step == 0 ? n_resident == 0 : n_resident > n_before);
        assert_int_equal(n_resident == N_TRUNK_EXPERTS, step == 8);
        n_before = n_resident;
    }
    options.vram_bytes = whole - 1;
    assert_int_equal(plan_with(self, options).n_resident_experts, N_TRUNK_EXPERTS - 2);
    rig_stop(self);
    engine *refused;
    gloam_error error;
    options.vram_bytes = least - 1;
    assert_fails_with(engine_create(&refused, self->model, &options, &error), &error,
                      "raise --vram to ");
    test_free(experts);
}

static void a_default_context_gives_way_before_experts_do(void **state) {
    rig *self = rig_of(state);
    self->model->config.context = 1 << 17;
    engine_options options = {self->backend, .n_threads = 1, .context = 40000, .chunk_rows = 32};
    options.vram_bytes = cap_for(self, options), options.context = 0;
    const engine_plan roomy = plan_with(self, options);
    assert_int_equal(roomy.context, 40000);
    assert_int_equal(roomy.n_resident_experts, roomy.n_routed_experts);
}

static void what_outgrows_the_card_is_refused(void **state) {
    rig *self = rig_of(state);
    self->model->weights.embedding.n_out = 1 << 30; /* never read: nothing is loaded */
    self->model->weights.embedding.n_planes = 16;
    const char *const backends[] = {"auto", self->backend};
    for (size_t i = 0; i < COUNT_OF(backends); i++) {
        engine *refused;
        gloam_error error;
        assert_fails_with(
            engine_create(&refused, self->model, &(engine_options){.backend = backends[i]}, &error),
            &error, "a smaller model file or --backend cpu");
        assert_non_null(strstr(error.message, "without the routed experts"));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(every_split_gives_the_reference_logits, "cuda", RANDOM_GLM),
        ON(favourite_experts_move_in_unless_the_placement_is_fixed, "cuda", RANDOM_GLM),
        ON(a_fixed_placement_repeats_its_bits, "cuda", RANDOM_GLM),
        ON(the_default_placement_changes_no_bit, "cuda", RANDOM_GLM),
        ON(drafts_do_not_change_a_fixed_placement_or_its_text, "cuda", RANDOM_GLM),
        ON(the_last_layer_takes_only_the_rows_that_are_read, "cuda", TINY_DSA),
        ON(a_cap_keeps_as_many_experts_as_fit, "cuda", RANDOM_GLM),
        ON(a_default_context_gives_way_before_experts_do, "cuda", RANDOM_GLM),
        ON(what_outgrows_the_card_is_refused, "cuda", RANDOM_GLM),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
