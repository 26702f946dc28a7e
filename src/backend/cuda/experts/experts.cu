/* `experts`. Many rows are grouped by expert, and each phase is then one product, in which the
 * shared expert rides along. */
#include "backend/cuda/experts/experts.cuh"

#include "backend/cuda/clamp.cuh"
#include "backend/cuda/products/product_layout.cuh"
#include "backend/cuda/products/strip_layout.cuh"

namespace {

static_assert(MAX_EXPERTS <= 1024, "group_pairs has a thread for each");

/* By a block: use(pair, its expert), for those that have one. */
template <class Use>
DEVICE void for_each_pair(const int32_t *experts, int n_pairs, Use use) {
    constexpr int AT_ONCE = 16;
    for (int first = threadIdx.x; first < n_pairs; first += AT_ONCE * blockDim.x) {
        int chosen[AT_ONCE];
#pragma unroll
        for (int i = 0, pair = first; i < AT_ONCE; i++, pair += blockDim.x)
            chosen[i] = pair < n_pairs ? experts[pair] : (int)NO_EXPERT;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (chosen[i] != NO_EXPERT)
                use(first + i * blockDim.x, chosen[i]);
    }
}

/* An expert's pairs are divided evenly among its blocks. They come in any order, since a row's
 * result does not depend on its neighbours. */
__global__ void __launch_bounds__(1024)
    group_pairs(Grouping g, const int32_t *experts, int n_pairs, int item_rows) {
    __shared__ int counts[1024], next[1024], n_used;
    const int expert = threadIdx.x;
    counts[expert] = 0;
    __syncthreads();
    take_turn();
    for_each_pair(experts, n_pairs, [&](int, int chosen) { atomicAdd(&counts[chosen], 1); });
    __syncthreads();

    /* One sum counts the earlier pairs in its high half, and the earlier blocks in its low. */
    const int count = counts[expert], n_blocks = CEIL_DIV(count, item_rows);
    const int64_t below = block_sum_below((int64_t)count << 32 | n_blocks);
    const int first = (int)(below >> 32), first_block = (int)below;
    const int block_rows = ROUND_UP(CEIL_DIV(count, max(n_blocks, 1)), ROW_STEP);
    next[expert] = first;
    for (int i = 0; i < n_blocks; i++)
        g.blocks[first_block + i] = {expert, first + i * block_rows,
                                     min(block_rows, count - i * block_rows)};
    if (expert == (int)blockDim.x - 1)
        n_used = first_block + n_blocks;
    __syncthreads();

    for (int block = n_used + threadIdx.x; block < g.n_blocks; block += blockDim.x)
        g.blocks[block] = {};
    for_each_pair(experts, n_pairs,
                  [&](int pair, int chosen) { g.order[atomicAdd(&next[chosen], 1)] = pair; });
}

/* The grid is (rows, stretches of columns). */
__global__ void add_weighted(float *x, const float *routed, const float *shared, routing routes,
                             int width) {
    const size_t row = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * 4;
    take_turn();
    if ((int)column >= width)
        return;
    float4 &result = *(float4 *)(x + row * width + column);
    const float4 before = result, last = shared ? load_4(shared + row * width + column) : float4{};
    float4 sum = {};
#pragma unroll 4
    for (size_t pair = row * routes.n_slots; pair < (row + 1) * routes.n_slots; pair++) {
        const bool active = routes.experts[pair] != NO_EXPERT;
        const float4 v = active ? load_4(routed + pair * width + column) : float4{};
        const float w = active ? routes.weights[pair] : 0;
        sum = {fmaf(v.x, w, sum.x), fmaf(v.y, w, sum.y), fmaf(v.z, w, sum.z), fmaf(v.w, w, sum.w)};
    }
    result = before + (sum + last);
}

/* The third step of the unfused variant. */
__global__ void activate(float *gate, const float *up, int width, float limit) {
    take_turn();
    const size_t row = (size_t)blockIdx.x * width;
    for (int i = threadIdx.x * 4; i < width; i += blockDim.x * 4)
        *(float4 *)(gate + row + i) = swiglu(load_4(gate + row + i), load_4(up + row + i), limit);
}

int largest_tile_bytes(const ffn &f) {
    if (!f.gate.data)
        return 0;
    return std::max({tile_bytes(f.gate.type), tile_bytes(f.up.type), tile_bytes(f.down.type)});
}

} // namespace

GroupedExperts::Bank::Bank(Scratch &scratch, const ffn &f, int pair_count, int width, bool fused)
    : n_pairs(pair_count), n_hidden(f.gate.n_out),
      hidden(scratch.take<float>((size_t)n_pairs * n_hidden)),
      up(fused ? nullptr : scratch.take<float>((size_t)n_pairs * n_hidden)),
      outputs(scratch.take<float>((size_t)n_pairs * width)),
      hidden_halves(scratch, n_pairs, n_hidden) {}

