/* The memory is idle while a layer's queries are made, so it meanwhile brings the second page of
 * each multiprocessor's first job to the L2 cache. On an H100, the first page gains less, and more
 * pages delay the queries by as much as they save. */
#pragma once

#include "backend/cuda/attention/decode_jobs.cuh"

class KeyPrefetch {
    static constexpr int PIECES = 4, PIECE_KEYS = PAGE_ROWS / PIECES;
    static constexpr int PIECE_BYTES = PIECE_KEYS * MOST_WIDTH * sizeof(Half);

    const DecodeJobs *jobs = nullptr;
    const int32_t *pages = nullptr;
    const uint8_t *cache = nullptr;
    int n_jobs = 0;

  public:
    KeyPrefetch() = default;

    /* It is empty unless the operation being launched is the first projection before an attention
     * whose jobs are listed. */
    explicit KeyPrefetch(const Device &device) {
        if (!device.overlaps || !device.previous || device.previous->kind == OP_PROJECT)
            return;
        const op *next = device.previous + 1;
        while (next < device.end && next->kind == OP_PROJECT)
            next++;
        if (next == device.end || next->kind != OP_ATTEND || !suits_pages(next->attend) ||
            !has_decode_jobs(device, *next))
            return;
        jobs = device.decode_jobs, pages = next->attend.places.pages;
        cache = (const uint8_t *)next->attend.cache.data;
        n_jobs = MIN(device.n_multiprocessors, MOST_DECODE_BLOCKS);
    }

    /* One warp of each block calls this before its wait. It returns the lane's piece, or -1. */
    DEVICE int locate(int block, int n_blocks) const {
        const int at = block + lane_index() * n_blocks;
        if (at >= n_jobs * PIECES)
            return -1;
        const DecodeJob job = jobs->at[at % n_jobs];
        const int piece = at / n_jobs;
        if (PAGE_ROWS + piece * PIECE_KEYS >= job.n_keys)
            return -1;
        return pages[job.first_page + 1] * PIECES + piece;
    }

    DEVICE void start(int piece) const {
        if (piece >= 0)
            prefetch_range(cache + (size_t)piece * PIECE_BYTES, PIECE_BYTES);
    }
};
