/* How the decode attention kernel wants its queries, and leaves its results. */
#pragma once

#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/products/product_parts.cuh"

constexpr int QUERY_STEPS = MOST_WIDTH / 16;
/* A warp merges a stretch of a mix's columns. Each stretch has its own copy of a split's mass, so
 * that every value has one reader. */
constexpr int MERGE_COLUMNS = 32 * 4, MIX_STRETCHES = MOST_RANK / MERGE_COLUMNS;

/* On Hopper, a row with more than this many keys takes them by whole pages of an F16 cache, for all
 * its heads at once. With fewer, that kernel takes a microsecond longer than attend_split(). */
constexpr int MOST_SHORT_KEYS = 4096, PAGE_QUERIES = 64;
bool suits_pages(const attend_op &);

struct DecodeAttention : Attention {
    bool by_pages;

    static int splits_for(const attend_op &o) {
        return most_decode_splits(most_keys(o.selected, o.places));
    }

    DecodeAttention() = default;
    DecodeAttention(Scratch &scratch, const op &o)
        : Attention(scratch, o, (size_t)o.n_rows * o.attend.key_up.n_planes * splits_for(o.attend),
                    MOST_RANK) {
        by_pages = false, n_splits = splits_for(o.attend);
        log_masses = scratch.take<float>((size_t)n_rows * n_heads * n_splits * MIX_STRETCHES);
        queries = scratch.take<Half>((size_t)n_rows * ROUND_UP(n_heads, 8) * MOST_WIDTH);
    }

    /* Splits of two pages, or of at least four, keep the results few beside keys that are shared.
     */
    DEVICE int split_keys(int n) const {
        const int n_pages = CEIL_DIV(decode_split_keys(n), PAGE_ROWS);
        return by_pages && n > MOST_SHORT_KEYS ? max(n_pages, n_pages <= 2 ? 2 : 4) * PAGE_ROWS
                                               : decode_split_keys(n);
    }
    DEVICE int splits_of(int row) const {
        const int n = n_keys(row);
        return CEIL_DIV(n, split_keys(n));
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
void launch_attention_decode(Device &, const op &, const DecodeAttention &);
void launch_decode_wgmma(Device &, const op &, const DecodeAttention &);