GroupedExperts::GroupedExperts(const Device &card, const op &operation, Cores which, bool fused)
    : device(const_cast<Device &>(card)), o(operation), cores(which), scratch(card),
      in(scratch, o.n_rows, o.experts.width, o.experts.norm),
      routed(scratch, o.experts.routed, o.n_rows * o.experts.routes.n_slots, in.stride, fused),
      shared(scratch, o.experts.shared, o.experts.shared.gate.data ? o.n_rows : 0, in.stride,
             fused),
      blocks(scratch.take<ExpertRows>(routed.n_pairs / ROW_STEP + MAX_EXPERTS)),
      order(scratch.take<int32_t>(routed.n_pairs)), shared_is_due(shared.n_pairs > 0) {}

void GroupedExperts::take_input() {
    launch_rounding(device, {in, o.experts.x, in.stride, o.n_rows});
}

void GroupedExperts::multiply_gate_and_up(const ffn *routed_ffn, const Grouping &groups,
                                          int item_rows) {
    Product product = {.item_rows = item_rows};
    const auto add = [&](const Bank &bank, const ffn &f, const Grouping &its_groups) {
        ProductPart gate(f.gate, in, {bank.hidden, bank.n_hidden}, o.n_rows);
        ProductPart up(f.up, in, {bank.up, bank.n_hidden}, o.n_rows);
        gate.groups = up.groups = its_groups;
        if (!bank.up) {
            product.with(gate.gating(f));
            return;
        }
        launch_product(device, Product{.item_rows = item_rows}.with(gate), cores);
        launch_product(device, Product{.item_rows = item_rows}.with(up), cores);
        device.launch(activate, bank.n_pairs, 128, 0, bank.hidden, bank.up, bank.n_hidden, f.limit);
    };
    if (shared_is_due)
        add(shared, o.experts.shared, {});
    if (routed_ffn)
        add(routed, *routed_ffn, groups);
    if (product.n_parts > 0)
        launch_product(device, product, cores);
}

/* The routed experts if they are given, and the shared one if it is still due. */
void GroupedExperts::multiply_both(const ffn *routed_ffn, const int32_t *planes, Grouping groups,
                                   int item_rows) {
    multiply_gate_and_up(routed_ffn, groups, item_rows);
    const auto rounding = [](const Bank &bank, bool is_used, const int32_t *its_planes) {
        return Rounding{bank.hidden_halves, bank.hidden, bank.n_hidden, is_used ? bank.n_pairs : 0,
                        its_planes};
    };
    launch_rounding(device, rounding(shared, shared_is_due, nullptr),
                    rounding(routed, routed_ffn != nullptr, planes));

    Product product = {.item_rows = item_rows};
    if (shared_is_due)
        product.with(
            {o.experts.shared.down, shared.hidden_halves, {shared.outputs, in.stride}, o.n_rows});
    if (routed_ffn) {
        ProductPart down(routed_ffn->down, routed.hidden_halves, {routed.outputs, in.stride},
                         o.n_rows);
        down.groups = groups;
        down.groups.pairs_per_row = 1, down.groups.is_settled = true;
        product.with(down);
    }
    launch_product(device, product, cores);
    shared_is_due = false;
}

void GroupedExperts::multiply_routed(const ffn &f, const int32_t *planes, int n_experts,
                                     int n_pairs) {
    const int tile = MAX(largest_tile_bytes(f), largest_tile_bytes(o.experts.shared));
    const int rows = expert_item_rows(device, cores, n_pairs / MAX(n_experts, 1), tile);
    const Grouping groups = {blocks, order, MAX(n_pairs / rows + MIN(n_experts, n_pairs), 1),
                             o.experts.routes.n_slots};
    const int n_threads = MIN(ROUND_UP(MAX(f.gate.n_planes, routed.n_pairs / 2 + 1), 32), 1024);
    device.launch(group_pairs, 1, n_threads, 0, groups, planes, routed.n_pairs, rows);
    multiply_both(&f, planes, groups, rows);
}

void GroupedExperts::add_outputs(const int32_t *planes) {
    if (shared_is_due)
        multiply_both(nullptr, nullptr, {}, 0);
    routing routes = o.experts.routes;
    routes.experts = (int32_t *)planes;
    device.launch(add_weighted, dim3(o.n_rows, CEIL_DIV(in.stride, 128 * 4)), 128, 0, o.experts.x,
                  routed.outputs, shared.n_pairs ? shared.outputs : nullptr, routes, in.stride);
}

size_t experts_fused_bytes(const backend *base, const op *o) {
    op few = *o;
    few.n_rows = MIN(o->n_rows, GROUP_ROWS);
    return MAX(GroupedExperts(device_of(base), *o, Cores::MMA, true).scratch_bytes(),
               experts_by_strips_bytes(base, &few));
}

size_t experts_unfused_bytes(const backend *base, const op *o) {
    return GroupedExperts(device_of(base), *o, Cores::MMA, false).scratch_bytes();
}

void run_experts(Device &device, const op &o, Cores cores, bool fused) {
    const experts_op &what = o.experts;
    if (fused && experts_suit_strips(device, o))
        return run_experts_by_strips(device, o);
    GroupedExperts steps(device, o, cores, fused);
    steps.take_input();
    if (what.routes.n_slots)
        steps.multiply_routed(what.routed, what.routes.experts, what.routed.gate.n_planes,
                              o.n_rows * what.routes.n_slots);
    steps.add_outputs(what.routes.experts);
}
