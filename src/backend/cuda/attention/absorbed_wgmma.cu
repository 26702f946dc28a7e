/* Flash attention for prefill on Hopper: 64 queries by 64 keys a turn.
 *
 * One warpgroup holds the queries in its registers, and scores. Two others each mix half of the
 * columns, a turn behind, and bring the keys, a turn ahead. A turn has two parts, each ending at a
 * barrier, so that the tensor cores always have one of the two products to work on:
 *
 *              the scorer        the mixers
 *     first    multiplies        start bringing the next keys
 *     second   takes softmax     multiply */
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
    float2 rescales[GROUP / 4], shares[GROUP / 4]; /* by pair of queries */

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

DEVICE int count_turns(const AttentionTile &tile) {
    return CEIL_DIV(tile.end_key, KEYS);
}

DEVICE void score(const AttentionTile &tile, Shared &shared) {
    constexpr int LAST_STEPS = 6; /* which run while the mixers set out */
    const int limits[2] = {tile.limit(own_query()), tile.limit(own_query() + 8)};
    block_barrier();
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
    block_barrier();

    RunningSoftmax softmax;
#pragma unroll 1
    for (int turn = 0, n_turns = count_turns(tile); turn < n_turns; turn++) {
        const Tile keys = shared.keys(turn);
        float scores[KEYS / 2] = {};
        wgmma_begin(scores, queries);
#pragma unroll
        for (int step = HELD_STEPS; step < STEPS; step++)
            wgmma<KEYS>(scores, shared.query_ends[step - HELD_STEPS].descriptor(),
                        keys.descriptor(step / 4, 0, step % 4));
#pragma unroll
        for (int step = 0; step < HELD_STEPS; step++) {
            if (step == HELD_STEPS - LAST_STEPS)
                wgmma_commit();
            wgmma<KEYS>(scores, queries[step], keys.descriptor(step / 4, 0, step % 4));
        }
        wgmma_commit();
        wgmma_wait<1>();
        block_barrier();

        wgmma_wait(scores);
        mask_scores(scores, turn * KEYS, limits);
        shared.rescales[own_pair()] = softmax.weigh(scores);
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
            shared.weights(turn)[step].store(operand_from(scores + step * 8));
        wgmma_publish();
        block_barrier();
    }

    const float totals[2] = {softmax.total(0), softmax.total(1)};
    shared.shares[own_pair()] = {reciprocal_of_mass(totals[0]), reciprocal_of_mass(totals[1])};
    block_barrier();
}

/* Each mixer brings pieces of two rows of every tile. */
struct KeyLoader {
    const AttentionTile &tile;
    const uint8_t *rows[2];

    DEVICE void locate(int turn) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            rows[i] = tile.locate(turn * KEYS + i * 32 + threadIdx.x / 8);
    }
    DEVICE void start(Tile to) const {
#pragma unroll
        for (int i = 0; i < 2; i++)
            tile.load(to, i * 32 + threadIdx.x / 8, rows[i], tile.a.cache.width);
    }
};

DEVICE void mix(const AttentionTile &tile, Shared &shared) {
    const int group = uniform_warp_index() / 4, n_turns = count_turns(tile);
    KeyLoader loader = {tile, {}};
    loader.locate(0);
    if (n_turns > 0) {
        tile.load_queries(shared.arriving_queries(), tile.a.cache.width);
        loader.start(shared.keys(0));
    }
    loader.locate(1);
    hand_over_copies();

    float sums[OWN_COLUMNS / 2] = {};
#pragma unroll 1
    for (int turn = 0; turn <= n_turns; turn++) {
        hand_over_copies();
        if (turn + 1 < n_turns)
            loader.start(shared.keys(turn + 1));
        if (turn == 0) {
            loader.locate(2);
            block_barrier();
            continue;
        }
        if (const float2 by = shared.rescales[own_pair()]; warp_must_rescale(by))
            rescale_sums(sums, by);
        block_barrier();

        wgmma_begin(sums);
#pragma unroll
        for (int i = 0; i < KEYS / 16 * 2; i++)
            wgmma<128, true>(
                sums + i % 2 * 64, shared.weights(turn - 1)[i / 2].descriptor(),
                shared.keys(turn - 1).descriptor(group * 4 + i % 2 * 2, i / 2 * 16, 0));
        wgmma_commit();
        loader.locate(turn + 2);
        wgmma_wait(sums);
    }

    const float2 shares = shared.shares[own_pair()];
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

__global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ AbsorbedAttention a) {
    if constexpr (HAS_WGMMA) {
        Shared &shared = *(Shared *)shared_memory();
        await_earlier_kernels();
        if (uniform_warp_index() < MIXERS / 32) {
            give_up_registers<MIXER_REGISTERS>();
            mix(AttentionTile(a, WGMMA_QUERIES), shared);
        } else {
            take_registers<SCORER_REGISTERS>();
            score(AttentionTile(a, WGMMA_QUERIES), shared);
        }
    }
}

} // namespace

void launch_absorbed_wgmma(Device &device, const AbsorbedAttention &a) {
    device.launch(attend, a.n_tiles(WGMMA_QUERIES), THREADS, sizeof(Shared), a);
}
