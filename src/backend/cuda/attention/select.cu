/* A block holds a segment of scores in registers, finds the k-th highest by radix selection, and
 * writes the winners out in their order. Order is kept from round to round, so the lower position
 * wins a tie and the selection ends up ascending. */
#include "backend/cuda/attention/select.cuh"

namespace {

constexpr int THREADS = 1024, PER_THREAD = SEGMENT / THREADS;

struct Round {
    const uint32_t *keys;
    const int32_t *positions; /* NULL in the first round */
    uint32_t *winner_keys;
    int32_t *winner_positions;
    int number, stride, winner_stride;
};

HOST_DEVICE int n_winners(int n_entrants, int top_k) {
    return n_entrants / SEGMENT * top_k + MIN(n_entrants % SEGMENT, top_k);
}

/* The winners are all keys above `key`, and the first n_equal that equal it. */
struct Threshold {
    uint32_t key;
    int n_equal;
};

DEVICE Threshold find_threshold(const uint32_t (&keys)[PER_THREAD], int n_wanted) {
    __shared__ int histograms[4][256];
    histograms[threadIdx.x / 256][threadIdx.x % 256] = 0;
    __syncthreads();
    Threshold t = {0, n_wanted};
#pragma unroll
    for (int digit = 3; digit >= 0; digit--) {
        const uint32_t settled = digit == 3 ? 0 : ~0U << (digit * 8 + 8) % 32;
#pragma unroll
        for (const uint32_t key : keys)
            if (key && (key & settled) == t.key)
                atomicAdd(&histograms[digit][255 - (key >> digit * 8 & 255)], 1);
        __syncthreads();

        /* Every warp finds the bin for itself, highest digits first, eight to a lane. */
        const int *bins = histograms[digit] + lane_index() * 8;
        int own = 0, bin = 0;
        for (int i = 0; i < 8; i++)
            own += bins[i];
        int above = warp_running_sum(own) - own;
        const int finder = __ffs(__ballot_sync(ALL_LANES, above + own >= t.n_equal)) - 1;
        while (bin < 7 && above + bins[bin] < t.n_equal)
            above += bins[bin++];
        t.key |= (uint32_t)(255 - finder * 8 - __shfl_sync(ALL_LANES, bin, finder)) << digit * 8;
        t.n_equal -= __shfl_sync(ALL_LANES, above, finder);
    }
    return t;
}

__global__ void __launch_bounds__(THREADS)
    play(Round round, selection selected, const int32_t *row_positions) {

    const size_t row = blockIdx.y;
    int n_entrants = row_positions[row] + 1;
    for (int i = 0; i < round.number; i++)
        n_entrants = n_entrants > SEGMENT ? n_winners(n_entrants, selected.top_k) : 0;
    take_turn();
    const int n_here = min(n_entrants - (int)blockIdx.x * SEGMENT, SEGMENT);
    if (n_here <= 0)
        return;

    const int first = blockIdx.x * SEGMENT + threadIdx.x * PER_THREAD;
    uint32_t keys[PER_THREAD]; /* 0 where there is none */
#pragma unroll
    for (int i = 0; i < PER_THREAD; i += 4) {
        const int n_left = n_entrants - first - i;
        const uint4 four =
            n_left > 0 ? *(const uint4 *)(round.keys + row * round.stride + first + i) : uint4{};
        keys[i] = four.x, keys[i + 1] = n_left > 1 ? four.y : 0;
        keys[i + 2] = n_left > 2 ? four.z : 0, keys[i + 3] = n_left > 3 ? four.w : 0;
    }
    const int n_wanted = min(selected.top_k, n_here);
    const Threshold t = find_threshold(keys, n_wanted);

    int tally = 0; /* those above in the low half, those equal in the high */
#pragma unroll
    for (const uint32_t key : keys)
        tally += (key > t.key) + ((key == t.key) << 16);
    tally = block_sum_below(tally);
    int n_equal = tally >> 16, slot = (tally & 0xFFFF) + min(n_equal, t.n_equal);

    const bool is_final = n_entrants <= SEGMENT;
    const size_t start = row * round.winner_stride + blockIdx.x * selected.top_k;
    int32_t *positions =
        is_final ? selected.positions + row * selected.top_k : round.winner_positions + start;
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
        if (keys[i] < t.key || (keys[i] == t.key && n_equal++ >= t.n_equal))
            continue;
        if (!is_final)
            round.winner_keys[start + slot] = keys[i];
        positions[slot++] =
            round.positions ? round.positions[row * round.stride + first + i] : first + i;
    }
    if (is_final && threadIdx.x == 0)
        selected.counts[row] = n_wanted;
}

} // namespace

void launch_select(Device &device, const Tournament &t, const selection &selected,
                   const int32_t *row_positions, int n_rows) {
    Round round = {t.keys[0], nullptr, nullptr, nullptr, 0, t.stride, 0};
    for (;; round.number++) {
        round.winner_keys = t.keys[1 + round.number % 2];
        round.winner_positions = t.positions[round.number % 2];
        round.winner_stride = ROUND_UP(n_winners(round.stride, selected.top_k), 4);
        device.launch(play, dim3(CEIL_DIV(round.stride, SEGMENT), n_rows), THREADS, 0, round,
                      selected, row_positions);
        if (round.stride <= SEGMENT)
            return;
        round.keys = round.winner_keys, round.positions = round.winner_positions;
        round.stride = round.winner_stride;
    }
}
