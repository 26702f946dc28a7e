/* `attend` in prefill, in the absorbed form: key_up and value_up as a product for each head, around
 * flash attention. */
#include "backend/cuda/attention/absorbed.cuh"
#include "backend/cuda/products/product.cuh"

namespace {

__global__ void prepare(const __grid_constant__ attend_op o,
                        const __grid_constant__ AbsorbedAttention a) {
    store_latent(o, a, blockIdx.x, await_earlier_kernels);
    rotate_queries(o, a, blockIdx.x, a.rank, [] {});
}

size_t n_queries(const op &o) {
    return (size_t)o.n_rows * o.attend.key_up.n_planes;
}

struct Buffers {
    AbsorbedAttention attention;
    HalfRows raw_queries;

    Buffers(Scratch &scratch, const op &o)
        : attention(scratch, o), raw_queries(scratch, n_queries(o), o.attend.key_up.n_in) {}
};

} // namespace

size_t attend_absorbed_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_attend_absorbed(Device &device, const op &o, Cores cores) {
    const attend_op &what = o.attend;
    Scratch scratch(device);
    Buffers b(scratch, o);
    AbsorbedAttention &a = b.attention;
    device.launch(prepare, o.n_rows, LATENT_THREADS, 0, what, a);
    if (!what.queries)
        return;

    const int width = a.cache.width, head_out = what.value_up.n_out;
    launch_rounding(device, {b.raw_queries, what.queries, what.key_up.n_in + what.rope.n_dims,
                             (int)n_queries(o)});
    launch_for_heads(
        device, cores, b.raw_queries, o.n_rows, what.key_up,
        {a.queries, a.n_heads * width, Write::HALVES, width, what.scale * (float)M_LOG2E});

    cores == Cores::WGMMA ? launch_absorbed_wgmma(device, a) : launch_absorbed_mma(device, a);

    launch_for_heads(device, cores, HalfRows(a.mixes, a.rank), o.n_rows, what.value_up,
                     {what.out, a.n_heads * head_out, Write::FLOATS, head_out});
}
