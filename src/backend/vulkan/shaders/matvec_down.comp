#version 460
/* x += the weighted down projections of a row's slots, and the shared expert's, whose type is
 * SECOND_TYPE. The shared expert counts as one more slot, and INPUTS slots are staged at a time.
 * Grid: rows, outputs. */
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

int first_slot;

#define OWN_OUTPUT (GROUP.y * GROUP_OUTPUTS + int(THREAD / LANES))

/* Where a slot is among those of all rows. One past the routed slots is the last of them. */
int place_of(int slot) {
    return GROUP.x * a.n_slots + min(slot, a.n_slots - 1);
}

bool is_shared(int slot) {
    return slot >= a.n_slots && shared_weights != 0;
}

InputRow input_row(int index) {
    const int slot = first_slot + index;
    const uint width = is_shared(slot) ? a.shared_expert.n_in : a.routed.n_in;
    const uint row = is_shared(slot) ? GROUP.x : place_of(slot);
    return InputRow((is_shared(slot) ? shared_hidden : hidden) + 4UL * (row * width), width);
}

Row routed_row(int expert) {
    return weight_row(plane_address(routed, a.routed, expert), a.routed, OWN_OUTPUT);
}

/* The workgroup's rows of a slot lie together, and the threads are divided among the slots. */
Prefetch prefetch_slots() {
    const uint N_SHARING = THREADS / INPUTS;
    const int slot = first_slot + int(min(THREAD / N_SHARING, INPUTS - 1)), expert = experts.at[place_of(slot)];
    const weights_layout shape = is_shared(slot) ? a.shared_expert : a.routed;
    const uint64_t plane = is_shared(slot) ? shared_weights : plane_address(routed, a.routed, max(expert, 0));
    const uint64_t first = weight_row(plane, shape, GROUP.y * GROUP_OUTPUTS).address;
    const uint64_t last = weight_row(plane, shape, (GROUP.y + 1) * GROUP_OUTPUTS - 1).address;
    const bool is_used = is_shared(slot) || expert != NO_EXPERT;
    return start_prefetch(first, is_used ? uint(last - first) + shape.row_bytes : 1, THREAD % N_SHARING, N_SHARING);
}

void add_slot(inout float total, int type, Row row, int input_index, uint first_run, float weight) {
    float sum = 0.0;
    FOR_OWN_RUNS (run, first_run, row)
        FOR_UNROLLED (s, RUN) {
            const Subblock weights = load_from_run(type, row, first_run + run, s);
            sum = plus_product(sum, type, weights, staged_inputs(input_index, staged_place(run, s)));
        }
    precise const float added = fma(weight, sum, total);
    total = added;
}

void add_staged_slots(inout float total, uint first_run) {
    [[dont_unroll]] for (int slot = first_slot; slot < min(first_slot + INPUTS, a.n_slots); slot++) {
        const int expert = experts.at[place_of(slot)];
        if (expert != NO_EXPERT)
            add_slot(total, TYPE, routed_row(expert), slot - first_slot, first_run, slot_weights.at[place_of(slot)]);
    }
    if (is_shared(first_slot + INPUTS - 1))
        add_slot(total, SECOND_TYPE, weight_row(shared_weights, a.shared_expert, OWN_OUTPUT),
                 a.n_slots - first_slot, first_run, 1.0);
}

/* One loop passes over the slots and their chunks. With two, the compiler would wait for the
 * prefetch before the inner one, and so before staging. */
void main() {
    const int place = GROUP.x * a.routed.n_out + min(OWN_OUTPUT, a.routed.n_out - 1);
    const bool writes = LANE == 0 && OWN_OUTPUT < a.routed.n_out;
    const int n_slots = a.n_slots + (shared_weights != 0 ? 1 : 0);
    const uint n_runs = n_runs_of(max(a.routed.n_in, a.shared_expert.n_in));
    const float before = writes ? x.at[place] : 0.0;
    float total = 0.0;
    uint first_run = 0;
    first_slot = 0;
    [[dont_unroll]] do {
        const Prefetch prefetched = prefetch_slots();
        if (first_slot > 0 || first_run > 0)
            barrier();
        stage_chunk(first_run, ConstVec4s(0UL));
        barrier();
        total += finish_prefetch(prefetched, a.routed);
        add_staged_slots(total, first_run);
        first_run = first_run + CHUNK_RUNS < n_runs ? first_run + CHUNK_RUNS : 0;
        first_slot += first_run == 0 ? INPUTS : 0;
    } while (first_slot < n_slots);
    total = lanes_sum(total, LANES);
    if (writes)
        x.at[place] = before + total;
}
