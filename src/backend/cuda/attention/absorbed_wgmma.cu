/* Flash attention for prefill on Hopper, with 64 queries, and 64 keys in each turn.
 *
 * One warpgroup holds the queries in its registers, and scores the keys. Two others each multiply
 * the weights by half of the values' columns. A selection's keys are shared with no other block, so
 * the L2 cache's bandwidth is the limit. Those two therefore start copying the keys of two turns
 * ahead while their products run, and some copies are always under way. */
#include "backend/cuda/attention/absorbed.cuh"

namespace {

constexpr int KEYS = 64, N_STAGES = 3, GROUP = 128, MIXERS = 2 * GROUP, THREADS = MIXERS + GROUP;
constexpr int OWN_COLUMNS = MOST_RANK / 2, ROPE_SLAB = MOST_SLABS - 1;
/* Products cannot use a thread's first 24 registers, so the scorer has room for 31 steps. */
constexpr int SCORER_REGISTERS = 184, MIXER_REGISTERS = 160;
constexpr int STEPS = MOST_WIDTH / 16, HELD_STEPS = 31;
static_assert(WGMMA_QUERIES == KEYS, "queries and keys have tiles of one shape");

using Tile = SharedTile<KEYS>;

struct Shared {
    uint8_t stages[N_STAGES][MOST_SLABS * Tile::SLAB_BYTES];
    SharedOperand query_ends[STEPS - HELD_STEPS];
    /* What the sums of each pair of queries are multiplied by, before a turn or after the last. */
    float2 rescales[N_STAGES][GROUP / 4];
    Barrier loaded[N_STAGES], scored[N_STAGES];

    DEVICE Tile keys(int turn) {
        return {stages[turn % N_STAGES]};
    }
    DEVICE Tile arriving_queries() {
        return keys(N_STAGES - 1);
    }
    /* They take the place of the rotated keys, which are no part of the values. */
    DEVICE SharedOperand *weights(int turn) {
        return (SharedOperand *)keys(turn).piece(ROPE_SLAB, 0, 0);
    }
};

/* A thread has this query of the tile, and the one eight further. */
DEVICE int own_query() {
    return warp_index() % 4 * 16 + lane_index() / 4;
}
DEVICE int own_pair() {
    return threadIdx.x % GROUP / 4;
}

DEVICE int parity_of(int turn) {
    return turn / N_STAGES % 2;
}
DEVICE int count_turns(const AttentionTile &tile) {
    return CEIL_DIV(tile.end_key, KEYS);
}

DEVICE void score(const AttentionTile &tile, Shared &shared) {
    const int n_turns = count_turns(tile);
    const int limits[2] = {tile.limit(own_query()), tile.limit(own_query() + 8)};
    shared.loaded[0].await(0);
    uint4 queries[HELD_STEPS];
#pragma unroll
    for (int step = STEPS - 1; step >= 0; step--) {
        const uint4 square =
            shared.arriving_queries().square(step / 4, warp_index() % 4 * 16, step % 4);
        const uint4 operand = {square.x, square.z, square.y, square.w};
        if (step < HELD_STEPS)
            queries[step] = operand;
        else
            shared.query_ends[step - HELD_STEPS].store(operand);
    }
    wgmma_publish();
    warpgroup_barrier(0);

    RunningSoftmax softmax;
#pragma unroll 1
    for (int turn = 0; turn < n_turns; turn++) {
        shared.loaded[turn % N_STAGES].await(parity_of(turn));
        wgmma_publish(); /* the mixers' copies, which this thread has now seen */
        const Tile keys = shared.keys(turn);
        float scores[KEYS / 2] = {};
        wgmma_begin(scores, queries);
#pragma unroll
        for (int step = HELD_STEPS; step < STEPS; step++)
            wgmma<KEYS>(scores, shared.query_ends[step - HELD_STEPS].descriptor(),
                        keys.descriptor(step / 4, 0, step % 4));
#pragma unroll
        for (int step = 0; step < HELD_STEPS; step++)
            wgmma<KEYS>(scores, queries[step], keys.descriptor(step / 4, 0, step % 4));
        wgmma_commit();
        wgmma_wait(scores);

        mask_scores(scores, turn * KEYS, limits);
        shared.rescales[turn % N_STAGES][own_pair()] = softmax.weigh(scores);
        warpgroup_barrier(0); /* No warp reads the rotated keys any more. */
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
            shared.weights(turn)[step].store(operand_from(scores + step * 8));
        wgmma_publish();
        shared.scored[turn % N_STAGES].warp_arrive();
    }

    shared.rescales[n_turns % N_STAGES][own_pair()] = {reciprocal_of_mass(softmax.total(0)),
                                                       reciprocal_of_mass(softmax.total(1))};
    shared.scored[n_turns % N_STAGES].warp_arrive();
}

/* Each warp of the mixers copies eight keys in a turn, and a lane looks up one of them. A key's
 * position, and then its page, are each read a turn ahead, so that nothing waits for them. */
template <bool IS_F16>
struct KeyLoader {
    const AttentionTile &tile;
    int next_position = -1, position = -1, page = 0; /* A position is -1 past the last key. */

    DEVICE static int row_of(int key_of_warp) {
        return warp_index() * 8 + key_of_warp;
    }

