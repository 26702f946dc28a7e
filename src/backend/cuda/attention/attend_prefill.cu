/* `attend` in prefill: key_up and value_up as a product for each head, around flash attention. */
#include "backend/cuda/attention/attention_prefill.cuh"
#include "backend/cuda/products/product.cuh"

namespace {

constexpr int MOST_SPLITS = 8, FEWEST_SPLIT_KEYS = 1024;
constexpr int BLOCK_OVERHEAD_KEYS = 256; /* starting and ending a block takes as long as these */

__global__ void prepare(const __grid_constant__ attend_op o,
                        const __grid_constant__ PrefillAttention a) {
    store_latent(o, a, blockIdx.x, await_earlier_kernels);
    rotate_queries(o, a, blockIdx.x, a.rank, [] {});
}

size_t n_queries(const op &o) {
    return (size_t)o.n_rows * o.attend.key_up.n_planes;
}

/* Many queries fill the card without splits, so the room for them is bounded. */
size_t partial_room(const op &o) {
    return MAX(n_queries(o), MIN(n_queries(o) * MOST_SPLITS, (size_t)1 << 16));
}

struct Buffers {
    PrefillAttention attention;
    HalfRows raw_queries;

    Buffers(Scratch &scratch, const op &o)
        : attention(scratch, o, partial_room(o)),
          raw_queries(scratch, o.n_rows,
                      attention.n_heads * (o.attend.key_up.n_in + o.attend.rope.n_dims)) {}
};

/* Splits the keys where that leaves fewer multiprocessors idle in the last wave of blocks. */
void choose_splits(PrefillAttention &a, const Device &device, const op &o, int tile_queries) {
    const int n_keys = a.selected.positions ? a.selected.top_k : a.places.max_length;
    const int most = MIN((int)(partial_room(o) / n_queries(o)), n_keys / FEWEST_SPLIT_KEYS);
    a.split_keys = n_keys;
    const auto duration = [&](int n_splits) {
        const int n_waves = CEIL_DIV(a.n_tiles(tile_queries) * n_splits, device.n_multiprocessors);
        return n_waves * (n_keys / (double)n_splits + BLOCK_OVERHEAD_KEYS);
    };
    for (int n_splits = 2; n_splits <= most; n_splits++)
        if (duration(n_splits) < 0.95 * duration(a.n_splits))
            a.n_splits = n_splits;
    a.split_keys = ROUND_UP(CEIL_DIV(n_keys, a.n_splits), 64);
}

void launch_for_heads(Device &device, Cores cores, const HalfRows &in, int n_rows,
                      const matrix &weights, const Output &out) {
    Product product(in, n_rows);
    product.n_heads = weights.n_planes;
    product.head_offset = in.stride / weights.n_planes;
    launch_product(device, product.with(weights, out), cores);
}

} // namespace

size_t attend_prefill_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_attend_prefill(Device &device, const op &o, Cores cores) {
    const attend_op &what = o.attend;
    Scratch scratch(device);
    Buffers b(scratch, o);
    PrefillAttention &a = b.attention;
    device.launch(prepare, o.n_rows, LATENT_THREADS, 0, what, a);
    if (!what.queries)
        return;

    const int width = a.cache.width, head_out = what.value_up.n_out;
    launch_to_halves(device, b.raw_queries, what.queries, {}, o.n_rows);
    launch_for_heads(
        device, cores, b.raw_queries, o.n_rows, what.key_up,
        {a.queries, a.n_heads * width, Write::HALVES, width, what.scale * (float)M_LOG2E});

    choose_splits(a, device, o, cores == Cores::WGMMA ? WGMMA_QUERIES : MMA_QUERIES);
    cores == Cores::WGMMA ? launch_attention_wgmma(device, a) : launch_attention_mma(device, a);
    if (a.n_splits > 1)
        launch_merge(device, a);

    launch_for_heads(device, cores, HalfRows(a.mixes, a.n_heads * a.n_splits * a.rank), o.n_rows,
                     what.value_up, {what.out, a.n_heads * head_out, Write::FLOATS, head_out});
}
