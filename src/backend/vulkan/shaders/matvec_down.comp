#version 460
/* x += the weighted down projections of a row's slots, and the shared expert's, whose type is
 * SECOND_TYPE. Grid: rows, outputs. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t routed, shared_weights;
    ConstInts experts;
    ConstFloats slot_weights;
    uint64_t hidden, shared_hidden;
    Floats x;
    down_projection_arguments a;
};

#include "matvec.glsl"

InputRows one_row(uint64_t rows, int index, int width) {
    return InputRows(rows + 4UL * uint(index * width), 0, 1, ConstVec4s(0UL));
}

void finish_round(int first_output) {}

void main() {
    const int column = FIRST_OUTPUT(0) + int(LANE), place = GROUP.x * a.routed.n_out + column;
    const bool writes = LANE < OUTPUTS && column < a.routed.n_out;
    const float before = writes ? x.at[place] : 0.0;
    clear_totals();
    [[dont_unroll]] for (int slot = GROUP.x * a.n_slots; slot < (GROUP.x + 1) * a.n_slots; slot++) {
        const int expert = experts.at[slot];
        if (expert == NO_EXPERT)
            continue;
        const Plane plane = Plane(plane_address(routed, a.routed, expert), a.routed);
        add_products(TYPE, plane, plane, one_row(hidden, slot, a.routed.n_in), slot_weights.at[slot]);
    }
    if (shared_weights != 0) {
        const Plane plane = Plane(shared_weights, a.shared_expert);
        add_products(SECOND_TYPE, plane, plane, one_row(shared_hidden, GROUP.x, a.shared_expert.n_in), 1.0);
    }
    const float total = own_total(totals[0]);
    if (writes)
        x.at[place] = before + total;
}
