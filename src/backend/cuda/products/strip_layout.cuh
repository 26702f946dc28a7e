/* How a decode product is cut into blocks, and where things lie in their shared memory.
 * None of it affects the results. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/weights/packed.cuh"

constexpr int GROUP_ROWS = 8;
constexpr int QUAD = 4; /* The scales and sums of this many tiles are read with one load. */
constexpr int MOST_STRIP_WARPS = 32;
constexpr int MOST_HOLDING_WARPS = 20; /* That limits a thread to 96 registers. */

/* Division of small numbers by one multiplication. */
struct Divisor {
    int value;
    uint32_t reciprocal;

    Divisor() = default;
    Divisor(int n) : value(n), reciprocal((uint32_t)CEIL_DIV(1ULL << 31, (uint64_t)n)) {}
    HOST_DEVICE int quotient(int n) const {
        return (int)((uint64_t)(2U * n) * reciprocal >> 32);
    }
};

/* What a launch multiplies. */
struct StripWork {
    int n_strips = 0, n_tiles = 1; /* A plane's strips, and a strip's tiles. */
    int bytes_per_tile = 16;       /* That of the largest type. */
    TypeSet types = 0;
    int n_rows;
    int n_planes = 1;       /* The planes that multiply all rows. */
    int n_slots = 0;        /* The planes that each row chooses for itself. */
    int n_matrices = 1;     /* It is 2 for gate and up. */
    bool adds_tiles = true; /* Otherwise each strip is one tile, and no sums are kept. */
    int least_warps = 1, least_strips = 1;
    int queue_warps = 0;        /* A kernel may know a better number for the form with queues. */
    int early_depth = 1;        /* The tiles that each warp requests before the inputs. */
    int extra_row_bytes = 0;    /* Shared memory for the kernel's own use. */
    int most_holding_warps = 0; /* Those of the form with its weights in registers, if any. */

    explicit StripWork(int rows) : n_rows(rows) {}

    /* Makes room for a matrix that some blocks multiply. */
    StripWork &with(const Weights &w) {
        n_strips = MAX(n_strips, w.n_strips), n_tiles = MAX(n_tiles, w.n_tiles);
        bytes_per_tile = MAX(bytes_per_tile, w.bytes_per_tile);
        types |= w.data ? only(w.type) : 0;
        return *this;
    }
};

struct StripLayout {
    Divisor n_tiles;
    int strips_per_block, strips_per_round;
    int group_rows, row_bits; /* 1 << row_bits is at least group_rows. */
    int n_multipliers;        /* These warps take tiles. Any others only stage and add. */
    int depth, early_depth; /* Of a warp's queue of tiles. It is 0 if a warp holds its only tile. */
    int slot_bytes, row_bytes, extra_at, scales_at, sums_at, arrivals_at, slots_at;
    int row_scale_floats, quad_floats, strip_floats;
    int n_threads, shared_bytes;
    CopyMode copies;

    StripLayout() = default;
    StripLayout(const Device &, const StripWork &);

    /* A row's scales are [quads][2][QUAD]: each tile's TileScale::back, and then its squares. */
    DEVICE float *scales_of(int row, unsigned tile) const {
        return (float *)(shared_memory() + scales_at) + row * row_scale_floats +
               tile / QUAD * (2 * QUAD) + tile % QUAD;
    }
    /* A round's sums are [strips][quads][matrices][1 << row_bits][STRIP_ROWS][QUAD]. */
    DEVICE float *sums_of(int strip) const {
        return (float *)(shared_memory() + sums_at) + strip * strip_floats;
    }
    DEVICE int tile_offset(unsigned tile) const {
        return tile / QUAD * quad_floats + tile % QUAD;
    }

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
    void place_sums(int room);
    int place_queues(const StripWork &, int room, int n_warps);
};

/* The widest input of which one row fits this card's shared memory. */
int most_decode_inputs(const Device &, int n_matrices);
