/* Prefill attention in the expanded form, where each head has keys and values of its own. A pair of
 * a query and a key then costs less than half as much, but the cache rows must be expanded first.
 *
 * The keys are cut into splits at fixed positions. A block takes some rows of one head through one
 * split, and the splits' results are folded together in order. So a row's bits do not depend on
 * where its chunk begins or ends, nor on how many splits are taken at once. */
#pragma once

#include "backend/cuda/attention/attention.cuh"

/* The shape that it serves, with cache rows of MOST_WIDTH. */
constexpr int PLAIN_DIMS = 192, KEY_DIMS = 256, VALUE_DIMS = 256;
constexpr int EXPANDED_DIMS = PLAIN_DIMS + VALUE_DIMS;
static_assert(KEY_DIMS == VALUE_DIMS && KEY_DIMS - PLAIN_DIMS == SLAB_COLUMNS);

constexpr int SPLIT_KEYS = 4096, MOST_TURN_KEYS = 64;
constexpr int BLOCK_ROWS = 128;

/* A launch takes the n_splits splits from first_key on, which are all that is expanded. */
struct ExpandedAttention : Attention {
    int room_keys, first_key = 0;
    Half *latents;         /* [room_keys, MOST_WIDTH]; zeros past the last position */
    Half *expanded;        /* [n_heads, room_keys, EXPANDED_DIMS]: plain keys, then values */
    float *out;            /* the mean over the splits that have been folded, */
    float *out_log_masses; /* and the base-2 logarithm of their weight */

    ExpandedAttention(Scratch &scratch, const op &o, int most_splits)
        : Attention(scratch, o, (size_t)o.n_rows * o.attend.key_up.n_planes * most_splits,
                    VALUE_DIMS),
          room_keys(MIN(ROUND_UP(places.max_length, MOST_TURN_KEYS), most_splits * SPLIT_KEYS)),
          latents(scratch.take<Half>((size_t)room_keys * MOST_WIDTH)),
          expanded(scratch.take<Half>((size_t)n_heads * room_keys * EXPANDED_DIMS)),
          out(o.attend.out), out_log_masses(scratch.take<float>((size_t)n_rows * n_heads)) {
        queries = scratch.take<Half>((size_t)n_rows * n_heads * KEY_DIMS);
    }

    DEVICE Half *query_at(int row, int head, int column) const {
        return queries + ((size_t)head * n_rows + row) * KEY_DIMS + column;
    }
    /* How many of the keys from first_key on a row attends to. */
    DEVICE int n_seen(int row) const {
        return places.max_length - n_rows + min(row + 1, n_rows) - first_key;
    }
    /* With one split, there is nothing to fold. */
    HOST_DEVICE bool writes_directly() const {
        return places.max_length <= SPLIT_KEYS;
    }
    dim3 grid() const {
        return dim3(n_heads, CEIL_DIV(n_rows, BLOCK_ROWS), n_splits);
    }
};

/* In a split's mix, each lane has eight values together: two of every eight of 32 columns. */
DEVICE int column_of_pair(int eight, int pair) {
    return eight / 4 * 32 + pair * 8 + eight % 4 * 2;
}

/* A block's rows and keys. The rows with the most keys come first. */
struct ExpandedBlock {
    const ExpandedAttention &a;
    const int head = blockIdx.x, first_row = (gridDim.y - 1 - blockIdx.y) * BLOCK_ROWS;
    const int first_key = blockIdx.z * SPLIT_KEYS;

    /* How many of the split's keys a row attends to. */
    DEVICE int n_seen(int row) const {
        return min(a.n_seen(row) - first_key, SPLIT_KEYS);
    }
    DEVICE int n_turns(int turn_keys) const {
        return CEIL_DIV(n_seen(first_row + BLOCK_ROWS - 1), turn_keys);
    }
    /* Of the eight warps that attend, a lane has this row and the one eight further. */
    DEVICE int own_row() const {
        return first_row + warp_index() * 16 + lane_index() / 4;
    }
    DEVICE const Half *key_slab(int key, int slab) const {
        return slab * SLAB_COLUMNS < PLAIN_DIMS
                   ? expanded(key) + slab * SLAB_COLUMNS
                   : a.latents + (first_key + key) * MOST_WIDTH + MOST_RANK;
    }
    DEVICE const Half *value_slab(int key, int slab) const {
        return expanded(key) + PLAIN_DIMS + slab * SLAB_COLUMNS;
    }

  private:
    DEVICE const Half *expanded(int key) const {
        return a.expanded + ((size_t)head * a.room_keys + first_key) * EXPANDED_DIMS +
               key * EXPANDED_DIMS;
    }
};

/* A lane's share of its two rows, as the tensor cores leave them. */
struct ExpandedRows : RunningSoftmax {
    float mix[VALUE_DIMS / 2] = {};

    DEVICE void store(const ExpandedBlock &block) const {
        const ExpandedAttention &a = block.a;
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const float sum = total(q), share = reciprocal_of_mass(sum);
            const int row = block.own_row() + 8 * q, t = lane_index() % 4;
            const size_t query = (size_t)row * a.n_heads + block.head;
            const size_t partial = query * a.n_splits + blockIdx.z;
            const auto pair = [&](int i) {
                return halves_from(mix[i * 4 + q * 2] * share, mix[i * 4 + q * 2 + 1] * share);
            };
            if (row >= a.n_rows)
                continue;
            if (a.writes_directly()) {
#pragma unroll
                for (int i = 0; i < VALUE_DIMS / 8; i++)
                    *(float2 *)(a.out + query * VALUE_DIMS + i * 8 + t * 2) =
                        halves_to_floats(pair(i));
                continue;
            }
            if (t == 0)
                a.log_masses[partial] = reference[q] + log2f(sum);
#pragma unroll
            for (int i = 0; i < VALUE_DIMS / 8; i += 4)
                ((uint4 *)(a.mixes + partial * VALUE_DIMS))[i + t] = {pair(i), pair(i + 1),
                                                                      pair(i + 2), pair(i + 3)};
        }
    }
};

/* `images` gets every head's key_up and value_up as F16, for the expansion. */
void launch_decode_weights(Device &, Cores, uint8_t *images, const attend_op &);

/* Fills `expanded` from the first n_keys latents, a multiple of MOST_TURN_KEYS. */
void launch_expansion(Device &, Cores, const ExpandedAttention &, const uint8_t *images,
                      int n_keys);

void launch_expanded_mma(Device &, const ExpandedAttention &);
void launch_expanded_wgmma(Device &, const ExpandedAttention &);
