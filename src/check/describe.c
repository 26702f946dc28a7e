/* A line of text that states an operation's whole shape. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "backend/selector.h"
#include "base/sizes.h"
#include "check/cases.h"

__attribute__((format(printf, 2, 3))) static void append(char *name, const char *format, ...) {
    const size_t used = strlen(name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name + used, CASE_NAME_BYTES - used, format, arguments);
    va_end(arguments);
}

static void flag(char *name, bool set, const char *word) {
    if (set)
        append(name, " %s", word);
}

static const char *type_name(tensor_type type) {
    return quant_format_of(type)->name;
}

static void describe_matrix(char *name, const char *role, const matrix *m) {
    append(name, " %s=%s:%d>%d", role, type_name(m->type), m->n_in, m->n_out);
}

static void describe_ffn(char *name, const char *role, const ffn *f) {
    if (f->gate.data)
        append(name, " %s=%s/%s/%s:%d", role, type_name(f->gate.type), type_name(f->up.type),
               type_name(f->down.type), f->gate.n_out);
}

static void describe_cache(char *name, const cache_rows *cache, const rope *turn) {
    append(name, " cache=%s:%d rope=%d", type_name(cache->type), cache->width, turn->n_dims);
    flag(name, cache->rotated, "rotated");
}

static void describe_normalize(char *name, const normalize_op *o) {
    append(name, " width=%d stride=%d", o->width, o->out_stride);
    flag(name, o->sources, "gather");
    flag(name, o->norm.weight, "norm");
}

static void describe_project(char *name, const project_op *o) {
    for (int32_t i = 0; i < o->n_matrices; i++)
        describe_matrix(name, "matrix", &o->matrices[i]);
    flag(name, o->norm.weight, "norm");
    flag(name, o->accumulate, "accumulate");
}

static void describe_index(char *name, const index_op *o) {
    describe_cache(name, &o->cache, &o->rope);
    if (o->queries)
        append(name, " heads=%d top_k=%d", o->n_heads, o->selected.top_k);
    flag(name, !o->queries, "store-only");
}

static void describe_attend(char *name, const attend_op *o) {
    describe_cache(name, &o->cache, &o->rope);
    flag(name, !o->queries, "store-only");
    if (!o->queries)
        return;
    append(name, " heads=%d", o->key_up.n_planes);
    describe_matrix(name, "key_up", &o->key_up);
    describe_matrix(name, "value_up", &o->value_up);
    if (o->selected.positions)
        append(name, " top_k=%d", o->selected.top_k);
    flag(name, !o->selected.positions, "dense");
    flag(name, !o->latents, "attend-only");
}

static void describe_grouped(char *name, const grouped_op *o) {
    describe_cache(name, &o->cache, &o->rope);
    append(name, " heads=%d/%d:%d", o->n_heads, o->n_groups, o->head_dims);
    flag(name, o->rope_halves, "halves");
    flag(name, o->keys.bias, "bias");
    flag(name, o->keys.norm.weight, "norm");
    flag(name, !o->queries.in, "store-only");
}

static void describe_route(char *name, const route_op *o) {
    append(name, " width=%d slots=%d/%d", o->width, o->routes.n_slots, o->n_experts);
    flag(name, o->norm.weight, "norm");
    flag(name, o->bias, "bias");
    flag(name, o->softmax, "softmax");
    flag(name, !o->normalize, "raw-weights");
    flag(name, o->min_share > 0, "min-share");
}

static void describe_experts(char *name, const experts_op *o) {
    append(name, " width=%d", o->width);
    if (o->routes.n_slots)
        append(name, " slots=%d/%d", o->routes.n_slots, o->routed.gate.n_planes);
    describe_ffn(name, "routed", &o->routed);
    describe_ffn(name, o->routes.n_slots ? "shared" : "dense", &o->shared);
    flag(name, o->norm.weight, "norm");
}

void op_describe(char name[CASE_NAME_BYTES], const op *o) {
    snprintf(name, CASE_NAME_BYTES, "%s %s rows=%d", op_kind_name(o->kind), pass_kind_name(o->pass),
             o->n_rows);
    switch (o->kind) {
    case OP_EMBED: describe_matrix(name, "table", &o->embed.table); break;
    case OP_NORMALIZE: describe_normalize(name, &o->normalize); break;
    case OP_PROJECT: describe_project(name, &o->project); break;
    case OP_INDEX: describe_index(name, &o->index); break;
    case OP_ATTEND: describe_attend(name, &o->attend); break;
    case OP_GROUPED: describe_grouped(name, &o->grouped); break;
    case OP_ROUTE: describe_route(name, &o->route); break;
    case OP_EXPERTS: describe_experts(name, &o->experts); break;
    case OP_SAMPLE:
        append(name, " logits=%d stride=%d", o->sample.n_candidates, o->sample.stride);
        flag(name, o->sample.probabilities, "probabilities");
        break;
    case OP_KIND_COUNT: break;
    }
}

void case_describe(char name[CASE_NAME_BYTES], const check_case *c) {
    /* In the order of case_trait's bits. */
    static const char *const traits[] = {
        "large",  "nan-input", "huge-inputs",  "huge-products", "sum-131072",     "ties",
        "skewed", "slots-off", "few-selected", "close-biases",  "falling-logits", "greedy"};
    op_describe(name, &c->shape);
    if (op_cache(&c->shape))
        append(name, " depth=%d sequences=%d", c->depth, c->n_sequences);
    for (size_t i = 0; i < COUNT_OF(traits); i++)
        flag(name, c->traits >> i & 1, traits[i]);
}
