/* The top k of each row's scores. */
#pragma once

#include "backend/cuda/device.cuh"

/* If there are few rows and they are long, blocks first select within splits of this many scores.
 */
constexpr int SPLIT_SCORES = 32768, MOST_TOP_K = SPLIT_SCORES / 8;

/* Room for some rows of up to `stride` scores, which is a multiple of 4. */
struct ScoreBuffers {
    uint32_t *scores;       /* Each is a sort_key(). */
    uint32_t *split_scores; /* The scores that each split selects. */
    int32_t *split_positions;
    int stride;

    ScoreBuffers(Scratch &scratch, size_t n_scores, int row_stride)
        : scores(scratch.take<uint32_t>(n_scores)),
          split_scores(scratch.take<uint32_t>(n_scores / 4)),
          split_positions(scratch.take<int32_t>(n_scores / 4)), stride(row_stride) {}
};

/* Row r has last_keys[r] + 1 scores, and its result goes to row r of `selected`, in ascending
 * order. The lower position wins a tie. */
void launch_select(Device &, const ScoreBuffers &, const selection &selected,
                   const int32_t *last_keys, int n_rows);
