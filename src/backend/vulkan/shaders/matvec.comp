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

void finish_round(int first_output) {
    const int first_row = GROUP.x * INPUTS, column = first_output + int(LANE);
    const uint place = first_row * a.out_stride + GROUP.z * a.out_plane_stride + column;
    FOR_UNROLLED (r, INPUTS) {
        const bool writes = LANE < OUTPUTS && column < a.weights.n_out && first_row + r < a.n_rows;
        float result = writes && a.accumulates != 0 ? results.at[place + r * a.out_stride] : 0.0;
        add_to(result, norm_factors[r], own_total(totals[r]));
        if (writes)
            results.at[place + r * a.out_stride] = result;
    }
}

void main() {
    const int first_row = GROUP.x * INPUTS;
    const Plane plane = Plane(plane_address(weights, a.weights, GROUP.z), a.weights);
    const uint64_t first_input =
        inputs + 4UL * uint(first_row * a.in_stride + GROUP.z * a.in_plane_stride);
    multiply_rows(TYPE, plane, plane,
                  InputRows(first_input, a.in_stride, a.n_rows - first_row, norm), a.eps);
}
