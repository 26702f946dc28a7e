/* A block finds the k-th highest of a row's scores by radix selection, and writes out those that
 * reach it.
 *
 * That takes several passes, so a long row is first cut down to a few candidates. Its scores are
 * dealt into groups, and the k-th highest of the groups' maxima is a bound that every selected
 * score must reach. With twice as many groups as k, about 1.4 k scores do, however long the row is.
 */
#include "backend/cuda/attention/select.cuh"

namespace {

constexpr int THREADS = 1024, BIN_BITS = 10, GROUPS = 4 * THREADS, MOST_CANDIDATES = 6144;
/* On an H100, one block takes 26 us for this many, and splits with their merge take 28 us. */
constexpr int MOST_UNSPLIT_SCORES = 4 * SPLIT_SCORES;
constexpr int BOUND_SLACK = 128; /* A bound that lets this many more groups pass will do. */
static_assert(THREADS == 1 << BIN_BITS, "each thread has a bin");

struct Candidates {
    uint32_t scores[MOST_CANDIDATES]; /* At first they are the groups' maxima. */
    int32_t indices[MOST_CANDIDATES];
};

/* The selected scores are all those above `score`, and the first n_equal that equal it. */
struct Threshold {
    uint32_t score;
    int n_equal;
};

struct PrefixSum {
    int below, total;
};

/* Over the block's threads. There must be a barrier between two calls. */
DEVICE PrefixSum prefix_sum(int value) {
    __shared__ int totals[THREADS / 32];
    const int in_warp = warp_running_sum(value);
    if (lane_index() == 31)
        totals[warp_index()] = in_warp;
    __syncthreads();
    const int own = totals[lane_index()], of_warps = warp_running_sum(own);
    return {__shfl_sync(ALL_LANES, of_warps - own, warp_index()) + in_warp - value,
            __shfl_sync(ALL_LANES, of_warps, 31)};
}

/* The scores from `lowest` to `lowest + span`. */
struct Range {
    uint32_t lowest, span;

    /* Dropping this many bits of a score's distance from `lowest` gives its bin. */
    DEVICE int shift() const {
        return max((int)(__float_as_uint((float)span) >> 23) - 126 - BIN_BITS, 0);
    }
};

DEVICE Range range_of(const uint32_t *scores, int count) {
    __shared__ uint2 of_warps[THREADS / 32];
    uint32_t highest = 0, lowest = ~0U;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS)
        highest = max(highest, scores[i]), lowest = min(lowest, scores[i]);
    of_warps[warp_index()] = {warp_max(highest), warp_max(~lowest)};
    __syncthreads();
    lowest = ~warp_max(of_warps[lane_index()].y);
    return {lowest, warp_max(of_warps[lane_index()].x) - lowest};
}

/* Each pass divides the range into bins, and goes on with the one that holds the n_wanted-th
 * highest score. The result may let up to `slack` more scores pass. */
DEVICE Threshold find_threshold(const uint32_t *scores, int count, int n_wanted, int slack) {
    __shared__ int bins[THREADS], found_bin, found_above, found_count;
    const int own_bin = THREADS - 1 - threadIdx.x;
    bins[own_bin] = 0;
    for (Range range = range_of(scores, count);;) {
        const int shift = range.shift();
#pragma unroll 4
        for (int i = threadIdx.x; i < count; i += THREADS)
            if (const uint32_t distance = scores[i] - range.lowest; distance <= range.span)
                atomicAdd(&bins[distance >> shift], 1);
        __syncthreads();
        const int n_own = bins[own_bin], n_above = prefix_sum(n_own).below;
        bins[own_bin] = 0;
        if (n_above < n_wanted && n_above + n_own >= n_wanted)
            found_bin = own_bin, found_above = n_above, found_count = n_own;
        __syncthreads();
        const uint32_t start = (uint32_t)found_bin << shift;
        range = {range.lowest + start, min(range.span - start, (1U << shift) - 1)};
        n_wanted -= found_above;
        if (found_count - n_wanted <= slack)
            return {range.lowest, INT32_MAX};
        if (shift == 0)
            return {range.lowest, n_wanted};
    }
}

/* It reads backwards, so that the next pass finds its start in the L2 cache. */
DEVICE void find_maxima(Candidates &candidates, const uint32_t *scores, int count) {
    uint4 most = {};
#pragma unroll 4
    for (int i = count / 4 - 1 - (int)threadIdx.x; i >= 0; i -= THREADS) {
        const uint4 v = ((const uint4 *)scores)[i];
        most = {max(most.x, v.x), max(most.y, v.y), max(most.z, v.z), max(most.w, v.w)};
    }
    ((uint4 *)candidates.scores)[threadIdx.x] = most;
    __syncthreads();
}

/* Lists the scores that reach the bound, in order, and returns how many there are. The list is of
 * no use if that is more than it holds. */
