/* `experts` in decode, in two phases: gate + up + SiLU, then down + weighted sum + residual. The
 * shared expert's first phase is a launch of its own, which runs beside the router.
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
    float *hidden; /* [pairs, down.n_in] */

    int n_slots; /* 0: absent */
};

struct Experts {
    float *x;
    rms_norm norm;
    int width, n_rows;
    routing routes;
    Bank routed, shared;
    StripLayout layout;
    int n_shared_groups;
    float *outputs; /* [n_rows, n_outputs, width]: each slot's, weighted, and the shared expert's */
    int n_outputs;
    bool x_is_ready; /* before the wait */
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
    StripBlock<2> block(e.layout, bank.gate_and_up, blockIdx.x);
    /* Before the routes are known, the rows are too if there is only one. */
    const bool stages_early = e.x_is_ready && (e.is_shared() || e.n_rows == 1);
    if (e.is_shared()) {
        if (e.x_is_ready)
            let_next_kernel_start();
        block.fetch_weights(0, e.norm);
        find_group(group, e);
    }
    const auto stage = [&] {
        block.stage(e.n_rows == 1 ? 1 : group.size, e.norm, [&](int row, int column) {
            return load_inputs(e.x + (e.n_rows == 1 ? 0 : group.rows[row]) * e.width + column);
        });
    };
    if (stages_early)
        stage();
    if (!(e.is_shared() && e.x_is_ready))
        take_turn();
    if (!e.is_shared()) {
        find_group(group, e);
        if (group.size == 0)
            return;
        block.fetch_weights(group.expert);
    }
    if (!stages_early)
        stage();
    block.multiply(group.size, e.norm, [&](int row, int output, const float *values) {
        bank.hidden[group.pairs[row] * bank.down.n_in + output] = swiglu(values[0], values[1]);
    });
    await_earlier_kernels();
}

/* Adds the outputs of these strips to x: in slot order, and then the shared expert's. */
DEVICE void add_outputs(const Experts &e, int first, int end) {
    const int teams = e.n_rows == 1 ? 1 : warp_count(), team_size = e.n_rows == 1 ? blockDim.x : 32;
    for (int row = e.n_rows == 1 ? 0 : warp_index(); row < e.n_rows; row += teams)
#pragma unroll 1
        for (int output = first + (threadIdx.x & (team_size - 1)); output < end;
             output += team_size) {
            const float *outputs = e.outputs + row * e.n_outputs * e.width + output;
            float values[MAX_EXPERTS_USED + 1], sum = 0;
#pragma unroll
            for (int i = 0; i <= MAX_EXPERTS_USED; i++)
                values[i] = i < e.n_outputs ? __ldcg(outputs + i * e.width) : 0;
#pragma unroll
            for (const float value : values)
                sum += value;
            atomicAdd(e.x + row * e.width + output, sum); /* the only writer; it spares a load */
        }
}

/* The routes are ready before the wait: gate_up let this start only after its own. Of the blocks
 * that have the same strips, the last to finish adds up. */
__global__ void __launch_bounds__(MOST_STRIP_THREADS) down(const __grid_constant__ Experts e) {
    __shared__ Group group;
    __shared__ float weights[GROUP_ROWS];
    const Bank &bank = e.is_shared() ? e.shared : e.routed;
    find_group(group, e);
    StripBlock<> block(e.layout, &bank.down, blockIdx.x);
    if (group.size)
        block.fetch_weights(group.expert);
    if ((int)threadIdx.x < group.size)
        weights[threadIdx.x] =
            e.is_shared() ? 1 : __ldcg(e.routes.weights + group.pairs[threadIdx.x]);
    const auto outputs_of = [&](int row, int pair) {
        const int slot = e.is_shared() ? e.n_outputs - 1 : pair - row * bank.n_slots;
        return e.outputs + (row * e.n_outputs + slot) * e.width;
    };
    const int first = blockIdx.x * e.layout.strips_per_block * STRIP_ROWS;
    const int end = min(first + e.layout.strips_per_block * STRIP_ROWS, e.width);
    take_turn();

    if (group.size) {
        block.stage(group.size, {}, [&](int row, int column) {
            return load_inputs(bank.hidden + group.pairs[row] * bank.down.n_in + column);
        });
        block.multiply(group.size, {}, [&](int row, int output, const float *value) {
            outputs_of(group.rows[row], group.pairs[row])[output] = *value * weights[row];
        });
    } else if (group.expert == NO_EXPERT) {
        const int pair = blockIdx.y - e.n_shared_groups;
        for (int output = first + threadIdx.x; output < end; output += blockDim.x)
            outputs_of(pair / bank.n_slots, pair)[output] = 0;
    }
    if (is_last_block(e.tickets + blockIdx.x, gridDim.y))
        add_outputs(e, first, end);
}

struct Plan : Experts {
    Plan(Scratch &scratch, const op &o) : Experts() {
        const experts_op &what = o.experts;
        x = what.x, norm = what.norm, width = what.width, n_rows = o.n_rows, routes = what.routes;
        scratch.take<float>(n_rows * MAX_EXPERTS); /* the router's, which may still be running */
        const auto bank = [&](const ffn &f, int n_slots) {
            float *hidden = scratch.take<float>((size_t)n_rows * n_slots * f.down.n_in);
            return n_slots
                       ? Bank{{Weights(f.gate), Weights(f.up)}, Weights(f.down), hidden, n_slots}
                       : Bank{};
        };
        routed = bank(what.routed, routes.n_slots);
        shared = bank(what.shared, what.shared.gate.data ? 1 : 0);
        n_outputs = routed.n_slots + shared.n_slots;
        outputs = scratch.take<float>((size_t)n_rows * n_outputs * width);
    }

    void launch(Device &device, void (*kernel)(Experts), const StripWork &work) {
        layout = StripLayout(device, work);
        n_shared_groups = work.n_planes * layout.n_groups(n_rows);
        const dim3 grid(layout.n_blocks(work.n_strips), n_shared_groups + n_rows * work.n_slots);
        device.launch(kernel, grid, layout.n_threads, layout.shared_bytes, (Experts) * this);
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
    e.tickets = device.tickets;
    e.x_is_ready = device.after_route && e.routed.n_slots;
    if (const Weights &gate = *e.shared.gate_and_up; e.shared.n_slots) {
        e.launch(device, gate_up, {gate.n_strips, gate.n_tiles, e.n_rows, 1, 0, 2});
        e.x_is_ready = true;
    }
    if (const Weights &gate = *e.routed.gate_and_up; e.routed.n_slots)
        e.launch(device, gate_up, {gate.n_strips, gate.n_tiles, e.n_rows, 0, e.routed.n_slots, 2});
    e.launch(device, down,
             {CEIL_DIV(e.width, STRIP_ROWS), MAX(e.routed.down.n_tiles, e.shared.down.n_tiles),
              e.n_rows, e.shared.n_slots, e.routed.n_slots});
}
