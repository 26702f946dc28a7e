/* `attend` in prefill, in the expanded form: store the latents and turn the queries; then, for each
 * segment of the cache, expand its rows and attend to them. */
#include "backend/cuda/attention/attention_expanded.cuh"
#include "backend/cuda/products/product.cuh"

namespace {

__global__ void prepare(const __grid_constant__ attend_op o,
                        const __grid_constant__ ExpandedAttention a) {
    const int row = blockIdx.x;
    store_latent(o, a, row, await_earlier_kernels);
    rotate_queries(o, a, row, PLAIN_DIMS, [] {});
#pragma unroll 4
    for (int i = threadIdx.x * 4; i < a.n_heads * PLAIN_DIMS; i += LATENT_THREADS * 4) {
        const int head = i / PLAIN_DIMS, column = i % PLAIN_DIMS;
        const float4 query =
            load_4(o.queries + ((size_t)row * a.n_heads + head) * KEY_DIMS + column);
        *(uint2 *)a.query_at(row, head, column) = halves_from(query * (o.scale * (float)M_LOG2E));
    }
}

/* Of an 8 x 8 matrix, as mma() takes it. */
DEVICE Halves transposed(Halves matrix) {
    const int g = lane_index() / 4, source = lane_index() % 4 * 8 + g / 2;
    return permute_bytes(__shfl_sync(ALL_LANES, matrix, source),
                         __shfl_sync(ALL_LANES, matrix, source + 4), g % 2 ? 0x7632 : 0x5410);
}

/* key_up takes queries into the latent space, so its transpose takes latents to keys. A warp turns
 * one of its strips into a step of each strip of the result. The grid is (strips, heads). */
__global__ void transpose(uint4 *to, const __grid_constant__ Weights key_up) {
    constexpr int N_STRIPS = PLAIN_DIMS / STRIP_ROWS;
    await_earlier_kernels();
    with_tile(key_up, [&](auto tile) {
        tile.load(key_up.strip(blockIdx.y, blockIdx.x), READ_AGAIN);
#pragma unroll
        for (int strip = 0; strip < N_STRIPS; strip++) {
            const uint4 a = tile.operand(strip);
            to[((blockIdx.y * N_STRIPS + strip) * gridDim.x + blockIdx.x) * 32 + lane_index()] = {
                transposed(a.x), transposed(a.z), transposed(a.y), transposed(a.w)};
        }
    });
}

/* Eight threads put each cache row of the segment in `latents`. */
__global__ void gather(const __grid_constant__ ExpandedAttention a) {
    const int key = blockIdx.x * (blockDim.x / 8) + threadIdx.x / 8, position = a.first_key + key;
    const int32_t *pages = a.places.pages + a.places.tables[0];
    const uint8_t *row =
        position < a.places.max_length ? cache_row(a.cache, pages, position) : nullptr;
    await_earlier_kernels();
    decode_cache_row(a.cache, row, MOST_WIDTH, [&](int slab, uint4 values) {
        *(uint4 *)(a.latents + key * MOST_WIDTH + slab * SLAB_COLUMNS + threadIdx.x % 8 * 8) =
            values;
    });
}

struct Buffers {
    ExpandedAttention attention;
    matrix latents_to_keys;

    Buffers(Scratch &scratch, const op &o) : attention(scratch, o) {
        constexpr size_t PLANE = (size_t)MOST_RANK * PLAIN_DIMS;
        latents_to_keys = {scratch.take<Half>(attention.n_heads * PLANE),
                           TYPE_F16,
                           MOST_RANK,
                           PLAIN_DIMS,
                           attention.n_heads,
                           PLANE * sizeof(Half)};
    }
};

} // namespace

const char *expanded_unsupported(const op &o) {
    const attend_op &a = o.attend;
    if (!a.queries || a.selected.positions)
        return "it needs queries that attend to every earlier position";
    const bool fits = a.key_up.n_in == PLAIN_DIMS && a.value_up.n_out == VALUE_DIMS;
    return fits ? nullptr : "it needs heads of 192 + 64 and 256 values";
}

/* Every key is expanded for each chunk. Deep in a context, an H100 wins that back from about 800
 * rows; and sooner where the absorbed form would convert each cache row for every tile. */
bool expanding_pays(const op &o) {
    const int depth = o.attend.places.max_length - o.n_rows;
    const int fewest_rows = depth < o.n_rows || o.attend.cache.type != TYPE_F16 ? 256 : 768;
    return !expanded_unsupported(o) && o.n_rows >= fewest_rows;
}

size_t attend_expanded_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_attend_expanded(Device &device, const op &o) {
    const attend_op &what = o.attend;
    Scratch scratch(device);
    Buffers b(scratch, o);
    ExpandedAttention &a = b.attention;
    device.launch(prepare, o.n_rows, LATENT_THREADS, 0, what, a);
    device.launch(transpose, dim3(MOST_RANK / STRIP_ROWS, a.n_heads), 32, 0,
                  (uint4 *)b.latents_to_keys.data, Weights(what.key_up));
    for (; a.first_key < a.places.max_length; a.first_key += a.segment_keys) {
        const int n_keys =
            MIN(ROUND_UP(a.places.max_length - a.first_key, EXPANDED_KEYS), a.segment_keys);
        device.launch(gather, n_keys / 32, 32 * 8, 0, a);
        const auto from_column = [&](int column) {
            return Output{a.expanded + column, EXPANDED_DIMS, Write::HALVES,
                          a.segment_keys * EXPANDED_DIMS};
        };
        Product product(HalfRows(a.latents, MOST_WIDTH), n_keys);
        product.n_heads = a.n_heads;
        product.with(b.latents_to_keys, from_column(0))
            .with(what.value_up, from_column(PLAIN_DIMS));
        launch_product(device, product, Cores::WGMMA);
        launch_attention_expanded(device, a);
    }
}
