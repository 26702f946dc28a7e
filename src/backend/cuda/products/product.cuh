/* The prefill product: packed weights by many F16 rows, on tensor cores. */
#pragma once

#include "backend/cuda/operations.cuh"
#include "backend/cuda/weights/packed.cuh"

/* Row r stands for values[r] * factors[r]. */
struct HalfRows {
    Half *values;
    float *factors; /* NULL: all 1 */
    int stride;

    HalfRows() = default;
    HalfRows(Half *first, int row_stride) : values(first), factors(nullptr), stride(row_stride) {}
    HalfRows(Scratch &scratch, size_t n_rows, int width)
        : values(scratch.take<Half>(n_rows * width)), factors(scratch.take<float>(n_rows)),
          stride(width) {}
};

/* Fills `out` with norm(in), for dense rows of out.stride values. With `planes`, it leaves
 * out the rows that have NO_EXPERT there. */
void launch_to_halves(Device &, const HalfRows &out, const float *in, const rms_norm &, int n_rows,
                      const int32_t *planes = nullptr);

enum class Write { FLOATS, ADD, HALVES };

struct Output {
    void *values;
    int stride;
    Write how = Write::FLOATS;
    int plane_offset = 0; /* columns from one head's outputs to the next one's */
    float factor = 1;
};

/* Up to `rows_per_block` pairs that chose one expert: order[first] and those after it. */
struct ExpertRows {
    int expert, first, count;
};

/* Rows grouped by expert. Pair p reads input row p / pairs_per_row and writes output row p. */
struct Grouping {
    ExpertRows *blocks; /* [n_blocks]; the unused ones have no rows */
    int32_t *order;
    int n_blocks, rows_per_block, pairs_per_row;
};

struct Product {
    HalfRows in;
    int n_rows;
    int n_matrices;
    struct {
        Weights weights;
        Output out;
        int end_block;
    } parts[MAX_PROJECTIONS];
    bool gated;                   /* the first output gets silu(first product) * second product */
    float limit = 0;              /* of those two, as in ffn */
    int n_heads = 1, head_offset; /* plane h reads its inputs from column h * head_offset on */
    Grouping groups;              /* if it has blocks, planes are experts */

    Product(const HalfRows &rows, int row_count)
        : in(rows), n_rows(row_count), n_matrices(0), parts(), gated(false), head_offset(0),
          groups() {}
    Product &with(const matrix &weights, const Output &out) {
        parts[n_matrices++] = {Weights(weights), out, 0};
        return *this;
    }
};

/* The rows_per_block that suits groups of this average size. */
int rows_per_expert_block(Cores, int average_rows);
constexpr int FEWEST_BLOCK_ROWS = 32, MOST_BLOCK_ROWS = 128;

void launch_product(Device &, Product, Cores);
