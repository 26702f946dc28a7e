/* `sample`, without a sort. Many blocks find the best noisy candidate. One block then tests whether
 * the filters keep it; if not, they keep only higher logits, and it looks again among those. */
#include <float.h>

#include "backend/cuda/operations.cuh"

namespace {

constexpr int N_SLICES = 64, SLICE_THREADS = 512;

/* A small vocabulary leaves the later slices empty, and they are not launched. */
HOST_DEVICE int slices_in_use(const sample_op &s) {
    return MIN(CEIL_DIV(s.n_candidates, SLICE_THREADS), N_SLICES);
}

/* A score in the high half and the token's complement in the low: the best is the largest. */
using Candidate = unsigned long long;

struct Slice {
    Candidate best;   /* relative to `highest` */
    float highest;    /* logit; +infinity if any is NaN */
    float mass;       /* relative to `highest` */
    float plain_mass; /* the same at temperature 1 */
};

DEVICE float plain_odds(float logit, float highest) {
    return logit == -INFINITY ? 0 : expf(logit - highest);
}

struct Row {
    const float *logits;
    int n, position;
    sampling how;
    float coldness; /* 1 / temperature, kept finite */

    DEVICE Row(const sample_op &s, int row)
        : logits(s.logits + (size_t)row * s.stride), n(s.n_candidates), position(s.positions[row]),
          how(s.how[row]), coldness(how.temperature > 0 ? fminf(1 / how.temperature, FLT_MAX) : 1) {
    }

    /* Subtracting first keeps a tiny temperature from overflowing. */
    DEVICE float log_odds(float logit, float highest) const {
        return logit == -INFINITY ? logit : (logit - highest) * coldness;
    }
    DEVICE float odds(float logit, float highest) const {
        return __expf(log_odds(logit, highest));
    }
    DEVICE Candidate candidate(int token, float logit, float highest) const {
        if (how.temperature > 0)
            logit = log_odds(logit, highest) + sampling_noise(how.seed, position, token);
        return (Candidate)sort_key(logit) << 32 | ~(uint32_t)token;
    }
    DEVICE bool is_filtered() const {
        return how.temperature > 0 && (how.top_p < 1 || how.min_p > 0 || how.top_k > 0);
    }
};

DEVICE int token_of(Candidate candidate) {
    return (int)~(uint32_t)candidate;
}

__global__ void survey(sample_op s, Slice *slices) {
    take_turn();
    const Row row(s, blockIdx.y);
    const int first = blockIdx.x * blockDim.x + threadIdx.x, stride = N_SLICES * blockDim.x;
    Slice slice = {0, -INFINITY, 0, 0};
#pragma unroll 4
    for (int token = first; token < row.n; token += stride) {
        const float logit = row.logits[token];
        slice.highest = fmaxf(slice.highest, logit == logit ? logit : INFINITY);
    }
    slice.highest = block_reduce(slice.highest, Larger());
#pragma unroll 4
    for (int token = first; token < row.n; token += stride) {
        const float logit = row.logits[token];
        slice.best = Larger()(slice.best, row.candidate(token, logit, slice.highest));
        slice.mass += row.odds(logit, slice.highest);
    }
    slice.best = block_reduce(slice.best, Larger());
    if (row.is_filtered())
        slice.mass = block_reduce(slice.mass, Add());
    if (s.probabilities) {
        for (int token = first; token < row.n; token += stride)
            slice.plain_mass += plain_odds(row.logits[token], slice.highest);
        slice.plain_mass = block_reduce(slice.plain_mass, Add());
    }
    if (threadIdx.x == 0)
        slices[blockIdx.y * N_SLICES + blockIdx.x] = slice;
}

DEVICE bool is_kept(const Row &row, float logit, float highest, float mass) {
    if (logit == highest)
        return true;
    if (row.odds(logit, highest) < row.how.min_p)
        return false;
    float mass_above = 0;
    int n_above = 0;
#pragma unroll 8
    for (int token = threadIdx.x; token < row.n; token += blockDim.x) {
        const float other = row.logits[token];
        mass_above += other > logit ? row.odds(other, highest) : 0;
        n_above += other > logit;
    }
    return (row.how.top_p >= 1 || block_reduce(mass_above, Add()) < row.how.top_p * mass) &&
           (row.how.top_k <= 0 || block_reduce(n_above, Add()) < row.how.top_k);
}

__global__ void __launch_bounds__(1024) decide(sample_op s, const Slice *slices) {
    take_turn();
    const Row row(s, blockIdx.x);
    static_assert(N_SLICES == 64, "each lane reads two");
    slices += blockIdx.x * N_SLICES + lane_index();
    const int n_left = slices_in_use(s) - lane_index();
    const Slice empty = {0, -INFINITY, 0, 0};
    const Slice a = n_left > 0 ? slices[0] : empty, b = n_left > 32 ? slices[32] : empty;
    const float highest = warp_reduce(fmaxf(a.highest, b.highest), Larger());
    const auto rescored = [&](Candidate best) {
        return best ? row.candidate(token_of(best), row.logits[token_of(best)], highest) : 0;
    };
    int token = token_of(warp_reduce(Larger()(rescored(a.best), rescored(b.best)), Larger()));
    if (fabsf(highest) == INFINITY) {
        token = TOKEN_NOT_FINITE;
    } else if (row.is_filtered()) {
        const float mass =
            warp_sum(a.mass * row.odds(a.highest, highest) + b.mass * row.odds(b.highest, highest));
        while (!is_kept(row, row.logits[token], highest, mass)) {
            const float refused = row.logits[token];
            Candidate best = 0;
#pragma unroll 4
            for (int other = threadIdx.x; other < row.n; other += blockDim.x)
                if (row.logits[other] > refused)
                    best = Larger()(best, row.candidate(other, row.logits[other], highest));
            token = token_of(block_reduce(best, Larger()));
        }
    }
    if (threadIdx.x == 0)
        s.tokens[blockIdx.x] = token;
    if (!s.probabilities)
        return;
    const float plain_mass = warp_sum(a.plain_mass * plain_odds(a.highest, highest) +
                                      b.plain_mass * plain_odds(b.highest, highest));
    if (threadIdx.x == 0)
        s.probabilities[blockIdx.x] =
            token == TOKEN_NOT_FINITE ? 0 : plain_odds(row.logits[token], highest) / plain_mass;
}

} // namespace

size_t sample_bytes(const backend *, const op *o) {
    return (size_t)o->n_rows * N_SLICES * sizeof(Slice);
}

void run_sample(backend *base, const op *o) {
    Device &device = device_of(base);
    auto *slices = (Slice *)device.scratch;
    device.launch(survey, dim3(slices_in_use(o->sample), o->n_rows), SLICE_THREADS, 0, o->sample,
                  slices);
    device.launch(decide, o->n_rows, 1024, 0, o->sample, slices);
}
