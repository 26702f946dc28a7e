/* `experts` in decode, in two launches: gate + up + SiLU, then down + weighted sum + residual.
 *
 * A pair is a row and one of its slots, numbered row * n_slots + slot. The pairs that chose the
 * same expert form groups of up to 8, each led by its first pair, so an expert is read once. */
#include "backend/cuda/operations.cuh"
#include "backend/cuda/strip.cuh"

namespace {

/* The routed experts, or the shared one, whose pairs are simply the rows. */
struct Bank {
    Weights gate, up, down;
    Sharing down_sharing;
    float *hidden; /* [pairs, gate.n_out] */
    int n_slots;   /* 0: absent */
};

struct Experts {
    float *x;
    rms_norm norm;
    int width, n_rows;
    routing routes;
    Bank routed, shared;
    Sharing gate_sharing;
    float *spilled_parts; /* for each block, where they do not fit its shared memory */
    int groups_offset, parts_offset;

    HOST_DEVICE int n_pairs() const {
        return n_rows * routed.n_slots;
    }
    HOST_DEVICE int n_shared_groups() const {
        return shared.n_slots * CEIL_DIV(n_rows, GROUP_ROWS);
    }
    /* A part is the 16 outputs that one warp computes for one pair. */
    HOST_DEVICE int n_routed_parts() const {
        return n_pairs() * routed.down_sharing.n_parts;
    }
    HOST_DEVICE int n_parts() const {
        return n_routed_parts() + n_rows * shared.down_sharing.n_parts;
    }
};

/* Held by a warp: lane i has the group's i-th pair. */
struct Group {
    int expert, size, pair;
};

DEVICE Group shared_group(int index, int n_rows) {
    return {0, min(GROUP_ROWS, n_rows - index * GROUP_ROWS), index * GROUP_ROWS + lane_index()};
}

/* The group that `leader` leads; empty if it leads none. */
DEVICE Group routed_group(const int32_t *experts, int n_pairs, int leader) {
    const int lane = lane_index();
    const auto choice = [&](int pair) {
        return pair < n_pairs ? __ldcg(experts + pair) : (int)NO_EXPERT;
    };
    int chosen = choice(lane), n_earlier = 0;
    Group group = {choice(leader), 0, leader};
    if (group.expert == NO_EXPERT)
        return group;
    for (int first = 0; first < n_pairs; first += 32) {
        const bool same = chosen == group.expert, earlier = first + lane < leader;
        chosen = choice(first + 32 + lane);
        n_earlier += __popc(__ballot_sync(ALL_LANES, same && earlier));
        unsigned members = __ballot_sync(ALL_LANES, same && !earlier);
        for (; members && group.size < GROUP_ROWS; members &= members - 1)
            if (lane == group.size++)
                group.pair = first + __ffs(members) - 1;
    }
    if (n_earlier % GROUP_ROWS)
        group.size = 0;
    return group;
}

/* A block has one strip of one group: half of its warps take the gate and half the up matrix. */
__global__ void __launch_bounds__(512, 2) gate_up(const __grid_constant__ Experts e) {
    const bool is_shared = (int)blockIdx.y < e.n_shared_groups();
    const Bank &bank = is_shared ? e.shared : e.routed;
    const Sharing &sharing = e.gate_sharing;
    const int strip = blockIdx.x;
    const auto own_tiles = [&](int expert) {
        return TileRun(warp_index() < sharing.n_parts ? bank.gate : bank.up, expert, strip,
                       warp_index() % sharing.n_parts, sharing.tiles_per_part);
    };
    const bool inside = strip < bank.gate.n_strips;
    if (is_shared && inside)
        own_tiles(0).prefetch();
    await_earlier_kernels();
    let_next_kernel_start(); /* only now: `down` reads the routes before it waits */

    const Group group =
        is_shared ? shared_group(blockIdx.y, e.n_rows)
                  : routed_group(e.routes.experts, e.n_pairs(), blockIdx.y - e.n_shared_groups());
    if (!inside || group.size == 0)
        return;
    const TileRun tiles = own_tiles(group.expert);
    if (!is_shared)
        tiles.prefetch();
    multiply_strip(sharing.space(warp_index()), tiles,
                   {e.x, group.pair / bank.n_slots * e.width, group.size, e.norm.weight});
    __syncthreads();

    const int local = lane_index() % STRIP_ROWS, output = strip * STRIP_ROWS + local;
    for (int first = warp_index() * 2; first < group.size; first += warp_count() * 2) {
        const int row = first + lane_index() / STRIP_ROWS;
        const int pair = __shfl_sync(ALL_LANES, group.pair, row);
        if (row < group.size && output < bank.gate.n_out)
            bank.hidden[pair * bank.gate.n_out + output] =
                swiglu(sharing.total(0, row, local, e.norm, e.width),
                       sharing.total(1, row, local, e.norm, e.width));
    }
}

struct ListedGroup {
    int16_t expert, size, pairs[GROUP_ROWS];
};

/* Lists the routed groups in shared memory, in any order, and returns their number. */
DEVICE int list_groups(ListedGroup *list, const Experts &e) {
    __shared__ int n_groups;
    if (threadIdx.x == 0)
        n_groups = 0;
    __syncthreads();
    for (int leader = warp_index(); leader < e.n_pairs(); leader += warp_count()) {
        const Group group = routed_group(e.routes.experts, e.n_pairs(), leader);
        if (group.size == 0)
            continue;
        const int at = __shfl_sync(ALL_LANES, lane_index() ? 0 : atomicAdd(&n_groups, 1), 0);
        if (lane_index() == 0)
            list[at].expert = (int16_t)group.expert, list[at].size = (int16_t)group.size;
        if (lane_index() < GROUP_ROWS)
            list[at].pairs[lane_index()] = (int16_t)group.pair;
    }
    __syncthreads();
    return n_groups;
}

/* What a warp does at a time in `down`: one part of one group. */
struct Job {
    const Bank *bank;
    Group group;
    int part;

