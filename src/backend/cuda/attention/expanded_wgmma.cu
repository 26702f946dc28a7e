/* Flash attention over expanded keys, on Hopper: 128 rows of a head by 64 keys an iteration.
 *
 * Each of two warpgroups has 64 rows, and goes at its own pace. An iteration scores its own keys
 * and mixes the values of the iteration before, so that its softmax runs while the tensor cores are
 * mixing. One more warp takes the block's jobs from a queue and brings their tiles, so a job's
 * first keys are there when the last job ends. */
#include "backend/cuda/attention/expanded.cuh"
#include "backend/cuda/attention/ring.cuh"

namespace {

constexpr int KEYS = TILE_KEYS, STEPS = KEY_DIMS / 16, GROUP = 128, THREADS = 3 * GROUP;
constexpr int TILE_BYTES = KEY_DIMS / SLAB_COLUMNS * KeyTile::SLAB_BYTES;
constexpr int ATTENDING_REGISTERS = 240, LOADER_REGISTERS = 24;

/* Half of each query stays in registers, which leaves shared memory for a third stage. */
constexpr int HELD_STEPS = STEPS / 2, N_STAGES = 3;

struct Handover {
    Barrier loaded[N_STAGES], used[N_STAGES];
};

struct Shared {
    uint8_t keys[N_STAGES][TILE_BYTES], values[N_STAGES][TILE_BYTES];
    SharedOperand query_ends[2][STEPS - HELD_STEPS];
    Handover of_keys, of_values;
    int next_jobs[N_STAGES]; /* It comes with a job's last values. */
};

DEVICE void load(const ExpandedAttention &a, Shared &shared) {
    constexpr CopyMode BULK = {true, READ_AGAIN};
    Ring<N_STAGES> ring;
#pragma unroll 1
    for (int index = blockIdx.x; index < a.n_jobs;) {
        const ExpandedJob job(a, index);
        const uint8_t *expanded = job.expanded(0), *rotated = job.rotated(0);
#pragma unroll 1
        for (int row = lane_index() / 8; row < job.n_rows; row += 4)
            prefetch_line((const uint8_t *)job.query(row) + lane_index() % 8 * 128);
#pragma unroll 1
        for (int n_left = job.n_iterations(KEYS); n_left > 0; n_left--, ring.advance()) {
            shared.of_keys.used[ring.stage].await(ring.phase ^ 1);
            shared.of_keys.loaded[ring.stage].warp_copy<2>(
                shared.keys[ring.stage], PLAIN_BYTES, {expanded, rotated},
                {PLAIN_BYTES, KeyTile::SLAB_BYTES}, BULK);
            if (n_left == 1) {
                index = lane_index() == 0 ? gridDim.x + atomicAdd(a.n_jobs_taken, 1U) : 0;
                index = __shfl_sync(ALL_LANES, index, 0);
            }
            shared.of_values.used[ring.stage].await(ring.phase ^ 1);
            shared.next_jobs[ring.stage] = index;
            shared.of_values.loaded[ring.stage].warp_copy<1>(
                shared.values[ring.stage], 0, {expanded + PLAIN_BYTES}, {TILE_BYTES}, BULK);
            expanded += EXPANDED_BYTES, rotated += KeyTile::SLAB_BYTES;
        }
    }
}

/* Returns the block's next job. */
DEVICE int attend_rows(const ExpandedJob &job, Shared &shared, Ring<N_STAGES> &ring, int group) {
    uint4 all_queries[STEPS], queries[HELD_STEPS], weights[KEYS / 16];
    job.load_queries(all_queries);
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        if (step < HELD_STEPS)
            queries[step] = all_queries[step];
        else
            shared.query_ends[group][step - HELD_STEPS].store(all_queries[step]);
    wgmma_publish();
    warpgroup_barrier(group);

    const int limits[2] = {job.n_seen(job.own_row()), job.n_seen(job.own_row() + 8)};
    ExpandedRows rows;
    const auto start_mixing = [&](Ring<N_STAGES> at) {
        const KeyTile values = {shared.values[at.stage]};
        shared.of_values.loaded[at.stage].await(at.phase);
        wgmma_begin(rows.mix, weights);
#pragma unroll
        for (int i = 0; i < KEYS / 16 * 2; i++)
            wgmma<128, true>(rows.mix + i % 2 * 64, weights[i / 2],
                             values.descriptor(i % 2 * 2, i / 2 * 16, 0));
        wgmma_commit();
    };
    const auto take = [&](int iteration, auto has_earlier) {
        constexpr bool MIXES = decltype(has_earlier)::value;
        const Ring<N_STAGES> earlier = ring;
        if constexpr (MIXES)
            ring.advance();
        const KeyTile keys = {shared.keys[ring.stage]};
        float scores[KEYS / 2];
        shared.of_keys.loaded[ring.stage].await(ring.phase);
        wgmma_begin_afresh(scores, queries);
        wgmma<KEYS, false, false>(scores, queries[0], keys.descriptor(0, 0, 0));
#pragma unroll
        for (int step = 1; step < STEPS; step++)
            if (step < HELD_STEPS)
                wgmma<KEYS>(scores, queries[step], keys.descriptor(step / 4, 0, step % 4));
            else
                wgmma<KEYS>(scores, shared.query_ends[group][step - HELD_STEPS].descriptor(),
                            keys.descriptor(step / 4, 0, step % 4));
        wgmma_commit();
        if constexpr (MIXES)
            start_mixing(earlier);

        wgmma_wait<MIXES ? 1 : 0>(scores);
        shared.of_keys.used[ring.stage].warp_arrive();
        mask_scores(scores, iteration * KEYS, limits);
        const float2 rescale = rows.weigh(scores);
        pin(scores);
        if constexpr (MIXES) {
            /* The branch also keeps ptxas from moving the wait for the mix ahead of the softmax. */
            if (warp_must_rescale(rescale)) {
                wgmma_wait(rows.mix);
                rescale_sums(rows.mix, rescale);
            }
            wgmma_wait(rows.mix);
            shared.of_values.used[earlier.stage].warp_arrive();
        }
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
            weights[step] = operand_from(scores + step * 8);
    };
    take(0, std::false_type());
#pragma unroll 1
    for (int iteration = 1, n_iterations = job.n_iterations(KEYS); iteration < n_iterations;
         iteration++)
        take(iteration, std::true_type());
    start_mixing(ring);
    const int next = shared.next_jobs[ring.stage];
    wgmma_wait(rows.mix);
    shared.of_values.used[ring.stage].warp_arrive();
    ring.advance();
    rows.store(job);
    return __shfl_sync(ALL_LANES, next, 0);
}

__global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ ExpandedAttention a) {
    if constexpr (HAS_WGMMA) {
        Shared &shared = *(Shared *)shared_memory();
        if (const int stage = threadIdx.x; stage < N_STAGES)
            for (Handover *handover : {&shared.of_keys, &shared.of_values}) {
                handover->loaded[stage].prepare(1);
                handover->used[stage].prepare(2 * GROUP / 32);
            }
        __syncthreads();
        follow_previous_kernel();
        if (const int warp = uniform_warp_index(); warp < 2 * GROUP / 32) {
            take_registers<ATTENDING_REGISTERS>();
            Ring<N_STAGES> ring;
#pragma unroll 1
            for (int index = blockIdx.x; index < a.n_jobs;)
                index = attend_rows(ExpandedJob(a, index), shared, ring, warp / 4);
        } else {
            give_up_registers<LOADER_REGISTERS>();
            if (warp == 2 * GROUP / 32)
                load(a, shared);
        }
    }
}

} // namespace

void launch_expanded_wgmma(Device &device, const ExpandedAttention &a) {
    device.launch(attend, MIN(a.n_jobs, device.n_multiprocessors), THREADS, sizeof(Shared), a);
}
