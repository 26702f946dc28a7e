/* Prefill attention in the expanded form, where each head has keys and values of its own. A pair of
 * a query and a key then costs less than half as much, but the cache rows must be expanded first.
 *
 * The keys are cut into splits at fixed positions. A job takes some rows of one head through one
 * split, and the splits' results are folded together in order. So a row's bits do not depend on
 * where its chunk begins or ends, nor on which splits are taken at once. */
#pragma once

#include "backend/cuda/attention/attention.cuh"

/* The shape that it serves, with cache rows of MOST_WIDTH. */
constexpr int PLAIN_DIMS = 192, KEY_DIMS = 256, VALUE_DIMS = 256;
constexpr int EXPANDED_DIMS = PLAIN_DIMS + VALUE_DIMS;
static_assert(KEY_DIMS == VALUE_DIMS && KEY_DIMS - PLAIN_DIMS == SLAB_COLUMNS);

constexpr int SPLIT_KEYS = 4096, TILE_KEYS = 64, JOB_ROWS = 128;
constexpr int MOST_ROUND_SPLITS = 32;
constexpr int N_ROTATED_PAIRS = (KEY_DIMS - PLAIN_DIMS) / 2;

/* Expanded keys lie in memory as they will in shared memory, so that one copy can bring a tile. A
 * head's tile has the slabs of its plain keys and then those of its values. */
using KeyTile = SharedTile<TILE_KEYS>;
constexpr int PLAIN_BYTES = PLAIN_DIMS / SLAB_COLUMNS * KeyTile::SLAB_BYTES;
constexpr int EXPANDED_BYTES = EXPANDED_DIMS / SLAB_COLUMNS * KeyTile::SLAB_BYTES;

/* One split of a sequence's keys, and the rows that attend to any of them. */
struct KeySplit {
    int first_row, n_rows;
    int first_position;
    int n_seen;     /* The first row attends to this many keys from there on. */
    int first_tile; /* Its keys are expanded to this place. */
    int first_job;

    HOST_DEVICE int n_keys() const {
        return MIN(n_seen + n_rows - 1, SPLIT_KEYS);
    }
};

/* A round expands some splits and attends to them. They are either consecutive splits for the same
 * rows, whose results are then folded, or the only splits of several short segments. */
struct ExpandedAttention : Attention {
    const float *inputs; /* The operation's queries. */
    float scale;
    float2 *rotations; /* [n_rows, N_ROTATED_PAIRS]: cosines and sines */
    bool folds;
    float *out;            /* The mean over the splits that have been folded. */
    float *out_log_masses; /* The base-2 logarithm of their weight. */

    int room_tiles;
    Half *latents;     /* [room_tiles * TILE_KEYS, MOST_RANK], with zeros past a split's end */
    uint8_t *rotated;  /* [room_tiles]: the slab that ends the keys of all heads */
    uint8_t *expanded; /* [n_heads, room_tiles, EXPANDED_BYTES] */

    int n_tiles = 0, n_jobs = 0;
    uint32_t *n_jobs_taken;
    KeySplit splits[MOST_ROUND_SPLITS];

    /* Without a number of splits to fold at once, results are written directly. */
    ExpandedAttention(Scratch &scratch, const op &o, int n_room_tiles, int n_folded)
        : Attention(scratch, o, (size_t)o.n_rows * o.attend.key_up.n_planes * n_folded, VALUE_DIMS),
          inputs(o.attend.queries), scale(o.attend.scale * (float)M_LOG2E),
          rotations(scratch.take<float2>((size_t)n_rows * N_ROTATED_PAIRS)), folds(n_folded > 0),
          out(o.attend.out), out_log_masses(scratch.take<float>((size_t)n_rows * n_heads)),
          room_tiles(n_room_tiles),
          latents(scratch.take<Half>((size_t)room_tiles * TILE_KEYS * MOST_RANK)),
          rotated(scratch.take<uint8_t>((size_t)room_tiles * KeyTile::SLAB_BYTES)),
          expanded(scratch.take<uint8_t>((size_t)n_heads * room_tiles * EXPANDED_BYTES)),
          n_jobs_taken(scratch.take<uint32_t>(1)), splits() {}

    DEVICE uint8_t *expanded_tile(int head, int tile) const {
        return expanded + ((size_t)head * room_tiles + tile) * EXPANDED_BYTES;
    }
    /* The last split of the round whose `first` is not past this value. */
    DEVICE int split_at(int KeySplit::*first, int value) const {
        int split = 0;
#pragma unroll 1
        while (split + 1 < n_splits && splits[split + 1].*first <= value)
            split++;
        return split;
    }
};

/* Of every 16 dimensions, the tensor cores give a lane two of each eight. Expanded keys and values
 * are stored in this order, so that those four are neighbours in a query and in a result. */
