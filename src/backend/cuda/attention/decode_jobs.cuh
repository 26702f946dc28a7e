/* The work of a step's decode attention on Hopper. A job is one split of the keys, for one row or
 * for a few neighbouring rows whose page tables agree up to its end. Agents with one system prompt,
 * and the drafts of one sequence, thus read their common keys once for every few rows. */
#pragma once

#include "backend/cuda/attention/attention_decode.cuh"

struct alignas(16) DecodeJob {
    int32_t first_page; /* This is an index into places.pages. */
    int32_t n_keys;
    uint16_t first_query, n_queries;
    uint16_t split;
    uint16_t is_settled; /* This step stores none of its keys. */
};

constexpr int MOST_DECODE_BLOCKS = 256;

/* Block b of n takes jobs b, b + n and so on, until it meets one without keys. */
struct DecodeJobs {
    DecodeJob at[MOST_DECODE_ROWS * MOST_DECODE_SPLITS + MOST_DECODE_BLOCKS];

    /* The splits of rows with at most MOST_SHORT_KEYS are listed apart. */
    int32_t n_short;
    struct {
        uint16_t row, split;
    } short_at[MOST_DECODE_ROWS * MOST_DECODE_SPLITS];
};

/* Whether an earlier layer has listed the jobs of this attention's rows. */
bool has_decode_jobs(const Device &, const op &);

/* Fills device.decode_jobs, unless it has them. The kernel that is launched next may read them at
 * once. */
void list_decode_jobs(Device &, const op &, const DecodeAttention &);
