/* The back end keeps within what macOS allows: the watchdog, the working set and residency. Each
 * test also shows that the emulator fails a back end that does not. */
#include <stdlib.h>
#include <string.h>

#include "backend/metal/metal.h"
#include "backend/program.h"
#include "base/os/clock.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "metal_emulator/probes.h"
#include "support/findings.h"
#include "support/rig.h"

enum { SIDE = 64, N_OPS = 8, MATRIX_BYTES = sizeof(float) * SIDE * SIDE };

static metal_backend *open_on(gpu_properties machine) {
    backend *device;
    gloam_error error;
    emulated_machine = machine;
    assert_ok(metal_open(&device, &(backend_options){0}, &error), &error);
    emulated_machine = EMULATED_M1;
    return (metal_backend *)device;
}

static metal_backend *open_at_rate(double flops_per_s) {
    gpu_properties machine = EMULATED_M1;
    machine.flops_per_s = flops_per_s;
    return open_on(machine);
}

static void close_device(metal_backend *self) {
    self->shaders.base.close(&self->shaders.base);
}

/* A product of two square matrices of zeros. */
static op product_on(metal_backend *self) {
    backend *device = &self->shaders.base;
    char *memory;
    gloam_error error;
    assert_ok(device->allocate(device, (void **)&memory, (size_t)2 * MATRIX_BYTES, &error), &error);
    memset(memory, 0, MATRIX_BYTES);
    op product = {.kind = OP_PROJECT,
                  .pass = PASS_PREFILL,
                  .n_rows = SIDE,
                  .project = {.in = (void *)memory,
                              .n_matrices = 1,
                              .matrices = {{memory, TYPE_F32, SIDE, SIDE, 1, MATRIX_BYTES, false}},
                              .outs = {(void *)(memory + MATRIX_BYTES)}}};
    assert_ok(selector_choose(&product, &(selector){.backend = device}, &error), &error);
    return product;
}

static gloam_status repeat(metal_backend *self, op repeated, gloam_error *error) {
    backend *device = &self->shaders.base;
    op ops[N_OPS];
    for (size_t i = 0; i < N_OPS; i++)
        ops[i] = repeated;
    device->run(device, &(program){.ops = ops, .n_ops = N_OPS}, NULL);
    return device->finish(device, error);
}

static void a_long_program_is_divided_among_command_buffers(void **state) {
    (void)state;
    const double matmul_flops = 2.0 * SIDE * SIDE * SIDE;
    metal_backend *self = open_at_rate(4 * matmul_flops);
    const op product = product_on(self);
    gloam_error error;
    assert_ok(repeat(self, product, &error), &error);
    self->properties.flops_per_s *= 100;
    assert_fails_with(repeat(self, product, &error), &error, "Impacting Interactivity");
    close_device(self);
}

static bool passes(metal_backend *self, check_case recipe) {
    findings found;
    findings_begin(&found);
    gloam_error error;
    const gloam_status status = check_cases(&found.report, &self->shaders.base, &(check_filter){0},
                                            &(case_list){.at = &recipe, .count = 1}, &error);
    if (status == GLOAM_OK && found.report.n_failed == 0)
        return found.report.n_passed > 0;
    assert_non_null(
        strstr(status == GLOAM_OK ? found.text : error.message, "Impacting Interactivity"));
    return false;
}

static void attention_over_a_long_context_takes_fewer_rows_at_a_time(void **state) {
    (void)state;
    const case_rows rows = {PASS_PREFILL, 100, 1, 400};
    const check_case cases[] = {
        shape_attend(rows, (attention_shape){2, 64, 32, 32, 32}, TYPE_F16, TYPE_Q8_0),
        shape_grouped(rows, (grouped_shape){4, 2, 64, 32, true}, TYPE_F16)};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        metal_backend *self = open_at_rate(25e6);
        assert_true(passes(self, cases[i]));
        self->shaders.max_submit_flops = 0;
        assert_false(passes(self, cases[i]));
        close_device(self);
    }
}

static void buffers_are_wired_again_while_the_gpu_is_idle(void **state) {
    (void)state;
    metal_backend *self = open_on(EMULATED_M1);
    const op product = product_on(self);
    assert_false(emulator_is_resident(self->gpu));
    gloam_error error;
    for (int pause = 0; pause < 2; pause++) {
        assert_ok(repeat(self, product, &error), &error);
        emulator_unwire(self->gpu);
        for (int i = 0; i < 3000 && !emulator_is_resident(self->gpu); i++)
            clock_sleep(0.01);
    }
    assert_ok(repeat(self, product, &error), &error);
    metal_end_residency(self);
    emulator_unwire(self->gpu);
    assert_fails_with(repeat(self, product, &error), &error, "not resident");
    close_device(self);
}

