#include "ops/cost.h"

#include "base/sizes.h"

double cost_seconds(op_cost cost, const peak_rates *peak) {
    return MAX(cost.bytes / peak->bytes_per_s, cost.flops / peak->flops_per_s);
}

op_cost cost_sum(op_cost a, op_cost b) {
    return (op_cost){a.bytes + b.bytes, a.flops + b.flops};
}

op_cost cost_of_product(const matrix *weights, double n_planes, double n_products) {
    const double row_bytes = (double)quant_row_bytes(weights->type, weights->n_in);
    return (op_cost){n_planes * weights->n_out * row_bytes,
                     2 * n_products * weights->n_out * weights->n_in};
}

op_cost cost_of_storing(const op *operation, const cache_rows *cache) {
    return (op_cost){operation->n_rows * (double)cache->row_bytes, 0};
}

double expected_distinct(double n, double k, int32_t n_rows) {
    return k >= n ? n : n * (1 - pow(1 - k / n, n_rows));
}

cache_use cache_use_of(const op *operation, const row_places *places, double length, double limit) {
    const double n_rows = operation->n_rows;
    if (operation->pass == PASS_DECODE)
        return (cache_use){n_rows * MIN(length, limit), n_rows * MIN(length, limit)};
    const double end = places->max_length, start = end - n_rows;
    limit = MIN(limit, end);
    const double n_below = MAX(limit - start, 0); /* These rows see every position. */
    return (cache_use){expected_distinct(end, limit, operation->n_rows),
                       n_below * (start + (n_below + 1) / 2) + (n_rows - n_below) * limit};
}
