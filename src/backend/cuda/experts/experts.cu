/* `experts`. Many rows are grouped by expert, and each phase is then one product, which includes
 * the shared expert. A pair is a row and one of its slots. */
#include "backend/cuda/clamp.cuh"
#include "backend/cuda/experts/forms.cuh"
#include "backend/cuda/products/product.cuh"
#include "backend/cuda/products/product_layout.cuh"
#include "backend/cuda/products/strip_layout.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int SORTER_PAIRS = 8 * THREADS, MOST_SORTERS = 8;
/* Sizes are in rows. */
constexpr int SIZE_STEP = 8, N_SIZES = most_item_rows(Cores::WGMMA) / SIZE_STEP + 1;

/* What precedes the products: the rows are rounded, and the pairs sorted by expert. */
struct Preparation {
    HalfRows in;
    const float *x;
    const int32_t *experts; /* Each pair's expert. */
    Grouping groups;
    int n_pairs, n_experts, item_rows;
    int n_sorters; /* The blocks that sort the pairs. */
    /* That evens out the multiprocessors' work if experts have one block each. */
    bool lists_by_size;
};

/* A block calls use(pair, its expert) for those from `start` to `end` that have one. */
template <class Use>
DEVICE void for_each_pair(const int32_t *experts, int start, int end, Use use) {
    constexpr int AT_ONCE = 8;
    for (int first = start + threadIdx.x; first < end; first += AT_ONCE * THREADS) {
        int chosen[AT_ONCE];
#pragma unroll
        for (int i = 0, pair = first; i < AT_ONCE; i++, pair += THREADS)
            chosen[i] = pair < end ? __ldcg(experts + pair) : (int)NO_EXPERT;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (chosen[i] != NO_EXPERT)
                use(first + i * THREADS, chosen[i]);
    }
}

/* Divides an expert's pairs evenly among its blocks, in sizes that the product multiplies whole. */
DEVICE void divide(ExpertRows *blocks, ExpertRows left, int item_rows) {
    for (int n_blocks = CEIL_DIV(left.count, item_rows); n_blocks > 0; n_blocks--) {
        const int even = CEIL_DIV(left.count, n_blocks);
        const int count = min(ROUND_UP(even, even > 64 ? 2 * ROW_STEP : ROW_STEP), left.count);
        *blocks++ = {left.expert, left.first, count};
        left.first += count, left.count -= count;
    }
}

/* Each sorter counts all the pairs and places its own share of them, and the first also lists the
 * blocks of rows. An expert's pairs come in any order, since a row's result does not depend on its
 * neighbours. A thread has a run of consecutive experts. */
DEVICE void sort_pairs(const Preparation &p) {
    __shared__ int earlier[MAX_EXPERTS], later[MAX_EXPERTS], blocks_of_size[N_SIZES], n_used;
    const int per_thread = CEIL_DIV(p.n_experts, THREADS), first_expert = threadIdx.x * per_thread;
    const int share = CEIL_DIV(p.n_pairs, p.n_sorters), start = blockIdx.x * share;
    for (int expert = first_expert; expert < first_expert + per_thread; expert++)
        earlier[expert] = later[expert] = 0;
    if (threadIdx.x < N_SIZES)
        blocks_of_size[threadIdx.x] = 0;
    __syncthreads();
    follow_previous_kernel();
    for_each_pair(p.experts, 0, p.n_pairs, [&](int pair, int expert) {
        atomicAdd((pair < start ? earlier : later) + expert, 1);
    });
    __syncthreads();

    /* One sum counts the pairs in its high half, and the blocks in its low. */
    int64_t own = 0;
    for (int expert = first_expert; expert < first_expert + per_thread; expert++) {
        const int count = earlier[expert] + later[expert];
        own += (int64_t)count << 32 | CEIL_DIV(count, p.item_rows);
    }
    const int n_own_blocks = (int)own;
    const int size = CEIL_DIV((int)(own >> 32), max(n_own_blocks, 1) * SIZE_STEP);
    int block = p.lists_by_size && own ? atomicAdd(blocks_of_size + size, n_own_blocks) : 0;
    const int64_t below = block_sum_below(own);
    int first = (int)(below >> 32);
    if (p.lists_by_size)
        for (int larger = size + 1; larger < N_SIZES; larger++)
            block += blocks_of_size[larger];
    else
        block = (int)below;
    for (int expert = first_expert; expert < first_expert + per_thread; expert++) {
        const int count = earlier[expert] + later[expert];
        if (blockIdx.x == 0)
            divide(p.groups.blocks + block, {expert, first, count}, p.item_rows);
        earlier[expert] += first;
        first += count, block += CEIL_DIV(count, p.item_rows);
    }
    if (threadIdx.x == THREADS - 1)
        n_used = (int)(below + own);
    __syncthreads();

    for_each_pair(p.experts, start, min(start + share, p.n_pairs), [&](int pair, int expert) {
        p.groups.order[atomicAdd(&earlier[expert], 1)] = pair;
    });
    for (int i = n_used + threadIdx.x; blockIdx.x == 0 && i < p.groups.n_blocks; i += THREADS)
        p.groups.blocks[i] = {};
}

