/* `experts` for few rows, in three launches: gate, up and SiLU; down; the weighted sum and
 * residual.
 *
 * A pair is a row and one of its slots, numbered row * n_slots + slot. The pairs that chose the
 * same expert form a group, so that the expert is read once. A launch has blocks for every pair,
 * and those of a group's first pair, its leader, do the work. A single row comes here only in a
 * dense layer, or where one_row.cu does not fit. */
#include "backend/cuda/clamp.cuh"
#include "backend/cuda/experts/expert_outputs.cuh"
#include "backend/cuda/experts/forms.cuh"
#include "backend/cuda/products/strip.cuh"

namespace {

/* The routed experts, or the shared one, whose pairs are simply the rows. */
struct Bank {
    Weights gate_and_up[2], down;
    Divisor down_tiles;
    float *hidden;  /* [pairs, down.n_in] */
    float *outputs; /* [pairs, width] */
    int n_slots;    /* It is 0 if there are no such experts. */
    float limit;
};

struct Experts {
    StripLayout layout;
    float *x;
    rms_norm norm;
    int width, n_rows, n_pairs;
    Divisor slots_per_row;
    bool follows_router;  /* The router lets gate_up start only once x is ready. */
    RouterResults router; /* Without keys, the routes have been stored already. */
    route_op route;
    routing routes;
    Bank routed, shared;
};

/* A warp calls this, and its lane i gets the expert of a row's slot i, for the first n_slots. */
DEVICE int choose_experts(const Experts &e, int row, int n_slots) {
    return e.router.expert_of(e.route, e.routes, row, n_slots, await_earlier_kernels);
}

/* The expert of a pair, for the kernel after gate_up. All of gate_up's blocks have started. */
DEVICE int chosen_expert(const Experts &e, int pair) {
    if (!e.router.keys)
        return __ldcg(e.routes.experts + pair);
    uint32_t chosen; /* receive() would cost `down` up to 14 registers. */
    do
        chosen = load_live(e.router.mailboxes + pair);
    while (chosen == NOT_POSTED);
    return (int)chosen;
}

/* The pairs that a block multiplies. It lies in shared memory. */
struct Group {
    int pairs[GROUP_ROWS], rows[GROUP_ROWS];
    int size, expert;
    int experts[GROUP_ROWS * MAX_EXPERTS_USED]; /* These are of all pairs. */

    /* One thread calls this. */
    DEVICE void take_pair(int pair, int its_expert) {
        pairs[0] = pair, expert = its_expert, size = its_expert != NO_EXPERT;
    }

    /* The whole block calls this, and it ends with a barrier. */
    DEVICE void take_shared_rows(const Experts &e) {
        const int most = e.layout.group_rows, first = (blockIdx.y - e.n_pairs) * most;
        if (const int i = threadIdx.x; i < most)
            pairs[i] = rows[i] = first + i;
        expert = 0, size = min(most, e.n_rows - first);
        __syncthreads();
    }

