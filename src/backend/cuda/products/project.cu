/* `project`. Many rows become F16 once, for all the matrices. */
#include "backend/cuda/products/product.cuh"
#include "backend/cuda/products/strip_layout.cuh"

namespace {

/* This is for each multiprocessor, and was measured on an H100. */
constexpr size_t MOST_REPEATED_WEIGHTS = 256 << 10;

struct Buffers {
    HalfRows in;
    Buffers(Scratch &scratch, const op &o)
        : in(scratch, o.n_rows, o.project.matrices[0].n_in, o.project.norm) {}
};

/* Strips save a launch, but decode the weights again for every few rows. */
bool suits_strips(const Device &device, const op &o) {
    const project_op &what = o.project;
    size_t n_weights = 0;
    for (int i = 0; i < what.n_matrices; i++)
        n_weights += (size_t)what.matrices[i].n_in * what.matrices[i].n_out;
    const size_t n_repeated = n_weights * (CEIL_DIV(o.n_rows, GROUP_ROWS) - 1);
    return what.matrices[0].n_in <= most_decode_inputs(device, 1) &&
           n_repeated <= device.n_multiprocessors * MOST_REPEATED_WEIGHTS;
}

} // namespace

size_t project_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_project(Device &device, const op &o, Cores cores) {
    if (suits_strips(device, o))
        return run_project_by_strips(device, o);
    const project_op &what = o.project;
    Scratch scratch(device);
    const Buffers buffers(scratch, o);
    launch_rounding(device, {buffers.in, what.in, buffers.in.stride, o.n_rows});
    Product product;
    for (int i = 0; i < what.n_matrices; i++) {
        const Output out = {what.outs[i], what.matrices[i].n_out,
                            what.accumulate ? Write::ADD : Write::FLOATS};
        product.with({what.matrices[i], buffers.in, out, o.n_rows});
    }
    launch_product(device, product, cores);
}
