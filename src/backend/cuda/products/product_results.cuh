/* How a warpgroup's sums become a product's outputs.
 *
 * They pass through a stage of the ring of rows. There a row's outputs become neighbours, and the
 * gate meets the up matrix. */
#pragma once

#include "backend/cuda/clamp.cuh"
#include "backend/cuda/products/product_pipeline.cuh"

constexpr int GROUP_OUTPUTS = GROUP_WARPS * STRIP_ROWS, HALF_GROUP = GROUP_OUTPUTS / 2;
static_assert(MOST_GROUPS * GROUP_OUTPUTS * sizeof(float) == TILE_ROW_BYTES, "they fill a stage");
static_assert(HALF_GROUP == PIECE_COLUMNS, "a gated group's outputs are one piece");

/* A warpgroup's half of a stage. Each pair of rows has its columns permuted, to spread the banks.
 */
struct GroupResults {
    float *values;

    DEVICE GroupResults(const RowStage &stage, int group)
        : values((float *)stage.values + group * GROUP_OUTPUTS) {}

    static constexpr int ROW_FLOATS = TILE_ROW_BYTES / sizeof(float);
    DEVICE float *at(int row, int column) const {
        return values + row * ROW_FLOATS + (column ^ row / 2 % 4 * 8);
    }

    template <int N>
    DEVICE void store(const float (&sums)[N], int n_rows) const {
        const int row = lane_index() % 4 * 2;
        const int column = warp_index() % GROUP_WARPS * STRIP_ROWS + lane_index() / 4;
        float *const to[2] = {at(row, column), at(row, column + 8)};
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i > 0 && i % (ROW_STEP / 2) == 0 && i * 2 >= n_rows)
                break;
            to[i / 2 % 2][(i / 4 * 8 + i % 2) * ROW_FLOATS] = sums[i];
        }
    }
};

/* For the last few outputs of a matrix, and for rows that are not aligned. */
DEVICE void write_singly(void *values, Write how, size_t at, float4 v, int count) {
#pragma unroll 1
    for (int i = 0; i < count; i++, at++, v = {v.y, v.z, v.w, 0}) {
        if (how == Write::HALVES)
            ((Half *)values)[at] = half_from(v.x);
        else if (how == Write::ADD)
            atomicAdd((float *)values + at, v.x);
        else
            ((float *)values)[at] = v.x;
    }
}

/* OPERANDS need a multiple of four outputs. */
template <Write HOW>
DEVICE void write_4(void *values, size_t at, float4 v) {
    if constexpr (HOW == Write::FLOATS) {
        *(float4 *)((float *)values + at) = v;
    } else if constexpr (HOW == Write::ADD) {
        add_to_memory((float *)values + at, v);
    } else if constexpr (HOW == Write::HALVES) {
        *(uint2 *)((Half *)values + at) = halves_from(v);
    } else {
        *(Halves *)((Half *)values + at) = halves_from(v.x, v.y);
        *(Halves *)((Half *)values + at + operand_place(0, 2)) = halves_from(v.z, v.w);
    }
}

/* Eight threads take each row, and all call write_row(whether the row exists, its output row, four
 * values of the group's first half, the same four of its second half). */
template <int AT_ONCE, class WriteRow>
DEVICE void for_each_result(const RowStage &stage, int group, int n_rows, float factor,
                            WriteRow write_row) {
    const int own_row = threadIdx.x % 128 / 8;
    const float *own = GroupResults(stage, group).at(own_row, lane_index() % 8 * 4);
#pragma unroll 1
    for (int first = 0; first < n_rows; first += AT_ONCE * ROW_STEP) {
        RowTarget targets[AT_ONCE];
        float4 halves[AT_ONCE][2];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int offset = first + i * ROW_STEP < n_rows ? first + i * ROW_STEP : first;
            const float *from = own + offset * GroupResults::ROW_FLOATS;
            targets[i] = stage.targets()[offset + own_row];
            halves[i][0] = load_4(from), halves[i][1] = load_4(from + HALF_GROUP);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const float both = targets[i].factor * factor;
            write_row(first + i * ROW_STEP + own_row < n_rows, targets[i].output,
                      halves[i][0] * both, halves[i][1] * both);
        }
    }
}

template <int MOST_ROWS>
DEVICE void write_results(const ProductPart &part, const ItemHeader &item,
                          const float (&sums)[MOST_ROWS / 2], const RowStage &stage, int group) {
    constexpr int AT_ONCE = MOST_ROWS > FEW_ITEM_ROWS ? 2 : 1;
    GroupResults(stage, group).store(sums, item.n_rows);
    const Output out = part.out;
    const int column = item.first_strip * STRIP_ROWS + lane_index() % 8 * 4;
    const int n_out = part.weights->n_out;
    const bool has_first = column < n_out, has_second = column + HALF_GROUP < n_out;
    const size_t start = out.how == Write::OPERANDS
                             ? item.plane / 8 * out.plane_offset + operand_place(item.plane, column)
                             : (size_t)item.plane * out.plane_offset + column;
    const auto write_whole = [&](auto how) {
        constexpr Write HOW = decltype(how)::value;
        constexpr int SECOND = HOW == Write::OPERANDS ? HALF_GROUP / 16 * 128 : HALF_GROUP;
        for_each_result<AT_ONCE>(stage, group, item.n_rows, out.factor,
                                 [&](bool exists, int row, float4 a, float4 b) {
                                     const size_t at = start + (size_t)row * out.stride;
                                     if (exists && has_first)
                                         write_4<HOW>(out.values, at, a);
                                     if (exists && has_second)
                                         write_4<HOW>(out.values, at + SECOND, b);
                                 });
    };
    warpgroup_barrier(group);
    if (part.gated) {
        const HalfPieces hidden = part.hidden;
        const float limit = part.limit;
        for_each_result<AT_ONCE>(stage, group, item.n_rows, out.factor,
                                 [&](bool exists, int row, float4 gate, float4 up) {
                                     hidden.round_piece(exists && has_first, row, column,
                                                        swiglu(gate, up, limit));
                                 });
    } else if ((n_out | out.stride | out.plane_offset) % 4) {
        for_each_result<1>(
            stage, group, item.n_rows, out.factor, [&](bool exists, int row, float4 a, float4 b) {
                const size_t at = start + (size_t)row * out.stride;
                const int n_left = exists ? n_out - column : 0;
                write_singly(out.values, out.how, at, a, min(n_left, 4));
                write_singly(out.values, out.how, at + HALF_GROUP, b, min(n_left - HALF_GROUP, 4));
            });
    } else if (out.how == Write::FLOATS) {
        write_whole(std::integral_constant<Write, Write::FLOATS>());
    } else if (out.how == Write::ADD) {
        write_whole(std::integral_constant<Write, Write::ADD>());
    } else if (out.how == Write::HALVES) {
        write_whole(std::integral_constant<Write, Write::HALVES>());
    } else {
        write_whole(std::integral_constant<Write, Write::OPERANDS>());
    }
}
