/* Gathering rows, with or without their norm. */
#include "ops/definition.h"

static void list(op_layout *l, const op *operation) {
    const normalize_op *o = &operation->normalize;
    if (o->sources)
        layout_floats(l, "in", &o->in, BUFFER_READ, o->width)->n_rows = l->extent.n_source_rows;
    else
        layout_floats(l, "in", &o->in, MAIN_ROWS_IN, o->width);
    layout_indices(l, "sources", &o->sources, 0, (int32_t)l->extent.n_source_rows);
    layout_floats(l, "norm", &o->norm.weight, BUFFER_READ, o->width);
    layout_floats(l, "out", &o->out, ROWS_OUT, o->width)->stride_bytes =
        o->out_stride * sizeof(float);
}

static void describe(char *text, const op *operation) {
    const normalize_op *o = &operation->normalize;
    describe_format(text, " width=%d stride=%d", o->width, o->out_stride);
    describe_flag(text, o->sources, "gather");
    describe_flag(text, o->norm.weight, "norm");
}

static void reference(const op *operation, float *scratch, simulation *how) {
    (void)scratch, (void)how;
    const normalize_op *normalize = &operation->normalize;
    for (int32_t r = 0; r < operation->n_rows; r++) {
        const size_t source = normalize->sources ? normalize->sources[r] : r;
        rms_apply(normalize->out + (size_t)r * normalize->out_stride,
                  normalize->in + source * normalize->width, normalize->width, normalize->norm);
    }
}

const op_definition normalize_definition = {
    .name = "normalize",
    .list = list,
    .describe = describe,
    .reference = reference,
    .tolerance = 1e-5,
    .example.normalize = {.in = OP_PRESENT,
                          .sources = OP_PRESENT,
                          .norm = EXAMPLE_NORM,
                          .width = 64,
                          .out = OP_PRESENT,
                          .out_stride = 64},
};
