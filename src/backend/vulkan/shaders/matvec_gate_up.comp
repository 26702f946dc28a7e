#version 460
/* hidden = silu(gate norm(x)) * (up norm(x)), for each slot and its expert, or without `experts`
 * for INPUTS rows at a time. Grid: slots or rows, outputs. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t gate, up;
    ConstInts experts;
    uint64_t x;
    ConstVec4s norm;
    Floats hidden;
    gate_up_arguments a;
};

#define GATED
#include "matvec_rows.glsl"

InputRow input_row(int index) {
    const uint row = uint(min(GROUP.x * INPUTS + index, a.n_rows - 1)) / a.slots_per_input;
    return InputRow(x + 4UL * (row * a.gate.n_in), a.gate.n_in);
}

void write_output(int input_index, int output_index, vec2 products) {
    const int row = GROUP.x * INPUTS + input_index;
    if (row < a.n_rows)
        hidden.at[row * a.gate.n_out + output_index] = swiglu(products.x, products.y, a.limit);
}

void main() {
    const int expert = entry_or(experts, GROUP.x, 0, codebooks);
    if (expert != NO_EXPERT)
        multiply_rows(Plane(plane_address(gate, a.gate, expert), a.gate),
                      Plane(plane_address(up, a.up, expert), a.up), norm, a.eps);
}