    /* Moves on by a turn, and starts looking up the keys of this one. */
    DEVICE void advance(int turn) {
        const int key = turn * KEYS + row_of(lane_index() % 8);
        position = next_position;
        page = tile.pages[max(position, 0) / PAGE_ROWS];
        next_position = key >= tile.end_key ? -1
                        : tile.positions    ? __ldcg(tile.positions + key)
                                            : key;
    }

    /* By eight lanes. An index of -1 gives zeros. */
    DEVICE void copy_row(Tile to, int row, int index) const {
        const cache_rows &cache = tile.a.cache;
        const uint8_t *from = (const uint8_t *)cache.data + (size_t)max(index, 0) * cache.row_bytes;
        const int piece = lane_index() % 8;
        if constexpr (IS_F16) {
            const Half *own = (const Half *)from + piece * 8;
#pragma unroll
            for (int slab = 0; slab < ROPE_SLAB; slab++)
                copy_async(to.piece(slab, row, piece), own + slab * SLAB_COLUMNS, index >= 0);
            const bool is_rotated = MOST_RANK + piece * 8 < cache.width;
            copy_async(to.piece(ROPE_SLAB, row, piece), own + (is_rotated ? MOST_RANK : 0),
                       index >= 0 && is_rotated);
        } else {
            decode_cache_row(
                cache, index < 0 ? nullptr : from, cache.width,
                [&](int slab, uint4 values) { *(uint4 *)to.piece(slab, row, piece) = values; });
        }
    }

    DEVICE void start_copies(Shared &shared, int turn) {
        const int cache_index = position < 0 ? -1 : page * PAGE_ROWS + position % PAGE_ROWS;
        advance(turn + 2);
#pragma unroll 1
        for (int key = lane_index() / 8; key < 8; key += 4)
            copy_row(shared.keys(turn), row_of(key), __shfl_sync(ALL_LANES, cache_index, key));
        shared.loaded[turn % N_STAGES].attach_copies();
        shared.loaded[turn % N_STAGES].warp_arrive();
    }
};

template <bool IS_F16>
DEVICE void mix(const AttentionTile &tile, Shared &shared) {
    constexpr int AHEAD = N_STAGES - 1;
    const int group = uniform_warp_index() / 4, n_turns = count_turns(tile);
    KeyLoader<IS_F16> loader = {tile};
    loader.advance(0);
    tile.load_queries(shared.arriving_queries(), tile.a.cache.width);
    loader.advance(1);
#pragma unroll 1
    for (int turn = 0; turn < min(AHEAD, max(n_turns, 1)); turn++)
        loader.start_copies(shared, turn);

    float sums[OWN_COLUMNS / 2] = {};
#pragma unroll 1
    for (int turn = 0; turn < n_turns; turn++) {
        shared.scored[turn % N_STAGES].await(parity_of(turn));
        if (const float2 by = shared.rescales[turn % N_STAGES][own_pair()]; warp_must_rescale(by))
            rescale_sums(sums, by);
        wgmma_begin(sums);
#pragma unroll
        for (int i = 0; i < KEYS / 16 * 2; i++)
            wgmma<128, true>(sums + i % 2 * 64, shared.weights(turn)[i / 2].descriptor(),
                             shared.keys(turn).descriptor(group * 4 + i % 2 * 2, i / 2 * 16, 0));
        wgmma_commit();
        eight_warps_barrier(); /* All have finished the turn before, whose stage is now free. */
        if (turn + AHEAD < n_turns)
            loader.start_copies(shared, turn + AHEAD);
        wgmma_wait(sums);
    }

    shared.scored[n_turns % N_STAGES].await(parity_of(n_turns));
    const float2 shares = shared.rescales[n_turns % N_STAGES][own_pair()];
#pragma unroll
    for (int q = 0; q < 2; q++) {
        if (own_query() + 8 * q >= tile.n_queries)
            continue;
        const float share = q ? shares.y : shares.x;
        Half *out = tile.mix_of(own_query() + 8 * q) + group * OWN_COLUMNS + lane_index() % 4 * 2;
#pragma unroll
        for (int i = 2 * q; i < OWN_COLUMNS / 2; i += 4)
            *(Halves *)(out + i / 4 * 8) = halves_from(sums[i] * share, sums[i + 1] * share);
    }
}

/* Decoding other types needs registers, whose lack would slow the copies of F16 rows too. */
template <bool IS_F16>
__global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ AbsorbedAttention a) {
    if constexpr (HAS_WGMMA) {
        Shared &shared = *(Shared *)shared_memory();
        if (threadIdx.x < N_STAGES) {
            shared.loaded[threadIdx.x].prepare(MIXERS / 32);
            shared.scored[threadIdx.x].prepare(GROUP / 32);
        }
        __syncthreads();
        await_earlier_kernels();
        if (uniform_warp_index() < MIXERS / 32) {
            give_up_registers<MIXER_REGISTERS>();
            mix<IS_F16>(AttentionTile(a, WGMMA_QUERIES), shared);
        } else {
            take_registers<SCORER_REGISTERS>();
            score(AttentionTile(a, WGMMA_QUERIES), shared);
        }
    }
}

} // namespace

void launch_absorbed_wgmma(Device &device, const AbsorbedAttention &a) {
    device.launch(a.cache.type == TYPE_F16 ? attend<true> : attend<false>, a.n_tiles(WGMMA_QUERIES),
                  THREADS, sizeof(Shared), a);
}