static void buffers_stay_within_the_working_set(void **state) {
    (void)state;
    gpu_properties machine = EMULATED_M1;
    machine.working_set_bytes = (size_t)3 * MATRIX_BYTES;
    metal_backend *self = open_on(machine);
    backend *device = &self->shaders.base;
    const op product = product_on(self);
    void *more;
    gloam_error error;
    assert_fails_with(device->allocate(device, &more, MATRIX_BYTES + 1, &error), &error,
                      "left; `sudo sysctl iogpu.wired_limit_mb=12288`");
    assert_ok(device->allocate(device, &more, MATRIX_BYTES, &error), &error);
    assert_ok(repeat(self, product, &error), &error);
    self->properties.working_set_bytes *= 2;
    assert_ok(device->allocate(device, &more, 1, &error), &error);
    assert_fails_with(repeat(self, product, &error), &error, "Insufficient Memory; close other");
    close_device(self);
}

static void the_suggested_limit_leaves_memory_to_the_system(void **state) {
    (void)state;
    static const struct {
        size_t installed_gib, working_set_gib;
        const char *advice;
    } machines[] = {
        {24, 16, "`sudo sysctl iogpu.wired_limit_mb=20480` gives the GPU 4.0 GiB more"},
        {256, 192, "`sudo sysctl iogpu.wired_limit_mb=245760` gives the GPU 48.0 GiB more"},
        {256, 240, ""},
        {8, 5, ""},
        {0, 16, ""}};
    for (size_t i = 0; i < COUNT_OF(machines); i++) {
        gpu_properties machine = EMULATED_M1;
        machine.installed_bytes = machines[i].installed_gib << 30;
        machine.working_set_bytes = machines[i].working_set_gib << 30;
        metal_backend *self = open_on(machine);
        assert_string_equal(self->shaders.base.memory_advice, machines[i].advice);
        close_device(self);
    }
}

enum { N_TOKENS = 12 };

static float *logits_of(rig *self, pass_kind pass) {
    sequence_truncate(self->sequence, 0);
    return rig_logits(self, self->sequence, self->text, N_TOKENS, pass);
}

static float error_of(rig *self, pass_kind pass, const float *expected) {
    float *logits = logits_of(self, pass);
    const float worst = largest_difference(logits, expected, (size_t)N_TOKENS * TINY_VOCABULARY);
    free(logits);
    return worst;
}

/* The CPU rounds its inputs to 8 bits, so a share of the experts there must cost less accuracy than
 * the whole model there does. */
static void the_cpu_takes_the_experts_beyond_the_working_set(void **state) {
    rig *self = rig_of(state);
    engine_options options = {.context = 64, .chunk_rows = 16, .cache_type = "F32"};
    rig_start(self, options);
    const engine_plan whole = *engine_plan_of(self->engine);
    float *expected = logits_of(self, PASS_PREFILL);
    rig_start(self, (engine_options){.backend = "cpu"});
    const float cpu_error = error_of(self, PASS_PREFILL, expected);

    /* The plan keeps a sixteenth of the working set as its margin. */
    const size_t bytes = plan_own_bytes(&whole) - whole.weight_bytes / 8;
    emulated_machine.working_set_bytes = bytes * 16 / 15;
    rig_start(self, options);
    emulated_machine = EMULATED_M1;
    const engine_plan *plan = engine_plan_of(self->engine);
    assert_in_range(plan->n_resident_experts, 1, plan->n_routed_experts - 1);
    assert_non_null(strstr(plan->memory_advice, "iogpu.wired_limit_mb=12288"));
    assert_true(error_of(self, PASS_DECODE, expected) < cpu_error);
    assert_true(error_of(self, PASS_PREFILL, expected) < cpu_error);
    const split_counts counts = engine_split_counts(self->engine);
    assert_in_range(counts.n_absent_uses, 1, counts.n_uses - 1);
    assert_int_equal(counts.n_computed_uses, counts.n_absent_uses);
    free(expected);
}

static void what_cannot_fit_is_refused_with_the_way_to_raise_the_limit(void **state) {
    rig *self = rig_of(state);
    engine *refused;
    gloam_error error;
    emulated_machine.working_set_bytes = 1 << 16;
    const gloam_status status =
        engine_create(&refused, self->model, &(engine_options){.backend = "metal"}, &error);
    emulated_machine = EMULATED_M1;
    assert_fails_with(status, &error, "`sudo sysctl iogpu.wired_limit_mb=12288`");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_program_is_divided_among_command_buffers),
        cmocka_unit_test(attention_over_a_long_context_takes_fewer_rows_at_a_time),
        cmocka_unit_test(buffers_are_wired_again_while_the_gpu_is_idle),
        cmocka_unit_test(buffers_stay_within_the_working_set),
        cmocka_unit_test(the_suggested_limit_leaves_memory_to_the_system),
        ON_BOTH(the_cpu_takes_the_experts_beyond_the_working_set, "metal"),
        ON(what_cannot_fit_is_refused_with_the_way_to_raise_the_limit, "metal", TINY_FLASH)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
