/* Flash attention in decode on Hopper: up to 64 queries by one page of keys an iteration.
 *
 * Each multiprocessor has one block, which works through its share of the jobs. One warpgroup
 * holds a job's queries in its registers, and weighs each page's keys. Two others each sum half of
 * the page's columns, and then bring another in its place. A query's bits do not depend on the
 * others in its job. */
#include "backend/cuda/attention/attend_split.cuh"
#include "backend/cuda/attention/decode_jobs.cuh"
#include "backend/cuda/attention/ring.cuh"

namespace {

constexpr int KEYS = PAGE_ROWS, N_STAGES = 3, GROUP = 128, THREADS = 3 * GROUP;
constexpr int SCORER_REGISTERS = 184, MIXER_REGISTERS = 160;
/* Products cannot use a thread's first 24 registers, so the scorer has room for 31 steps. */
constexpr int HELD_STEPS = 31;
constexpr int ROW_BYTES = MOST_WIDTH * sizeof(Half), PAGE_BYTES = KEYS * ROW_BYTES;

struct Shared {
    uint8_t pages[N_STAGES][PAGE_BYTES];
    SharedOperand query_ends[QUERY_STEPS - HELD_STEPS];
    float2 rescales[N_STAGES][GROUP / 4];
    Barrier loaded[N_STAGES], weighed[N_STAGES];
    int n_short_jobs;

    DEVICE SharedTile<KEYS> keys(int stage) {
        return {pages[stage]};
    }
    /* They take the place of the rotated keys, which are no part of the values. */
    DEVICE SharedOperand *weights(int stage) {
        return (SharedOperand *)keys(stage).piece(MOST_SLABS - 1, 0, 0);
    }
    /* A mixer has every other slab, which makes its columns neighbours in a mix. */
    DEVICE uint64_t values(int stage, int mixer, int half, int step) {
        return SharedTile<2 * KEYS>{pages[stage]}.descriptor(half * 2, mixer * KEYS + step * 16, 0);
    }
};

template <class Use>
DEVICE void for_own_jobs(const DecodeJobs *jobs, Use use) {
#pragma unroll 1
    for (int at = blockIdx.x;; at += gridDim.x) {
        const DecodeJob job = jobs->at[at];
        if (job.n_keys == 0)
            return;
        use(job);
    }
}

/* A thread has this query of the job, and the one eight further. */
DEVICE int own_query() {
    return threadIdx.x % GROUP / 32 * 16 + lane_index() / 4;
}

/* The mixers go through the pages of the block's jobs ahead of the rest of the work. */
struct PageQueue {
    const DecodeAttention &a;
    const DecodeJobs *jobs;
    int job = blockIdx.x - gridDim.x, page_at = 0;
    int n_left = KEYS; /* The job's keys from that page on, or 0 after the last job. */

    /* Moves on, and returns the page's number. */
    DEVICE int locate_next() {
        if (n_left > KEYS) {
            n_left -= KEYS, page_at++;
        } else if (n_left > 0) {
            const DecodeJob next = jobs->at[job += gridDim.x];
            n_left = next.n_keys, page_at = next.first_page;
        }
        return a.places.pages[page_at];
    }

    DEVICE void load(int page, Shared &shared, int stage) const {
        if (n_left == 0)
            return;
        if (n_left - a.n_rows < KEYS && !jobs->at[job].is_settled)
            await_earlier_kernels();
        const int own_row = threadIdx.x / 8, index = threadIdx.x % 8;
        const uint8_t *from = (const uint8_t *)a.cache.data + (size_t)page * PAGE_BYTES +
                              (own_row * ROW_BYTES + index * 16);
#pragma unroll
        for (int row = 0; row < KEYS; row += 32)
            copy_async_once<MOST_SLABS>(shared.keys(stage).piece(0, own_row, index) + row * 128,
                                        SharedTile<KEYS>::SLAB_BYTES, from + row * ROW_BYTES, 128,
                                        own_row + row < n_left);
        shared.loaded[stage].attach_copies();
        shared.loaded[stage].warp_arrive();
    }
};

DEVICE void load_queries(uint4 (&queries)[HELD_STEPS], const DecodeAttention &a,
                         const DecodeJob &job, Shared &shared) {
    const auto pairs_of = [&](int own) {
        const int query = job.first_query + own;
        return (const Halves *)a.query_at(query / a.n_heads, query % a.n_heads,
                                          lane_index() % 4 * 2);
    };
    const Halves *top = pairs_of(own_query()), *bottom = pairs_of(own_query() + 8);
    const bool has_top = own_query() < job.n_queries, has_bottom = own_query() + 8 < job.n_queries;
    const auto operand = [&](int step) {
        const int low = operand_place(0, step * 16) / 2, high = operand_place(0, step * 16 + 8) / 2;
        return uint4{has_top ? top[low] : 0, has_bottom ? bottom[low] : 0, has_top ? top[high] : 0,
                     has_bottom ? bottom[high] : 0};
    };
    uint4 ends[QUERY_STEPS - HELD_STEPS];
    await_earlier_kernels();
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; step++)
        (step < HELD_STEPS ? queries[step] : ends[step - HELD_STEPS]) = operand(step);
#pragma unroll
    for (int i = 0; i < QUERY_STEPS - HELD_STEPS; i++)
        shared.query_ends[i].store(ends[i]);
    wgmma_publish();
    warpgroup_barrier(0);
}

