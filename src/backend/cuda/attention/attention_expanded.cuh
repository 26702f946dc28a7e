/* Attention in the expanded form, where each head has keys and values of its own. A pair of a query
 * and a key then costs less than half as much, but the cache rows must be expanded first. */
#pragma once

#include "backend/cuda/attention/attention.cuh"

/* The shape that it serves, with cache rows of MOST_WIDTH. */
constexpr int PLAIN_DIMS = 192, KEY_DIMS = 256, VALUE_DIMS = 256;
constexpr int EXPANDED_DIMS = PLAIN_DIMS + VALUE_DIMS;
constexpr int EXPANDED_KEYS = 64; /* of a turn */

/* The keys are taken a segment at a time. `out` and `log_masses` carry on from one to the next. */
struct ExpandedAttention : Attention {
    static constexpr int MOST_SEGMENT_KEYS = 8192;

    int segment_keys, first_key = 0;
    Half *latents;  /* [segment_keys, MOST_WIDTH]; zeros past the last position */
    Half *expanded; /* [n_heads, segment_keys, EXPANDED_DIMS]: plain keys, then values */
    float *out;

    ExpandedAttention(Scratch &scratch, const op &o)
        : Attention(scratch, o, (size_t)o.n_rows * o.attend.key_up.n_planes, 0),
          segment_keys(
              ROUND_UP(MIN(MIN(4 * n_rows, places.max_length), MOST_SEGMENT_KEYS), EXPANDED_KEYS)),
          latents(scratch.take<Half>((size_t)segment_keys * MOST_WIDTH)),
          expanded(scratch.take<Half>((size_t)n_heads * segment_keys * EXPANDED_DIMS)),
          out(o.attend.out) {
        queries = scratch.take<Half>((size_t)n_rows * n_heads * KEY_DIMS);
    }

    DEVICE Half *query_at(int row, int head, int column) const {
        return queries + ((size_t)head * n_rows + row) * KEY_DIMS + column;
    }
};

void launch_attention_expanded(Device &, const ExpandedAttention &);
