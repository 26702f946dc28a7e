/* `experts` in prefill: rows are grouped by expert, and each phase is one product. */
#include "backend/cuda/experts/experts_prefill.cuh"

#include "backend/cuda/clamp.cuh"
#include "backend/cuda/products/product.cuh"
#include "backend/cuda/split/split.cuh"

namespace {

static_assert(MAX_EXPERTS <= 1024, "group_pairs has a thread for each");

/* Pairs come in any order within a group: a row's result does not depend on its neighbours. */
__global__ void __launch_bounds__(1024)
    group_pairs(Grouping g, const int32_t *experts, int n_pairs) {
    __shared__ int counts[1024], next[1024], n_used;
    const int expert = threadIdx.x;
    counts[expert] = 0;
    __syncthreads();
    await_earlier_kernels();
#pragma unroll 8
    for (int pair = threadIdx.x; pair < n_pairs; pair += blockDim.x)
        if (experts[pair] != NO_EXPERT)
            atomicAdd(&counts[experts[pair]], 1);
    __syncthreads();

    const int count = counts[expert], n_blocks = CEIL_DIV(count, g.rows_per_block);
    const int first_block = block_sum_below(n_blocks), first = first_block * g.rows_per_block;
    next[expert] = first;
    for (int i = 0; i < n_blocks; i++) {
        const int done = i * g.rows_per_block;
        g.blocks[first_block + i] = {expert, first + done, min(g.rows_per_block, count - done)};
    }
    if (expert == 1023)
        n_used = first_block + n_blocks;
    __syncthreads();

    for (int block = n_used + threadIdx.x; block < g.n_blocks; block += blockDim.x)
        g.blocks[block] = {};
#pragma unroll 8
    for (int pair = threadIdx.x; pair < n_pairs; pair += blockDim.x)
        if (experts[pair] != NO_EXPERT)
            g.order[atomicAdd(&next[experts[pair]], 1)] = pair;
}

__global__ void add_weighted(float *x, const float *outputs, routing routes, int width) {
    await_earlier_kernels();
    const int first = blockIdx.x * routes.n_slots;
    for (int i = threadIdx.x * 4; i < width; i += blockDim.x * 4) {
        float4 sum = {};
#pragma unroll 4
        for (int pair = first; pair < first + routes.n_slots; pair++)
            if (routes.experts[pair] != NO_EXPERT)
                sum = sum + load_4(outputs + (size_t)pair * width + i) * routes.weights[pair];
        float4 &result = *(float4 *)(x + (size_t)blockIdx.x * width + i);
        result = result + sum;
    }
}

/* The third step of the unfused variant. */
__global__ void activate(float *gate, const float *up, int width, float limit) {
    await_earlier_kernels();
    const size_t row = (size_t)blockIdx.x * width;
    for (int i = threadIdx.x * 4; i < width; i += blockDim.x * 4)
        *(float4 *)(gate + row + i) = swiglu(load_4(gate + row + i), load_4(up + row + i), limit);
}

/* The routed experts and the shared one use the hidden buffers in turn. */
struct Buffers {
    HalfRows in, hidden_halves;
    float *hidden, *up, *outputs;
    ExpertRows *blocks;
    int32_t *order;

