/* How the decode attention kernel wants its queries, and leaves its results. */
#pragma once

#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/products/product_parts.cuh"

constexpr int QUERY_STEPS = MOST_WIDTH / 16;
/* A warp merges a stretch of a mix's columns. Each stretch has its own copy of a split's mass, so
 * that every value has one reader. */
constexpr int MERGE_COLUMNS = 32 * 4, MIX_STRETCHES = MOST_RANK / MERGE_COLUMNS;

struct DecodeAttention : Attention {
    static int splits_for(const attend_op &o) {
        return most_decode_splits(most_keys(o.selected, o.places));
    }

    DecodeAttention() = default;
    DecodeAttention(Scratch &scratch, const op &o)
        : Attention(scratch, o, (size_t)o.n_rows * o.attend.key_up.n_planes * splits_for(o.attend),
                    MOST_RANK) {
        n_splits = splits_for(o.attend);
        log_masses = scratch.take<float>((size_t)n_rows * n_heads * n_splits * MIX_STRETCHES);
        queries = scratch.take<Half>((size_t)n_rows * ROUND_UP(n_heads, 8) * MOST_WIDTH);
    }

    /* Eight heads' queries lie as mma()'s right operands: [QUERY_STEPS][32 lanes]. */
    DEVICE uint2 *operands_of(int row, int head) const {
        return (uint2 *)queries + (row * CEIL_DIV(n_heads, 8) + head / 8) * (QUERY_STEPS * 32);
    }
    DEVICE Half *query_at(int row, int head, int column) const {
        return (Half *)operands_of(row, head) + operand_place(head, column);
    }

    /* The column of the value that lies at this place of a mix: each lane stores its own eight. */
    DEVICE static int mix_column(int place) {
        return (place / 64 + place % 8 / 2 * 8) * 16 + place % 2 * 8 + place / 8 % 8;
    }
};

/* It leaves at most FEW_SPLITS for each query, or one. */
void launch_attention_decode(Device &, const DecodeAttention &);
