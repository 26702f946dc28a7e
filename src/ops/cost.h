/* The roofline model: what an operation cannot avoid. Each needed byte of weights and cache is read
 * once, routing is uniform, attention takes the cheaper of its two forms, and activations are free.
 */
#ifndef GLOAM_OPS_COST_H
#define GLOAM_OPS_COST_H

#include "ops/ops.h"

typedef struct {
    double bytes, flops;
} op_cost;

/* The limits that a roofline is drawn from, as measured. */
typedef struct {
    double bytes_per_s, flops_per_s;
} peak_rates;

/* The least time that it takes at these rates. */
double cost_seconds(op_cost, const peak_rates *);

op_cost cost_sum(op_cost, op_cost);

/* Reading `n_planes` of a matrix for `n_products` products with a vector. */
op_cost cost_of_product(const matrix *, double n_planes, double n_products);

/* Storing the operation's rows in its cache. */
op_cost cost_of_storing(const op *, const cache_rows *);

/* How many of `n` things are hit, on average, when each of n_rows rows picks `k` of them. */
double expected_distinct(double n, double k, int32_t n_rows);

typedef struct {
    double n_rows_read; /* Rows of the cache. */
    double n_pairs;     /* Pairs of a query and a key. */
} cache_use;

/* When each row looks at no more than `limit` of the positions up to its own. */
cache_use cache_use_of(const op *, const row_places *, double length, double limit);

#endif
