/* Scoring and selecting the indexer's keys, each of which is a position's or a pool's. */
#pragma once

#include "backend/cuda/attention/cache.cuh"
#include "backend/cuda/attention/select.cuh"
#include "backend/cuda/operations.cuh"

constexpr int MOST_RUNS = 4; /* A run is 32 values of a head. */
constexpr int HEADS_AT_ONCE = 32;

/* A row's keys. Each 16 of them lie together. */
struct IndexKeys {
    const cache_rows &cache;
    const int32_t *pages;
    int pool_bits, count;

    DEVICE IndexKeys(const index_op &o, int row)
        : cache(o.cache), pages(o.places.pages + o.places.tables[row]),
          pool_bits(cache.pooled ? 2 : 0), count((o.places.positions[row] + 1) >> pool_bits) {
        static_assert(POOL_SIZE == 1 << 2 && PAGE_ROWS / POOL_SIZE % 16 == 0);
    }
    DEVICE uint8_t *at(int key) const {
        const int position = key << pool_bits;
        const size_t row = (size_t)pages[position / PAGE_ROWS] * PAGE_ROWS + position % PAGE_ROWS;
        return (uint8_t *)cache.data + (row >> pool_bits) * cache.row_bytes;
    }
};

/* Some of an operation's rows. A lane t of four holds values 8t to 8t + 7 of each run of a key: not
 * the order that the tensor cores assume, but the queries come in the same one. */
struct Scoring {
    const Half *queries;
    uint32_t *scores; /* Each is a sort_key(), or a float while more heads are to come. */
    int stride, first_row, n_rows;
};

ScoreBuffers index_score_buffers(Scratch &, const op &);

/* Row r has the keys up to last_keys[r]. */
void score_and_select(Device &, const op &, Cores, const Half *queries, const ScoreBuffers &,
                      const selection &selected, const int32_t *last_keys);

/* It serves prefill, with up to HEADS_AT_ONCE heads. */
void launch_index_wgmma(Device &, const index_op &, const Scoring &);
