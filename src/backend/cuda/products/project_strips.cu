/* `project` for few rows. One launch does the norm, all the matrices and the residual. */
#include "backend/cuda/attention/key_prefetch.cuh"
#include "backend/cuda/experts/expert_prefetch.cuh"
#include "backend/cuda/operations.cuh"
#include "backend/cuda/products/strip.cuh"

namespace {

struct Projection {
    const float *in;
    rms_norm norm;
    int n_rows;
    bool accumulate, starts_next_early;
    StripLayout layout;
    struct {
        Weights weights;
        float *out;
        int end_block;
    } parts[MAX_PROJECTIONS];
    KeyPrefetch keys;
    ExpertPrefetch experts;
};

/* The grid is (groups of rows, blocks of strips). */
template <class Supply>
STRIP_KERNEL(Supply)
project(const __grid_constant__ Projection p) {
    if (p.starts_next_early)
        let_next_kernel_start();

    int which = 0, first_block = 0;
    while ((int)blockIdx.y >= p.parts[which].end_block)
        first_block = p.parts[which++].end_block;
    const Weights &weights = p.parts[which].weights;
    const int first_row = blockIdx.x * p.layout.group_rows;
    const int n_rows = min(p.layout.group_rows, p.n_rows - first_row);
    const auto place = [&](int row, int output) {
        return p.parts[which].out + (first_row + row) * weights.n_out + output;
    };
    StripBlock<Supply> block(p.layout, &weights, p.layout.n_tiles, blockIdx.y - first_block);
    auto inputs = block.inputs(n_rows, p.norm,
                               [&](int row) { return p.in + (first_row + row) * weights.n_in; });
    block.fetch_weights(0);
    const auto result = block.first_result(n_rows, place);
    const bool prefetches = warp_index() == warp_count() - 1 && blockIdx.x == 0;
    const int key_piece = prefetches ? p.keys.locate(blockIdx.y, gridDim.y) : -1;
    if (warp_index() == warp_count() - 1)
        p.experts.start(blockIdx.y * gridDim.x + blockIdx.x, gridDim.x * gridDim.y);
    follow_previous_kernel();

    inputs.stage();
    p.keys.start(key_piece);
    block.multiply(n_rows, p.norm, result, place, [&](float *to, const float *value) {
        if (p.accumulate)
            atomicAdd(to, *value); /* There is no other writer. This spares the wait for a load. */
        else
            *to = *value;
    });
}

} // namespace

void run_project_by_strips(Device &device, const op &o) {
    const project_op &what = o.project;
    Projection p = {what.in, what.norm, o.n_rows, what.accumulate};
    StripWork work(o.n_rows);
    int n_strips = 0;
    for (int i = 0; i < what.n_matrices; i++) {
        const Weights weights(what.matrices[i]);
        work.with(weights);
        n_strips += weights.n_strips;
    }
    work.n_strips = n_strips, work.most_holding_warps = MOST_HOLDING_WARPS;

    p.layout = StripLayout(device, work);
    p.keys = KeyPrefetch(device), p.experts = ExpertPrefetch(device);
    /* The next kernel needs longer to get ready than one that holds its weights takes to run. The
     * router follows a product that accumulates, and is quick to get ready. */
    p.starts_next_early = p.layout.holds() && !what.accumulate;
    int n_blocks = 0;
    for (int i = 0; i < what.n_matrices; i++) {
        const Weights weights(what.matrices[i]);
        n_blocks += p.layout.n_blocks(weights.n_strips);
        p.parts[i] = {weights, what.outs[i], n_blocks};
    }
    const auto kernel = strip_instance_for(work, [&](auto set) {
        return p.layout.holds() ? project<HeldTile<set.value>> : project<TileQueue<set.value>>;
    });
    device.launch(kernel, dim3(p.layout.n_groups(o.n_rows), n_blocks), p.layout.n_threads,
                  p.layout.shared_bytes, p);
}
