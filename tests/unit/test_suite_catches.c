/* The conformance suite must fail variants that are wrong on purpose. */
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "ops/table.h"
#include "support/findings.h"

static void idle(backend *device, const op *o) {
    (void)device, (void)o;
}

static void one_wrong_output(backend *device, const op *o) {
    run_reference(device, o);
    float *last_row = o->project.outs[0] + (size_t)(o->n_rows - 1) * o->project.matrices[0].n_out;
    last_row[7] += 1;
}

static void saturates(backend *device, const op *o) {
    run_reference(device, o);
    o->project.outs[0][0] = fminf(o->project.outs[0][0], 65504);
}

static void hides_nan(backend *device, const op *o) {
    run_reference(device, o);
    for (int32_t i = 0; i < o->n_rows * o->project.matrices[0].n_out; i++)
        o->project.outs[0][i] = isnan(o->project.outs[0][i]) ? 0 : o->project.outs[0][i];
}

static void depends_on_batch(backend *device, const op *o) {
    run_reference(device, o);
    if (o->n_rows == 1)
        o->project.outs[0][0] = nextafterf(o->project.outs[0][0], 0);
}

static void depends_on_max_length(backend *device, const op *o) {
    run_reference(device, o);
    o->attend.out[0] *= 1 + 1e-7F * (float)o->attend.places.max_length;
}

static void reads_unnamed_expert(backend *device, const op *o) {
    run_reference(device, o);
    float weights[32];
    quant_format_of(o->experts.routed.up.type)->decode(weights, o->experts.routed.up.data, 32);
    o->experts.x[0] += 0 * weights[0];
}

static void ignores_selection(backend *device, const op *o) {
    op dense = *o;
    dense.attend.selected = (selection){0};
    run_reference(device, &dense);
}

static void writes_stray_row(backend *device, const op *o) {
    run_reference(device, o);
    memset(o->attend.cache.data, 0, 4);
}

static void forgets_rotation(backend *device, const op *o) {
    op unturned = *o;
    unturned.attend.cache.rotated = false;
    run_reference(device, &unturned);
}

static void overconfident(backend *device, const op *o) {
    run_reference(device, o);
    o->sample.probabilities[0] += 0.001F;
}

/* Dividing before subtracting overflows at a tiny temperature. */
static void divides_first(backend *device, const op *o) {
    run_reference(device, o);
    for (int32_t r = 0; r < o->n_rows; r++) {
        const float *logits = o->sample.logits + (size_t)r * o->sample.stride;
        for (int32_t i = o->sample.n_candidates - 1; i >= 0; i--)
            if (logits[i] / o->sample.how[r].temperature == INFINITY)
                o->sample.tokens[r] = i;
    }
}

static void leaves_queries_unturned(backend *device, const op *o) {
    op unturned = *o;
    unturned.index.rope.n_dims = 0;
    run_reference(device, &unturned);
    unturned = *o;
    unturned.index.queries = NULL;
    run_reference(device, &unturned);
}

/* The newest key, or whole pool, replaces the last one that was chosen. */
static void breaks_ties_upwards(backend *device, const op *o) {
    run_reference(device, o);
    const index_op *index = &o->index;
    const int32_t row = o->n_rows - 1, count = index->selected.counts[row];
    const int32_t span = index->cache.pooled ? POOL_SIZE : 1;
    const int32_t length = index->places.positions[row] + 1;
    for (int32_t back = length % span + 1; back <= length % span + span; back++)
        index->selected.positions[row * index->selected.top_k + count - back] = length - back;
}

static void ignores_bias(backend *device, const op *o) {
    op unbiased = *o;
    unbiased.route.bias = NULL;
    run_reference(device, &unbiased);
}

static void slightly_off(backend *device, const op *o) {
    run_reference(device, o);
    for (int32_t i = 0; i < o->experts.width; i++)
        o->experts.x[i] *= 1.005F;
}

static void off_by(const op *o, float factor) {
    run_reference(NULL, o);
    for (int32_t i = 0; i < o->project.matrices[0].n_out; i++)
        o->project.outs[0][i] *= factor;
}

static void off_by_a_hundredth(backend *device, const op *o) {
    (void)device;
    off_by(o, 1.01F);
}

static void off_by_a_third(backend *device, const op *o) {
    (void)device;
    off_by(o, 1.33F);
}

static void rounds_to_int8(backend *device, const op *o) {
    (void)device;
    assert_int_equal(op_run_reference(o, &(simulation){.int8 = true}, NULL), GLOAM_OK);
}

static const char *unsupported(const backend *device, const op *o) {
    (void)device, (void)o;
    return "it needs a quantum processor";
}

static void run_suite_with(findings *o, unsigned int8_ops, const variant *variants,
                           size_t n_variants, const char *words) {
    backend *device;
    gloam_error error;
    assert_ok(ref_open(&device, &(backend_options){0}, &error), &error);
    device->int8_ops = int8_ops;
    device->variants = variants;
    device->n_variants = n_variants;
    findings_begin(o);
    const check_filter filter = {.words = words, .small = true};
    assert_ok(check_kernels(&o->report, device, &filter, &error), &error);
    device->close(device);
}

