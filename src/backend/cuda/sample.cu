/* `sample`, without a sort. Many blocks find the best noisy candidate, and then test whether the
 * filters keep it. If they do not, they keep only higher logits, so the search is repeated among
 * those. One block makes any repeats after the first, which are rare. */
#include <float.h>

#include "backend/cuda/operations.cuh"

namespace {

constexpr int N_SLICES = 64, SLICE_THREADS = 512;

/* A small vocabulary leaves the later slices empty, and they are not launched. */
HOST_DEVICE int slices_in_use(const sample_op &s) {
    return MIN(CEIL_DIV(s.n_candidates, SLICE_THREADS), N_SLICES);
}

/* The high half holds a score and the low half the token's complement, so the best is the largest.
 */
using Candidate = unsigned long long;

/* What one block found among its share of a row's logits. */
struct Slice {
    Candidate best;   /* Its score is relative to `highest`. */
    float highest;    /* The highest logit, or +infinity if any is NaN. */
    float mass;       /* The sum of the odds against `highest`. */
    float plain_mass; /* The same at temperature 1. */
};

/* The tokens whose logits are above a candidate's. */
struct Rivals {
    Candidate best;
    float mass;
    int count;
};

/* A thread's tokens: every `stride`th from `first` on. */
struct Tokens {
    int first, stride;

    DEVICE static Tokens of_slice() {
        return {(int)(blockIdx.x * SLICE_THREADS + threadIdx.x), N_SLICES * SLICE_THREADS};
    }
    DEVICE static Tokens of_row() {
        return {(int)threadIdx.x, (int)blockDim.x};
    }
};

DEVICE float plain_odds(float logit, float highest) {
    return logit == -INFINITY ? 0 : expf(logit - highest);
}

struct Row {
    const float *logits;
    int n, position;
    sampling how;
    float coldness; /* It is 1 / temperature, kept finite. */

    /* It reads only what the host wrote, so a kernel need not wait first. */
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

    /* Calls use(token, logit). The logits are loaded in batches, so that the loads overlap. */
    template <class Use>
    DEVICE void for_each(Tokens tokens, Use use) const {
        constexpr int BATCH = 5;
#pragma unroll 1
        for (int first = tokens.first; first < n; first += BATCH * tokens.stride) {
            float batch[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                batch[i] = logits[min(first + i * tokens.stride, n - 1)];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                if (first + i * tokens.stride < n)
                    use(first + i * tokens.stride, batch[i]);
        }
    }

    /* A block adds up the rivals of this logit among its tokens. It leaves their `best` empty. */
    DEVICE Rivals weigh_rivals(Tokens tokens, float logit, float highest) const {
        Rivals own = {};
        for_each(tokens, [&](int, float other) {
            own.mass += other > logit ? odds(other, highest) : 0;
            own.count += other > logit;
        });
        return {0, block_reduce(own.mass, Add()), block_reduce(own.count, Add())};
    }
    DEVICE Candidate best_rival(Tokens tokens, float logit, float highest) const {
        Candidate best = 0;
        for_each(tokens, [&](int token, float other) {
            if (other > logit)
                best = Larger()(best, candidate(token, other, highest));
        });
        return block_reduce(best, Larger());
    }

    DEVICE bool keeps(float logit, const Rivals &rivals, float highest, float mass) const {
        return logit == highest || (odds(logit, highest) >= how.min_p &&
                                    (how.top_p >= 1 || rivals.mass < how.top_p * mass) &&
                                    (how.top_k <= 0 || rivals.count < how.top_k));
    }
};

DEVICE int token_of(Candidate candidate) {
    return (int)~(uint32_t)candidate;
}

/* Two of a row's slices for each lane of a warp. Those that were not launched are `empty`. */
template <class T>
struct LanePair {
    static_assert(N_SLICES == 64);
    T a, b;

    DEVICE LanePair(const sample_op &s, const T *all, int row, T empty) {
        const T *own = all + row * N_SLICES + lane_index();
        const int n_left = slices_in_use(s) - lane_index();
        a = n_left > 0 ? own[0] : empty, b = n_left > 32 ? own[32] : empty;
    }
};

/* A whole row's survey, which each warp works out from the slices. */
struct Survey : LanePair<Slice> {
    float highest;
    int token; /* The best candidate, before any filter. */

    DEVICE Survey(const sample_op &s, const Row &row, const Slice *slices, int index)
        : LanePair(s, slices, index, {0, -INFINITY, 0, 0}),
          highest(warp_reduce(fmaxf(a.highest, b.highest), Larger())) {
        const auto rescored = [&](Candidate best) {
            return best && row.how.temperature > 0
                       ? row.candidate(token_of(best), row.logits[token_of(best)], highest)
                       : best;
        };
        token = token_of(warp_reduce(Larger()(rescored(a.best), rescored(b.best)), Larger()));
    }

