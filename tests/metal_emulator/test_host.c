/* What is particular to the Metal back end: its memory, its command buffers and its experts. */
#include <stdlib.h>

#include "backend/metal/metal.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "check/self_test.h"
#include "metal_emulator/probes.h"
#include "support/findings.h"
#include "support/rig.h"

static void mapped_weights_are_not_copied(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){0});
    const op *ops;
    size_t n_ops, n_wrapped = 0;
    gloam_error error;
    assert_ok(engine_describe(&ops, &n_ops, self->engine, PASS_DECODE, 1, 1, &error), &error);
    const mapped_file *file = &self->model->file->parts[0];
    for (size_t i = 0; i < n_ops; i++) {
        matrix *matrices[MAX_MATRICES];
        op operation = ops[i];
        for (size_t m = op_matrices(matrices, &operation); m-- > 0; n_wrapped++)
            assert_true((uintptr_t)matrices[m]->data - (uintptr_t)file->bytes < file->size);
    }
    assert_true(n_wrapped > 40);
}

/* The working set would hold more than the 8 GiB that one buffer may have. */
static void the_cache_keeps_within_one_buffer(void **state) {
    rig *self = rig_of(state);
    self->model->config.context = MAX_MODEL_CONTEXT;
    engine_options options = {"metal", .n_sequences = 256};
    gloam_error error;
    assert_ok(engine_create(&self->engine, self->model, &options, &error), &error);
    const engine_plan *plan = engine_plan_of(self->engine);
    assert_in_range(plan->cache_bytes, (size_t)8000 << 20, (size_t)8 << 30);

    options.context = plan->context + PAGE_ROWS;
    engine *longer;
    assert_fails_with(engine_open(&longer, self->model, &options, &error), &error,
                      "allows at most 8.59 GB for one");
}

static void a_round_is_one_command_buffer_and_a_prefill_one_a_layer(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){0});
    command_buffers_committed = 0;
    rig_prefill(self, self->sequence, self->text, 9);
    assert_in_range(command_buffers_committed, self->model->config.n_layers - 1,
                    self->model->config.n_layers + 1);
    for (int32_t draft = 0; draft <= 3; draft += 3) {
        rig_start(self, (engine_options){.draft = draft});
        rig_submit(self, (rig_request){self->text, 9, .max_tokens = -1});
        for (int i = 0; i < 3; i++) {
            command_buffers_committed = 0;
            assert_true(runtime_step(self->runtime));
        }
        assert_int_equal(command_buffers_committed, 1);
    }
}

/* Apple's compiler builds each pipeline apart, so one that is right says nothing of another. */
static void the_first_start_tests_every_pipeline_of_the_trunk(void **state) {
    rig *self = rig_of(state);
    unsetenv("XDG_CACHE_HOME"); /* so that no success is remembered */
    unsetenv("HOME");
    rig_start(self, (engine_options){.self_test = self_test_kernels});
    const metal_backend *device = (metal_backend *)engine_backend(self->engine);
    assert_string_equal(device->shaders.base.name, "metal");
    const size_t n_tested = device->pipelines.length;
    rig_generate(&(int32_t){0}, self, (rig_request){self->text, 20, .max_tokens = 1});
    rig_close_runtime(self);
    for (int32_t n_rows = 1; n_rows <= MATVEC_INPUTS; n_rows++)
        free(rig_logits(self, self->sequence, self->text, n_rows, PASS_DECODE));
    assert_int_equal(device->pipelines.length, n_tested);
}

/* Each count's own down kernel, on GLM-5.2's types. Experts that no slot names hold NaN. */
static void every_active_count_skips_slots_that_are_off(void **state) {
    rig *self = rig_of(state);
    const ffn routed = shape_ffn(TYPE_Q2_K, TYPE_Q2_K, TYPE_Q3_K, 512, 256, 24);
    const ffn shared = shape_ffn(TYPE_Q4_K, TYPE_Q4_K, TYPE_Q6_K, 512, 256, 1);
    for (int32_t n_slots = 2; n_slots <= 8; n_slots += 2) {
        char name[16];
        snprintf(name, sizeof name, "slots-%d", n_slots);
        check_case cases[] = {
            shape_experts((case_rows){PASS_DECODE, 1, 1, 0}, routed, n_slots, shared),
            shape_experts((case_rows){PASS_DECODE, 3, 3, 0}, routed, n_slots, shared),
            shape_experts((case_rows){PASS_DECODE, 3, 3, 0}, routed, n_slots, NO_FFN)};
        cases[1].traits = cases[2].traits = TRAIT_SLOTS_OFF;
        rig_start(self, (engine_options){0});
        findings found;
        findings_begin(&found);
        gloam_error error;
        assert_ok(check_cases(&found.report, engine_backend(self->engine),
                              &(check_filter){.variant = name},
                              &(case_list){.at = cases, .count = COUNT_OF(cases)}, &error),
                  &error);
        if (found.report.n_passed != COUNT_OF(cases))
            fail_msg("%s", found.text);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH(mapped_weights_are_not_copied, "metal"),
        ON(the_cache_keeps_within_one_buffer, "metal", TINY_DSA),
        ON(a_round_is_one_command_buffer_and_a_prefill_one_a_layer, "metal", TINY_FLASH),
        ON_BOTH(the_first_start_tests_every_pipeline_of_the_trunk, "metal"),
        ON(every_active_count_skips_slots_that_are_off, "metal", TINY_FLASH)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