/* Divides a job's last weights, and its sums so far, by the total weight. */
DEVICE void normalize(float (&weights)[KEYS / 2], float2 &rescale, const RunningSoftmax &softmax,
                      const DecodeAttention &a, const DecodeJob &job) {
    static_assert(MIX_STRETCHES == 4, "a query's four lanes each write a copy of its mass");
    const float totals[2] = {softmax.total(0), softmax.total(1)};
    const float2 shares = {__fdividef(1, totals[0]), __fdividef(1, totals[1])};
    rescale_sums(weights, shares);
    rescale = {rescale.x * shares.x, rescale.y * shares.y};
#pragma unroll
    for (int q = 0; q < 2; q++)
        if (const int own = own_query() + 8 * q; own < job.n_queries)
            a.log_masses[((job.first_query + own) * a.n_splits + job.split) * MIX_STRETCHES +
                         lane_index() % 4] = softmax.reference[q] + __log2f(totals[q]);
}

DEVICE void score(const DecodeAttention &a, const DecodeJobs *jobs, Shared &shared) {
    Ring<N_STAGES> ring;
    for_own_jobs(jobs, [&](const DecodeJob &job) {
        uint4 queries[HELD_STEPS];
        load_queries(queries, a, job, shared);
        RunningSoftmax softmax;
#pragma unroll 1
        for (int n_left = job.n_keys; n_left > 0; n_left -= KEYS, ring.advance()) {
            const SharedTile<KEYS> keys = shared.keys(ring.stage);
            float scores[KEYS / 2];
            shared.loaded[ring.stage].await(ring.phase);
            wgmma_publish();
            wgmma_begin_afresh(scores, queries);
            wgmma<KEYS, false, false>(scores, queries[0], keys.descriptor(0, 0, 0));
#pragma unroll
            for (int step = 1; step < HELD_STEPS; step++)
                wgmma<KEYS>(scores, queries[step], keys.descriptor(step / 4, 0, step % 4));
#pragma unroll
            for (int step = HELD_STEPS; step < QUERY_STEPS; step++)
                wgmma<KEYS>(scores, shared.query_ends[step - HELD_STEPS].descriptor(),
                            keys.descriptor(step / 4, 0, step % 4));
            wgmma_commit();
            wgmma_wait(scores);

            mask_scores(scores, 0, {n_left, n_left});
            float2 rescale = softmax.weigh(scores);
            if (n_left <= KEYS)
                normalize(scores, rescale, softmax, a, job);
            shared.rescales[ring.stage][threadIdx.x % GROUP / 4] = rescale;
            warpgroup_barrier(0);
#pragma unroll
            for (int step = 0; step < KEYS / 16; step++)
                shared.weights(ring.stage)[step].store(operand_from(scores + step * 8));
            wgmma_publish();
            shared.weighed[ring.stage].warp_arrive();
        }
    });
}

