/* `attend` in prefill, in the expanded form: store the latents and turn the queries; then, for a
 * few splits of the cache at a time, expand their rows, attend to them and fold the results. */
#include "backend/cuda/attention/expanded.cuh"

namespace {

constexpr int FOLD_WARPS = 8, MOST_SPLITS_AT_ONCE = 4;

__global__ void prepare(const __grid_constant__ attend_op o,
                        const __grid_constant__ ExpandedAttention a) {
    const int row = blockIdx.x;
    store_latent(o, a, row, take_turn);
    rotate_queries(o, a, row, PLAIN_DIMS, [] {});
#pragma unroll 4
    for (int i = threadIdx.x * 4; i < a.n_heads * PLAIN_DIMS; i += LATENT_THREADS * 4) {
        const int head = i / PLAIN_DIMS, column = i % PLAIN_DIMS;
        const float4 query =
            load_4(o.queries + ((size_t)row * a.n_heads + head) * KEY_DIMS + column);
        *(uint2 *)a.query_at(row, head, column) = halves_from(query * (o.scale * (float)M_LOG2E));
    }
}

/* Eight threads put each cache row of the splits in `latents`. The kernel before has taken its
 * turn and does not use them, so the two run together. */
__global__ void gather(const __grid_constant__ ExpandedAttention a) {
    const int key = blockIdx.x * (blockDim.x / 8) + threadIdx.x / 8, position = a.first_key + key;
    const int32_t *pages = a.places.pages + a.places.tables[0];
    const uint8_t *row =
        position < a.places.max_length ? cache_row(a.cache, pages, position) : nullptr;
    decode_cache_row(a.cache, row, MOST_WIDTH, [&](int slab, uint4 values) {
        *(uint4 *)(a.latents + key * MOST_WIDTH + slab * SLAB_COLUMNS + threadIdx.x % 8 * 8) =
            values;
    });
    take_turn();
}

/* A warp folds a launch's splits of one query into its result, each lane eight values. */
__global__ void __launch_bounds__(FOLD_WARPS * 32)
    fold(const __grid_constant__ ExpandedAttention a) {
    const size_t query = blockIdx.x * FOLD_WARPS + warp_index();
    const int row = (int)query / a.n_heads,
              n_splits = min(CEIL_DIV(a.n_seen(row), SPLIT_KEYS), a.n_splits);
    take_turn();
    if (row >= a.n_rows || n_splits <= 0)
        return;
    const auto result = [&](int pair) {
        return (float2 *)(a.out + query * VALUE_DIMS + column_of_pair(lane_index(), pair));
    };
    float log_mass = a.first_key > 0 ? a.out_log_masses[query] : -INFINITY;
    float2 means[4];
#pragma unroll
    for (int pair = 0; pair < 4; pair++)
        means[pair] = a.first_key > 0 ? *result(pair) : float2{};
#pragma unroll 4
    for (size_t partial = query * a.n_splits; partial < query * a.n_splits + n_splits; partial++) {
        const uint4 mix = ((const uint4 *)(a.mixes + partial * VALUE_DIMS))[lane_index()];
        const float added = a.log_masses[partial], top = fmaxf(log_mass, added);
        const float before = fast_exp2(log_mass - top), own = fast_exp2(added - top);
        const float kept = before / (before + own), share = own / (before + own);
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            const float2 v = halves_to_floats(word_of(mix, pair));
            means[pair] = {fmaf(v.x, share, means[pair].x * kept),
                           fmaf(v.y, share, means[pair].y * kept)};
        }
        log_mass = top + log2f(before + own);
    }
    __syncwarp();
#pragma unroll
    for (int pair = 0; pair < 4; pair++)
        *result(pair) = means[pair];
    if (lane_index() == 0)
        a.out_log_masses[query] = log_mass;
}

/* Several splits at once fill a large card even with few rows, but each takes its memory. */
int most_splits_at_once(const Device &device, const op &o) {
    const int wanted = CEIL_DIV(device.n_multiprocessors, 2 * o.attend.key_up.n_planes);
    return std::min(
        {wanted, MOST_SPLITS_AT_ONCE, CEIL_DIV(o.attend.places.max_length, SPLIT_KEYS)});
}

/* The number whose blocks leave the fewest multiprocessors idle in their last wave. */
int best_n_splits(const Device &device, const op &o, int n_left) {
    const int n_blocks = o.attend.key_up.n_planes * CEIL_DIV(o.n_rows, BLOCK_ROWS);
    const auto n_waves = [&](int n) { return CEIL_DIV(n * n_blocks, device.n_multiprocessors); };
    int best = MIN(most_splits_at_once(device, o), n_left);
    for (int n = best - 1; n > 0; n--)
        if (n_waves(n) * best * 21 < n_waves(best) * n * 20) /* more launches must gain 5 % */
            best = n;
    return best;
}

struct Buffers {
    ExpandedAttention attention;
    uint8_t *weights; /* as F16, in the form that the cores want */

    Buffers(Scratch &scratch, const Device &device, const op &o)
        : attention(scratch, o, most_splits_at_once(device, o)),
          weights((uint8_t *)scratch.take<Half>(attention.n_heads * MOST_RANK * EXPANDED_DIMS)) {}
};

} // namespace

/* A model that selects in longer contexts keeps to the absorbed form, which a selection needs. */
const char *expanded_unsupported(const op &o) {
    const attend_op &a = o.attend;
    if (!a.queries || a.selected.top_k)
        return "it needs queries that attend to every earlier position";
    const bool fits = a.cache.width == MOST_WIDTH && a.key_up.n_out == MOST_RANK &&
                      a.key_up.n_in == PLAIN_DIMS && a.value_up.n_out == VALUE_DIMS;
    return fits ? nullptr : "it needs cache rows of 512 + 64 values, and heads of 192 + 64 and 256";
}

size_t attend_expanded_bytes(const backend *base, const op *o) {
    Scratch scratch(device_of(base));
    Buffers(scratch, device_of(base), *o);
    return scratch.used;
}

void run_attend_expanded(Device &device, const op &o, Cores cores) {
    const attend_op &what = o.attend;
    Scratch scratch(device);
    Buffers b(scratch, device, o);
    ExpandedAttention &a = b.attention;
    device.launch(prepare, o.n_rows, LATENT_THREADS, 0, what, a);
    launch_decode_weights(device, cores, b.weights, what);
    for (; a.first_key < a.places.max_length; a.first_key += a.n_splits * SPLIT_KEYS) {
        const int n_keys_left = a.places.max_length - a.first_key;
        a.n_splits = best_n_splits(device, o, CEIL_DIV(n_keys_left, SPLIT_KEYS));
        const int n_keys = MIN(ROUND_UP(n_keys_left, MOST_TURN_KEYS), a.n_splits * SPLIT_KEYS);
        device.launch(gather, n_keys / 32, 32 * 8, 0, a);
        launch_expansion(device, cores, a, b.weights, n_keys);
        cores == Cores::WGMMA ? launch_expanded_wgmma(device, a) : launch_expanded_mma(device, a);
        if (!a.writes_directly())
            device.launch(fold, CEIL_DIV(a.n_rows * a.n_heads, FOLD_WARPS), FOLD_WARPS * 32, 0, a);
    }
}
