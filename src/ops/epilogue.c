/* The element-wise steps that follow the products of a vision encoder. */
#include "ops/definition.h"

static void list(op_layout *l, const op *operation) {
    const epilogue_op *o = &operation->epilogue;
    const size_t width = (size_t)o->n_heads * o->head_dims;
    layout_floats(l, "x", &o->x, MAIN_ROWS_IN | BUFFER_WRITTEN, width);
    layout_floats(l, "bias", &o->bias, BUFFER_READ, width);
    layout_floats(l, "norm", &o->norm.weight, BUFFER_READ, o->head_dims);
    layout_floats(l, "norm bias", &o->norm_bias, BUFFER_READ, o->head_dims);
    layout_floats(l, "rotations", &o->rotations, ROWS_IN, o->head_dims);
    layout_floats(l, "gates", &o->gates, ROWS_IN, width);
    layout_floats(l, "gate bias", &o->gate_bias, BUFFER_READ, width);
}

static void describe(char *text, const op *operation) {
    const epilogue_op *o = &operation->epilogue;
    describe_format(text, " heads=%d:%d", o->n_heads, o->head_dims);
    describe_flag(text, o->bias, "bias");
    describe_flag(text, o->norm.weight, o->norm_bias ? "layernorm" : "norm");
    describe_flag(text, o->rotations, "rope");
    describe_flag(text, o->gelu, "gelu");
    describe_flag(text, o->gates, "swiglu");
}

static void reference(const op *operation, float *scratch, simulation *how) {
    (void)scratch, (void)how;
    for (int32_t r = 0; r < operation->n_rows; r++)
        epilogue_apply(&operation->epilogue, r);
}

const op_definition epilogue_definition = {
    .name = "epilogue",
    .list = list,
    .describe = describe,
    .reference = reference,
    .tolerance = 1e-5,
    .example.epilogue = {.x = OP_PRESENT,
                         .n_heads = 3,
                         .head_dims = 40,
                         .bias = OP_PRESENT,
                         .norm = EXAMPLE_NORM,
                         .rotations = OP_PRESENT},
};
