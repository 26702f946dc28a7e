#include "check/choices.h"

#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "ops/formulas.h"

/* This is a share of a typical score. Queries rounded to int8 move a score by 0.4 % of that. */
static const double INDEX_NEAR_TIE = 0.02;
/* This is a few F32 steps at 7, where GLM-5.2's biases are. */
static const double ROUTE_NEAR_TIE = 4e-6;

static double dot(const float *a, const float *b, size_t n) {
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

/* Scores one row's queries against the keys as the back end stored them. */
typedef struct {
    const index_op *index;
    int32_t row;
    float *queries, *key;
    double query_size; /* The norm of the weighted heads together, for keys of unit variance. */
} scorer;

typedef struct {
    int32_t position;
    double score, size;
} scored_key;

static const void *key_at(const scorer *s, int32_t position) {
    return cache_row(&s->index->cache, &s->index->places, s->row, position);
}

static void scorer_begin(scorer *s, int32_t row) {
    const size_t width = s->index->cache.width;
    double squares = 0;
    s->row = row;
    for (int32_t h = 0; h < s->index->n_heads; h++) {
        float *query = s->queries + h * width;
        const double weight = s->index->head_weights[(size_t)row * s->index->n_heads + h];
        index_query(query, s->index, row, h);
        squares += weight * weight * dot(query, query, width);
    }
    s->query_size = sqrt(squares);
}

static scored_key score_key(const scorer *s, int32_t position) {
    const size_t width = s->index->cache.width;
    quant_format_of(s->index->cache.type)->decode(s->key, key_at(s, position), width);
    scored_key key = {position, 0,
                      s->query_size * sqrt(dot(s->key, s->key, width) / (double)width)};
    for (int32_t h = 0; h < s->index->n_heads; h++)
        key.score += s->index->head_weights[(size_t)s->row * s->index->n_heads + h] *
                     fmax(0, dot(s->queries + h * width, s->key, width));
    return key;
}

static bool well_formed(outcome *v, const index_op *index, int32_t row) {
    const selection *selected = &index->selected;
    const int32_t *positions = selected->positions + (size_t)row * selected->top_k;
    const int32_t last = index->places.positions[row], span = index_key_span(index);
    const int32_t n_tail = (last + 1) % span;
    const int32_t count = MIN(index_most_keys(index), (last + 1) / span) * span + n_tail;
    if (selected->counts[row] != count)
        outcome_fail(v, "row %d at position %d selected %d keys, not %d", row, last,
                     selected->counts[row], count);
    for (int32_t i = 0; i < count && !v->fault[0]; i++)
        if (positions[i] > last || positions[i] <= (i ? positions[i - 1] : -1) ||
            positions[i] % span != i % span || (i % span && positions[i] != positions[i - 1] + 1) ||
            (positions[i] > last - n_tail) != (i >= count - n_tail))
            outcome_fail(v, "row %d at position %d: selected[%d] is %d, after %d", row, last, i,
                         positions[i], i ? positions[i - 1] : -1);
    return !v->fault[0];
}

/* The best key that was left out must not be clearly above the worst that took a place. */
static void compare_selection(outcome *v, scorer *s, const int32_t *expected, const int32_t *actual,
                              int32_t count) {
    scored_key left_out = {.score = -INFINITY}, taken = {.score = INFINITY};
    int32_t n_swapped = 0;
    for (int32_t e = 0, a = 0; e < count || a < count;) {
        if (a == count || (e < count && expected[e] < actual[a])) {
            const scored_key key = score_key(s, expected[e++]);
            left_out = key.score > left_out.score ? key : left_out;
            n_swapped++;
        } else if (e == count || actual[a] < expected[e]) {
            const scored_key key = score_key(s, actual[a++]);
            taken = key.score <= taken.score ? key : taken;
        } else {
            e++, a++;
        }
    }
    const double near = INDEX_NEAR_TIE * MAX(left_out.size, taken.size);
    const bool same_key = memcmp(key_at(s, left_out.position), key_at(s, taken.position),
                                 s->index->cache.row_bytes) == 0;
    if (left_out.score - taken.score >= near || (same_key && left_out.position < taken.position))
        outcome_fail(v,
                     "row %d at position %d: %d of %d keys differ; %d (score %.6g) was left out "
                     "and %d (%.6g) taken; a near tie is within %.3g, and a tie goes to the lower",
                     s->row, s->index->places.positions[s->row], n_swapped, count,
                     left_out.position, left_out.score, taken.position, taken.score, near);
    v->n_near_ties += n_swapped;
}

gloam_status compare_selections(outcome *v, const comparison *c, gloam_error *error) {
    const index_op *index = &c->actual->op.index;
    const size_t width = index->cache.width, top_k = index->selected.top_k;
    float *values = malloc((index->n_heads + 1) * width * sizeof *values);
    if (!values)
        return FAIL_MEMORY(error);
    scorer s = {.index = index, .key = values, .queries = values + width};
    for (int32_t r = 0; r < c->start->op.n_rows && well_formed(v, index, r); r++) {
        const int32_t *expected = c->expected->op.index.selected.positions + r * top_k;
        const int32_t *actual = index->selected.positions + r * top_k;
        const int32_t count = index->selected.counts[r];
        if (!row_is_sampled(&c->start->op, c->row_stride, r) ||
            memcmp(expected, actual, count * sizeof *actual) == 0)
            continue;
        scorer_begin(&s, r);
        if (!isnan(s.query_size))
            compare_selection(v, &s, expected, actual, count);
    }
    free(values);
    return GLOAM_OK;
}

/* Softmax, which no model joins with a bias, orders the experts as the sigmoid does. */
static double route_key(const route_op *route, const float *normed, int32_t expert) {
    const double product = dot(route->router + (size_t)expert * route->width, normed, route->width);
    return 1 / (1 + exp(-product)) + (route->bias ? route->bias[expert] : 0);
}

static void compare_route(outcome *v, const comparison *c, int32_t row, const float *normed) {
    const route_op *route = &c->expected->op.route;
    const size_t n_slots = route->routes.n_slots, first = row * n_slots;
    const routing *expected = &route->routes, *actual = &c->actual->op.route.routes;
    bool same = true;
    for (size_t i = first; i < first + n_slots; i++) {
        const int32_t wanted = expected->experts[i], got = actual->experts[i];
        if (wanted == got)
            continue;
        same = false;
        v->n_near_ties++;
        const double gap = wanted == NO_EXPERT || got == NO_EXPERT
                               ? INFINITY
                               : route_key(route, normed, wanted) - route_key(route, normed, got);
        if (gap == 0 || fabs(gap) > ROUTE_NEAR_TIE + c->route_slack)
            outcome_fail(v, "row %d, slot %zu has expert %d, not %d, whose score is %.3g higher",
                         row, i - first, got, wanted, gap);
    }
    for (size_t i = first; same && i < first + n_slots; i++) {
        const double wanted = expected->weights[i], got = actual->weights[i];
        const double error = got == wanted ? 0 : fabs(got / wanted - 1);
        v->worst_error = fmax(v->worst_error, error);
        if (!(error <= c->tolerance))
            outcome_fail(v, "row %d, slot %zu has weight %.7g, not %.7g", row, i - first, got,
                         wanted);
    }
}

gloam_status compare_routes(outcome *v, const comparison *c, gloam_error *error) {
    const route_op *route = &c->actual->op.route;
    const size_t width = route->width, n_slots = route->routes.n_slots;
    float *normed = malloc(width * sizeof *normed);
    if (!normed)
        return FAIL_MEMORY(error);
    for (int32_t r = 0; r < c->start->op.n_rows && !v->fault[0]; r++) {
        for (size_t slot = 0; slot < n_slots; slot++) {
            const int32_t expert = route->routes.experts[r * n_slots + slot];
            if (expert < NO_EXPERT || expert >= route->n_experts)
                outcome_fail(v, "row %d, slot %zu has expert %d", r, slot, expert);
        }
        rms_apply(normed, route->in + r * width, route->width, route->norm);
        /* After a NaN, any experts that exist will do. */
        if (!v->fault[0] && row_is_sampled(&c->start->op, c->row_stride, r) &&
            !isnan(dot(normed, normed, width)))
            compare_route(v, c, r, normed);
    }
    free(normed);
    return GLOAM_OK;
}