/* The first blocks sort, and each of the others rounds a row. */
__global__ void __launch_bounds__(THREADS) prepare_rows(const __grid_constant__ Preparation p) {
    const int row = (int)blockIdx.x - p.n_sorters;
    if (row < 0)
        return sort_pairs(p);
    follow_previous_kernel();
    p.in.round_row(row, p.x + (size_t)row * p.in.stride);
}

/* The grid is (rows, stretches of columns). */
__global__ void add_weighted(float *x, const float *routed, const float *shared, routing routes,
                             int width) {
    let_next_kernel_start();
    const int own_column = (blockIdx.y * blockDim.x + threadIdx.x) * 4;
    const size_t row = blockIdx.x, column = min(own_column, width - 4);
    /* Lane i has slot i. The router ended before the previous kernel let this one start. */
    const Slot own = stored_slot(routes, blockIdx.x);
    const size_t first = row * routes.n_slots;
    const bool is_on = own.expert != NO_EXPERT;
    const float own_weight = is_on ? own.weight : 0;
    const unsigned are_on = __ballot_sync(ALL_LANES, is_on);
    await_earlier_kernels();

    float4 &result = *(float4 *)(x + row * width + column);
    const float4 before = own_column < width ? result : float4{};
    const float4 last = shared ? load_4(shared + row * width + column) : float4{};
    float4 sum = {};
#pragma unroll 4
    for (int slot = 0; slot < routes.n_slots; slot++) {
        const float4 v =
            are_on >> slot & 1 ? load_4(routed + (first + slot) * width + column) : float4{};
        const float w = __shfl_sync(ALL_LANES, own_weight, slot);
        sum = {fmaf(v.x, w, sum.x), fmaf(v.y, w, sum.y), fmaf(v.z, w, sum.z), fmaf(v.w, w, sum.w)};
    }
    if (own_column < width)
        result = before + (sum + last);
}

/* The third step of the unfused variant. */
__global__ void activate(float *gate, const float *up, int width, float limit) {
    follow_previous_kernel();
    const size_t row = (size_t)blockIdx.x * width;
    for (int i = threadIdx.x * 4; i < width; i += blockDim.x * 4)
        *(float4 *)(gate + row + i) = swiglu(load_4(gate + row + i), load_4(up + row + i), limit);
}

int largest_tile_bytes(const ffn &f) {
    if (!f.gate.data)
        return 0;
    return std::max({tile_bytes(f.gate.type), tile_bytes(f.up.type), tile_bytes(f.down.type)});
}

/* What the routed experts, or the shared one, pass from one product to the next. */
struct Bank {
    const ffn &weights;
    int n_pairs;
    float *gate, *up; /* Only the unfused variant has these. */
    float *outputs;
    HalfRows hidden;
    HalfPieces pieces;
    Grouping groups = {};

    Bank(Scratch &scratch, const ffn &f, int pair_count, int width, bool fused)
        : weights(f), n_pairs(pair_count),
          gate(scratch.take<float>(fused ? 0 : (size_t)n_pairs * f.gate.n_out)),
          up(scratch.take<float>(fused ? 0 : (size_t)n_pairs * f.gate.n_out)),
          outputs(scratch.take<float>((size_t)n_pairs * width)),
          hidden(scratch, n_pairs, f.gate.n_out), pieces(scratch, n_pairs, hidden) {}

    Joining joining() const {
        return {pieces, hidden.scales, n_pairs};
    }
};

class GroupedExperts {
    const op &o;
    Cores cores;
    HalfRows in;
    Bank shared, routed;
    int item_rows = 0;

    ProductPart part_of(const Bank &bank, const matrix &m, const HalfRows &input,
                        float *out) const {
        ProductPart part(m, input, {out, m.n_out}, o.n_rows);
        part.groups = bank.groups;
        return part;
    }

    /* One product of make_part(bank) for each bank that is present. */
    template <class MakePart>
    void multiply(Device &device, MakePart make_part) const {
        Product product = {.item_rows = item_rows};
        for (const Bank *bank : {&shared, &routed})
            if (bank->n_pairs)
                product.with(make_part(*bank));
        launch_product(device, product, cores);
    }

