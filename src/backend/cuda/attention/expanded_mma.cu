/* Flash attention over a split's expanded keys, on every card: each warp takes 16 rows of a head
 * through 32 keys an iteration, with its queries and its sums in registers. */
#include "backend/cuda/attention/expanded.cuh"

namespace {

constexpr int KEYS = 32, THREADS = JOB_ROWS * 2, SLABS = KEY_DIMS / SLAB_COLUMNS,
              STEPS = KEY_DIMS / 16;
static_assert(THREADS == KEYS * 8, "each thread copies one piece of a slab");

using Tile = SharedTile<KEYS>;

struct Stage {
    uint8_t keys[SLABS * Tile::SLAB_BYTES], values[sizeof keys];
};

DEVICE void start_loading(const ExpandedJob &job, Stage &stage, int iteration) {
    const int tile = iteration * KEYS / TILE_KEYS, own = threadIdx.x * 16;
    const int at = iteration * KEYS % TILE_KEYS * 128 + own;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
        const uint8_t *from = job.expanded(tile) + slab * KeyTile::SLAB_BYTES + at;
        copy_async(stage.keys + slab * Tile::SLAB_BYTES + own,
                   slab + 1 < SLABS ? from : job.rotated(tile) + at, true);
        copy_async(stage.values + slab * Tile::SLAB_BYTES + own, from + PLAIN_BYTES, true);
    }
}

DEVICE void take_keys(ExpandedRows &rows, const uint4 (&queries)[STEPS], Stage &stage,
                      int first_key, const int (&limits)[2]) {
    float scores[KEYS / 2] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
            const uint4 b = Tile{stage.keys}.square(step / 4, key, step % 4);
            mma(scores + key / 2, queries[step], b.x, b.y);
            mma(scores + key / 2 + 4, queries[step], b.z, b.w);
        }
    mask_scores(scores, first_key, limits);
    if (const float2 rescale = rows.weigh(scores); warp_must_rescale(rescale))
        rescale_sums(rows.mix, rescale);
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
        const uint4 weights = operand_from(scores + key / 2);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const uint4 b = Tile{stage.values}.square<true>(step / 4, key, step % 4);
            mma(rows.mix + step * 8, weights, b.x, b.z);
            mma(rows.mix + step * 8 + 4, weights, b.y, b.w);
        }
    }
}

/* Two stages fit every card, and an iteration is long enough to bring the next. */
__global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ ExpandedAttention a) {
    const ExpandedJob job(a, blockIdx.x);
    Stage *stages = (Stage *)shared_memory();
    const int n_iterations = job.n_iterations(KEYS), warp_row = uniform_warp_index() * 16;
    const int n_warp_keys = warp_row < job.n_rows ? job.n_seen(warp_row + 15) : 0;
    const int limits[2] = {job.n_seen(job.own_row()), job.n_seen(job.own_row() + 8)};
    await_earlier_kernels();
    start_loading(job, stages[0], 0);
    uint4 queries[STEPS];
    job.load_queries(queries);
    ExpandedRows rows;
#pragma unroll 1
    for (int iteration = 0; iteration < n_iterations; iteration++) {
        copies_commit();
        copies_wait<0>();
        __syncthreads();
        if (iteration + 1 < n_iterations)
            start_loading(job, stages[(iteration + 1) % 2], iteration + 1);
        if (iteration * KEYS < n_warp_keys)
            take_keys(rows, queries, stages[iteration % 2], iteration * KEYS, limits);
    }
    rows.store(job);
}

} // namespace

void launch_expanded_mma(Device &device, const ExpandedAttention &a) {
    device.launch(attend, a.n_jobs, THREADS, 2 * sizeof(Stage), a);
}
