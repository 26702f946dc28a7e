/* How a decode product is cut into blocks, and where things lie in their shared memory.
 * None of it affects the results. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/weights/packed.cuh"

constexpr int GROUP_ROWS = 8;
constexpr int MOST_STRIP_WARPS = 32;
constexpr int MOST_HOLDING_WARPS = 16;

/* Division of small numbers by one multiplication. */
struct Divisor {
    int value;
    uint32_t reciprocal;

    Divisor() = default;
    Divisor(int n) : value(n), reciprocal((uint32_t)CEIL_DIV(1ULL << 31, (uint64_t)n)) {}
    DEVICE int quotient(int n) const {
        return (int)((uint64_t)(2U * n) * reciprocal >> 32);
    }
};

/* What a launch multiplies. */
struct StripWork {
    int n_strips = 0, n_tiles = 1; /* of a plane */
    int bytes_per_tile = 16;       /* the most */
    int n_rows;
    int n_planes = 1;   /* that all rows meet */
    int n_slots = 0;    /* planes that each row chooses for itself */
    int n_matrices = 1; /* 2: gate and up */
    int least_warps = 1;
    int extra_row_bytes = 0; /* of shared memory, for the kernel itself */
    bool may_hold = false;   /* the kernel has a form that holds its weights in registers */

    bool in_pairs = false; /* a second block shares each multiprocessor */

    explicit StripWork(int rows) : n_rows(rows) {}

    /* Makes room for a matrix that some blocks multiply. */
    StripWork &with(const Weights &w) {
        n_strips = MAX(n_strips, w.n_strips), n_tiles = MAX(n_tiles, w.n_tiles);
        bytes_per_tile = MAX(bytes_per_tile, w.bytes_per_tile);
        return *this;
    }
};

struct StripLayout {
    Divisor n_tiles;
    int strips_per_block, strips_per_round;
    int group_rows, row_bits; /* 1 << row_bits is at least group_rows, and at least 2 */
    int n_multipliers;        /* warps that take tiles; any others only stage and add */
    int depth, slot_bytes;    /* of each one's queue of tiles; no depth if it holds its only tile */
    int row_bytes, extra_at, scales_at, sums_at, arrivals_at, slots_at;
    int n_threads, shared_bytes;
    CopyMode copies;

    StripLayout() = default;
    StripLayout(const Device &, const StripWork &);

    bool holds() const {
        return depth == 0;
    }
    int n_blocks(int n_strips) const {
        return CEIL_DIV(n_strips, strips_per_block);
    }
    int n_groups(int n_rows) const {
        return CEIL_DIV(n_rows, group_rows);
    }

  private:
    void place_rows(const StripWork &, int rows);
    void place_sums(const StripWork &, int room);
    int place_queues(const StripWork &, int room, int n_warps);
};

/* The widest input of which one row fits this card's shared memory. */
int most_decode_inputs(const Device &, int n_matrices);
