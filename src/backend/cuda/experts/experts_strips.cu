/* `experts` for few rows: gate + up + SiLU, then down, then the weighted sum and the residual.
 *
 * A pair is a row and one of its slots, numbered row * n_slots + slot. The pairs that chose the
 * same expert form groups, each led by its first pair, so an expert is read once. A launch has
 * blocks of strips for each possible leader, and then for each group of the shared expert's. */
#include <string.h>

#include "backend/cuda/clamp.cuh"
#include "backend/cuda/experts/choice.cuh"
#include "backend/cuda/products/strip.cuh"
#include "backend/cuda/split/split.cuh"

namespace {

/* The routed experts, or the shared one, whose pairs are simply the rows. */
struct Bank {
    Weights gate_and_up[2], down;
    float *hidden;  /* [pairs, down.n_in] */
    float *outputs; /* [pairs, width] */
    int n_slots;    /* 0: absent */
    float limit;
};

struct Experts {
    float *x;
    rms_norm norm;
    int width, n_rows;
    routing routes;
    Bank routed, shared;
    StripLayout layout;
    int n_routed_blocks, blocks_per_group; /* of the routed experts */
    int shared_strips, n_shared_groups;    /* strips to a block */
    bool follows_router;                   /* which lets this start only once x is ready */
    const float *scores; /* if the router has left its one row's choice to these kernels */
    route_op route;
};

/* By a warp, whose lane i gets slot i. It calls wait() before it needs the router's results. */
template <class Wait>
DEVICE Slot slot_of(const Experts &e, int row, Wait wait) {
    if (e.scores)
        return choose_among<MOST_QUICKLY_CHOSEN / 32>(
            e.route, wait, [&](int k) { return __ldcg(e.scores + k * 32 + lane_index()); });
    wait();
    const int pair = row * e.routes.n_slots + lane_index();
    if (lane_index() >= e.routes.n_slots)
        return {NO_EXPERT, 0};
    return {__ldcg(e.routes.experts + pair), __ldcg(e.routes.weights + pair)};
}

/* What a block of the grid has to do. */
struct Task {
    bool is_shared;
    int group, block, strips_per_block;

