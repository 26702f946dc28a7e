/* The top k of each row's scores. */
#pragma once

#include "backend/cuda/device.cuh"

/* A block selects among this many scores. Longer rows go through a tournament, whose rounds
 * shrink only if top_k is well below that. */
constexpr int SEGMENT = 16384, MOST_TOP_K = SEGMENT / 4;

/* Buffers for the rounds of some rows of up to `stride` scores, which is a multiple of 4. */
struct Tournament {
    uint32_t *keys[3];     /* sort_key() of the scores; then of the winners, in turns */
    int32_t *positions[2]; /* of the winners */
    int stride;

    Tournament(Scratch &scratch, size_t n_scores, int row_stride) : stride(row_stride) {
        keys[0] = scratch.take<uint32_t>(n_scores);
        for (int i = 0; i < 2; i++) {
            keys[i + 1] = scratch.take<uint32_t>(n_scores / 2);
            positions[i] = scratch.take<int32_t>(n_scores / 2);
        }
    }
};

/* Row r has row_positions[r] + 1 scores in keys[0], and its result goes to row r of `selected`. */
void launch_select(Device &, const Tournament &, const selection &selected,
                   const int32_t *row_positions, int n_rows);