  public:
    GroupedExperts(Scratch &scratch, const op &operation, Cores which, bool fused)
        : o(operation), cores(which), in(scratch, o.n_rows, o.experts.width, o.experts.norm),
          shared(scratch, o.experts.shared, o.experts.shared.gate.data ? o.n_rows : 0, in.stride,
                 fused),
          routed(scratch, o.experts.routed, o.n_rows * o.experts.routes.n_slots, in.stride, fused) {
        routed.groups.blocks = scratch.take<ExpertRows>(routed.n_pairs / ROW_STEP + MAX_EXPERTS);
        routed.groups.order = scratch.take<int32_t>(routed.n_pairs);
    }

    void prepare(Device &device) {
        Preparation p = {in, o.experts.x, o.experts.routes.experts};
        if (const int n_pairs = routed.n_pairs; n_pairs > 0) {
            const ffn &f = routed.weights;
            const int n_experts = f.gate.n_planes;
            const int tile = MAX(largest_tile_bytes(f), largest_tile_bytes(shared.weights));
            item_rows = expert_item_rows(device, cores, n_pairs / n_experts, tile);
            routed.groups.n_blocks = n_pairs / item_rows + MIN(n_experts, n_pairs);
            routed.groups.pairs_per_row = o.experts.routes.n_slots;
            p.groups = routed.groups;
            p.n_pairs = n_pairs, p.n_experts = n_experts, p.item_rows = item_rows;
            p.n_sorters = MIN(CEIL_DIV(n_pairs, SORTER_PAIRS), MOST_SORTERS);
            p.lists_by_size = item_rows > FEW_ITEM_ROWS && n_pairs <= n_experts * item_rows;
        }
        device.launch(prepare_rows, p.n_sorters + o.n_rows, THREADS, in.row_shared_bytes(), p);
    }

    void multiply_gate_and_up(Device &device) const {
        multiply(device, [&](const Bank &bank) {
            return part_of(bank, bank.weights.gate, in, nullptr).gating(bank.weights, bank.pieces);
        });
        launch_joining(device, shared.joining(), routed.joining());
    }

    void multiply_gate_then_up(Device &device) const {
        multiply(device, [&](const Bank &b) { return part_of(b, b.weights.gate, in, b.gate); });
        multiply(device, [&](const Bank &b) { return part_of(b, b.weights.up, in, b.up); });
        for (const Bank *bank : {&shared, &routed}) {
            if (bank->n_pairs == 0)
                continue;
            const int width = bank->hidden.stride;
            device.launch(activate, bank->n_pairs, 128, 0, bank->gate, bank->up, width,
                          bank->weights.limit);
            launch_rounding(device, {bank->hidden, bank->gate, width, bank->n_pairs});
        }
    }

    void multiply_down(Device &device) const {
        multiply(device, [&](const Bank &bank) {
            ProductPart down = part_of(bank, bank.weights.down, bank.hidden, bank.outputs);
            down.groups.pairs_per_row = 1, down.groups.is_settled = true;
            return down;
        });
    }

    void add_outputs(Device &device) const {
        device.launch(add_weighted, dim3(o.n_rows, CEIL_DIV(in.stride, 128 * 4)), 128, 0,
                      o.experts.x, routed.outputs, shared.n_pairs ? shared.outputs : nullptr,
                      o.experts.routes, in.stride);
    }
};

size_t grouped_experts_bytes(const backend *base, const op &o, bool fused) {
    Scratch scratch(device_of(base));
    GroupedExperts(scratch, o, Cores::MMA, fused);
    return scratch.used;
}

} // namespace

size_t experts_fused_bytes(const backend *base, const op *o) {
    op few = *o;
    few.n_rows = MIN(o->n_rows, GROUP_ROWS);
    return MAX(grouped_experts_bytes(base, *o, true), experts_by_strips_bytes(base, &few));
}

size_t experts_unfused_bytes(const backend *base, const op *o) {
    return grouped_experts_bytes(base, *o, false);
}

void run_experts(Device &device, const op &o, Cores cores, bool fused) {
    if (!o.experts.routes.n_slots && !o.experts.shared.gate.data)
        return;
    if (fused && experts_suit_strips(device, o))
        return run_experts_by_strips(device, o);
    Scratch scratch(device);
    GroupedExperts steps(scratch, o, cores, fused);
    steps.prepare(device);
    fused ? steps.multiply_gate_and_up(device) : steps.multiply_gate_then_up(device);
    steps.multiply_down(device);
    steps.add_outputs(device);
}
