/* Choosing tokens from logits. */
#include "ops/definition.h"

static void list(op_layout *l, const op *operation) {
    const sample_op *o = &operation->sample;
    layout_floats(l, "logits", &o->logits, ROWS_IN, o->n_candidates)->stride_bytes =
        o->stride * sizeof(float);
    layout_bytes(l, "how", &o->how, ROWS_IN, sizeof(sampling));
    layout_integers(l, "positions", &o->positions, ROWS_IN, 1);
    layout_integers(l, "tokens", &o->tokens, ROWS_OUT, 1);
    layout_floats(l, "probabilities", &o->probabilities, ROWS_OUT, 1);
}

static void describe(char *text, const op *operation) {
    const sample_op *o = &operation->sample;
    describe_format(text, " logits=%d stride=%d", o->n_candidates, o->stride);
    describe_flag(text, o->probabilities, "probabilities");
}

static void reference(const op *operation, float *scratch, simulation *how) {
    (void)scratch, (void)how;
    for (int32_t r = 0; r < operation->n_rows; r++)
        sample_choose(&operation->sample, r);
}

const op_definition sample_definition = {
    .name = "sample",
    .list = list,
    .describe = describe,
    .reference = reference,
    .tolerance = TOLERANCE_OF_F32,
    .example.sample = {.logits = OP_PRESENT,
                       .stride = 100,
                       .n_candidates = 100,
                       .how = OP_PRESENT,
                       .positions = OP_PRESENT,
                       .tokens = OP_PRESENT},
};
