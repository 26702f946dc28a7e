#include "ops/table.h"

#include <stdio.h>
#include <stdlib.h>

const op_definition *op_definition_of(op_kind kind) {
#define LIST_DEFINITION(KIND, name) &name##_definition,
    static const op_definition *const definitions[] = {FOR_EACH_OP(LIST_DEFINITION)};
    return definitions[kind];
}

const char *op_kind_name(op_kind kind) {
    return op_definition_of(kind)->name;
}

const char *pass_kind_name(pass_kind pass) {
    return pass == PASS_DECODE ? "decode" : "prefill";
}

op_layout op_layout_of(const op *o, op_extent extent) {
    op_layout layout = {.op = o, .extent = extent};
    op_definition_of(o->kind)->list(&layout, o);
    return layout;
}

row_places *op_places(const op *o) {
    return op_layout_of(o, (op_extent){0}).places;
}

const cache_rows *op_cache(const op *o) {
    return op_layout_of(o, (op_extent){0}).cache;
}

/* Each plane that is read costs its bytes once, and each product with a row its multiplications. */
static op_cost cost_of_matrices(const op *o) {
    const op_layout layout = op_layout_of(o, (op_extent){0});
    op_cost cost = {0};
    for (size_t i = 0; i < layout.n_matrices; i++) {
        const matrix *m = layout.matrices[i].weights;
        const double n_rows = o->n_rows;
        const double n_used = layout.matrices[i].is_routed ? layout.routes->n_slots : m->n_planes;
        cost = cost_sum(cost,
                        m->is_table
                            ? (op_cost){n_rows * (double)quant_row_bytes(m->type, m->n_in), 0}
                            : cost_of_product(m, expected_distinct(m->n_planes, n_used, o->n_rows),
                                              n_used * n_rows));
    }
    return cost;
}

op_cost cost_of_op(const op *o, double length) {
    const op_definition *definition = op_definition_of(o->kind);
    return definition->cost ? definition->cost(o, length) : cost_of_matrices(o);
}

op_cost cost_of_ops(const op *ops, size_t n_ops, double length) {
    op_cost cost = {0};
    for (size_t i = 0; i < n_ops; i++)
        cost = cost_sum(cost, cost_of_op(&ops[i], length));
    return cost;
}

void op_describe(char text[OP_TEXT_BYTES], const op *o) {
    snprintf(text, OP_TEXT_BYTES, "%s %s rows=%d", op_kind_name(o->kind), pass_kind_name(o->pass),
             o->n_rows);
    op_definition_of(o->kind)->describe(text, o);
}

size_t op_reference_bytes(const op *o) {
    const op_definition *definition = op_definition_of(o->kind);
    return definition->scratch_floats ? definition->scratch_floats(o) * sizeof(float) : 0;
}

gloam_status op_run_reference(const op *o, simulation *how, gloam_error *error) {
    float *scratch = malloc(op_reference_bytes(o) + 1);
    if (!scratch)
        return FAIL_MEMORY(error);
    op_definition_of(o->kind)->reference(o, scratch, how);
    free(scratch);
    return GLOAM_OK;
}