static void run_suite(findings *o, const variant *variants, size_t n_variants, const char *words) {
    run_suite_with(o, ~0U, variants, n_variants, words);
}

static void bounds_follow_the_rounding_and_the_data(void **state) {
    (void)state;
    static const struct {
        void (*run)(backend *, const op *);
        const char *cases;
        unsigned int8_ops;
        bool passes;
    } trials[] = {{rounds_to_int8, "outliers Q8_0", ~0U, true},
                  {rounds_to_int8, "outliers Q8_0", 0, false},
                  {off_by_a_third, "outliers Q8_0", ~0U, false},
                  {off_by_a_hundredth, "outliers F16", ~0U, false},
                  {off_by_a_hundredth, "Q4_K:768>64", 0, false}};
    for (size_t i = 0; i < COUNT_OF(trials); i++) {
        const variant tried = {OP_PROJECT, "tried", SERVES_BOTH, NULL, NULL, trials[i].run};
        findings o;
        run_suite_with(&o, trials[i].int8_ops, &tried, 1, trials[i].cases);
        if (o.report.n_passed != (trials[i].passes ? 2 : 0))
            fail_msg("trial %zu:\n%s", i, o.text);
        /* The outliers must be a hard case: no fixed bound that catches the faults would pass it.
         */
        if (trials[i].passes)
            assert_true(strtod(strstr(o.text, "worst error") + strlen("worst error"), NULL) > 0.03);
    }
}

static void no_case_passes_a_variant_that_does_nothing(void **state) {
    (void)state;
    variant variants[OP_KIND_COUNT];
    for (op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        variants[kind] = (variant){kind, "idle", SERVES_BOTH, NULL, NULL, idle};
    findings o;
    run_suite(&o, variants, OP_KIND_COUNT, NULL);
    assert_int_equal(o.report.n_passed, 0);
    assert_true(o.report.n_failed > 500);
}

static void each_fault_is_caught_and_explained(void **state) {
    (void)state;
    static const struct {
        op_kind kind;
        void (*run)(backend *, const op *);
        const char *cases, *explanation;
    } faults[] = {
        {OP_PROJECT, one_wrong_output, "rows=300 Q4_0", "in row 299, 1 of 270 values are far off"},
        {OP_PROJECT, saturates, "sum-131072", "[0] is 65504, not 131072"},
        {OP_PROJECT, hides_nan, "nan-input Q4_K", "is 0, not "},
        {OP_PROJECT, depends_on_batch, "decode rows=9", "run alone"},
        {OP_ATTEND, depends_on_max_length, "decode dense Q5_0", "larger max_length"},
        {OP_ATTEND, ignores_selection, "top_k depth=300", "nan"},
        {OP_ATTEND, writes_stray_row, "store-only", "cache row 0 was written"},
        {OP_EXPERTS, reads_unnamed_expert, "skewed", "nan"},
        {OP_ATTEND, forgets_rotation, "rotated store-only", "stored row"},
        {OP_SAMPLE, overconfident, "probabilities", "probabilities: error"},
        {OP_SAMPLE, divides_first, "tiny-temperatures", "tokens: row 0 has"},
        {OP_INDEX, leaves_queries_unturned, "rows=1 top_k=64 depth=200", "keys differ"},
        {OP_INDEX, breaks_ties_upwards, "ties", "a tie goes to the lower"},
        {OP_ROUTE, ignores_bias, "close-biases", "has expert 0, not 3"}};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        const variant wrong = {faults[i].kind, "wrong", SERVES_BOTH, NULL, NULL, faults[i].run};
        findings o;
        run_suite(&o, &wrong, 1, faults[i].cases);
        assert_findings_say(&o, faults[i].explanation);
        if (o.report.n_passed)
            fail_msg("a case passed:\n%s", o.text);
    }
}

static void twins_must_agree_more_closely_than_the_reference_asks(void **state) {
    (void)state;
    static const char *const names[][2] = {{"fused", "unfused"}, {"mma", "mma-unfused"}};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const variant twins[] = {{OP_EXPERTS, names[i][0], SERVES_BOTH, NULL, NULL, run_reference},
                                 {OP_EXPERTS, names[i][1], SERVES_BOTH, NULL, NULL, slightly_off}};
        findings o;
        run_suite(&o, twins, 2, "prefill rows=21 Q6_K");
        assert_int_equal(o.report.n_passed, 1);
        assert_findings_say(&o, "against ");
    }
}

static void an_unsupported_case_is_a_skip_with_its_reason(void **state) {
    (void)state;
    findings o;
    run_suite(&o, &(variant){OP_ROUTE, "picky", SERVES_BOTH, unsupported, NULL, idle}, 1, "ties");
    assert_int_equal(o.report.n_failed + o.report.n_passed, 0);
    assert_findings_say(&o, "4 skipped: it needs a quantum processor");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_case_passes_a_variant_that_does_nothing),
        cmocka_unit_test(each_fault_is_caught_and_explained),
        cmocka_unit_test(bounds_follow_the_rounding_and_the_data),
        cmocka_unit_test(twins_must_agree_more_closely_than_the_reference_asks),
        cmocka_unit_test(an_unsupported_case_is_a_skip_with_its_reason)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
