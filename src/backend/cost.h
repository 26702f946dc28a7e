/* The roofline model: what an operation cannot avoid. Each needed byte of weights and cache is read
 * once, routing is uniform, attention takes the cheaper of its two forms, and activations are free.
 */
#ifndef GLOAM_BACKEND_COST_H
#define GLOAM_BACKEND_COST_H

#include "backend/backend.h"

typedef struct {
    double bytes, flops;
} op_cost;

/* It follows no pointer. In decode, every row is of its own sequence and sees `length` positions;
 * in prefill, `length` is ignored, since max_length is exact. */
op_cost cost_of_op(const op *, double length);
op_cost cost_of_ops(const op *, size_t n_ops, double length);

/* The least time that it takes at these rates. */
double cost_seconds(op_cost, const peak_rates *);

#endif
