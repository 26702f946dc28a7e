/* How a product is cut into items, and where things lie in a block's shared memory. None of it
 * affects the results. */
#pragma once

#include "backend/cuda/products/product_parts.cuh"

/* In a warpgroup that multiplies, each warp has a strip. */
constexpr int GROUP_WARPS = 4, MOST_GROUPS = 2;
constexpr int MOST_WEIGHT_STAGES = 6, MOST_ROW_STAGES = 6;
constexpr int FEW_ITEM_ROWS = 32; /* Up to here, a block leaves registers for a small kernel. */
constexpr int TILE_ROW_BYTES = TILE_COLUMNS * sizeof(Half);

/* The numbers of rows that an item can have room for, and that wgmma multiplies. */
constexpr int ITEM_ROWS[] = {16, 32, 48, 64, 96, 128};

constexpr int most_item_rows(Cores cores) {
    return cores == Cores::WGMMA ? 128 : 64;
}

/* Where an item's row goes, and what its results are multiplied by. */
struct alignas(8) RowTarget {
    int output;
    float factor;
};

/* A ring of stages that one side fills and the other empties. */
template <int MOST_STAGES>
struct Ring {
    Barrier filled[MOST_STAGES], emptied[MOST_STAGES];
};

/* What a warpgroup needs to know of an item. It comes with the item's first weights. */
struct alignas(16) ItemHeader {
    int part, plane, first_strip, n_rows; /* One without rows ends the items. */
};

struct ProductBarriers {
    ItemHeader headers[MOST_GROUPS][MOST_WEIGHT_STAGES];
    Ring<MOST_WEIGHT_STAGES> weights[MOST_GROUPS];
    Ring<MOST_ROW_STAGES> rows;
    Barrier turns[MOST_GROUPS];
};

/* An item is `rows` rows or fewer by a strip for each multiplying warp. In shared memory come the
 * stages of rows, then those of weights, and then the rest. */
struct ProductLayout {
    Cores cores; /* It is MMA for few rows, whichever were asked for. */
    int rows, n_groups;
    int row_stages, weight_stages, slot_bytes;
    int weights_at, scales_at, barriers_at, shared_bytes;
    int n_blocks;
    CopyMode copies;
    bool lets_next_start; /* Otherwise its blocks would pile up on a few idle multiprocessors. */

    /* This also numbers the product's items. */
    ProductLayout(const Device &, Product &, Cores);

  private:
    ProductLayout() = default;
    friend int expert_item_rows(const Device &, Cores, int, int);

    bool fits(const Device &, int n_row_stages, int n_weight_stages);
    void choose_shape(const Device &, const Product &);
    void grow_rings(const Device &);
    int blocks_per_multiprocessor(const Device &) const;
    int count_columns(const ProductPart &) const;
    int count_items(const ProductPart &) const;
    double estimate(const Device &, const Product &) const;
};

/* The item_rows that suits groups of this average size, and leaves room for tiles of this size. */
int expert_item_rows(const Device &, Cores, int average_rows, int bytes_per_tile);
