/* The product of packed weights and many rows, for prefill and for large batches of decode.
 *
 * It does the arithmetic of the product for few rows (strip.cuh) in the same order. A row's bits
 * are therefore the same in both, however the work is cut, and the faster one can be chosen. */
#pragma once

#include "backend/cuda/products/product_parts.cuh"

/* Weights are read before the previous kernel has ended, so that one must not write them. */
void launch_product(Device &, Product, Cores);

/* A plane for each head, whose input is row (row * n_heads + head). */
inline void launch_for_heads(Device &device, Cores cores, const HalfRows &in, int n_rows,
                             const matrix &weights, const Output &out) {
    ProductPart part(weights, in, out, n_rows);
    launch_product(device, Product().with(part.for_heads(weights.n_planes, true)), cores);
}
