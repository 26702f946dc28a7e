/* Tiles of F16 values in shared memory, as load_matrices() and wgmma() read them.
 *
 * A tile is cut into slabs of 64 columns. A slab's rows are 128 bytes each, and the eight 16-byte
 * pieces of row r are permuted by r % 8, so that a column of pieces covers all the banks. */
#pragma once

#include "backend/cuda/warp.cuh"

constexpr int SLAB_COLUMNS = 64;

template <int ROWS>
struct SharedTile {
    static constexpr int SLAB_BYTES = ROWS * 128;
    uint8_t *bytes; /* They are aligned to 1024. */

    DEVICE uint8_t *piece(int slab, int row, int index) const {
        return bytes + slab * SLAB_BYTES + row * 128 + (index ^ row % 8) * 16;
    }

    /* 16 rows from `row` on, by 16 columns: x and y are the first 8 rows, z and w the others; x and
     * z are the first 8 columns. */
    template <bool TRANSPOSED = false>
    DEVICE uint4 square(int slab, int row, int step) const {
        const int lane = lane_index();
        return load_matrices<TRANSPOSED>(
            piece(slab, row + lane / 16 * 8 + lane % 8, step * 2 + lane / 8 % 2));
    }

    /* The operand of a wgmma() that starts at this row, a multiple of 8, and 16-column step. */
    DEVICE uint64_t descriptor(int slab, int row, int step) const {
        constexpr uint64_t SWIZZLE_128 = 1ULL << 62, EIGHT_ROWS = 1024ULL / 16 << 32;
        constexpr uint64_t NEXT_SLAB = SLAB_BYTES / 16 << 16;
        const uint32_t start = (shared_address(bytes) & 0x3FFFF) / 16;
        return SWIZZLE_128 | EIGHT_ROWS |
               (uint32_t)(NEXT_SLAB + start + (slab * SLAB_BYTES + row * 128 + step * 32) / 16);
    }
};

/* The left operand of one wgmma(), 64 rows by 16 columns, as plain squares of 8 by 8. */
struct SharedOperand {
    Halves squares[8][2][32];

    /* A warpgroup calls this, and holds it as it would for a product from registers. */
    DEVICE void store(uint4 a) {
        const int top = warp_index() % 4 * 2, lane = lane_index();
        squares[top][0][lane] = a.x, squares[top + 1][0][lane] = a.y;
        squares[top][1][lane] = a.z, squares[top + 1][1][lane] = a.w;
    }

    DEVICE uint64_t descriptor() const {
        constexpr uint64_t EIGHT_ROWS = sizeof squares[0] / 16 << 32;
        constexpr uint32_t EIGHT_COLUMNS = sizeof squares[0][0] / 16 << 16;
        return EIGHT_ROWS | (EIGHT_COLUMNS + (shared_address(this) & 0x3FFFF) / 16);
    }
};

/* A barrier after which wgmma() can read all that this thread has copied or stored into tiles. */
DEVICE void hand_over_copies() {
    copies_commit();
    copies_wait<0>();
    wgmma_publish();
    block_barrier();
}
