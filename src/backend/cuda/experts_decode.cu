/* `experts` in decode, in two phases: gate + up + SiLU, then down + weighted sum + residual. The
 * shared expert's first phase shares a launch with the router.
 *
 * A pair is a row and one of its slots, numbered row * n_slots + slot. The pairs that chose the
 * same expert form groups, each led by its first pair, so an expert is read once. The grid is
 * (blocks of strips, groups): the shared expert's groups, and then one for each possible leader. */
#include "backend/cuda/operations.cuh"
#include "backend/cuda/route.cuh"
#include "backend/cuda/strip.cuh"

namespace {

constexpr int MOST_PAIRS = MAX_DECODE_ROWS * MAX_EXPERTS_USED;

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
    bool fetches_down; /* all of the second phase's weights fit the L2 cache */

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

/* Block `index` of `count` asks the L2 cache for its share of an expert's down matrix. */
DEVICE void prefetch_down(const Weights &down, int expert, int index, int count) {
    const int strip = index + warp_index() * count;
    if (strip < down.n_strips)
        warp_prefetch(down.strip(expert, strip), down.n_tiles * down.bytes_per_tile);
}

DEVICE void store_hidden(const Bank &bank, int pair, int output, const float *values) {
    bank.hidden[pair * bank.down.n_in + output] = swiglu(values[0], values[1]);
}

/* The router's blocks come first, if there are any. */
__global__ void __launch_bounds__(MOST_STRIP_THREADS)
    shared_gate_up(const __grid_constant__ Experts e, const __grid_constant__ Router router) {
    const int index = blockIdx.x - decode_route_blocks(router);
    if (index < 0)
        return route_decode_block(router, blockIdx.x);
    const int first_row = index % e.n_shared_groups * e.layout.group_rows;
    const int n_rows = min(e.layout.group_rows, e.n_rows - first_row);
    StripBlock<2> block(e.layout, e.shared.gate_and_up, index / e.n_shared_groups);
    block.fetch_weights(0, e.norm);
    take_turn();
    block.stage(n_rows, e.norm, [&](int row, int column) {
        return load_inputs(e.x + (first_row + row) * e.width + column);
    });
    if (e.fetches_down)
        prefetch_down(e.shared.down, 0, index, gridDim.x - decode_route_blocks(router));
    block.multiply(n_rows, e.norm, [&](int row, int output, const float *values) {
        store_hidden(e.shared, first_row + row, output, values);
    });
}

__global__ void __launch_bounds__(MOST_STRIP_THREADS)
    routed_gate_up(const __grid_constant__ Experts e) {
    __shared__ Group group;
    StripBlock<2> block(e.layout, e.routed.gate_and_up, blockIdx.x);
    /* A single row needs no routes, and the shared expert's launch has waited for it. */
    const bool stages_early = e.n_rows == 1 && e.shared.n_slots;
    if (stages_early)
        block.stage(1, e.norm, [&](int, int column) { return load_inputs(e.x + column); });
    take_turn();
    find_group(group, e);
    if (group.size == 0)
        return;
    block.fetch_weights(group.expert);
    if (!stages_early)
        block.stage(group.size, e.norm, [&](int row, int column) {
            return load_inputs(e.x + group.rows[row] * e.width + column);
        });

    block.multiply(group.size, e.norm, [&](int row, int output, const float *values) {
        store_hidden(e.routed, group.pairs[row], output, values);
    });
    if (e.fetches_down)
        prefetch_down(e.routed.down, group.expert, blockIdx.x, gridDim.x);
}

/* The routes are ready before the wait: routed_gate_up let this start only after its own. */
__global__ void __launch_bounds__(MOST_STRIP_THREADS) down(const __grid_constant__ Experts e) {
    __shared__ Group group;
    const Bank &bank = e.is_shared() ? e.shared : e.routed;
    find_group(group, e);
    if (group.size == 0)
        return take_turn();
    StripBlock<> block(e.layout, &bank.down, blockIdx.x);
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
    const int row = blockIdx.y, output = blockIdx.x * blockDim.x + threadIdx.x;
    const int first = row * e.routes.n_slots, lane = lane_index();
    const bool active =
        lane < e.routes.n_slots && __ldcg(e.routes.experts + first + lane) != NO_EXPERT;
    const float weight = active ? __ldcg(e.routes.weights + first + lane) : 0;
    const unsigned slots = __ballot_sync(ALL_LANES, active);
    const int at = min(output, e.width - 1);
    take_turn();
    float values[MAX_EXPERTS_USED], sum = 0;
#pragma unroll
    for (int i = 0; i < MAX_EXPERTS_USED; i++)
        values[i] = slots >> i & 1 ? e.routed.outputs[(first + i) * e.width + at] : 0;
    const float shared = e.shared.n_slots ? e.shared.outputs[row * e.width + at] : 0;
    const float x = e.x[row * e.width + at];
#pragma unroll
    for (int i = 0; i < MAX_EXPERTS_USED; i++)
        sum = fmaf(values[i], __shfl_sync(ALL_LANES, weight, i), sum);
    if (output < e.width)
        e.x[row * e.width + output] = x + (sum + shared);
}

struct Plan : Experts {
    Plan(Scratch &scratch, const op &o) : Experts() {
        const experts_op &what = o.experts;
        x = what.x, norm = what.norm, width = what.width, n_rows = o.n_rows, routes = what.routes;
        scratch.take<float>(n_rows * MAX_EXPERTS); /* the router's scores */
        const auto bank = [&](const ffn &f, int n_slots) {
            const size_t n_pairs = (size_t)n_rows * n_slots;
            float *hidden = scratch.take<float>(n_pairs * f.down.n_in);
            float *outputs = scratch.take<float>(n_pairs * width);
            return n_slots ? Bank{{Weights(f.gate), Weights(f.up)},
                                  Weights(f.down),
                                  hidden,
                                  outputs,
                                  n_slots}
                           : Bank{};
        };
        routed = bank(what.routed, routes.n_slots);
        shared = bank(what.shared, what.shared.gate.data ? 1 : 0);
        const size_t down_bytes =
            routed.n_slots * routed.down.plane_bytes + shared.down.plane_bytes;
        fetches_down = n_rows == 1 && down_bytes < 16 << 20;
    }

