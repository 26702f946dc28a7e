/* Choosing a variant, and what an operation costs. */
#include "backend/selector.h"
#include "base/sizes.h"
#include "ops/table.h"
#include "support/test.h"

static const char *only_f16(const backend *device, const op *operation) {
    (void)device;
    return operation->project.matrices[0].type == TYPE_F16 ? NULL : "needs F16";
}

static const variant variants[] = {
    {OP_PROJECT, "tiles", SERVES_PREFILL, .unsupported = NULL},
    {OP_PROJECT, "halves", SERVES_BOTH, .unsupported = only_f16},
    {OP_EMBED, "rows", SERVES_BOTH, .unsupported = NULL},
    {OP_PROJECT, "dots", SERVES_DECODE, .unsupported = NULL},
    {OP_PROJECT, "plain", SERVES_DECODE, .unsupported = NULL},
};
static const backend mock = {
    .name = "mock", .variants = variants, .n_variants = COUNT_OF(variants)};

static op projection(pass_kind pass, tensor_type type) {
    return (op){OP_PROJECT, pass, 1, 7, "queries", .project.matrices[0].type = type};
}

static const char *chosen(const selector *picker, pass_kind pass, tensor_type type) {
    op operation = projection(pass, type);
    gloam_error error;
    assert_ok(selector_choose(&operation, picker, &error), &error);
    return operation.variant->name;
}

static void the_first_able_variant_wins_and_the_others_are_explained(void **state) {
    (void)state;
    const selector picker = {.backend = &mock};
    assert_string_equal(chosen(&picker, PASS_PREFILL, TYPE_F16), "tiles");
    assert_string_equal(chosen(&picker, PASS_DECODE, TYPE_F16), "halves");
    op operation = projection(PASS_DECODE, TYPE_Q4_K);
    gloam_error error;
    assert_ok(selector_choose(&operation, &picker, &error), &error);
    assert_string_equal(selector_passed_over(&picker, &operation, &variants[0]),
                        "serves only prefill");
    assert_string_equal(selector_passed_over(&picker, &operation, &variants[1]), "needs F16");
    assert_null(selector_passed_over(&picker, &operation, &variants[3]));
    assert_string_equal(selector_passed_over(&picker, &operation, &variants[4]),
                        "another is preferred");
}

static void a_forced_variant_wins_in_its_passes_or_fails(void **state) {
    (void)state;
    selector picker = {.backend = &mock};
    gloam_error error;
    assert_ok(selector_force(&picker, "project=plain", &error), &error);
    assert_string_equal(chosen(&picker, PASS_DECODE, TYPE_F16), "plain");
    assert_string_equal(chosen(&picker, PASS_PREFILL, TYPE_F16), "tiles");
    assert_ok(selector_force(&picker, "project=halves", &error), &error);
    assert_string_equal(chosen(&picker, PASS_PREFILL, TYPE_F16), "halves");
    op operation = projection(PASS_DECODE, TYPE_Q4_K);
    assert_fails_with(selector_choose(&operation, &picker, &error), &error, "halves: needs F16");
    assert_fails_with(GLOAM_ERROR_UNSUPPORTED, &error, "layer 7");
}

static void bad_requests_list_what_exists(void **state) {
    (void)state;
    selector picker = {.backend = &mock};
    gloam_error error;
    assert_fails_with(selector_force(&picker, "project", &error), &error,
                      "embed normalize project");
    assert_fails_with(selector_force(&picker, "pro=dots", &error), &error, "OP=VARIANT");
    assert_fails_with(selector_force(&picker, "project=rows", &error), &error, "tiles halves dots");
}

static matrix f16_matrix(int32_t n_in, int32_t n_out, int32_t n_planes) {
    return (matrix){variants, TYPE_F16, n_in, n_out, n_planes, 0, false};
}

static void only_the_experts_in_use_are_counted(void **state) {
    (void)state;
    const matrix in = f16_matrix(100, 10, 64), out = f16_matrix(10, 100, 64);
    op operation = {OP_EXPERTS, PASS_DECODE, 1,
                    .experts = {.routes.n_slots = 4, .routed = {in, in, out}}};
    assert_float_equal(cost_of_op(&operation, 1).bytes, 4 * 6000, 0.01);
    operation.n_rows = 2; /* the second row shares a quarter of an expert with the first */
    assert_float_equal(cost_of_op(&operation, 1).bytes, 7.75 * 6000, 0.01);
    assert_float_equal(cost_of_op(&operation, 1).flops, 2 * 4 * 6000, 0.01);
}

static void attention_takes_its_cheaper_form(void **state) {
    (void)state;
    op operation = {OP_ATTEND, PASS_DECODE, 1,
                    .attend = {.places.max_length = 4096,
                               .rope.n_dims = 64,
                               .cache = {.width = 576, .row_bytes = 1152},
                               .queries = &(float){0},
                               .key_up = f16_matrix(192, 512, 1),
                               .value_up = f16_matrix(512, 256, 1)}};
    const double up = 229376, n_pairs = 4096.0 * 4097 / 2;
    assert_true(cost_of_op(&operation, 1000).flops == 2 * (up + 1088 * 1000));
    assert_true(cost_of_op(&operation, 1000).bytes == 2 * up + 1152 * 1000);
    operation.pass = PASS_PREFILL;
    operation.n_rows = 4096;
    assert_true(cost_of_op(&operation, 0).flops == 2 * (up * 4096 + 512 * n_pairs));
    operation.pass = PASS_DECODE;
    operation.n_rows = 1;
    operation.attend.selected = (selection){.positions = &(int32_t){0}, .top_k = 100};
    assert_true(cost_of_op(&operation, 1000).bytes == 2 * up + 1152 * 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_able_variant_wins_and_the_others_are_explained),
        cmocka_unit_test(a_forced_variant_wins_in_its_passes_or_fails),
        cmocka_unit_test(bad_requests_list_what_exists),
        cmocka_unit_test(only_the_experts_in_use_are_counted),
        cmocka_unit_test(attention_takes_its_cheaper_form),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
