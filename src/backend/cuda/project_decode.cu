/* `project` in decode: all the matrices in one launch, with the norm and the residual folded in. */
#include "backend/cuda/operations.cuh"
#include "backend/cuda/strip.cuh"

namespace {

struct Projection {
    const float *in;
    rms_norm norm;
    int n_rows;
    bool accumulate;
    Sharing sharing;
    struct {
        Weights weights;
        float *out;
        int end_block;
    } parts[MAX_PROJECTIONS];
};

/* Groups of rows vary fastest, so that those of one strip meet in the L2 cache. */
__global__ void __launch_bounds__(512, 2) project(const __grid_constant__ Projection p) {
    let_next_kernel_start();
    const int n_groups = CEIL_DIV(p.n_rows, GROUP_ROWS), index = blockIdx.x / n_groups;
    int which = 0, first_block = 0;
    while (index >= p.parts[which].end_block)
        first_block = p.parts[which++].end_block;
    const Weights &weights = p.parts[which].weights;
    const StripBlock block(weights, p.sharing, 0, index - first_block);
    block.own_tiles().prefetch();
    await_earlier_kernels();

    const int first_row = blockIdx.x % n_groups * GROUP_ROWS;
    float *out = p.parts[which].out + (size_t)first_row * weights.n_out;
    block.multiply(p.in + first_row * weights.n_in, weights.n_in,
                   min(GROUP_ROWS, p.n_rows - first_row), p.norm,
                   [&](int row, int output, float value) {
                       float &result = out[row * weights.n_out + output];
                       result = p.accumulate ? result + value : value;
                   });
}

} // namespace

void run_project_decode(backend *base, const op *o) {
    Device &device = device_of(base);
    const project_op &what = o->project;
    Projection p = {what.in, what.norm, o->n_rows, what.accumulate};
    for (int i = 0; i < what.n_matrices; i++)
        p.parts[i] = {Weights(what.matrices[i]), what.outs[i], 0};
    /* Small matrices are split until they fill the card; large ones gain from longer runs. Only the
     * first one counts, so that its bits do not depend on which others come with it. */
    const int wanted_warps = knob("PROJECT_WARPS", 24) * device.n_multiprocessors;
    const int most_parts = MIN(
        MAX(wanted_warps / p.parts[0].weights.n_strips, knob("PROJECT_MIN", 2)), MOST_STRIP_WARPS);
    p.sharing = Sharing(p.parts[0].weights.n_tiles, most_parts, o->n_rows);
    const int strips_per_block = MAX(4 / p.sharing.n_parts, 1);
    int n_blocks = 0;
    for (int i = 0; i < what.n_matrices; i++) {
        n_blocks += CEIL_DIV(p.parts[i].weights.n_strips, strips_per_block);
        p.parts[i].end_block = n_blocks;
    }
    const int n_warps = strips_per_block * p.sharing.n_parts;
    device.launch(project, n_blocks * CEIL_DIV(o->n_rows, GROUP_ROWS), n_warps * 32,
                  n_warps * p.sharing.warp_bytes, p);
}
