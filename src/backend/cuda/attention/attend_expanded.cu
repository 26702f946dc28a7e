/* `attend` in prefill, in the expanded form. It stores the latents, and then works in rounds, each
 * of which expands a few splits of the cache, attends to them and folds the results. */
#include "backend/cuda/attention/expanded.cuh"

namespace {

constexpr int FOLD_WARPS = 8, MOST_FOLDED_SPLITS = 4, GATHER_KEYS = 32;

/* A block stores a row's latent, and notes how its queries rotate. */
__global__ void prepare(const __grid_constant__ attend_op o, const __grid_constant__ Attention a,
                        float2 *rotations) {
    const int row = blockIdx.x, pair = threadIdx.x;
    store_latent(o, a, row, follow_previous_kernel);
    if (pair < N_ROTATED_PAIRS) {
        const Rotation rotation(o.rope, a.places.positions[row], pair * 2);
        rotations[row * N_ROTATED_PAIRS + pair] = {rotation.cosine, rotation.sine};
    }
}

/* Eight threads decode each cache row of the round. The kernel before has waited for its own
 * predecessor and does not use what this one writes, so the two run together. */
__global__ void gather(const __grid_constant__ ExpandedAttention a) {
    const int key = blockIdx.x * GATHER_KEYS + threadIdx.x / 8, index = threadIdx.x % 8;
    const int tile = key / TILE_KEYS;
    const KeySplit &split = a.splits[a.split_at(&KeySplit::first_tile, tile)];
    const int32_t *pages = a.places.pages + a.places.tables[split.first_row];
    const int own = key - split.first_tile * TILE_KEYS;
    const uint8_t *row =
        own < split.n_keys() ? cache_row(a.cache, pages, split.first_position + own) : nullptr;
    const KeyTile rotated = {a.rotated + (size_t)tile * KeyTile::SLAB_BYTES};
    decode_cache_row(a.cache, row, MOST_WIDTH, [&](int slab, uint4 values) {
        if (slab * SLAB_COLUMNS < MOST_RANK)
            *(uint4 *)(a.latents + key * MOST_RANK + slab * SLAB_COLUMNS + index * 8) = values;
        else
            for (int pair = 0; pair < 4; pair++) {
                const unsigned dim = stored_dim(index * 8 + pair * 2);
                ((Halves *)rotated.piece(0, key % TILE_KEYS, dim / 8))[dim % 8 / 2] =
                    word_of(values, pair);
            }
    });
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *a.n_jobs_taken = 0;
    follow_previous_kernel();
}

/* A warp folds a round's splits of one query into its result, each lane eight values. */
__global__ void __launch_bounds__(FOLD_WARPS * 32)
    fold(const __grid_constant__ ExpandedAttention a) {
    const KeySplit &first = a.splits[0];
    const size_t query = first.first_row * a.n_heads + blockIdx.x * FOLD_WARPS + warp_index();
    const int row = (int)query / a.n_heads, n_splits = a.split_at(&KeySplit::first_row, row) + 1;
    const bool continues = first.first_position > 0;
    follow_previous_kernel();
    if (row >= first.first_row + first.n_rows)
        return;
    float4 *result =
        (float4 *)(a.out + query * VALUE_DIMS) + lane_index() / 4 * 8 + lane_index() % 4;
    float log_mass = continues ? a.out_log_masses[query] : -INFINITY;
    float4 means[2] = {continues ? result[0] : float4{}, continues ? result[4] : float4{}};
#pragma unroll 4
    for (size_t partial = query * a.n_splits; partial < query * a.n_splits + n_splits; partial++) {
        const uint4 mix = ((const uint4 *)(a.mixes + partial * VALUE_DIMS))[lane_index()];
        const float added = a.log_masses[partial], top = fmaxf(log_mass, added);
        const float before = fast_exp2(log_mass - top), own = fast_exp2(added - top);
        const float kept = before / (before + own), share = own / (before + own);
        const auto blend = [&](float4 mean, float4 v) {
            return float4{fmaf(v.x, share, mean.x * kept), fmaf(v.y, share, mean.y * kept),
                          fmaf(v.z, share, mean.z * kept), fmaf(v.w, share, mean.w * kept)};
        };
        means[0] = blend(means[0], floats_from(mix.x, mix.y));
        means[1] = blend(means[1], floats_from(mix.z, mix.w));
        log_mass = top + log2f(before + own);
    }
    __syncwarp();
    result[0] = means[0], result[4] = means[1];
    if (lane_index() == 0)
        a.out_log_masses[query] = log_mass;
}

/* Several splits at once fill a large card even with few rows, but each takes its memory. */
int most_folded_splits(const Device &device, const op &o) {
    const int wanted = CEIL_DIV(device.n_multiprocessors, 2 * o.attend.key_up.n_planes);
    return std::min({wanted, MOST_FOLDED_SPLITS, CEIL_DIV(o.attend.places.max_length, SPLIT_KEYS)});
}

/* Returns the number of splits whose jobs leave the fewest multiprocessors idle in their last wave.
 */
int best_n_splits(const Device &device, const op &o, int most) {
    const int n_blocks = o.attend.key_up.n_planes * CEIL_DIV(o.n_rows, JOB_ROWS);
    const auto n_waves = [&](int n) { return CEIL_DIV(n * n_blocks, device.n_multiprocessors); };
    int best = most;
    for (int n = best - 1; n > 0; n--)
        if (n_waves(n) * best * 21 < n_waves(best) * n * 20) /* More rounds must gain 5 %. */
            best = n;
    return best;
}

bool has_one_split(const op &o) {
    return o.attend.places.max_length <= SPLIT_KEYS;
}

/* The segments of a pass are operations that follow each other, on consecutive rows. */
bool continues_rows(const op &first, const op &next) {
    if (next.variant != first.variant || next.pass != first.pass)
        return false;
    const attend_op &a = first.attend, &b = next.attend;
    const size_t n_rows = first.n_rows, n_queries = n_rows * a.key_up.n_planes;
    return b.cache.data == a.cache.data && b.key_up.data == a.key_up.data && a.latents &&
           b.latents == a.latents + n_rows * MOST_WIDTH &&
           b.queries == a.queries + n_queries * KEY_DIMS &&
           b.out == a.out + n_queries * VALUE_DIMS &&
           b.places.positions == a.places.positions + n_rows &&
           b.places.tables == a.places.tables + n_rows;
}

/* Segments that are launched together: short ones that make one round, or long ones whose first
 * splits are the same, and are expanded once. */
struct Segments {
    op whole; /* It has the rows of all, and the longest's length. */
    int count = 1, n_common_splits = 0;
    int n_tiles; /* The tiles of all their keys. */