    DEVICE bool is_finite() const {
        return fabsf(highest) != INFINITY;
    }
    DEVICE float mass(const Row &row) const {
        return warp_sum(a.mass * row.odds(a.highest, highest) +
                        b.mass * row.odds(b.highest, highest));
    }
    DEVICE float plain_mass() const {
        return warp_sum(a.plain_mass * plain_odds(a.highest, highest) +
                        b.plain_mass * plain_odds(b.highest, highest));
    }
};

/* The grid is (slices, rows). */
__global__ void __launch_bounds__(SLICE_THREADS) survey(sample_op s, Slice *slices) {
    const Row row(s, blockIdx.y);
    follow_previous_kernel();
    Slice slice = {0, -INFINITY, 0, 0};
    row.for_each(Tokens::of_slice(), [&](int, float logit) {
        slice.highest = fmaxf(slice.highest, logit == logit ? logit : INFINITY);
    });
    slice.highest = block_reduce(slice.highest, Larger());
    row.for_each(Tokens::of_slice(), [&](int token, float logit) {
        slice.best = Larger()(slice.best, row.candidate(token, logit, slice.highest));
        slice.mass += row.odds(logit, slice.highest);
        if (s.probabilities)
            slice.plain_mass += plain_odds(logit, slice.highest);
    });
    slice.best = block_reduce(slice.best, Larger());
    if (row.is_filtered())
        slice.mass = block_reduce(slice.mass, Add());
    if (s.probabilities)
        slice.plain_mass = block_reduce(slice.plain_mass, Add());
    if (threadIdx.x == 0)
        slices[blockIdx.y * N_SLICES + blockIdx.x] = slice;
}

/* Finds the rivals of the best candidate, if filters apply. The grid is (slices, rows). */
__global__ void __launch_bounds__(SLICE_THREADS)
    find_rivals(sample_op s, const Slice *slices, Rivals *all_rivals) {
    let_next_kernel_start();
    const Row row(s, blockIdx.y);
    await_earlier_kernels();
    if (!row.is_filtered())
        return;
    const Survey all(s, row, slices, blockIdx.y);
    if (!all.is_finite())
        return;
    const float logit = row.logits[all.token];
    Rivals rivals = row.weigh_rivals(Tokens::of_slice(), logit, all.highest);
    rivals.best = row.best_rival(Tokens::of_slice(), logit, all.highest);
    if (threadIdx.x == 0)
        all_rivals[blockIdx.y * N_SLICES + blockIdx.x] = rivals;
}

/* The whole block finds the best candidate that the filters keep. */
DEVICE int best_kept(const Row &row, const Survey &all, const LanePair<Rivals> &first) {
    const float mass = all.mass(row), highest = all.highest;
    const Rivals rivals = {warp_reduce(Larger()(first.a.best, first.b.best), Larger()),
                           warp_sum(first.a.mass + first.b.mass),
                           warp_sum(first.a.count + first.b.count)};
    if (row.keeps(row.logits[all.token], rivals, highest, mass))
        return all.token;
    for (int token = token_of(rivals.best);;) {
        const float logit = row.logits[token];
        if (logit == highest ||
            row.keeps(logit, row.weigh_rivals(Tokens::of_row(), logit, highest), highest, mass))
            return token;
        token = token_of(row.best_rival(Tokens::of_row(), logit, highest));
    }
}

/* A block has one row. */
__global__ void __launch_bounds__(1024)
    decide(sample_op s, const Slice *slices, const Rivals *all_rivals) {
    const Row row(s, blockIdx.x);
    follow_previous_kernel();
    const Survey all(s, row, slices, blockIdx.x);
    const int token = !all.is_finite() ? TOKEN_NOT_FINITE
                      : row.is_filtered()
                          ? best_kept(row, all, {s, all_rivals, (int)blockIdx.x, {}})
                          : all.token;
    if (threadIdx.x == 0)
        s.tokens[blockIdx.x] = token;
    if (!s.probabilities)
        return;
    const float plain_mass = all.plain_mass();
    if (threadIdx.x == 0)
        s.probabilities[blockIdx.x] =
            token == TOKEN_NOT_FINITE ? 0 : plain_odds(row.logits[token], all.highest) / plain_mass;
}

struct Buffers {
    Slice *slices;
    Rivals *rivals;

    Buffers(Scratch &scratch, const op &o)
        : slices(scratch.take<Slice>(o.n_rows * N_SLICES)),
          rivals(scratch.take<Rivals>(o.n_rows * N_SLICES)) {}
};

} // namespace

size_t sample_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_sample(backend *base, const op *o) {
    Device &device = device_of(base);
    Scratch scratch(device);
    const Buffers b(scratch, *o);
    const dim3 grid(slices_in_use(o->sample), o->n_rows);
    device.launch(survey, grid, SLICE_THREADS, 0, o->sample, b.slices);
    device.launch(find_rivals, grid, SLICE_THREADS, 0, o->sample, b.slices, b.rivals);
    device.launch(decide, o->n_rows, 1024, 0, o->sample, b.slices, b.rivals);
}
