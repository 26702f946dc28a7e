/* `project` for few rows: all the matrices in one launch, with the norm and the residual folded in.
 */
#include "backend/cuda/operations.cuh"
#include "backend/cuda/products/strip.cuh"

namespace {

struct Projection {
    const float *in;
    rms_norm norm;
    int n_rows;
    bool accumulate;
    StripLayout layout;
    struct {
        Weights weights;
        float *out;
        int end_block;
    } parts[MAX_PROJECTIONS];
};

/* The grid is (groups of rows, blocks of strips). */
template <class Supply>
STRIP_KERNEL(Supply)
project(const __grid_constant__ Projection p) {
    if (Supply::IS_HELD && !p.accumulate)
        let_next_kernel_start(); /* which needs longer to get ready than this one takes */

    int which = 0, first_block = 0;
    while ((int)blockIdx.y >= p.parts[which].end_block)
        first_block = p.parts[which++].end_block;
    const Weights &weights = p.parts[which].weights;
    StripBlock<Supply> block(p.layout, &weights, blockIdx.y - first_block);
    block.fetch_weights(0, p.norm);
    const int first_row = blockIdx.x * p.layout.group_rows;
    const int n_rows = min(p.layout.group_rows, p.n_rows - first_row);
    take_turn();

    block.stage(n_rows, p.norm, [&](int row, int column) {
        return load_inputs(p.in + (first_row + row) * weights.n_in + column);
    });
    block.multiply(n_rows, p.norm, [&](int row, int output, const float *value) {
        float *result = p.parts[which].out + (first_row + row) * weights.n_out + output;
        if (p.accumulate)
            atomicAdd(result, *value); /* the only writer: this just spares waiting for a load */
        else
            *result = *value;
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
    work.n_strips = n_strips, work.may_hold = true;

    p.layout = StripLayout(device, work);
    int n_blocks = 0;
    for (int i = 0; i < what.n_matrices; i++) {
        const Weights weights(what.matrices[i]);
        n_blocks += p.layout.n_blocks(weights.n_strips);
        p.parts[i] = {weights, what.outs[i], n_blocks};
    }
    device.launch(p.layout.holds() ? project<HeldTile> : project<TileQueue>,
                  dim3(p.layout.n_groups(o.n_rows), n_blocks), p.layout.n_threads,
                  p.layout.shared_bytes, p);
}