DEVICE unsigned stored_dim(unsigned dim) {
    return dim / 16 * 16 + dim % 4 / 2 * 8 + dim % 16 / 4 * 2 + dim % 2;
}

/* Up to JOB_ROWS rows of one head, and one split. */
struct ExpandedJob {
    const ExpandedAttention &a;
    int split, head, first_row, n_rows, n_seen_first, first_tile;

    /* Where a split's jobs differ in length, the longest come first. Otherwise those of a head are
     * together, and find its keys in the L2 cache. */
    DEVICE ExpandedJob(const ExpandedAttention &attention, int job)
        : a(attention), split(a.split_at(&KeySplit::first_job, job)) {
        const KeySplit &s = a.splits[split];
        const unsigned index = job - s.first_job, n_parts = CEIL_DIV(s.n_rows, JOB_ROWS);
        const bool differ = s.n_seen < SPLIT_KEYS / 2;
        const int part = differ ? index / a.n_heads : index % n_parts;
        const int skipped = (n_parts - 1 - part) * JOB_ROWS;
        head = differ ? index % a.n_heads : index / n_parts;
        first_row = s.first_row + skipped, n_rows = min(s.n_rows - skipped, JOB_ROWS);
        n_seen_first = s.n_seen + skipped, first_tile = s.first_tile;
    }

    /* How many of the split's keys one of the job's rows attends to. */
    DEVICE int n_seen(int row) const {
        return min(n_seen_first + min(row, n_rows - 1), SPLIT_KEYS);
    }
    DEVICE int n_iterations(int iteration_keys) const {
        return CEIL_DIV(n_seen(JOB_ROWS), iteration_keys);
    }
    /* Of the eight warps that attend, a lane has this row and the one eight further. */
    DEVICE static int own_row() {
        return warp_index() * 16 + lane_index() / 4;
    }
    DEVICE const uint8_t *expanded(int tile) const {
        return a.expanded_tile(head, first_tile + tile);
    }
    DEVICE const uint8_t *rotated(int tile) const {
        return a.rotated + (size_t)(first_tile + tile) * KeyTile::SLAB_BYTES;
    }
    DEVICE const float *query(int row) const {
        return a.inputs +
               ((size_t)(first_row + min(row, n_rows - 1)) * a.n_heads + head) * KEY_DIMS;
    }

    /* A lane's queries, rotated and scaled, as the left operands of the scores' products. */
    DEVICE void load_queries(uint4 (&operands)[KEY_DIMS / 16]) const {
        const int t = lane_index() % 4;
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const int row = min(own_row() + 8 * q, n_rows - 1);
            const float4 *fours = (const float4 *)query(row) + t;
            const float4 *rotations =
                (const float4 *)(a.rotations + (first_row + row) * N_ROTATED_PAIRS) + t;
#pragma unroll
            for (int step = 0; step < KEY_DIMS / 16; step++) {
                float4 v = __ldcg(fours + step * 4);
                if (step >= PLAIN_DIMS / 16) {
                    const float4 by = __ldcg(rotations + (step - PLAIN_DIMS / 16) * 4);
                    v = {fmaf(v.x, by.x, -v.y * by.y), fmaf(v.x, by.y, v.y * by.x),
                         fmaf(v.z, by.z, -v.w * by.w), fmaf(v.z, by.w, v.w * by.z)};
                }
                const uint2 pairs = halves_from(v * a.scale);
                (q ? operands[step].y : operands[step].x) = pairs.x;
                (q ? operands[step].w : operands[step].z) = pairs.y;
            }
        }
    }
};

/* A lane's share of its two rows, as the tensor cores leave them. In a split's mix, each lane
 * stores its eight values of every 32 together. */
struct ExpandedRows : RunningSoftmax {
    float mix[VALUE_DIMS / 2] = {};

    DEVICE void store(const ExpandedJob &job) const {
        const ExpandedAttention &a = job.a;
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const float sum = total(q), share = reciprocal_of_mass(sum);
            const int row = job.own_row() + 8 * q, t = lane_index() % 4;
            const size_t query = (size_t)(job.first_row + row) * a.n_heads + job.head;
            const size_t partial = query * a.n_splits + job.split;
            const auto pair = [&](int i) {
                return halves_from(mix[i * 4 + q * 2] * share, mix[i * 4 + q * 2 + 1] * share);
            };
            if (row >= job.n_rows)
                continue;
            if (!a.folds) {
#pragma unroll
                for (int i = 0; i < VALUE_DIMS / 8; i += 2)
                    *(float4 *)(a.out + query * VALUE_DIMS + i * 8 + t * 4) =
                        floats_from(pair(i), pair(i + 1));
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

/* Fills `expanded` from the round's latents. */
void launch_expansion(Device &, Cores, const ExpandedAttention &, const uint8_t *images);

void launch_expanded_mma(Device &, const ExpandedAttention &);
void launch_expanded_wgmma(Device &, const ExpandedAttention &);