    Buffers(Scratch &scratch, const op &o, bool fused) : in(scratch, o.n_rows, o.experts.width) {
        const experts_op &what = o.experts;
        const size_t n_pairs = (size_t)o.n_rows * what.routes.n_slots;
        const size_t n_hidden =
            MAX(n_pairs * what.routed.gate.n_out, (size_t)o.n_rows * what.shared.gate.n_out);
        hidden = scratch.take<float>(n_hidden);
        up = fused ? nullptr : scratch.take<float>(n_hidden);
        hidden_halves.values = scratch.take<Half>(n_hidden);
        hidden_halves.factors = scratch.take<float>(MAX(n_pairs, (size_t)o.n_rows));
        outputs = scratch.take<float>(n_pairs * what.width);
        blocks = scratch.take<ExpertRows>(n_pairs / FEWEST_BLOCK_ROWS + MAX_EXPERTS);
        order = scratch.take<int32_t>(n_pairs + MAX_EXPERTS * MOST_BLOCK_ROWS);
    }
};

Buffers buffers_of(const Device &device, const op &o, bool fused) {
    Scratch scratch(device);
    return Buffers(scratch, o, fused);
}

void launch_ffn(Device &device, Cores cores, const Buffers &b, const ffn &f, int n_rows,
                Grouping groups, const Output &out, const int32_t *planes) {
    const int n_hidden = f.gate.n_out, n_pairs = n_rows * MAX(groups.pairs_per_row, 1);
    Product first(b.in, n_rows);
    first.with(f.gate, {b.hidden, n_hidden}).with(f.up, {b.up, n_hidden});
    first.gated = !b.up;
    first.limit = f.limit;
    first.groups = groups;
    launch_product(device, first, cores);
    if (b.up)
        device.launch(activate, n_pairs, 128, 0, b.hidden, b.up, n_hidden, f.limit);

    HalfRows hidden = b.hidden_halves;
    hidden.stride = n_hidden;
    launch_to_halves(device, hidden, b.hidden, {}, n_pairs, planes);
    Product second(hidden, n_rows);
    second.groups = groups;
    second.groups.pairs_per_row = 1;
    launch_product(device, second.with(f.down, out), cores);
}

size_t scratch_bytes(const backend *base, const op *o, bool fused) {
    Scratch scratch(device_of(base));
    Buffers(scratch, *o, fused);
    return scratch.used;
}

} // namespace

size_t experts_fused_bytes(const backend *base, const op *o) {
    return scratch_bytes(base, o, true);
}

size_t experts_unfused_bytes(const backend *base, const op *o) {
    return scratch_bytes(base, o, false);
}

ExpertsPrefill::ExpertsPrefill(Device &card, const op &operation, Cores which, bool is_fused)
    : device(card), o(operation), cores(which), fused(is_fused) {
    launch_to_halves(device, buffers_of(device, o, fused).in, o.experts.x, o.experts.norm,
                     o.n_rows);
}

void ExpertsPrefill::multiply_routed(const ffn &f, const int32_t *planes, int n_experts,
                                     int n_pairs) {
    const Buffers b = buffers_of(device, o, fused);
    const int n_slots = o.experts.routes.n_slots,
              rows = rows_per_expert_block(cores, n_pairs / n_experts);
    const Grouping groups = {b.blocks, b.order, n_pairs / rows + MIN(n_experts, n_pairs), rows,
                             n_slots};
    device.launch(group_pairs, 1, 1024, 0, groups, planes, o.n_rows * n_slots);
    launch_ffn(device, cores, b, f, o.n_rows, groups, {b.outputs, o.experts.width}, planes);
}

void ExpertsPrefill::add_routed(const int32_t *planes) {
    routing routes = o.experts.routes;
    routes.experts = (int32_t *)planes;
    device.launch(add_weighted, o.n_rows, 256, 0, o.experts.x, buffers_of(device, o, fused).outputs,
                  routes, o.experts.width);
}

void ExpertsPrefill::add_shared() {
    launch_ffn(device, cores, buffers_of(device, o, fused), o.experts.shared, o.n_rows, {},
               {o.experts.x, o.experts.width, Write::ADD}, nullptr);
}

void run_experts_prefill(Device &device, const op &o, Cores cores, bool fused) {
    const experts_op &what = o.experts;
    ExpertsPrefill steps(device, o, cores, fused);
    if (split_layer_of(device, &o)) {
        run_split_prefill(device, o, steps);
    } else if (what.routes.n_slots) {
        steps.multiply_routed(what.routed, what.routes.experts, what.routed.gate.n_planes,
                              o.n_rows * what.routes.n_slots);
        steps.add_routed(what.routes.experts);
    }
    if (what.shared.gate.data)
        steps.add_shared();
}
