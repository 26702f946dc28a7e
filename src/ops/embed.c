/* Looking up tokens in a table. */
#include "base/sizes.h"
#include "ops/definition.h"

static void list(op_layout *l, const op *operation) {
    const embed_op *o = &operation->embed;
    layout_indices(l, "tokens", &o->tokens, -1, o->table.n_out);
    layout_floats(l, "out", &o->out, ROWS_OUT, o->table.n_in);
    layout_matrix(l, &o->table, false);
}

static void describe(char *text, const op *operation) {
    describe_matrix(text, "table", &operation->embed.table);
}

static void reference(const op *operation, float *scratch, simulation *how) {
    (void)scratch, (void)how;
    const embed_op *embed = &operation->embed;
    const size_t width = embed->table.n_in;
    for (int32_t r = 0; r < operation->n_rows; r++)
        ref_decode_row(embed->out + r * width, &embed->table, 0, MAX(embed->tokens[r], 0));
    for (size_t i = 0; i < operation->n_rows * width; i++)
        embed->out[i] *= embed->scale;
}

const op_definition embed_definition = {
    .name = "embed",
    .list = list,
    .describe = describe,
    .reference = reference,
    .tolerance = 1e-6,
    .example.embed = {.table = {OP_PRESENT, TYPE_F32, 64, 37, 1, 64 * sizeof(float) * 37, true},
                      .tokens = OP_PRESENT,
                      .out = OP_PRESENT,
                      .scale = 1.5F},
};
