/* What the indexer's two scoring kernels share. */
#pragma once

#include "backend/cuda/device.cuh"

constexpr int MOST_RUNS = 4; /* of 32 values in a head */
constexpr int HEADS_AT_ONCE = 32;

/* Some of an operation's rows. A lane t of four holds values 8t to 8t + 7 of each run of a key: not
 * the order that the tensor cores assume, but the queries come in the same one. */
struct Scoring {
    const Half *queries;
    uint32_t *scores; /* as sort_key(); as floats while more heads are to come */
    int stride, first_row, n_rows;
};

/* For prefill, with up to HEADS_AT_ONCE heads. */
void launch_index_wgmma(Device &, const index_op &, const Scoring &);
