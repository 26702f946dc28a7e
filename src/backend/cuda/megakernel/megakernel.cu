/* Each block works through its own list of jobs. All lists are in the order of the steps, and a job
 * waits only for earlier steps, so the earliest unfinished one can always run. */
#include "backend/cuda/megakernel/megakernel.cuh"

#include "backend/cuda/megakernel/product_job.cuh"

namespace {

constexpr int PREFETCH_JOBS = 2; /* how far ahead weights are brought into the L2 cache */
static_assert(PREFETCH_JOBS <= STEPS_AHEAD - 2);

/* In shared memory. */
struct BlockState {
    static constexpr int HELD = 8;
    Step steps[HELD];
    Job jobs[HELD];
    Queues queues;

    /* Of the block's list. */
    DEVICE Step &step(int index) {
        return steps[(unsigned)index % HELD];
    }
    DEVICE Job &job(int index) {
        return jobs[(unsigned)index % HELD];
    }

    /* By a warp, which starts bringing a job's step, and the job after it, once the last have come.
     */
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

/* Each half of the block scores two experts, in the order of the router's own kernel. */
DEVICE void score_experts(const RouteStep &s, Job job) {
    constexpr int HALF = MEGA_THREADS / 2, STRETCH = HALF * 4, AT_ONCE = 2;
    const route_op &r = s.route;
    const int first_expert = job.part * SCORE_JOB_EXPERTS + threadIdx.x / HALF * 2;
    const float *in = r.in + job.group * r.width;
    const float bias =
        r.bias ? r.bias[min(first_expert + (int)threadIdx.x % 2, r.n_experts - 1)] : 0;
    float own[3] = {}; /* the last is the sum of squares */
#pragma unroll 1
    for (int first = threadIdx.x % HALF * 4; first < r.width; first += AT_ONCE * STRETCH) {
        const auto column = [&](int k) {
            return first + k * STRETCH < r.width ? first + k * STRETCH : first;
        };
        float4 routers[AT_ONCE][2], x[AT_ONCE];
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
            const float4 weight =
                r.norm.weight ? load_4(r.norm.weight + column(k)) : float4{1, 1, 1, 1};
#pragma unroll
            for (int i = 0; i < 2; i++)
                routers[k][i] =
                    load_4(r.router + (size_t)min(first_expert + i, r.n_experts - 1) * r.width +
                           column(k)) *
                    weight;
        }
        receive_all([&](Peek &peek) {
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                x[k] = first + k * STRETCH < r.width ? peek((const float4 *)(in + column(k)))
                                                     : float4{};
        });
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++)
#pragma unroll
            for (int i = 0; i < 3; i++)
                own[i] = add_dot(own[i], x[k], i < 2 ? routers[k][i % 2] : x[k]);
    }
    auto *sums = (float4 *)shared_memory();
    const float4 totals = {warp_sum(own[0]), warp_sum(own[1]), warp_sum(own[2]), 0};
    if (lane_index() == 0)
        sums[warp_index()] = totals;
    __syncthreads();
    if (const int i = threadIdx.x % HALF; i < 2 && first_expert + i < r.n_experts) {
        float4 all = {};
#pragma unroll
        for (int warp = 0; warp < HALF / 32; warp++)
            all = all + sums[warp_index() + warp];
        const float score = score_of(r, i ? all.y : all.x, all.z);
        const int at = job.group * r.n_experts + first_expert + i;
        store_live(s.keys + at, min(sort_key(score + bias), NOT_POSTED - 1));
        post(s.scores + at, score);
    }
}

/* By a warp. */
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
    const unsigned used = __ballot_sync(ALL_LANES, slot.x != NO_EXPERT);
    const float x = receive(s.x + row * s.width + at);
    float weights[MAX_EXPERTS_USED], values[MAX_EXPERTS_USED], shared, sum = 0;
#pragma unroll
    for (int i = 0; i < MAX_EXPERTS_USED; i++)
        weights[i] = __shfl_sync(ALL_LANES, slot.y, i);
    receive_all([&](Peek &peek) {
#pragma unroll
        for (int i = 0; i < MAX_EXPERTS_USED; i++)
            values[i] = used >> i & 1 ? peek(s.routed + (first + i) * s.width + at) : 0;
        shared = s.shared ? peek(s.shared + row * s.width + at) : 0;
    });
#pragma unroll
    for (int i = 0; i < MAX_EXPERTS_USED; i++)
        sum = fmaf(values[i], weights[i], sum);
    if (column < s.width)
        post(s.out + row * s.width + column, x + (sum + shared));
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
    /* Other cache types have one stage, so the mixers need not know. */
    if (uniform_warp_index() >= WARPS)
        attend(std::integral_constant<Role, Role::MIXER>(), std::true_type());
    else if (a.cache.type == TYPE_F16)
        attend(std::integral_constant<Role, Role::SCORER>(), std::true_type());
    else
        attend(std::integral_constant<Role, Role::SCORER>(), std::false_type());
}

/* A job has a stretch of one query's columns or, if no query has many splits, one for each warp. */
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
        const uint2 halves = merge_many(a, query, place, n_splits, ReceiveAll());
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

/* By a warp. */
DEVICE void prefetch_for(const Step &step, Job job) {
    if (step.kind == Step::PRODUCT)
        return prefetch_weights(step.product, job);
    if (step.kind != Step::SCORE || job.group > 0)
        return;
    const route_op &r = step.route.route;
    const int first = job.part * SCORE_JOB_EXPERTS;
    warp_prefetch((const uint8_t *)(r.router + (size_t)first * r.width),
                  min(SCORE_JOB_EXPERTS, r.n_experts - first) * r.width * sizeof(float),
                  piecemeal());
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

        /* The last warps, which have the fewest results to add up, see to the coming jobs. */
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
