/* `project` in prefill: the rows become F16 once, for all the matrices. */
#include "backend/cuda/products/product.cuh"

namespace {

struct Buffers {
    HalfRows in;
    Buffers(Scratch &scratch, const op &o) : in(scratch, o.n_rows, o.project.matrices[0].n_in) {}
};

} // namespace

size_t project_prefill_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_project_prefill(Device &device, const op &o, Cores cores) {
    const project_op &what = o.project;
    Scratch scratch(device);
    const Buffers buffers(scratch, o);
    launch_to_halves(device, buffers.in, what.in, what.norm, o.n_rows);
    Product product(buffers.in, o.n_rows);
    for (int i = 0; i < what.n_matrices; i++)
        product.with(what.matrices[i], {what.outs[i], what.matrices[i].n_out,
                                        what.accumulate ? Write::ADD : Write::FLOATS});
    launch_product(device, product, cores);
}
