/* Products of one input with several matrices. */
#include "base/sizes.h"
#include "ops/definition.h"

static void list(op_layout *l, const op *operation) {
    const project_op *o = &operation->project;
    static const char *const names[MAX_PROJECTIONS] = {"outs[0]", "outs[1]", "outs[2]", "outs[3]"};
    layout_floats(l, "in", &o->in, MAIN_ROWS_IN, o->matrices[0].n_in);
    layout_floats(l, "norm", &o->norm.weight, BUFFER_READ, o->matrices[0].n_in);
    for (int32_t i = 0; i < MIN(o->n_matrices, MAX_PROJECTIONS); i++) {
        layout_floats(l, names[i], &o->outs[i], ROWS_OUT | (o->accumulate ? BUFFER_READ : 0),
                      o->matrices[i].n_out);
        layout_matrix(l, &o->matrices[i], false);
    }
}

static void describe(char *text, const op *operation) {
    const project_op *o = &operation->project;
    for (int32_t i = 0; i < o->n_matrices; i++)
        describe_matrix(text, "matrix", &o->matrices[i]);
    describe_flag(text, o->norm.weight, "norm");
    describe_flag(text, o->accumulate, "accumulate");
}

static size_t scratch_floats(const op *operation) {
    return ((size_t)operation->n_rows + 1) * operation->project.matrices[0].n_in;
}

static void reference(const op *operation, float *scratch, simulation *how) {
    const project_op *project = &operation->project;
    const size_t n_rows = operation->n_rows;
    const int32_t n_in = project->matrices[0].n_in;
    float *decoded = ref_take(&scratch, n_in);
    float *normed = scratch;
    for (int32_t m = 0; m < project->n_matrices; m++) {
        const matrix *weights = &project->matrices[m];
        for (size_t r = 0; r < n_rows; r++) {
            rms_apply(normed + r * n_in, project->in + r * n_in, n_in, project->norm);
            simulate_rounding(how, normed + r * n_in, n_in, weights);
        }
        for (int32_t o = 0; o < weights->n_out; o++) {
            ref_decode_row(decoded, weights, 0, o);
            for (size_t r = 0; r < n_rows; r++) {
                float *out = &project->outs[m][r * weights->n_out + o];
                const float product = ref_dot(decoded, normed + r * n_in, n_in);
                *out = project->accumulate ? *out + product : product;
            }
        }
    }
}

const op_definition project_definition = {
    .name = "project",
    .list = list,
    .describe = describe,
    .reference = reference,
    .scratch_floats = scratch_floats,
    .tolerance = TOLERANCE_OF_F16,
    .example.project = {.in = OP_PRESENT,
                        .norm = EXAMPLE_NORM,
                        .n_matrices = 1,
                        .matrices = {EXAMPLE_MATRIX(64, 40, 1)},
                        .outs = {OP_PRESENT}},
};
