/* What the kernels that multiply a split layer's experts have in common: their arguments, the
 * CPU's order of rounding, and the writing of their results. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/split/exact_inputs.cuh"
#include "backend/cuda/split/weight_runs.cuh"

/* A panel is 32 consecutive rows of a matrix, whose outputs make one run. Kernels multiply two
 * panels at a time: the same rows of gate and up, or consecutive rows of one matrix. */
constexpr int PANEL_ROWS = 32;

/* The grid is (blocks of rows, items). */
struct ExactProduct {
    RowMatrix matrices[2]; /* Gate and up, or one matrix twice. */
    ExactInputs in;
    const PairItem *items;
    const int32_t *order;
    int n_slots;    /* It is 0 for the down matrix, which reads by place and writes by pair. */
    float *outputs; /* It is NULL for gate and up together, which write to `hidden`. */
    ExactInputs hidden;
    float limit; /* See ffn. */

    DEVICE size_t input_row(int place) const {
        return n_slots ? order[place] / n_slots : place;
    }
    DEVICE float *output_row(int place) const {
        return outputs + (size_t)(n_slots ? place : order[place]) * matrices->n_out;
    }

    int n_panel_pairs() const {
        return CEIL_DIV(matrices->n_out, outputs ? 2 * PANEL_ROWS : PANEL_ROWS);
    }
    /* The first row of one side, 0 or 1, of a pair of panels. */
    DEVICE int first_row(int panel_pair, int side) const {
        return (outputs ? 2 * panel_pair + side : panel_pair) * PANEL_ROWS;
    }

    /* Writes four rows' sums from both sides of a pair of panels. All lanes of a warp call it, and
     * eight that are STRIDE apart share a place. */
    template <int STRIDE>
    DEVICE void write(int place, bool is_real, int panel_pair, float4 first, float4 second) const;
};

DEVICE float exponential(float x) {
    const float capped = x > 89 ? 89 : x;
    const float shifted = fmaf(capped, 1.44269504F, ROUNDER), n = shifted - ROUNDER;
    const float rest = fmaf(n, 2.12194440e-4F, fmaf(n, -0.693359375F, capped));
    float series = 1.0F / 720;
    for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
        series = fmaf(series, rest, term);
    return x < -60 ? 0 : __fmul_rn(series, __uint_as_float((__float_as_uint(shifted) + 127) << 23));
}

DEVICE float4 exact_swiglu(float4 gates, float4 ups, float limit) {
    const float most = limit > 0 ? limit : INFINITY;
    const auto one = [&](float gate, float up) {
        gate = gate > most ? most : gate;
        return gate / (1 + exponential(-gate)) * (up > most ? most : up < -most ? -most : up);
    };
    return {one(gates.x, ups.x), one(gates.y, ups.y), one(gates.z, ups.z), one(gates.w, ups.w)};
}

template <int STRIDE>
DEVICE void ExactProduct::write(int place, bool is_real, int panel_pair, float4 first,
                                float4 second) const {
    const int n_out = matrices->n_out;
    const int row = is_real ? first_row(panel_pair, 0) + lane_index() / STRIDE % 8 * 4 : n_out;
    if (!outputs)
        return hidden.store<STRIDE>(place, row, exact_swiglu(first, second, limit));
    if (row < n_out)
        *(float4 *)(output_row(place) + row) = first;
    if (row + PANEL_ROWS < n_out)
        *(float4 *)(output_row(place) + row + PANEL_ROWS) = second;
}

/* What a run adds to a sum, before the input's scale. `scaled_dot` is the first part's dot product
 * times its scale, each of `parts` is a scale and a minimum, and `x` is as in ExactInputs. */
DEVICE float run_term(bool has_halves, bool has_minimums, float scaled_dot, float second_dot,
                      const float2 (&parts)[2], float4 x) {
    float term = scaled_dot;
    if (has_minimums)
        term = fmaf(has_halves ? x.z : x.y, parts[0].y, term);
    if (has_halves)
        term = fmaf(second_dot, parts[1].x, term);
    if (has_halves && has_minimums)
        term = fmaf(x.w, parts[1].y, term);
    return term;
}
