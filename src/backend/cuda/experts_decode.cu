/* `experts` in decode, in two launches: gate + up + SiLU, then down + weighted sum + residual.
 *
 * A pair is a row and one of its slots, numbered row * n_slots + slot. The pairs that chose the
 * same expert form groups, each led by its first pair, so an expert is read once. The grid is
 * (blocks of strips, groups): the shared expert's groups, and then one for each possible leader. */
#include "backend/cuda/operations.cuh"
#include "backend/cuda/strip.cuh"

namespace {

/* The routed experts, or the shared one, whose pairs are simply the rows. */
struct Bank {
    Weights gate_and_up[2], down;
    float *hidden;  /* [pairs, down.n_in] */
    float *outputs; /* [pairs, width] */
    int n_slots;    /* 0: absent */
};

struct Experts {
    float *x;
    rms_norm norm;
    int width, n_rows;
    routing routes;
    Bank routed, shared;
    StripLayout layout;
    int n_shared_groups;
    unsigned *tickets;

    DEVICE bool is_shared() const {
        return (int)blockIdx.y < n_shared_groups;
    }
};

/* In shared memory. */
struct Group {
    int pairs[GROUP_ROWS], rows[GROUP_ROWS];
    int size, expert;
};

/* Fills in the block's group, which is empty if its pair leads none. */
DEVICE void find_group(Group &group, const Experts &e) {
    const int pair = threadIdx.x, most = e.layout.group_rows;
    if (e.is_shared() || e.n_rows == 1) {
        const int first = e.is_shared() ? blockIdx.y * most : blockIdx.y - e.n_shared_groups;
        if (pair < most)
            group.pairs[pair] = first + pair, group.rows[pair] = e.is_shared() ? first + pair : 0;
        if (pair == 0) {
            group.expert = e.is_shared() ? 0 : __ldcg(e.routes.experts + first);
            group.size = e.is_shared() ? min(most, e.n_rows - first) : group.expert != NO_EXPERT;
        }
        return __syncthreads();
    }
    static_assert(MAX_DECODE_ROWS * MAX_EXPERTS_USED <= MOST_STRIP_THREADS / 2, "a thread each");
    const int leader = blockIdx.y - e.n_shared_groups, expert = __ldcg(e.routes.experts + leader);
    const int chosen =
        pair < e.n_rows * e.routes.n_slots ? __ldcg(e.routes.experts + pair) : (int)NO_EXPERT;
    const bool same = chosen == expert && expert != NO_EXPERT;
    /* Earlier pairs are counted in the high half, later ones in the low. */
    const int below = block_sum_below(same ? pair < leader ? 1 << 16 : 1 : 0);
    if (const int rank = below & 0xFFFF; same && pair >= leader && rank < most)
        group.pairs[rank] = pair, group.rows[rank] = pair / e.routes.n_slots;
    if (pair == (int)blockDim.x - 1) {
        group.expert = expert;
        group.size = (below >> 16) % most ? 0 : min((below & 0xFFFF) + same, most);
    }
    __syncthreads();
}

__global__ void __launch_bounds__(MOST_STRIP_THREADS) gate_up(const __grid_constant__ Experts e) {
    __shared__ Group group;
    const Bank &bank = e.is_shared() ? e.shared : e.routed;
    if (!e.is_shared())
        take_turn();
    find_group(group, e);
    if (group.size == 0)
        return;
    const StripBlock<2> block(e.layout, bank.gate_and_up, group.expert, blockIdx.x);
    block.fetch_weights(e.norm);
    if (e.is_shared())
        take_turn();
    block.multiply(
        group.size, e.norm,
        [&](int row, int column) { return load_inputs(e.x + group.rows[row] * e.width + column); },
        [&](int row, int output, const float *values) {
            bank.hidden[group.pairs[row] * bank.down.n_in + output] = swiglu(values[0], values[1]);
        });
}

/* Adds four outputs of a row's experts to it: in slot order, and then the shared expert's. */
DEVICE void add_outputs(const Experts &e, int row, int output) {
    const auto fresh = [](const float *from) { return __ldcg((const float4 *)from); };
    float4 &x = *(float4 *)(e.x + row * e.width + output), sum = {};
    const float4 before = x;
    const float4 shared = e.shared.n_slots ? fresh(e.shared.outputs + row * e.width + output) : sum;
#pragma unroll 4
    for (int pair = row * e.routes.n_slots; pair < (row + 1) * e.routes.n_slots; pair++) {
        const float4 weighted =
            fresh(e.routed.outputs + pair * e.width + output) * e.routes.weights[pair];
        sum = sum + (e.routes.experts[pair] == NO_EXPERT ? float4{} : weighted);
    }
    x = before + (sum + shared);
}

/* The routes are ready before the wait: gate_up let this start only after its own. Of the blocks
 * that have the same strips, the last to finish adds up. */
__global__ void __launch_bounds__(MOST_STRIP_THREADS) down(const __grid_constant__ Experts e) {
    __shared__ Group group;
    e.layout.begin();
    const Bank &bank = e.is_shared() ? e.shared : e.routed;
    find_group(group, e);
    const StripBlock<> block(e.layout, &bank.down, group.expert, blockIdx.x);
    if (group.size)
        block.fetch_weights();
    take_turn();
    if (group.size)
        block.multiply(
            group.size, {},
            [&](int row, int column) {
                return load_inputs(bank.hidden + group.pairs[row] * bank.down.n_in + column);
            },
            [&](int row, int output, const float *value) {
                bank.outputs[group.pairs[row] * e.width + output] = *value;
            });

    if (!is_last_block(e.tickets + blockIdx.x, gridDim.y))
        return;
    const int n_outputs = e.layout.strips_per_block * STRIP_ROWS, first = blockIdx.x * n_outputs;
    const int end = min(first + n_outputs, e.width);
    for (int row = warp_index(); row < e.n_rows; row += warp_count())
        for (int output = first + lane_index() * 4; output < end; output += 32 * 4)
            add_outputs(e, row, output);
}

struct Plan : Experts {
    Plan(Scratch &scratch, const op &o) : Experts() {
        const experts_op &what = o.experts;
        x = what.x, norm = what.norm, width = what.width, n_rows = o.n_rows, routes = what.routes;
        const auto bank = [&](const ffn &f, int n_slots) {
            const size_t n_pairs = (size_t)n_rows * n_slots;
            return n_slots ? Bank{{Weights(f.gate), Weights(f.up)},
                                  Weights(f.down),
                                  scratch.take<float>(n_pairs * f.down.n_in),
                                  scratch.take<float>(n_pairs * width),
                                  n_slots}
                           : Bank{};
        };
        routed = bank(what.routed, routes.n_slots);
        shared = bank(what.shared, what.shared.gate.data ? 1 : 0);
    }

    void launch(Device &device, void (*kernel)(Experts), const Weights &of_routed,
                const Weights &of_shared, int n_matrices) {
        const StripWork work = {MAX(of_routed.n_strips, of_shared.n_strips),
                                MAX(of_routed.n_tiles, of_shared.n_tiles),
                                n_rows,
                                routed.n_slots + 1,
                                routed.n_slots > 0,
                                n_matrices};
        layout = StripLayout(device, work);
        n_shared_groups = shared.n_slots * layout.n_groups(n_rows);
        tickets = device.tickets;
        device.launch(
            kernel, dim3(layout.n_blocks(work.n_strips), n_shared_groups + n_rows * routed.n_slots),
            layout.n_threads, layout.shared_bytes, (Experts) * this);
    }
};

} // namespace

size_t experts_decode_bytes(const backend *base, const op *o) {
    return bytes_of<Plan>(base, o);
}

void run_experts_decode(backend *base, const op *o) {
    Device &device = device_of(base);
    Scratch scratch(device);
    Plan plan(scratch, *o);
    plan.launch(device, gate_up, plan.routed.gate_and_up[0], plan.shared.gate_and_up[0], 2);
    plan.launch(device, down, plan.routed.down, plan.shared.down, 1);
}
