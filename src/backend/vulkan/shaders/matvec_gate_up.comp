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
#include "matvec.glsl"

void finish_round(int first_output) {
    const int first = GROUP.x * INPUTS, column = first_output + int(LANE);
    FOR_UNROLLED (r, INPUTS) {
        precise const vec2 both =
            norm_factors[r] * vec2(own_total(totals[r]), own_total(second_totals[r]));
        if (LANE < OUTPUTS && column < a.gate.n_out && first + r < a.n_rows)
            hidden.at[(first + r) * a.gate.n_out + column] = swiglu(both.x, both.y, a.limit);
    }
}

void main() {
    const int first = GROUP.x * INPUTS, expert = entry_or(experts, first, 0, codebooks);
    if (expert == NO_EXPERT)
        return;
    const uint64_t first_input = x + 4UL * (uint(first) / a.slots_per_input * a.gate.n_in);
    multiply_rows(TYPE, Plane(plane_address(gate, a.gate, expert), a.gate),
                  Plane(plane_address(up, a.up, expert), a.up),
                  InputRows(first_input, a.gate.n_in, a.n_rows - first, norm), a.eps);
}