    DEVICE Job(const Experts &e, const ListedGroup *list, int index) {
        const int routed_index = index - e.n_shared_groups() * e.shared.down_sharing.n_parts;
        bank = routed_index < 0 ? &e.shared : &e.routed;
        index = routed_index < 0 ? index : routed_index;
        const int which = index / bank->down_sharing.n_parts;
        part = index % bank->down_sharing.n_parts;
        group = routed_index < 0 ? shared_group(which, e.n_rows)
                                 : Group{list[which].expert, list[which].size,
                                         list[which].pairs[lane_index() % GROUP_ROWS]};
    }
    DEVICE TileRun tiles() const {
        return TileRun(bank->down, group.expert, blockIdx.x, part,
                       bank->down_sharing.tiles_per_part);
    }
};

/* One output of one row: its experts' parts, added in slot order, then the shared expert's. */
DEVICE float weighted_sum(const Experts &e, const float *parts, int row) {
    const auto add_parts = [&](int first, int count) {
        float sum = 0;
        for (int i = first; i < first + count; i++)
            sum += parts[i * STRIP_ROWS];
        return sum;
    };
    const int n_routed = e.routed.down_sharing.n_parts, n_shared = e.shared.down_sharing.n_parts;
    float sum = 0;
    for (int pair = row * e.routed.n_slots; pair < (row + 1) * e.routed.n_slots; pair++) {
        const float weight = e.routes.weights[pair];
        if (e.routes.experts[pair] != NO_EXPERT)
            sum = fmaf(weight, add_parts(pair * n_routed, n_routed), sum);
    }
    return sum + add_parts(e.n_routed_parts() + row * n_shared, n_shared);
}

/* A block has one strip of the output, for all rows and all their experts. */
__global__ void __launch_bounds__(512, 2) down(const __grid_constant__ Experts e) {
    let_next_kernel_start();
    auto *list = (ListedGroup *)(shared_memory() + e.groups_offset);
    const int n_jobs = list_groups(list, e) * e.routed.down_sharing.n_parts +
                       e.n_shared_groups() * e.shared.down_sharing.n_parts;
    if (warp_index() < n_jobs)
        Job(e, list, warp_index()).tiles().prefetch();
    await_earlier_kernels();

    float *parts = e.spilled_parts ? e.spilled_parts + (size_t)blockIdx.x * e.n_parts() * STRIP_ROWS
                                   : (float *)(shared_memory() + e.parts_offset);
    uint8_t *space = e.gate_sharing.space(warp_index());
    for (int index = warp_index(); index < n_jobs; index += warp_count()) {
        if (index + warp_count() < n_jobs)
            Job(e, list, index + warp_count()).tiles().prefetch();
        const Job job(e, list, index);
        const Bank &bank = *job.bank;
        const int own_part = (job.bank == &e.shared ? e.n_routed_parts() : 0) +
                             job.group.pair * bank.down_sharing.n_parts + job.part;
        multiply_strip(space, job.tiles(),
                       {bank.hidden, job.group.pair * bank.down.n_in, job.group.size, nullptr});
        __syncwarp();
        for (int row = 0; row < job.group.size; row++) {
            const int part = __shfl_sync(ALL_LANES, own_part, row);
            if (lane_index() < STRIP_ROWS)
                parts[part * STRIP_ROWS + lane_index()] =
                    sums_at(space, row).products[lane_index()];
        }
        __syncwarp();
    }
    __syncthreads();

    for (int i = threadIdx.x; i < e.n_rows * STRIP_ROWS; i += blockDim.x) {
        const int row = i / STRIP_ROWS, output = blockIdx.x * STRIP_ROWS + i % STRIP_ROWS;
        if (output < e.width)
            e.x[row * e.width + output] += weighted_sum(e, parts + i % STRIP_ROWS, row);
    }
}

constexpr int MOST_DOWN_WARPS = 16, MOST_PART_BYTES = 16 << 10;

struct Plan : Experts {
    Plan(Scratch &scratch, const op &o) : Experts() {
        const experts_op &what = o.experts;
        x = what.x, norm = what.norm, width = what.width, n_rows = o.n_rows, routes = what.routes;
        const int n_shared = what.shared.gate.data ? 1 : 0;
        const int most_parts =
            knob("DOWN_PARTS", MOST_DOWN_WARPS) / MAX(routes.n_slots + n_shared, 1);
        const auto bank = [&](const ffn &f, int n_slots) {
            if (n_slots == 0)
                return Bank{};
            const Weights down_weights(f.down);
            return Bank{Weights(f.gate),
                        Weights(f.up),
                        down_weights,
                        Sharing(down_weights.n_tiles, most_parts, n_rows),
                        scratch.take<float>((size_t)n_rows * n_slots * f.gate.n_out),
                        n_slots};
        };
        routed = bank(what.routed, routes.n_slots);
        shared = bank(what.shared, n_shared);
        gate_sharing = Sharing(CEIL_DIV(width, TILE_COLUMNS), knob("GATE_PARTS", 2), n_rows);
        if (part_bytes() > MOST_PART_BYTES)
            spilled_parts = (float *)scratch.take<uint8_t>(n_strips() * part_bytes());
    }
    int n_strips() const {
        return CEIL_DIV(width, STRIP_ROWS);
    }
    size_t part_bytes() const {
        return (size_t)n_parts() * STRIP_ROWS * sizeof(float);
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
    const int n_groups = e.n_shared_groups() + e.n_pairs(), warp_bytes = e.gate_sharing.warp_bytes;
    if (n_groups == 0)
        return;
    const int n_gate_warps = 2 * e.gate_sharing.n_parts;
    device.launch(gate_up, dim3(MAX(e.routed.gate.n_strips, e.shared.gate.n_strips), n_groups),
                  n_gate_warps * 32, n_gate_warps * warp_bytes, (Experts)e);

    /* As many warps as have work, fit, and leave room for all the blocks at once. */
    const int list_bytes = e.n_pairs() * sizeof(ListedGroup);
    const int part_bytes = e.spilled_parts ? 0 : e.part_bytes();
    const int blocks_at_once = CEIL_DIV(e.n_strips(), device.n_multiprocessors);
    int n_warps = MIN(MAX(32 / blocks_at_once, 8), MOST_DOWN_WARPS);
    n_warps = MIN(n_warps, e.n_parts());
    n_warps = MIN(n_warps, (device.shared_limit - 1024 - list_bytes - part_bytes) / warp_bytes);
    e.parts_offset = n_warps * warp_bytes;
    e.groups_offset = e.parts_offset + part_bytes;
    device.launch(down, e.n_strips(), n_warps * 32, e.groups_offset + list_bytes, (Experts)e);
}
