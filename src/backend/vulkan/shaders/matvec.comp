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

#include "matvec_rows.glsl"

InputRow input_row(int index) {
    const int row = min(GROUP.x * INPUTS + index, a.n_rows - 1);
    return InputRow(inputs + 4UL * uint(row * a.in_stride + GROUP.z * a.in_plane_stride), a.weights.n_in);
}

void write_output(int input_index, int output_index, vec2 products) {
    const int row = GROUP.x * INPUTS + input_index;
    const uint place = row * a.out_stride + GROUP.z * a.out_plane_stride + output_index;
    if (row < a.n_rows) {
        precise const float result = products.x + (a.accumulates != 0 ? results.at[place] : 0.0);
        results.at[place] = result;
    }
}

void main() {
    const Plane plane = Plane(plane_address(weights, a.weights, GROUP.z), a.weights);
    multiply_rows(plane, plane, norm, a.eps);
}
