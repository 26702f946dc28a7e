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

/* Every row would decode the cache rows that it reads, so a long chunk decodes them all once. */
struct DecodedCache {
    /* The reads are those of the average row. */
    static constexpr int MOST_ROWS = 1 << 18, FEWEST_READS = 4;
    Half *rows;
    int32_t *tables, *pages; /* They list `rows` in order. */

    DecodedCache(Scratch &scratch, const op &o) {
        const attend_op &a = o.attend;
        const size_t n =
            a.cache.type == TYPE_F16 ? 0 : ROUND_UP(MIN(a.places.max_length, MOST_ROWS), PAGE_ROWS);
        rows = scratch.take<Half>(n * a.cache.width);
        tables = scratch.take<int32_t>(o.n_rows), pages = scratch.take<int32_t>(n / PAGE_ROWS);
    }

    static bool pays(const op &o) {
        const attend_op &a = o.attend;
        return a.cache.type != TYPE_F16 && a.places.max_length <= MOST_ROWS &&
               (int64_t)o.n_rows * most_keys(a.selected, a.places) >=
                   FEWEST_READS * a.places.max_length;
    }
};

/* Eight threads have each position. */
__global__ void decode_cache(const __grid_constant__ Attention a, DecodedCache to) {
    const int position = blockIdx.x * (blockDim.x / 8) + threadIdx.x / 8, width = a.cache.width;
    const bool exists = position < a.places.max_length;
    const uint8_t *row =
        exists ? cache_row(a.cache, a.places.pages + a.places.tables[0], position) : nullptr;
    follow_previous_kernel();
    decode_cache_row(a.cache, row, width, [&](int slab, uint4 values) {
        if (const int column = slab * SLAB_COLUMNS + threadIdx.x % 8 * 8; column < width)
            *(uint4 *)(to.rows + (size_t)position * width + column) = values;
    });
    to.pages[position / PAGE_ROWS] = position / PAGE_ROWS;
    if (position < a.n_rows)
        to.tables[position] = 0;
}

size_t n_queries(const op &o) {
    return (size_t)o.n_rows * o.attend.key_up.n_planes;
}

struct Buffers {
    AbsorbedAttention attention;
    HalfRows raw_queries;
    DecodedCache decoded;

    Buffers(Scratch &scratch, const op &o)
        : attention(scratch, o), raw_queries(scratch, n_queries(o), o.attend.key_up.n_in),
          decoded(scratch, o) {}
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
    if (DecodedCache::pays(o)) {
        device.launch(decode_cache, CEIL_DIV(a.places.max_length, 32), 32 * 8, 0, a, b.decoded);
        a.cache = {b.decoded.rows, TYPE_F16, width, width * sizeof(Half)};
        a.places.tables = b.decoded.tables, a.places.pages = b.decoded.pages;
    }
    launch_rounding(device, {b.raw_queries, what.queries, what.key_up.n_in + what.rope.n_dims,
                             (int)n_queries(o)});
    launch_for_heads(
        device, cores, b.raw_queries, o.n_rows, what.key_up,
        {a.queries, a.n_heads * width, Write::HALVES, width, what.scale * (float)M_LOG2E});

    cores == Cores::WGMMA ? launch_absorbed_wgmma(device, a) : launch_absorbed_mma(device, a);

    launch_for_heads(device, cores, HalfRows(a.mixes, a.rank), o.n_rows, what.value_up,
                     {what.out, a.n_heads * head_out, Write::FLOATS, head_out});
}
