/* The operations that only GLM-5.3-Flash has. Each gives a row the same bits in any batch, and
 * under any cuts of its prompt at multiples of 16. */
#pragma once

#include "backend/cuda/operations.cuh"

extern "C" {
#include "ops/states.h"
}

void run_linear(backend *, const op *);
const char *linear_unsupported(const backend *, const op *);

void run_linear_chunked(backend *, const op *);
const char *linear_chunked_unsupported(const backend *, const op *);
size_t linear_chunked_bytes(const backend *, const op *);

void run_streams(backend *, const op *);
const char *streams_unsupported(const backend *, const op *);
size_t streams_bytes(const backend *, const op *);

void run_pooled_index(Device &, const op &, Cores);
const char *pooled_index_unsupported(const backend *, const op *);
size_t pooled_index_bytes(const backend *, const op *);

DEVICE float logistic(float z) {
    return __fdividef(1.0F, 1.0F + __expf(-z));
}

DEVICE float4 add_scaled(float4 sum, float4 v, float by) {
    return {fmaf(v.x, by, sum.x), fmaf(v.y, by, sum.y), fmaf(v.z, by, sum.z), fmaf(v.w, by, sum.w)};
}

DEVICE bool row_starts_segment(const row_places &places, int row) {
    return row == 0 || places.tables[row] != places.tables[row - 1] ||
           places.positions[row] != places.positions[row - 1] + 1;
}

DEVICE float *state_of(const state_rows &state, const row_places &places, int row) {
    return state.data + (size_t)(places.tables[row] / state.table_length) * state.width;
}