    explicit Segments(const op &o) : whole(o), n_tiles(tiles_of(o)) {}

    static int tiles_of(const op &o) {
        return CEIL_DIV(o.attend.places.max_length, TILE_KEYS);
    }
    bool can_join(const op &next) const {
        if (count == MOST_ROUND_SPLITS || !continues_rows(whole, next))
            return false;
        return has_one_split(whole) ? has_one_split(next)
                                    : next.attend.n_shared / SPLIT_KEYS >= MAX(n_common_splits, 1);
    }
    Segments with(const op &next) const {
        Segments more = *this;
        int32_t &length = more.whole.attend.places.max_length;
        length = MAX(length, next.attend.places.max_length);
        more.whole.n_rows += next.n_rows, more.count++, more.n_tiles += tiles_of(next);
        if (count == 1)
            more.n_common_splits = next.attend.n_shared / SPLIT_KEYS;
        return more;
    }
};

struct Buffers {
    int n_folded;
    ExpandedAttention attention;
    uint8_t *weights; /* They are F16, in the form that the cores want. */

    Buffers(Scratch &scratch, const Device &device, const Segments &s)
        : n_folded(has_one_split(s.whole) ? 0 : most_folded_splits(device, s.whole)),
          attention(scratch, s.whole,
                    n_folded ? MIN(s.n_tiles, n_folded * SPLIT_KEYS / TILE_KEYS) : s.n_tiles,
                    n_folded),
          weights((uint8_t *)scratch.take<Half>(attention.n_heads * MOST_RANK * EXPANDED_DIMS)) {}
};

size_t bytes_for(const Device &device, const Segments &segments) {
    Scratch scratch(device);
    Buffers(scratch, device, segments);
    return scratch.used;
}

Segments join_segments(const Device &device, const op &first) {
    Segments joined(first);
    for (const op *next = &first + 1; next < device.end && joined.can_join(*next) &&
                                      bytes_for(device, joined.with(*next)) <= device.scratch_bytes;
         next++)
        joined = joined.with(*next);
    return joined;
}

/* Adds a split of the segment that starts at this row to the round. */
void add_split(ExpandedAttention &a, const op &segment, int first_row, int first_position) {
    const int n_seen = segment.attend.places.max_length - segment.n_rows + 1 - first_position;
    const int n_before = MAX(1 - n_seen, 0);
    const KeySplit split = {first_row + n_before,
                            segment.n_rows - n_before,
                            first_position,
                            n_seen + n_before,
                            a.n_tiles,
                            a.n_jobs};
    a.splits[a.n_splits++] = split;
    a.n_tiles += CEIL_DIV(split.n_keys(), TILE_KEYS);
    a.n_jobs += a.n_heads * CEIL_DIV(split.n_rows, JOB_ROWS);
}

void launch_round(Device &device, Cores cores, const ExpandedAttention &a, const uint8_t *weights) {
    device.launch(gather, a.n_tiles * TILE_KEYS / GATHER_KEYS, GATHER_KEYS * 8, 0, a);
    launch_expansion(device, cores, a, weights);
    cores == Cores::WGMMA ? launch_expanded_wgmma(device, a) : launch_expanded_mma(device, a);
    if (a.folds)
        device.launch(fold, CEIL_DIV(a.splits[0].n_rows * a.n_heads, FOLD_WARPS), FOLD_WARPS * 32,
                      0, a);
}

/* Takes the segment that starts at this row through its splits from `split` to `end` - 1. */
void launch_rounds(Device &device, Cores cores, Buffers &b, const op &segment, int first_row,
                   int split, int end) {
    ExpandedAttention &a = b.attention;
    while (split < end) {
        a.n_splits = a.n_tiles = a.n_jobs = 0;
        for (int n = best_n_splits(device, segment, MIN(end - split, b.n_folded)); n > 0; n--)
            add_split(a, segment, first_row, split++ * SPLIT_KEYS);
        launch_round(device, cores, a, b.weights);
    }
}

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
    return bytes_for(device_of(base), Segments(*o));
}

void run_attend_expanded(Device &device, const op &o, Cores cores) {
    const Segments segments = join_segments(device, o);
    Scratch scratch(device);
    Buffers b(scratch, device, segments);
    ExpandedAttention &a = b.attention;
    device.launched_until = &o + segments.count;
    device.launch(prepare, a.n_rows, LATENT_THREADS, 0, o.attend, a, a.rotations);
    launch_decode_weights(device, cores, b.weights, o.attend);
    const int n_common = segments.n_common_splits;
    if (a.folds) {
        op common =
            segments.whole; /* Its rows stand just past the common keys, and see them all. */
        common.attend.places.max_length = n_common * SPLIT_KEYS + common.n_rows;
        launch_rounds(device, cores, b, common, 0, 0, n_common);
    }
    a.n_splits = 0;
    for (int i = 0, row = 0; i < segments.count; row += (&o)[i++].n_rows) {
        const op &segment = (&o)[i];
        if (a.folds)
            launch_rounds(device, cores, b, segment, row, n_common,
                          CEIL_DIV(segment.attend.places.max_length, SPLIT_KEYS));
        else
            add_split(a, segment, row, 0);
    }
    if (!a.folds)
        launch_round(device, cores, a, b.weights);
}
