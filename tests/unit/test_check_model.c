/* Checks of whole models: they pass on sound back ends, and name the layer on a faulty one. */
#include "support/test.h"

#include <string.h>

#include "check/model.h"
#include "support/findings.h"
#include "support/rig.h"

enum { DEPTH = 200, N_REPLAYED = 40, FAULTY_LAYER = 2 };

static void every_operation_matches_the_reference(void **state) {
    rig *r = rig_of(state);
    rig_start(r, (engine_options){.context = DEPTH + N_REPLAYED, .n_sequences = 2});
    findings found;
    findings_begin(&found);
    gloam_error error;
    assert_ok(check_model(&found.report, r->engine, r->model, &error), &error);
    assert_ok(check_depth(&found.report, r->engine, r->model, DEPTH, N_REPLAYED, &error), &error);
    if (found.report.n_failed)
        fail_msg("%s", found.text);
    assert_true(found.report.n_passed > 100);
    assert_findings_say(&found, "depth 200: 40 of 40 greedy tokens equal in two runs");
    assert_int_equal(strstr(found.text, "masked") != NULL, r->model->config.index_top_k > 0);
}

static void attends_to_everything(backend *device, const op *o) {
    op dense = *o;
    if (o->layer == FAULTY_LAYER)
        dense.attend.selected = (selection){0};
    run_reference(device, &dense);
}

static void a_fault_in_one_layer_is_found_there(void **state) {
    rig *r = rig_of(state);
    const engine_options options = {.backend = "ref", .context = DEPTH + N_REPLAYED};
    gloam_error error;
    assert_ok(engine_create(&r->engine, r->model, &options, &error), &error);
    backend *device = engine_backend(r->engine);
    variant variants[OP_KIND_COUNT];
    memcpy(variants, device->variants, sizeof variants);
    variants[OP_ATTEND].run = attends_to_everything;
    device->variants = variants;
    assert_ok(engine_load(r->engine, &error), &error);

    findings found;
    findings_begin(&found);
    assert_ok(check_model(&found.report, r->engine, r->model, &error), &error);
    assert_int_equal(found.report.n_failed, 4); /* the prefill, and three decode steps */
    assert_findings_say(&found, "FAIL [scalar] layer 2, attention: attend prefill");

    findings_begin(&found);
    assert_ok(check_depth(&found.report, r->engine, r->model, DEPTH, N_REPLAYED, &error), &error);
    assert_findings_say(&found, "layer 2, attention: attend decode rows=1 ");
    assert_findings_say(&found, "layer 2, attention: attend decode rows=32 "); /* masked */
    assert_null(strstr(found.text, "layer 3, "));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_ALL(every_operation_matches_the_reference),
        ON_SLOWER_CPUS(every_operation_matches_the_reference, TINY_DSA),
        ON(a_fault_in_one_layer_is_found_there, "ref", TINY_DSA)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
