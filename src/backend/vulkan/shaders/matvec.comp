#version 460
/* results = weights norm(inputs), for INPUTS rows at a time. Grid: rows, outputs, planes. Rows come
 * first, so that workgroups that read the same weights run together. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t weights, inputs;
    ConstVec4s norm;
    Floats results;
    product_arguments a;
};

#include "matvec.glsl"

void main() {
    const int first_row = GROUP.x * INPUTS, column = FIRST_OUTPUT + int(LANE);
    const bool writes = LANE < OUTPUTS && column < a.weights.n_out;
    const uint place = first_row * a.out_stride + GROUP.z * a.out_plane_stride + column;
    float before[INPUTS];
    FOR_UNROLLED (r, INPUTS) {
        const bool adds = a.accumulates != 0 && writes && first_row + r < a.n_rows;
        before[r] = adds ? results.at[place + r * a.out_stride] : 0.0;
    }
    const Plane plane = Plane(plane_address(weights, a.weights, GROUP.z), a.weights);
    const uint64_t first_input = inputs + 4UL * uint(first_row * a.in_stride + GROUP.z * a.in_plane_stride);
    clear_totals();
    add_products(TYPE, plane, plane, InputRows(first_input, a.in_stride, a.n_rows - first_row, norm), 1.0);
    FOR_UNROLLED (r, INPUTS) {
        add_to(before[r], norm_factor(r, a.weights.n_in, a.eps), own_total(totals[r]));
        if (writes && first_row + r < a.n_rows)
            results.at[place + r * a.out_stride] = before[r];
    }
}