    /* Returns the grid: (blocks of strips, groups). */
    dim3 lay_out(const Device &device, const StripWork &work) {
        layout = StripLayout(device, work);
        n_shared_groups = work.n_planes * layout.n_groups(n_rows);
        return dim3(layout.n_blocks(work.n_strips), n_shared_groups + n_rows * work.n_slots);
    }

    template <class Kernel, class... More>
    void launch(Device &device, Kernel kernel, dim3 grid, More... more) const {
        device.launch(kernel, grid, layout.n_threads, layout.shared_bytes, Experts(*this), more...);
    }

    void launch_shared(Device &device, const op *route) {
        const Weights &gate = *shared.gate_and_up;
        StripWork work = {gate.n_strips, gate.n_tiles, n_rows, 1, 0, 2};
        work.light_warps = ROUTE_WARPS; /* so few fit beside the kernels before and after */
        work.warp_multiple = n_rows == 1 ? ROUTE_WARPS : 2 * ROUTE_WARPS;
        const dim3 grid = lay_out(device, work);
        const int n_teams = layout.n_threads / (ROUTE_WARPS * 32);
        const Router router =
            route ? Router(device, *route, n_teams * DECODE_ROUTE_EXPERTS) : Router{};
        launch(device, shared_gate_up, decode_route_blocks(router) + grid.x * grid.y, router);
    }

    void launch_grouped(Device &device, void (*kernel)(Experts), StripWork work) {
        if (n_rows * routed.n_slots > work.warp_multiple * 32)
            work.warp_multiple = MOST_PAIRS / 32; /* find_group has a thread for each */
        launch(device, kernel, lay_out(device, work));
    }
};

} // namespace

size_t experts_decode_bytes(const backend *base, const op *o) {
    return bytes_of<Plan>(base, o);
}

void run_experts_decode(backend *base, const op *o) {
    Device &device = device_of(base);
    Scratch scratch(device);
    Plan e(scratch, *o);
    if (e.shared.n_slots)
        e.launch_shared(device, experts_take_over(device.previous, o) ? device.previous : nullptr);
    if (const Weights &gate = *e.routed.gate_and_up; e.routed.n_slots)
        e.launch_grouped(device, routed_gate_up,
                         {gate.n_strips, gate.n_tiles, e.n_rows, 0, e.routed.n_slots, 2});
    e.launch_grouped(device, down,
                     {CEIL_DIV(e.width, STRIP_ROWS),
                      MAX(e.routed.down.n_tiles, e.shared.down.n_tiles), e.n_rows, e.shared.n_slots,
                      e.routed.n_slots});
    device.launch(add_outputs, dim3(CEIL_DIV(e.width, 128), e.n_rows), 128, 0, Experts(e));
}
