#include "backend/cost.h"

#include "base/sizes.h"

static op_cost sum(op_cost a, op_cost b) {
    return (op_cost){a.bytes + b.bytes, a.flops + b.flops};
}

/* Reading `n_planes` of a matrix for `n_products` products with a vector. */
static op_cost product_cost(const matrix *weights, double n_planes, double n_products) {
    if (!weights->data)
        return (op_cost){0};
    const double row_bytes = (double)quant_row_bytes(weights->type, weights->n_in);
    return (op_cost){n_planes * weights->n_out * row_bytes,
                     2 * n_products * weights->n_out * weights->n_in};
}

static op_cost ffn_cost(const ffn *block, double n_planes, double n_products) {
    return sum(sum(product_cost(&block->gate, n_planes, n_products),
                   product_cost(&block->up, n_planes, n_products)),
               product_cost(&block->down, n_planes, n_products));
}

/* How many of `n` things are hit, on average, when each of n_rows rows picks `k` of them. */
static double expected_distinct(double n, double k, int32_t n_rows) {
    return k >= n ? n : n * (1 - pow(1 - k / n, n_rows));
}

typedef struct {
    double n_rows_read, n_pairs; /* of the cache; of a query and a key */
} cache_use;

/* When each row looks at no more than `limit` of the positions up to its own. */
static cache_use cache_use_of(const op *operation, const row_places *places, double length,
                              double limit) {
    const double n_rows = operation->n_rows;
    if (operation->pass == PASS_DECODE)
        return (cache_use){n_rows * MIN(length, limit), n_rows * MIN(length, limit)};
    const double end = places->max_length, start = end - n_rows;
    limit = MIN(limit, end);
    const double n_below = MAX(limit - start, 0); /* rows that see everything */
    return (cache_use){expected_distinct(end, limit, operation->n_rows),
                       n_below * (start + (n_below + 1) / 2) + (n_rows - n_below) * limit};
}

static op_cost index_cost(const op *operation, double length) {
    const index_op *index = &operation->index;
    const double row_bytes = (double)index->cache.row_bytes;
    if (!index->queries)
        return (op_cost){operation->n_rows * row_bytes, 0};
    const cache_use use = cache_use_of(operation, &index->places, length, INFINITY);
    return (op_cost){use.n_rows_read * row_bytes,
                     2 * use.n_pairs * index->n_heads * index->cache.width};
}

static op_cost attend_cost(const op *operation, double length) {
    const attend_op *attend = &operation->attend;
    const double row_bytes = (double)attend->cache.row_bytes;
    if (!attend->queries)
        return (op_cost){operation->n_rows * row_bytes, 0};
    const double limit = attend->selected.positions ? (double)attend->selected.top_k : INFINITY;
    const cache_use use = cache_use_of(operation, &attend->places, length, limit);
    const double n_heads = attend->key_up.n_planes;
    const op_cost up = sum(product_cost(&attend->key_up, n_heads, n_heads),
                           product_cost(&attend->value_up, n_heads, n_heads));
    const double latent_width = attend->cache.width + attend->key_up.n_out;
    const double head_width = attend->key_up.n_in + attend->rope.n_dims + attend->value_up.n_out;
    const double absorbed = operation->n_rows * up.flops + 2 * use.n_pairs * n_heads * latent_width;
    const double expanded = use.n_rows_read * up.flops + 2 * use.n_pairs * n_heads * head_width;
    return (op_cost){up.bytes + use.n_rows_read * row_bytes, MIN(absorbed, expanded)};
}

static op_cost grouped_cost(const op *operation, double length) {
    const grouped_op *grouped = &operation->grouped;
    const double row_bytes = (double)grouped->cache.row_bytes;
    if (!grouped->queries.in)
        return (op_cost){operation->n_rows * row_bytes, 0};
    const cache_use use = cache_use_of(operation, &grouped->places, length, INFINITY);
    return (op_cost){use.n_rows_read * row_bytes,
                     4 * use.n_pairs * grouped->n_heads * grouped->head_dims};
}

static op_cost experts_cost(const experts_op *experts, int32_t n_rows) {
    const op_cost shared = ffn_cost(&experts->shared, 1, n_rows);
    const double n_slots = experts->routes.n_slots;
    if (n_slots == 0)
        return shared;
    const double n_active = expected_distinct(experts->routed.gate.n_planes, n_slots, n_rows);
    return sum(shared, ffn_cost(&experts->routed, n_active, n_slots * n_rows));
}

static op_cost project_cost(const project_op *project, int32_t n_rows) {
    op_cost cost = {0};
    for (int32_t i = 0; i < project->n_matrices; i++)
        cost = sum(cost, product_cost(&project->matrices[i], 1, n_rows));
    return cost;
}

static op_cost route_cost(const route_op *route, int32_t n_rows) {
    const double n_weights = (double)route->n_experts * route->width;
    return (op_cost){n_weights * sizeof(float), 2 * n_weights * n_rows};
}

op_cost cost_of_op(const op *operation, double length) {
    const int32_t n_rows = operation->n_rows;
    const matrix *table = &operation->embed.table;
    switch (operation->kind) {
    case OP_EMBED: return (op_cost){(double)quant_row_bytes(table->type, table->n_in) * n_rows, 0};
    case OP_PROJECT: return project_cost(&operation->project, n_rows);
    case OP_INDEX: return index_cost(operation, length);
    case OP_ATTEND: return attend_cost(operation, length);
    case OP_GROUPED: return grouped_cost(operation, length);
    case OP_ROUTE: return route_cost(&operation->route, n_rows);
    case OP_EXPERTS: return experts_cost(&operation->experts, n_rows);
    default: return (op_cost){0};
    }
}

op_cost cost_of_ops(const op *ops, size_t n_ops, double length) {
    op_cost cost = {0};
    for (size_t i = 0; i < n_ops; i++)
        cost = sum(cost, cost_of_op(&ops[i], length));
    return cost;
}

double cost_seconds(op_cost cost, const peak_rates *peak) {
    return MAX(cost.bytes / peak->bytes_per_s, cost.flops / peak->flops_per_s);
}
