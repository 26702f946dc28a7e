/* The feed-forward networks: routed experts, and a shared or dense one. */
#include <string.h>

#include "base/sizes.h"
#include "ops/definition.h"

static void list_ffn(op_layout *l, const ffn *network, bool is_routed) {
    if (!network->gate.data)
        return;
    layout_matrix(l, &network->gate, is_routed);
    layout_matrix(l, &network->up, is_routed);
    layout_matrix(l, &network->down, is_routed);
}

static void list(op_layout *l, const op *operation) {
    const experts_op *o = &operation->experts;
    layout_floats(l, "x", &o->x, MAIN_ROWS_IN | BUFFER_WRITTEN, o->width);
    layout_floats(l, "norm", &o->norm.weight, BUFFER_READ, o->width);
    if (o->routes.n_slots) {
        layout_routes(l, &o->routes, ROWS_IN);
        list_ffn(l, &o->routed, true);
    }
    list_ffn(l, &o->shared, false);
}

static void describe_ffn(char *text, const char *role, const ffn *f) {
    if (f->gate.data)
        describe_format(text, " %s=%s/%s/%s:%d", role, quant_format_of(f->gate.type)->name,
                        quant_format_of(f->up.type)->name, quant_format_of(f->down.type)->name,
                        f->gate.n_out);
}

static void describe(char *text, const op *operation) {
    const experts_op *o = &operation->experts;
    describe_format(text, " width=%d", o->width);
    if (o->routes.n_slots)
        describe_format(text, " slots=%d/%d", o->routes.n_slots, o->routed.gate.n_planes);
    describe_ffn(text, "routed", &o->routed);
    describe_ffn(text, o->routes.n_slots ? "shared" : "dense", &o->shared);
    describe_flag(text, o->norm.weight, "norm");
    describe_flag(text, o->routed.limit > 0 || o->shared.limit > 0, "clamped");
}

static size_t scratch_floats(const op *operation) {
    const experts_op *experts = &operation->experts;
    const size_t width = experts->width, n_slots = experts->routes.n_slots;
    const size_t inner = MAX(experts->routed.gate.n_out, experts->shared.gate.n_out);
    const size_t n_most = operation->n_rows * MAX(n_slots, 1);
    return 2 * n_most * (width + inner) + width * operation->n_rows + width + inner;
}

static void multiply(float *out, const matrix *weights, int32_t plane, float *in, int32_t n_rows,
                     float *scratch, simulation *how) {
    for (size_t r = 0; r < (size_t)n_rows; r++)
        simulate_rounding(how, in + r * weights->n_in, weights->n_in, weights);
    ref_multiply(out, weights->n_out, weights, plane, in, weights->n_in, n_rows, scratch);
}

/* Replaces each row by down (silu(gate row) * (up row)). */
static void apply_ffn(float *rows, int32_t n_rows, const ffn *network, int32_t plane,
                      float *scratch, simulation *how) {
    const size_t n_hidden = (size_t)n_rows * network->gate.n_out;
    float *gates = ref_take(&scratch, n_hidden);
    float *ups = ref_take(&scratch, n_hidden);
    multiply(gates, &network->gate, plane, rows, n_rows, scratch, how);
    multiply(ups, &network->up, plane, rows, n_rows, scratch, how);
    for (size_t i = 0; i < n_hidden; i++)
        gates[i] = clamped_swiglu(gates[i], ups[i], network->limit);
    multiply(rows, &network->down, plane, gates, n_rows, scratch, how);
}

/* Runs an expert once over all the rows that chose it. `outputs` has a row for every slot. */
static void apply_expert(float *outputs, const op *operation, int32_t expert, const float *normed,
                         float *scratch, simulation *how) {
    const routing *routes = &operation->experts.routes;
    const size_t width = operation->experts.width;
    const size_t n_all = (size_t)operation->n_rows * routes->n_slots;
    float *group = ref_take(&scratch, n_all * width);
    int32_t n_group = 0;
    for (size_t i = 0; i < n_all; i++)
        if (routes->experts[i] == expert)
            memcpy(group + n_group++ * width, normed + i / routes->n_slots * width,
                   width * sizeof *group);
    if (n_group == 0)
        return;
    apply_ffn(group, n_group, &operation->experts.routed, expert, scratch, how);
    for (size_t i = 0, member = 0; i < n_all; i++)
        if (routes->experts[i] == expert)
            memcpy(outputs + i * width, group + member++ * width, width * sizeof *group);
}

static void reference(const op *operation, float *scratch, simulation *how) {
    const experts_op *experts = &operation->experts;
    const routing *routes = &experts->routes;
    const size_t n_rows = operation->n_rows, width = experts->width, n_slots = routes->n_slots;
    float *rows = ref_take(&scratch, n_rows * width);
    float *outputs = ref_take(&scratch, n_rows * n_slots * width);
    for (size_t r = 0; r < n_rows; r++)
        rms_apply(rows + r * width, experts->x + r * width, experts->width, experts->norm);

    for (int32_t e = 0; n_slots > 0 && e < experts->routed.gate.n_planes; e++)
        apply_expert(outputs, operation, e, rows, scratch, how);
    if (experts->shared.gate.data)
        apply_ffn(rows, operation->n_rows, &experts->shared, 0, scratch, how);
    else
        memset(rows, 0, n_rows * width * sizeof *rows);

    for (size_t r = 0; r < n_rows; r++)
        for (size_t i = 0; i < width; i++) {
            float routed = 0;
            for (size_t slot = r * n_slots; slot < (r + 1) * n_slots; slot++)
                if (routes->experts[slot] != NO_EXPERT)
                    routed += routes->weights[slot] * outputs[slot * width + i];
            experts->x[r * width + i] += routed + rows[r * width + i];
        }
}

const op_definition experts_definition = {
    .name = "experts",
    .list = list,
    .describe = describe,
    .reference = reference,
    .scratch_floats = scratch_floats,
    .tolerance = TOLERANCE_OF_F16,
    .example.experts = {.x = OP_PRESENT,
                        .norm = EXAMPLE_NORM,
                        .width = 64,
                        .routes = {OP_PRESENT, OP_PRESENT, 2},
                        .routed = {EXAMPLE_MATRIX(64, 32, 3), EXAMPLE_MATRIX(64, 32, 3),
                                   .down = EXAMPLE_MATRIX(32, 64, 3)}},
};
