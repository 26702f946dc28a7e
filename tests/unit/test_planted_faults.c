/* The check of a model finds faults planted in the machine's best kernels, and nothing else. The
 * argument names a model with grouped-query attention, in place of the random Granite. */
#include <string.h>

#include "base/sizes.h"
#include "check/model.h"
#include "support/findings.h"
#include "support/test.h"

enum { CONTEXT = 19, N_PASSES = 4, MAX_VARIANTS = 64 };

static const char *path = "tests/data/random-granitemoe.gguf";
static const variant *sound_variants;
static variant faulty_variants[MAX_VARIANTS];

static void run_with_faults(backend *device, const op *o) {
    op faulty = *o;
    faulty.variant = &sound_variants[o->variant - faulty_variants];
    if (o->kind == OP_GROUPED && o->layer == 1)
        faulty.grouped.scale *= 1.25F;
    if (o->kind == OP_EXPERTS && o->layer == 0) {
        ffn *network =
            o->experts.routed.gate.data ? &faulty.experts.routed : &faulty.experts.shared;
        *network = (ffn){network->up, network->gate, network->down, network->limit};
    }
    faulty.variant->run(device, &faulty);
}

static void each_fault_is_found_in_its_layer(void **state) {
    (void)state;
    gloam_error error;
    gloam_model *model;
    engine *checked;
    assert_ok(model_open(&model, path, NULL, &error), &error);
    assert_ok(engine_create(&checked, model, &(engine_options){.context = CONTEXT}, &error),
              &error);
    backend *device = engine_backend(checked);
    assert_true(device->n_variants <= MAX_VARIANTS);
    sound_variants = device->variants;
    for (size_t i = 0; i < device->n_variants; i++) {
        faulty_variants[i] = sound_variants[i];
        faulty_variants[i].run = run_with_faults;
    }
    device->variants = faulty_variants;
    assert_ok(engine_load(checked, &error), &error);

    findings found;
    findings_begin(&found);
    assert_ok(check_model(&found.report, checked, model, &error), &error);
    print_message("%s", found.text);
    assert_findings_say(&found, "layer 1, attention: grouped prefill");
    assert_findings_say(&found, "layer 1, attention: grouped decode");
    assert_findings_say(&found, model->config.n_experts ? "layer 0, experts" : "layer 0, dense");
    assert_int_equal(found.report.n_failed, 2 * N_PASSES);
    engine_close(checked);
    model_close(model);
}

int main(int argc, char **argv) {
    if (argc > 1)
        path = argv[1];
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_fault_is_found_in_its_layer)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