    /* The whole block calls this once it has filled `experts`. The group is empty if the block's
     * pair is no leader. */
    DEVICE void find_members(const Experts &e) {
        __syncthreads();
        const int lane = lane_index(), leader = blockIdx.y, most = e.layout.group_rows;
        if (warp_index() == 0) {
            const int own = experts[leader];
            int n_earlier = 0, n_members = 0;
#pragma unroll 1
            for (int pair = lane; pair < ROUND_UP(e.n_pairs, 32); pair += 32) {
                const bool same = pair < e.n_pairs && experts[pair] == own && own != NO_EXPERT;
                const bool joins = same && pair >= leader;
                const unsigned members = __ballot_sync(ALL_LANES, joins);
                if (const int rank = n_members + __popc(members & ((1U << lane) - 1));
                    joins && rank < most)
                    pairs[rank] = pair, rows[rank] = e.slots_per_row.quotient(pair);
                n_earlier += __popc(__ballot_sync(ALL_LANES, same && !joins));
                n_members += __popc(members);
            }
            while (n_earlier >= most)
                n_earlier -= most;
            expert = own, size = n_earlier ? 0 : min(n_members, most);
        }
        __syncthreads();
    }
};

/* The grid is (blocks of strips, pairs and then the shared expert's groups). The shared expert
 * needs no routes, so it runs beside the router. A single row is staged during that time too. */
template <class Supply>
STRIP_KERNEL(Supply)
gate_up(const __grid_constant__ Experts e) {
    __shared__ Group group;
    const int leader = blockIdx.y, warp = uniform_warp_index();
    const bool is_shared = leader >= e.n_pairs, is_single = e.n_rows == 1;
    const Bank &bank = is_shared ? e.shared : e.routed;
    if ((int)blockIdx.x * e.layout.strips_per_block >= bank.gate_and_up->n_strips)
        return;
    StripBlock<Supply, 2> block(e.layout, bank.gate_and_up, e.layout.n_tiles, blockIdx.x);
    const auto stage = [&](int n_rows) {
        const auto source = [&](int row) {
            return e.x + (is_single ? 0 : group.rows[row]) * e.width;
        };
        block.inputs(n_rows, e.norm, source).stage();
    };
    const bool stages_first = e.follows_router && is_single;
    if (stages_first)
        stage(1);

    if (is_shared) {
        group.take_shared_rows(e);
    } else if (is_single) {
        if (warp == warp_count() - 1)
            if (const int expert = choose_experts(e, 0, leader + 1); lane_index() == leader)
                group.take_pair(leader, expert);
        __syncthreads();
    } else {
#pragma unroll 1
        for (int row = warp; row < e.n_rows; row += warp_count())
            if (const int expert = choose_experts(e, row, e.routes.n_slots);
                lane_index() < e.routes.n_slots)
                group.experts[row * e.routes.n_slots + lane_index()] = expert;
        group.find_members(e);
    }
    const int n_rows = group.size, expert = group.expert;
    if (n_rows > 0)
        block.fetch_weights(expert);
    if (e.router.keys && !is_shared && blockIdx.x == 0 && threadIdx.x == 0)
        store_live(e.router.mailboxes + leader, (uint32_t)expert);
    if (n_rows == 0)
        return;
    if (is_shared && !e.follows_router)
        await_earlier_kernels();
    if (!stages_first)
        stage(n_rows);

    const auto place = [&](int row, int output) {
        return bank.hidden + group.pairs[row] * bank.down.n_in + output;
    };
    block.multiply(
        n_rows, e.norm, block.first_result(n_rows, place), place,
        [&](float *to, const float *values) { *to = swiglu(values[0], values[1], bank.limit); });
}

/* The grid is as for gate_up, which lets this start only after its own wait. */
template <class Supply>
STRIP_KERNEL(Supply)
down(const __grid_constant__ Experts e) {
    __shared__ Group group;
    const bool is_shared = (int)blockIdx.y >= e.n_pairs, is_single = e.n_rows == 1;
    const Bank &bank = is_shared ? e.shared : e.routed;
    int expert = is_single && !is_shared ? chosen_expert(e, blockIdx.y) : 0,
        n_rows = expert != NO_EXPERT;
    StripBlock<Supply> block(e.layout, &bank.down, bank.down_tiles, blockIdx.x);
    if (!is_single) {
        if (is_shared) {
            group.take_shared_rows(e);
        } else {
#pragma unroll 1
            for (int pair = threadIdx.x; pair < e.n_pairs; pair += blockDim.x)
                group.experts[pair] = chosen_expert(e, pair);
            group.find_members(e);
        }
        expert = group.expert, n_rows = group.size;
    }
    if (n_rows == 0)
        return follow_previous_kernel();
    block.fetch_weights(expert);

    const auto pair_of = [&](int row) {
        return !is_single ? group.pairs[row] : is_shared ? 0 : (int)blockIdx.y;
    };
    const auto place = [&](int row, int output) {
        return bank.outputs + pair_of(row) * e.width + output;
    };
    auto inputs = block.inputs(
        n_rows, {}, [&](int row) { return bank.hidden + pair_of(row) * bank.down.n_in; });
    const auto result = block.first_result(n_rows, place);
    follow_previous_kernel();

    inputs.stage();
    block.multiply(n_rows, {}, result, place, [](float *to, const float *value) { *to = *value; });
}

/* x += the slots' outputs, weighted and in order, and the shared expert's. Only the outputs have to
 * wait, since all kernels before `down` have ended. */
template <int MOST_SLOTS>
__global__ void add_outputs(const __grid_constant__ Experts e) {
    let_next_kernel_start();
    const int row = blockIdx.y, output = blockIdx.x * blockDim.x + threadIdx.x;
    const int at = min(output, e.width - 1);
    const Slot slot = e.router.slot_of(e.route, e.routes, row);
    if (e.router.keys && output < 32)
        slot.store(e.routes, row);
    const ExpertOutputs<MOST_SLOTS> outputs(
        slot, e.routed.outputs + row * e.routes.n_slots * e.width + at, e.width,
        e.shared.n_slots ? e.shared.outputs + row * e.width + at : nullptr);
    float *x = precomputed(e.x + row * e.width + at);
    const float before = __ldcg(x);
    if (output >= e.width)
        return;
    await_earlier_kernels();
    *x = before + outputs.sum(ReadFromL2());
}

struct Plan : Experts {
    Plan(Scratch &scratch, const op &o) : Experts() {
        const experts_op &what = o.experts;
        x = what.x, norm = what.norm, width = what.width, n_rows = o.n_rows, routes = what.routes;
        n_pairs = n_rows * routes.n_slots, slots_per_row = MAX(routes.n_slots, 1);
        RouterResults(scratch, n_rows, n_pairs); /* This keeps their place. */
        const auto bank = [&](const ffn &f, int n_slots) {
            float *hidden = scratch.take<float>((size_t)n_rows * n_slots * f.down.n_in);
            float *outputs = scratch.take<float>((size_t)n_rows * n_slots * width);
            return n_slots ? Bank{{Weights(f.gate), Weights(f.up)},
                                  Weights(f.down),
                                  Divisor(Weights(f.down).n_tiles),
                                  hidden,
                                  outputs,
                                  n_slots,
                                  f.limit}
                           : Bank{};
        };
        routed = bank(what.routed, routes.n_slots);
        shared = bank(what.shared, what.shared.gate.data ? 1 : 0);
    }

