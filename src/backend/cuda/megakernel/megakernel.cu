/* Each block works through its own list of jobs. All lists are in the order of the steps, and a job
 * waits only for earlier steps, so the earliest unfinished one can always run. */
#include "backend/cuda/megakernel/megakernel.cuh"

#include "backend/cuda/experts/decode_scores.cuh"
#include "backend/cuda/experts/expert_outputs.cuh"
#include "backend/cuda/megakernel/product_job.cuh"

namespace {

constexpr int PREFETCH_JOBS = 2; /* Weights are prefetched into the L2 cache this far ahead. */
static_assert(PREFETCH_JOBS <= STEPS_AHEAD - 2);

/* A block's next few jobs and their steps. It lies in shared memory. */
struct BlockState {
    static constexpr int HELD = 8;
    Step steps[HELD];
    Job jobs[HELD];
    Queues queues;

    /* The index counts through the block's whole list. */
    DEVICE Step &step(int index) {
        return steps[(unsigned)index % HELD];
    }
    DEVICE Job &job(int index) {
        return jobs[(unsigned)index % HELD];
    }

    /* A warp calls this. It waits for its earlier requests, and then starts loading this job's step
     * and the next job. */
    DEVICE void request(const Step *all, const Job *list, int index) {
        copies_commit();
        copies_wait<0>();
        __syncwarp();
        static_assert(sizeof(Step) <= 32 * sizeof(uint4));
        if (const unsigned i = lane_index(); i < sizeof(Step) / sizeof(uint4))
            copy_async((uint4 *)&step(index) + i, (const uint4 *)(all + job(index).step) + i, true);
        if (lane_index() == 0)
            copy_async((float *)&job(index + 1), (const float *)(list + index + 1));
    }
};
static_assert(sizeof(BlockState) + 256 <= MEGA_STATIC_BYTES && STEPS_AHEAD + 2 <= BlockState::HELD);

DEVICE void copy_values(const Step &step, Job job) {
    const int at = job.part * MEGA_THREADS + threadIdx.x;
    if (step.kind == Step::EXPORT)
        step.after.block_await();
    if (at >= step.copy.count)
        return;
    if (step.kind == Step::EXPORT)
        step.copy.to[at] = step.copy.from[at];
    else
        post(step.copy.to + at, step.copy.from[at]);
}

DEVICE void import_routes(const RoutesStep &s) {
    if (const int i = threadIdx.x; i < s.count)
        s.to[i].post(s.from.experts[i], s.from.weights[i]);
}

/* Each half of the block scores two experts. */
DEVICE void score_experts(const RouteStep &s, Job job) {
    using Team = ScoreTeam<1, 2, 2>;
    static_assert(MEGA_THREADS == 2 * SCORE_THREADS && SCORE_JOB_EXPERTS == 4);
    const int half = threadIdx.x / SCORE_THREADS, row = job.group;
    const Team team = {s.route, row + 1, row, (int)job.part * SCORE_JOB_EXPERTS + half * 2};
    team.run(((Team::WarpSums *)shared_memory())[half], [] {}, ReceiveAll(),
             [&](int at, float score, uint32_t key) {
                 store_live(s.keys + at, min(key, NOT_POSTED - 1));
                 post(s.scores + at, score);
             });
}

/* A warp calls this. */
DEVICE void choose_slots(const RouteStep &s, int row) {
    constexpr int PER_LANE = MOST_MEGA_EXPERTS / 32;
    const route_op &r = s.route;
    float scores[PER_LANE];
    const auto wait = [&] {
        receive_all([&](Peek &peek) {
#pragma unroll
            for (int i = 0, e = lane_index(); i < PER_LANE; i++, e += 32)
                scores[i] = e < r.n_experts ? peek(s.scores + row * r.n_experts + e) : 0;
        });
    };
    const Slot slot = choose_among<PER_LANE>(r, wait, [&](int i) { return scores[i]; });
    if (lane_index() < r.routes.n_slots)
        s.slots[row * r.routes.n_slots + lane_index()].post(slot.expert, slot.weight);
    if (r.routes.experts)
        slot.store(r.routes, row);
}

DEVICE void add_outputs(const AddStep &s, Job job) {
    const int row = job.group, first = row * s.n_slots,
              column = job.part * MEGA_THREADS + threadIdx.x;
    const int at = min(column, s.width - 1);
    const float2 slot = lane_index() < s.n_slots
                            ? receive((const float2 *)(s.slots + first + lane_index()))
                            : float2{NO_EXPERT, 0};
    const ExpertOutputs<MAX_EXPERTS_USED> outputs(
        {(int)slot.x, slot.y}, s.routed + first * s.width + at, s.width,
        s.shared ? s.shared + row * s.width + at : nullptr);
    const float x = receive(s.x + row * s.width + at), sum = outputs.sum(ReceiveAll());
    if (column < s.width)
        post(s.out + row * s.width + column, x + sum);
}

DEVICE void attend_keys(const Step &step, Job job) {
    using namespace split_attention;
    const DecodeAttention &a = step.attend.attention;
    const KeyStages &stages = step.attend.stages;
    const int row = job.group % MOST_MEGA_ROWS, first_head = job.group / MOST_MEGA_ROWS * HEADS;
    const auto wait = [&] {
        if (warp_index() == 0)
            step.after.await();
        eight_warps_barrier();
    };
    const auto attend = [&](auto role, auto copied) {
        attend_split<decltype(role)::value, decltype(copied)::value>(
            a, row, first_head, job.part, stages.count, stages.copies, wait, ReceiveAll());
    };
    /* Other cache types than F16 have one stage, for which the mixing warps' code is the same. */
    if (uniform_warp_index() >= WARPS)
        attend(std::integral_constant<Role, Role::MIXER>(), std::true_type());
    else if (a.cache.type == TYPE_F16)
        attend(std::integral_constant<Role, Role::SCORER>(), std::true_type());
    else
        attend(std::integral_constant<Role, Role::SCORER>(), std::false_type());
}

/* Merges attention's splits and resets their mailboxes. With many splits, the block merges one
 * stretch of one query's columns. Otherwise each warp does. */
DEVICE void merge_and_clear(const AttentionStep &s, Job job) {
    const DecodeAttention &a = s.attention;
    const bool by_block = a.n_splits > FEW_SPLITS;
    const int stretch = by_block ? job.part : job.part * MEGA_WARPS + warp_index(),
              query = stretch / MIX_STRETCHES;
    if (query >= a.n_rows * a.n_heads)
        return;
    const int n_splits = a.splits_of(query / a.n_heads),
              place = stretch % MIX_STRETCHES * MERGE_COLUMNS + lane_index() * 4;
    const bool leads = !by_block || warp_index() == 0;
    float4 mean = {};
    if (n_splits > FEW_SPLITS) {
        merge_part(a, query, place, n_splits, warp_index(), ReceiveAll());
        const uint2 halves = join_parts(n_splits);
        mean = floats_from(halves.x, halves.y);
    } else if (leads) {
        mean = merge_few(a, query, place, n_splits, ReceiveAll());
    }
    if (leads)
        put_in_order(place, mean, [&](int column, float value) {
            post(s.means + query * MOST_RANK + column, value);
        });

    if (by_block)
        __syncthreads();
    for (int split = by_block ? warp_index() : 0; split < n_splits;
         split += by_block ? MEGA_WARPS : 1) {
        const size_t partial = (size_t)query * a.n_splits + split;
        *(uint2 *)(a.mixes + partial * MOST_RANK + place) = {NOT_POSTED, NOT_POSTED};
        a.log_masses[partial * MIX_STRETCHES + stretch % MIX_STRETCHES] =
            __uint_as_float(NOT_POSTED);
    }
}

/* A warp calls this. */
DEVICE void prefetch_for(const Step &step, Job job) {
    if (step.kind == Step::PRODUCT)
        return prefetch_weights(step.product, job);
    if (step.kind != Step::SCORE || job.group > 0)
        return;
    const route_op &r = step.route.route;
    const int first = job.part * SCORE_JOB_EXPERTS;
    warp_prefetch((const uint8_t *)(r.router + (size_t)first * r.width),
                  min(SCORE_JOB_EXPERTS, r.n_experts - first) * r.width * sizeof(float),
                  without_bulk());
    if (r.bias && job.part == 0)
        prefetch_line((const uint8_t *)(r.bias + min(lane_index() * 8, r.n_experts - 1)));
}

DEVICE void run_other_job(const Step &step, Job job) {
    const AttentionStep &a = step.attend;
    if (step.kind == Step::SCORE)
        score_experts(step.route, job);
    else if (step.kind == Step::ADD)
        add_outputs(step.add, job);
    else if (step.kind == Step::MERGE)
        merge_and_clear(a, job);
    else if (step.kind == Step::STORE_LATENT)
        store_latent(
            a.what, a.attention, job.group, [] {}, ReceiveAll());
    else if (step.kind == Step::ROTATE)
        rotate_queries(
            a.what, a.attention, job.group, a.attention.rank, [] {}, ReceiveAll());
    else if (step.kind == Step::IMPORT || step.kind == Step::EXPORT)
        copy_values(step, job);
    else if (step.kind == Step::IMPORT_ROUTES)
        import_routes(step.routes);
    else if (step.kind == Step::CHOOSE && warp_index() == 0)
        choose_slots(step.route, job.group);
    else if (step.kind == Step::ATTEND)
        attend_keys(step, job);
}

__global__ void __launch_bounds__(MEGA_THREADS, 1)
    megakernel(const Step *steps, const Job *all_jobs, int list_length) {
    __shared__ BlockState state;
    const Job *list = all_jobs + blockIdx.x * list_length;
    state.queues.prepare();
    if (warp_index() == MEGA_WARPS - 1) {
        state.job(0) = list[0];
        for (int i = 0; i < STEPS_AHEAD; i++)
            state.request(steps, list, i);
    }
    __syncthreads();

#pragma unroll 1
    for (int index = 0;; index++) {
        const Step &step = state.step(index);
        const Job job = state.job(index);
        const Step::Kind kind = step.kind;
        const int warp = uniform_warp_index();
        if (kind == Step::PRODUCT)
            ProductJob(step.product, job, state.queues, warp).run();
        else if (kind == Step::END)
            return;
        else
            run_other_job(step, job);

        /* The last warps, which have the fewest results to add up, prepare the coming jobs. */
        uint32_t *ends = step.ends;
        if (warp == MEGA_WARPS - 1)
            state.request(steps, list, index + STEPS_AHEAD);
        if (warp == MEGA_WARPS - 2)
            prefetch_for(state.step(index + PREFETCH_JOBS), state.job(index + PREFETCH_JOBS));
        __syncthreads();
        if (ends && threadIdx.x == MEGA_THREADS - 1)
            increment_after_writes(ends);
    }
}

} // namespace

void launch_megakernel(Device &device, const Megakernel &m) {
    cudaLaunchAttribute together = {};
    together.id = cudaLaunchAttributeCooperative;
    together.val.cooperative = 1;
    device.note(
        cudaMemsetAsync(device.mailboxes, NOT_POSTED & 0xFF, m.mailbox_bytes, device.stream));
    device.launch_as(
        {dim3(m.n_blocks), dim3(MEGA_THREADS), (size_t)m.shared_bytes, device.stream, &together, 1},
        megakernel, m.steps, m.jobs, m.list_length);
}