DEVICE int list_candidates(Candidates &candidates, const uint32_t *scores, int count,
                           uint32_t bound) {
    int n_listed = 0;
    for (int start = 0; start < count; start += 32 * THREADS) {
        /* A warp reads 32 runs of 32 scores, and each lane keeps the bits of one run. */
        const int first = start + warp_index() * 32 * 32 + lane_index();
        uint32_t reaching = 0;
#pragma unroll 1
        for (int run = 0; run < 32 && first - lane_index() + run * 32 < count; run += 16) {
            uint32_t read[16];
#pragma unroll
            for (int i = 0; i < 16; i++)
                read[i] = first + (run + i) * 32 < count ? scores[first + (run + i) * 32] : 0;
#pragma unroll
            for (int i = 0; i < 16; i++)
                if (const uint32_t bits = __ballot_sync(ALL_LANES, read[i] >= bound);
                    lane_index() == run + i)
                    reaching = bits;
        }
        const PrefixSum sum = prefix_sum(__popc(reaching));
        for (int slot = n_listed + sum.below; reaching && slot < MOST_CANDIDATES;
             reaching &= reaching - 1)
            candidates.indices[slot++] = start + threadIdx.x * 32 + __ffs(reaching) - 1;
        n_listed += sum.total;
        __syncthreads();
    }
#pragma unroll 3
    for (int i = threadIdx.x; i < min(n_listed, MOST_CANDIDATES); i += THREADS)
        candidates.scores[i] = scores[candidates.indices[i]];
    __syncthreads();
    return n_listed;
}

/* Calls put(slot, i) for each selected score. A thread has a stretch of them. */
template <class Put>
DEVICE void write_selected(const uint32_t *scores, int count, Threshold t, Put put) {
    const int stretch = CEIL_DIV(count, THREADS), first = threadIdx.x * stretch;
    const int end = min(first + stretch, count);
    int n_above = 0, n_equal = 0;
#pragma unroll 1
    for (int i = first; i < end; i++)
        n_above += scores[i] > t.score, n_equal += scores[i] == t.score;
    int n_ties_left = INT32_MAX;
    if (t.n_equal != INT32_MAX) {
        n_ties_left = max(t.n_equal - prefix_sum(n_equal).below, 0);
        __syncthreads();
    }
    int slot = prefix_sum(n_above + min(n_equal, n_ties_left)).below;
#pragma unroll 1
    for (int i = first; i < end; i++)
        if (scores[i] > t.score || (scores[i] == t.score && n_ties_left-- > 0))
            put(slot++, i);
}

HOST_DEVICE int n_selected_in_splits(int count, int top_k) {
    return count / SPLIT_SCORES * top_k + MIN(count % SPLIT_SCORES, top_k);
}

enum class Step { WHOLE_ROWS, SPLITS, MERGE };

/* Grid: splits, rows. */
__global__ void __launch_bounds__(THREADS, HAS_WGMMA ? 2 : 1)
    select_top(ScoreBuffers buffers, selection selected, const int32_t *last_keys, Step step) {
    Candidates &candidates = *(Candidates *)shared_memory();
    const int row = blockIdx.y, top_k = selected.top_k, first = blockIdx.x * SPLIT_SCORES;
    const size_t split_start =
        (size_t)row * ROUND_UP(n_selected_in_splits(buffers.stride, top_k), 4) + blockIdx.x * top_k;
    const int n_keys = last_keys[row] + 1;
    int count = step == Step::MERGE    ? n_selected_in_splits(n_keys, top_k)
                : step == Step::SPLITS ? min(n_keys - first, SPLIT_SCORES)
                                       : n_keys;
    const uint32_t *scores = step == Step::MERGE
                                 ? buffers.split_scores + split_start
                                 : buffers.scores + (size_t)row * buffers.stride + first;
    follow_previous_kernel();
    if (step != Step::SPLITS && threadIdx.x == 0)
        selected.counts[row] = min(count, top_k);

    bool has_candidates = false;
    if (count > MOST_CANDIDATES) {
        find_maxima(candidates, scores, count);
        const Threshold bound = find_threshold(candidates.scores, GROUPS, top_k, BOUND_SLACK);
        const int n_listed = list_candidates(candidates, scores, count, bound.score);
        if (n_listed <= MOST_CANDIDATES)
            has_candidates = true, scores = candidates.scores, count = n_listed;
    }
    const Threshold threshold =
        count > top_k ? find_threshold(scores, count, top_k, 0) : Threshold{0, INT32_MAX};
    write_selected(scores, count, threshold, [&](int slot, int i) {
        const int index = has_candidates ? candidates.indices[i] : i;
        if (step == Step::SPLITS) {
            buffers.split_scores[split_start + slot] = scores[i];
            buffers.split_positions[split_start + slot] = first + index;
        } else {
            selected.positions[(size_t)row * top_k + slot] =
                step == Step::MERGE ? buffers.split_positions[split_start + index] : index;
        }
    });
}

} // namespace

void launch_select(Device &device, const ScoreBuffers &buffers, const selection &selected,
                   const int32_t *last_keys, int n_rows) {
    const auto launch = [&](int n_splits, Step step) {
        device.launch(select_top, dim3(n_splits, n_rows), THREADS, sizeof(Candidates), buffers,
                      selected, last_keys, step);
    };
    if (buffers.stride <= MOST_UNSPLIT_SCORES || 2 * n_rows > device.n_multiprocessors)
        return launch(1, Step::WHOLE_ROWS);
    launch(CEIL_DIV(buffers.stride, SPLIT_SCORES), Step::SPLITS);
    launch(1, Step::MERGE);
}