    template <class Pick>
    void launch(Device &device, StripWork work, Pick pick) {
        work.n_planes = shared.n_slots, work.n_slots = routed.n_slots;
        layout = StripLayout(device, work);
        const dim3 grid(layout.n_blocks(work.n_strips),
                        n_pairs + shared.n_slots * layout.n_groups(n_rows));
        device.launch(strip_instance_for(work, pick), grid, layout.n_threads, layout.shared_bytes,
                      Experts(*this));
    }
};

} // namespace

size_t experts_by_strips_bytes(const backend *base, const op *o) {
    return bytes_of<Plan>(base, o);
}

void run_experts_by_strips(Device &device, const op &o) {
    Scratch scratch(device);
    Plan e(scratch, o);
    const op *before = device.previous;
    e.follows_router = e.n_pairs && before && before->kind == OP_ROUTE &&
                       before->pass == PASS_DECODE && o.pass == PASS_DECODE;
    if (e.follows_router)
        e.router = router_results(device, before), e.route = before->route;
    if (suits_one_row(device, o))
        return launch_one_row(device, o, e.route, e.router);
    StripWork first(e.n_rows), second(e.n_rows);
    first.n_matrices = 2;
    for (const Bank *bank : {&e.routed, &e.shared}) {
        first.with(bank->gate_and_up[0]).with(bank->gate_and_up[1]);
        second.with(bank->down);
    }
    second.early_depth = 2;
    e.launch(device, first, [](auto set) { return &gate_up<TileQueue<set.value>>; });
    e.launch(device, second, [](auto set) { return &down<TileQueue<set.value>>; });
    device.launch(e.routes.n_slots <= 8 ? add_outputs<8> : add_outputs<MAX_EXPERTS_USED>,
                  dim3(CEIL_DIV(e.width, 128), e.n_rows), 128, 0, Experts(e));
}
