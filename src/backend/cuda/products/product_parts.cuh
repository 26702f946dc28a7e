/* What a product multiplies, and where its results go. */
#pragma once

#include "backend/cuda/operations.cuh"
#include "backend/cuda/products/half_rows.cuh"
#include "backend/cuda/weights/packed.cuh"

/* OPERANDS are halves too, of which each eight planes lie as mma()'s right operands: [steps of 16
 * columns][32 lanes][4]. The plane_offset then leads from one eight to the next. */
enum class Write { FLOATS, ADD, HALVES, OPERANDS };

HOST_DEVICE int operand_place(int plane, int column) {
    return column / 16 * 128 + plane % 8 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 +
           column % 2;
}

struct Output {
    void *values;
    int stride;
    Write how = Write::FLOATS;
    int plane_offset = 0; /* The columns from one head's outputs to the next one's. */
    float factor = 1;
};

/* Pairs that chose one expert: order[first] and those after it. */
struct ExpertRows {
    int expert, first, count;
};

/* Rows grouped by expert. Pair p reads input row p / pairs_per_row and writes output row p. */
struct Grouping {
    ExpertRows *blocks; /* [n_blocks]; those past the last have no rows */
    int32_t *order;
    int n_blocks, pairs_per_row;
    bool is_settled; /* It was written before the kernel that precedes the product. */
};

/* One matrix, or a gate and an up matrix, with its inputs and its outputs. */
struct ProductPart {
    Weights weights[2];
    /* Then silu(first product) * second product goes to `hidden`, and not `out`. */
    bool gated = false;
    float limit = 0; /* It clamps those two products, as in ffn. */
    HalfRows in;
    Output out;
    HalfPieces hidden;
    int n_rows;
    int n_planes = 1;       /* Each plane is a head, and meets all rows. */
    int inputs_per_row = 1; /* It is n_planes if each head has an input row of its own. */
    Grouping groups = {}; /* With blocks, planes are experts. Only a product's last part has any. */
    int n_columns = 0, n_items = 0; /* The launch fills these in. */

    ProductPart() = default;
    ProductPart(const matrix &m, const HalfRows &input, const Output &output, int row_count)
        : weights{Weights(m), Weights(m)}, in(input), out(output), hidden(), n_rows(row_count) {}

    ProductPart &gating(const ffn &f, const HalfPieces &to) {
        weights[1] = Weights(f.up), gated = true, limit = f.limit, hidden = to;
        return *this;
    }
    ProductPart &for_heads(int n_heads, bool have_own_inputs) {
        n_planes = n_heads, inputs_per_row = have_own_inputs ? n_heads : 1;
        return *this;
    }
};

struct Product {
    ProductPart parts[MAX_PROJECTIONS];
    int n_parts = 0;
    int item_rows = 0; /* The most rows in a block of a grouping, or 0 without one. */

    Product &with(const ProductPart &part) {
        parts[n_parts++] = part;
        return *this;
    }
};

constexpr int ROW_STEP = 16; /* Rows are multiplied in multiples of this. */