    DEVICE explicit Task(const Experts &e) : is_shared((int)blockIdx.x >= e.n_routed_blocks) {
        const int index = blockIdx.x - (is_shared ? e.n_routed_blocks : 0);
        group = is_shared ? index % e.n_shared_groups : index / e.blocks_per_group;
        block = is_shared ? index / e.n_shared_groups : index % e.blocks_per_group;
        strips_per_block = is_shared ? e.shared_strips : e.layout.strips_per_block;
    }
};

/* In shared memory. */
struct Group {
    int pairs[GROUP_ROWS], rows[GROUP_ROWS];
    int size, expert;
};

/* Fills in the block's group, which is empty if its pair leads none. For a routed expert, it calls
 * wait() first. */
template <class Wait>
DEVICE void find_group(Group &group, const Experts &e, const Task &task, Wait wait) {
    const int pair = threadIdx.x, most = e.layout.group_rows;
    if (task.is_shared || e.n_rows == 1) {
        const int first = task.group * (task.is_shared ? most : 1);
        if (pair < most)
            group.pairs[pair] = first + pair, group.rows[pair] = task.is_shared ? first + pair : 0;
        if (task.is_shared) {
            if (pair == 0)
                group.expert = 0, group.size = min(most, e.n_rows - first);
        } else if (warp_index() > 0) {
            wait();
        } else if (const Slot slot = slot_of(e, 0, wait); pair == first) {
            group.expert = slot.expert, group.size = slot.expert != NO_EXPERT;
        }
        return __syncthreads();
    }
    wait();
    const int leader = task.group, expert = __ldcg(e.routes.experts + leader);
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

/* The shared expert needs no routes, so it runs beside the router. A single row is staged then too.
 */
STRIP_KERNEL(TileQueue) gate_up(const __grid_constant__ Experts e) {
    __shared__ Group group;
    const Task task(e);
    const Bank &bank = task.is_shared ? e.shared : e.routed;
    StripBlock<TileQueue, 2> block(e.layout, bank.gate_and_up, task.block, task.strips_per_block);
    const bool stages_first = e.follows_router && e.n_rows == 1 && !task.is_shared;
    if (stages_first)
        block.stage(1, e.norm, [&](int, int column) { return load_inputs(e.x + column); });
    find_group(group, e, task, await_earlier_kernels);
    if (group.size == 0)
        return;
    block.fetch_weights(group.expert, task.is_shared ? e.norm : rms_norm{});
    if (task.is_shared && !e.follows_router)
        await_earlier_kernels();
    if (!stages_first)
        block.stage(group.size, e.norm, [&](int row, int column) {
            return load_inputs(e.x + group.rows[row] * e.width + column);
        });
    block.multiply(group.size, e.norm, [&](int row, int output, const float *values) {
        bank.hidden[group.pairs[row] * bank.down.n_in + output] =
            swiglu(values[0], values[1], bank.limit);
    });
}

/* The routes are ready before the wait: gate_up let this start only after its own. */
STRIP_KERNEL(TileQueue) down(const __grid_constant__ Experts e) {
    __shared__ Group group;
    const Task task(e);
    const Bank &bank = task.is_shared ? e.shared : e.routed;
    find_group(group, e, task, [] {});
    if (group.size == 0)
        return take_turn();
    StripBlock<TileQueue> block(e.layout, &bank.down, task.block, task.strips_per_block);
    block.fetch_weights(group.expert);
    take_turn();
    block.stage(group.size, {}, [&](int row, int column) {
        return load_inputs(bank.hidden + group.pairs[row] * bank.down.n_in + column);
    });
    block.multiply(group.size, {}, [&](int row, int output, const float *value) {
        bank.outputs[group.pairs[row] * e.width + output] = *value;
    });
}

/* x += the slots' outputs, weighted and in order, and the shared expert's. */
__global__ void add_outputs(const __grid_constant__ Experts e) {
    let_next_kernel_start();
    const int row = blockIdx.y, output = blockIdx.x * blockDim.x + threadIdx.x;
    const int first = row * e.routes.n_slots;
    const Slot slot = slot_of(e, row, [] {});
    if (e.scores && output < 32)
        slot.store(e.routes, row);
    const unsigned slots = __ballot_sync(ALL_LANES, slot.expert != NO_EXPERT);
    const int at = min(output, e.width - 1);
    await_earlier_kernels();
    float values[MAX_EXPERTS_USED], sum = 0;
#pragma unroll
    for (int i = 0; i < MAX_EXPERTS_USED; i++)
        values[i] = slots >> i & 1 ? e.routed.outputs[(first + i) * e.width + at] : 0;
    const float shared = e.shared.n_slots ? e.shared.outputs[row * e.width + at] : 0;
    const float x = e.x[row * e.width + at];
#pragma unroll
    for (int i = 0; i < MAX_EXPERTS_USED; i++)
        sum = fmaf(values[i], __shfl_sync(ALL_LANES, slot.weight, i), sum);
    if (output < e.width)
        e.x[row * e.width + output] = x + (sum + shared);
}

struct Plan : Experts {
    Plan(Scratch &scratch, const op &o) : Experts() {
        const experts_op &what = o.experts;
        x = what.x, norm = what.norm, width = what.width, n_rows = o.n_rows, routes = what.routes;
        RouterScores{scratch, o};
        const auto bank = [&](const ffn &f, int n_slots) {
            const size_t n_pairs = (size_t)n_rows * n_slots;
            float *hidden = scratch.take<float>(n_pairs * f.down.n_in);
            float *outputs = scratch.take<float>(n_pairs * width);
            return n_slots ? Bank{{Weights(f.gate), Weights(f.up)},
                                  Weights(f.down),
                                  hidden,
                                  outputs,
                                  n_slots,
                                  f.limit}
                           : Bank{};
        };
        routed = bank(what.routed, routes.n_slots);
        shared = bank(what.shared, what.shared.gate.data ? 1 : 0);
    }

    /* `work` has room for the matrices of both banks, which have these numbers of strips. */
    void launch(Device &device, void (*kernel)(Experts), StripWork work, int n_routed_strips,
                int n_shared_strips) {
        const bool beside_router = kernel == gate_up && follows_router;

        work.n_planes = beside_router ? 0 : shared.n_slots, work.n_slots = routed.n_slots;
        work.in_pairs = beside_router && shared.n_slots;
        work.least_warps = CEIL_DIV(n_rows * routed.n_slots, 32); /* a thread for each pair */
        layout = StripLayout(device, work);
        blocks_per_group = layout.n_blocks(n_routed_strips);
        n_routed_blocks = blocks_per_group * n_rows * routed.n_slots;
        n_shared_groups = layout.n_groups(n_rows);
        shared_strips = layout.strips_per_block;
        if (work.in_pairs)
            shared_strips = MIN(shared_strips, CEIL_DIV(n_shared_strips * n_shared_groups,
                                                        device.n_multiprocessors));
        device.launch(kernel,
                      n_routed_blocks + CEIL_DIV(n_shared_strips, shared_strips) * n_shared_groups,
                      layout.n_threads, layout.shared_bytes, Experts(*this));
    }
};

} // namespace

bool experts_suit_strips(const Device &device, const op &o) {
    const auto fits = [&](const ffn &f) {
        return f.gate.n_in <= most_decode_inputs(device, 2) &&
               f.down.n_in <= most_decode_inputs(device, 1);
    };
    return o.n_rows <= GROUP_ROWS && fits(o.experts.routed) && fits(o.experts.shared);
}

/* That pays only where kernels overlap, which those of `mma` do not. */
bool experts_will_choose(const Device &device, const op *route) {
    const op *next = route + 1;
    return route->kind == OP_ROUTE && route->pass == PASS_DECODE && route->n_rows == 1 &&
           route->route.n_experts <= MOST_QUICKLY_CHOSEN && next < device.end &&
           next->kind == OP_EXPERTS && next->pass == PASS_DECODE && next->n_rows == 1 &&
           next->experts.routes.experts == route->route.routes.experts &&
           strcmp(next->variant->name, "mma") != 0 && experts_suit_strips(device, *next) &&
           !split_layer_of(device, next);
}

size_t experts_by_strips_bytes(const backend *base, const op *o) {
    return bytes_of<Plan>(base, o);
}

void run_experts_by_strips(Device &device, const op &o) {
    Scratch scratch(device);
    Plan e(scratch, o);
    const op *before = device.previous;
    e.follows_router = e.routed.n_slots && before && before->kind == OP_ROUTE &&
                       before->pass == PASS_DECODE && o.pass == PASS_DECODE;
    if (before && experts_will_choose(device, before))
        e.scores = (const float *)device.scratch, e.route = before->route;
    StripWork first(e.n_rows), second(e.n_rows);
    first.n_matrices = 2;
    for (const Bank *bank : {&e.routed, &e.shared}) {
        first.with(bank->gate_and_up[0]).with(bank->gate_and_up[1]);
        second.with(bank->down);
    }
    e.launch(device, gate_up, first, e.routed.gate_and_up->n_strips,
             e.shared.gate_and_up->n_strips);
    e.launch(device, down, second, e.routed.down.n_strips, e.shared.down.n_strips);
    device.launch(add_outputs, dim3(CEIL_DIV(e.width, 128), e.n_rows), 128, 0, Experts(e));
}
