/* `project` in decode: all the matrices in one launch, with the norm and the residual folded in. */
#include "backend/cuda/operations.cuh"
#include "backend/cuda/strip.cuh"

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
__global__ void __launch_bounds__(MOST_STRIP_THREADS)
    project(const __grid_constant__ Projection p) {

    int which = 0, first_block = 0;
    while ((int)blockIdx.y >= p.parts[which].end_block)
        first_block = p.parts[which++].end_block;
    const Weights &weights = p.parts[which].weights;
    StripBlock<> block(p.layout, &weights, blockIdx.y - first_block);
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

void run_project_decode(backend *base, const op *o) {
    Device &device = device_of(base);
    const project_op &what = o->project;
    Projection p = {what.in, what.norm, o->n_rows, what.accumulate};
    const Weights first(what.matrices[0]);
    StripWork work = {first.n_strips, first.n_tiles, o->n_rows};
    for (int i = 1; i < what.n_matrices; i++)
        work.n_extra_strips += Weights(what.matrices[i]).n_strips;
    p.layout = StripLayout(device, work);
    int n_blocks = 0;
    for (int i = 0; i < what.n_matrices; i++) {
        const Weights weights(what.matrices[i]);
        n_blocks += p.layout.n_blocks(weights.n_strips);
        p.parts[i] = {weights, what.outs[i], n_blocks};
    }
    device.launch(project, dim3(p.layout.n_groups(o->n_rows), n_blocks), p.layout.n_threads,
                  p.layout.shared_bytes, p);
}
