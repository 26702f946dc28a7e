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

const int PREFETCH_LANES = 32;

InputRows one_row(uint64_t rows, int index, int width) {
    return InputRows(rows + 4UL * uint(index * width), 0, 1, ConstVec4s(0UL));
}

/* Reads a word of each cache line of the workgroup's rows, in all its slots at once. The slots are
 * then multiplied one after another without waiting for memory. */
uint prefetch_slots() {
    const uint n_rows = THREADS / LANES * OUTPUTS, line_bytes = 128;
    const int first_row = GROUP.y * int(n_rows), n_parts = a.n_slots + int(shared_weights != 0);
    uint touched = 0;
    for (int part = 1 + int(THREAD) / PREFETCH_LANES; part < n_parts; part += THREADS / PREFETCH_LANES) {
        const bool is_routed = part < a.n_slots;
        const weights_layout shape = is_routed ? a.routed : a.shared_expert;
        const int expert = is_routed ? experts.at[GROUP.x * a.n_slots + part] : 0;
        const uint64_t plane = plane_address(is_routed ? routed : shared_weights, shape, max(expert, 0));
        ConstUints words = ConstUints(weight_row(plane, shape, first_row).address);
        const uint last = expert == NO_EXPERT ? 0 : min(n_rows, shape.n_out - first_row) * shape.row_bytes / 4 - 1;
        FOR_UNROLLED (i, 4)
            touched ^= words.at[min((i * PREFETCH_LANES + THREAD % PREFETCH_LANES) * (line_bytes / 4), last)];
    }
    return touched;
}

void main() {
    const int column = FIRST_OUTPUT + int(LANE), place = GROUP.x * a.routed.n_out + column;
    const bool writes = LANE < OUTPUTS && column < a.routed.n_out;
    const float before = writes ? x.at[place] : 0.0;
    const uint touched = prefetch_slots();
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
    /* There is always a slot, but the compiler does not know that, and so keeps the prefetch. */
    if (writes && (a.n_slots > 0 || touched != 0))
        x.at[place] = before + total;
}