/* The order of the columns is that of DecodeAttention::mix_column(). */
DEVICE void store_mixes(const float (&sums)[MOST_RANK / 4], const DecodeAttention &a,
                        const DecodeJob &job, int mixer) {
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const int own = own_query() + 8 * q;
        if (own >= job.n_queries)
            continue;
        uint4 *to = (uint4 *)(a.mixes + (size_t)((job.first_query + own) * a.n_splits + job.split) *
                                            MOST_RANK);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float *c = sums + i / 2 * 8 + q * 2 + i % 2;
            to[mixer * 32 + i / 2 * 8 + lane_index() % 4 * 2 + i % 2] =
                halves_from(float4{c[0], c[4], c[32], c[36]}, float4{c[64], c[68], c[96], c[100]});
        }
    }
}

DEVICE void mix(const DecodeAttention &a, const DecodeJobs *jobs, Shared &shared, int mixer) {
    PageQueue queue = {a, jobs};
#pragma unroll 1
    for (int stage = 0; stage < N_STAGES; stage++)
        queue.load(queue.locate_next(), shared, stage);
    Ring<N_STAGES> ring;
    for_own_jobs(jobs, [&](const DecodeJob &job) {
        float sums[MOST_RANK / 4] = {};
#pragma unroll 1
        for (int n_left = job.n_keys; n_left > 0; n_left -= KEYS, ring.advance()) {
            shared.weighed[ring.stage].await(ring.phase);
            const float2 by = shared.rescales[ring.stage][threadIdx.x % GROUP / 4];
            if (n_left < job.n_keys && warp_must_rescale(by))
                rescale_sums(sums, by);
            wgmma_begin(sums);
#pragma unroll
            for (int i = 0; i < KEYS / 16 * 2; i++)
                wgmma<128, true>(sums + i % 2 * 64, shared.weights(ring.stage)[i / 2].descriptor(),
                                 shared.values(ring.stage, mixer, i % 2, i / 2));
            wgmma_commit();
            const int page = queue.locate_next();
            wgmma_wait(sums);
            eight_warps_barrier();
            queue.load(page, shared, ring.stage);
        }
        store_mixes(sums, a, job, mixer);
    });
}

/* The mixers end with the short rows, which must keep the bits that they have without long ones. */
DEVICE void attend_short_rows(const DecodeAttention &a, const DecodeJobs *jobs, int n_jobs) {
    using namespace split_attention;
    static_assert(sizeof(Exchange) + MOST_STAGES * STAGE_BYTES <= sizeof(Shared::pages));
#pragma unroll 1
    for (int job = gridDim.x - 1 - blockIdx.x; job < n_jobs; job += gridDim.x)
#pragma unroll 1
        for (int first_head = 0; first_head < a.n_heads; first_head += HEADS) {
            wgmma_publish();
            eight_warps_barrier();
            attend_split<Role::BOTH, true>(a, jobs->short_at[job].row, first_head,
                                           jobs->short_at[job].split, MOST_STAGES,
                                           {true, READ_AGAIN}, await_earlier_kernels);
        }
}

/* There is always a job, whose block waits for the previous kernel. */
__global__ void __launch_bounds__(THREADS, 1)
    attend(const __grid_constant__ DecodeAttention a, const DecodeJobs *jobs) {
    if constexpr (HAS_WGMMA) {
        Shared &shared = *(Shared *)shared_memory();
        let_next_kernel_start();
        if (const int stage = threadIdx.x; stage < N_STAGES) {
            shared.loaded[stage].prepare(2 * GROUP / 32);
            shared.weighed[stage].prepare(GROUP / 32);
        }
        if (threadIdx.x == THREADS - 1)
            shared.n_short_jobs = jobs->n_short;
        __syncthreads();
        if (const int group = uniform_warp_index() / 4; group < 2) {
            give_up_registers<MIXER_REGISTERS>();
            mix(a, jobs, shared, group);
            attend_short_rows(a, jobs, shared.n_short_jobs);
        } else {
            take_registers<SCORER_REGISTERS>();
            score(a, jobs, shared);
        }
    }
}

} // namespace

bool suits_pages(const attend_op &o) {
    return o.cache.type == TYPE_F16 && o.cache.row_bytes == ROW_BYTES && !o.selected.top_k &&
           o.key_up.n_planes <= PAGE_QUERIES;
}

void launch_decode_wgmma(Device &device, const op &o, const DecodeAttention &a) {
    const int n_blocks =
        std::min({a.n_rows * a.n_splits, device.n_multiprocessors, MOST_DECODE_BLOCKS});
    list_decode_jobs(device, o, a);
    device.launch(attend, n_blocks, THREADS, sizeof(Shared), a, device.decode_jobs);
}
