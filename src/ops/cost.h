/* The roofline model counts only what an operation cannot avoid. Each needed byte of weights and
 * cache is read once, routing is uniform, attention takes the cheaper of its two forms, and
 * activations are free. */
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

/* Returns the least time that the cost takes at these rates. */
double cost_seconds(op_cost, const peak_rates *);

op_cost cost_sum(op_cost, op_cost);

/* Returns the cost of reading `n_planes` of a matrix for `n_products` products with a vector. */
op_cost cost_of_product(const matrix *, double n_planes, double n_products);

/* Returns the cost of storing the operation's rows in its cache. */
op_cost cost_of_storing(const op *, const cache_rows *);

/* Returns how many of `n` things are picked, on average, if each of n_rows rows picks `k`. */
double expected_distinct(double n, double k, int32_t n_rows);

typedef struct {
    double n_rows_read; /* Rows of the cache. */
    double n_pairs;     /* Pairs of a query and a key. */
} cache_use;

/* Counts the use of the cache if each row attends to at most `limit` positions up to its own. */
cache_use cache_use_of(const op *, const row_places *, double length, double limit);

#endif
