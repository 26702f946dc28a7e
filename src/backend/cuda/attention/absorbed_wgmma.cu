/* Flash attention for prefill on Hopper. A block takes one tile of 64 queries after another, and
 * all that they need passes through a ring of stages, an iteration at a time: first the queries
 * themselves, and then 64 keys in each iteration.
 *
 * One warpgroup, the scorer, holds the queries in its registers and scores the keys. The two mixers
 * each multiply the weights by half of the values' columns. A selection's keys are shared with no
 * other block, so the L2 cache's bandwidth is the limit. The mixers therefore start the copies of
 * two iterations ahead while their products run, and some copies are always under way. */
#include "backend/cuda/attention/absorbed.cuh"

namespace {

constexpr int KEYS = 64, N_STAGES = 3, GROUP = 128, MIXERS = 2 * GROUP, THREADS = MIXERS + GROUP;
constexpr int OWN_COLUMNS = MOST_RANK / 2, ROPE_SLAB = MOST_SLABS - 1;
/* Products cannot use a thread's first 24 registers, so the scorer has room for 31 steps. */
constexpr int SCORER_REGISTERS = 184, MIXER_REGISTERS = 160;
constexpr int STEPS = MOST_WIDTH / 16, HELD_STEPS = 31;
static_assert(WGMMA_QUERIES == KEYS, "queries and keys have tiles of one shape");

using Tile = SharedTile<KEYS>;

/* Turns are numbered through all of a block's tiles. */
DEVICE int stage_of(unsigned iteration) {
    return iteration % N_STAGES;
}
DEVICE int parity_of(unsigned iteration) {
    return iteration / N_STAGES % 2;
}

struct Shared {
    uint8_t stages[N_STAGES][MOST_SLABS * Tile::SLAB_BYTES];
    SharedOperand query_ends[STEPS - HELD_STEPS];
    /* What the sums of each pair of queries are multiplied by: before an iteration of keys, or in
     * an iteration of queries to finish the tile before. */
    float2 factors[N_STAGES][GROUP / 4];
    Barrier loaded[N_STAGES], scored[N_STAGES];
    int n_key_iterations[N_STAGES]; /* Those that follow an iteration of queries. */

    DEVICE Tile rows(int iteration) {
        return {stages[stage_of(iteration)]};
    }
    /* They take the place of the rotated keys, which are no part of the values. */
    DEVICE SharedOperand *weights(int iteration) {
        return (SharedOperand *)rows(iteration).piece(ROPE_SLAB, 0, 0);
    }
    /* A thread has a pair of the tile's queries: own_query(), and the one eight further. */
    DEVICE float2 &own_factors(int iteration) {
        return factors[stage_of(iteration)][threadIdx.x % GROUP / 4];
    }
};

DEVICE int own_query() {
    return warp_index() % 4 * 16 + lane_index() / 4;
}

/* A block starts with the tile that has most keys, and goes down until the number is negative. */
DEVICE int first_tile(const AbsorbedAttention &a) {
    return a.n_tiles(WGMMA_QUERIES) - 1 - blockIdx.x;
}

DEVICE void take_queries(uint4 (&queries)[HELD_STEPS], Shared &shared, int iteration) {
#pragma unroll
    for (int step = STEPS - 1; step >= 0; step--) {
        const uint4 square =
            shared.rows(iteration).square(step / 4, warp_index() % 4 * 16, step % 4);
        const uint4 operand = {square.x, square.z, square.y, square.w};
        if (step < HELD_STEPS)
            queries[step] = operand;
        else
            shared.query_ends[step - HELD_STEPS].store(operand);
    }
    wgmma_publish();
    warpgroup_barrier(0);
}

/* Returns the iteration after the tile's last. */
DEVICE int score_tile(const AttentionTile &tile, Shared &shared, int iteration) {
    const int n_iterations = __shfl_sync(ALL_LANES, CEIL_DIV(tile.end_key, KEYS), 0);
    const int limits[2] = {tile.limit(own_query()), tile.limit(own_query() + 8)};
    uint4 queries[HELD_STEPS];
    shared.loaded[stage_of(iteration)].await(parity_of(iteration));
    shared.n_key_iterations[stage_of(iteration)] = n_iterations;
    take_queries(queries, shared, iteration);
    shared.scored[stage_of(iteration++)].warp_arrive();

    RunningSoftmax softmax;
#pragma unroll 1
    for (int first_key = 0; first_key < n_iterations * KEYS; first_key += KEYS, iteration++) {
        shared.loaded[stage_of(iteration)].await(parity_of(iteration));
        wgmma_publish(); /* This thread has now seen the mixers' copies. */
        const Tile keys = shared.rows(iteration);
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

        mask_scores(scores, first_key, limits);
        shared.own_factors(iteration) = softmax.weigh(scores);
        warpgroup_barrier(0); /* No warp reads the rotated keys any more. */
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
            shared.weights(iteration)[step].store(operand_from(scores + step * 8));
        wgmma_publish();
        shared.scored[stage_of(iteration)].warp_arrive();
    }
    shared.own_factors(iteration) = {reciprocal_of_mass(softmax.total(0)),
                                     reciprocal_of_mass(softmax.total(1))};
    return iteration;
}

DEVICE void score(const AbsorbedAttention &a, Shared &shared) {
    int iteration = 0;
#pragma unroll 1
    for (int tile = first_tile(a); tile >= 0; tile -= gridDim.x)
        iteration = score_tile(AttentionTile(a, WGMMA_QUERIES, tile), shared, iteration);
    shared.loaded[stage_of(iteration)].await(parity_of(iteration));
    shared.scored[stage_of(iteration)].warp_arrive();
}

/* Each warp of the mixers copies eight rows in an iteration, and a lane looks up one of them. A
 * key's position, and then its page, are each read an iteration ahead, so that nothing waits for
 * them. */
template <bool IS_F16>
struct Loader {
    /* A source is a key's position or its row in the cache, or ~query for a query, or NOTHING. */
    static constexpr int NOTHING = INT32_MIN;
    const AbsorbedAttention &a;
    const int table;
    int tile, row = 0, first_key = 0, end_key = 0; /* These are looked up next. */
    int next_source = NOTHING, source = NOTHING, page = 0;

    DEVICE explicit Loader(const AbsorbedAttention &attention)
        : a(attention), table(__shfl_sync(ALL_LANES, a.places.tables[0], 0)),
          tile(first_tile(a) + gridDim.x) {}

    DEVICE void advance() {
        source = next_source;
        page = a.places.pages[table + max(source, 0) / PAGE_ROWS];
        const int own = warp_index() * 8 + lane_index() % 8, key = first_key + own;
        next_source = NOTHING;
        if (first_key < end_key) {
            const int32_t *selected = a.selected.positions + (size_t)row * a.selected.top_k;
            if (key < end_key)
                next_source = a.is_causal() ? key : __ldcg(selected + key);
            first_key += KEYS;
        } else if ((tile -= gridDim.x) >= 0) {
            const QueryRange queries(a, WGMMA_QUERIES, tile);
            if (own < queries.n_queries)
                next_source = ~(queries.first_query + own);
            row = queries.last_row(a), first_key = 0, end_key = a.n_keys(row);
        }
    }

    /* Eight lanes call this together. */
    DEVICE void copy_row(Tile to, int to_row, int from) const {
        const int piece = lane_index() % 8, width = a.cache.width;
        const bool is_query = from < 0 && from != NOTHING;
        const uint8_t *bytes =
            is_query ? (const uint8_t *)(a.queries + (size_t)~from * width)
                     : (const uint8_t *)a.cache.data + (size_t)max(from, 0) * a.cache.row_bytes;
        if (!IS_F16 && from >= 0)
            return decode_cache_row(a.cache, bytes, width, [&](int slab, uint4 values) {
                *(uint4 *)to.piece(slab, to_row, piece) = values;
            });
        const Half *own = (const Half *)bytes + piece * 8;
#pragma unroll
        for (int slab = 0; slab < ROPE_SLAB; slab++)
            copy_async(to.piece(slab, to_row, piece), own + slab * SLAB_COLUMNS, from != NOTHING);
        const bool is_rotated = MOST_RANK + piece * 8 < width;
        copy_async(to.piece(ROPE_SLAB, to_row, piece), own + (is_rotated ? MOST_RANK : 0),
                   from != NOTHING && is_rotated);
    }

    /* The iteration's stage must be free once all mixers are here. */
    DEVICE void start_copies(Shared &shared, int iteration) {
        const int from = source < 0 ? source : page * PAGE_ROWS + source % PAGE_ROWS;
        advance();
        eight_warps_barrier();
#pragma unroll 1
        for (int i = lane_index() / 8; i < 8; i += 4)
            copy_row(shared.rows(iteration), warp_index() * 8 + i, __shfl_sync(ALL_LANES, from, i));
        shared.loaded[stage_of(iteration)].attach_copies();
        shared.loaded[stage_of(iteration)].warp_arrive();
    }
};

/* Two lanes trade pairs of columns, so that each store fills whole sectors. */
[[maybe_unused]] DEVICE void write_mixes(const AbsorbedAttention &a, int tile,
                                         const float (&sums)[OWN_COLUMNS / 2], float2 shares) {
    const QueryRange queries(a, WGMMA_QUERIES, tile);
    const bool is_odd = lane_index() % 2;
    const int column = warp_index() / 4 * OWN_COLUMNS + is_odd * 8 + lane_index() % 4 / 2 * 4;
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const float share = q ? shares.y : shares.x;
        const int query = own_query() + 8 * q;
        Half *out = a.mixes + (size_t)(queries.first_query + query) * MOST_RANK + column;
#pragma unroll
        for (int i = 2 * q; i < OWN_COLUMNS / 2; i += 8) {
            const Halves first = halves_from(sums[i] * share, sums[i + 1] * share);
            const Halves second = halves_from(sums[i + 4] * share, sums[i + 5] * share);
            const Halves traded = __shfl_xor_sync(ALL_LANES, is_odd ? first : second, 1);
            if (query < queries.n_queries)
                *(uint2 *)(out + i / 8 * 16) =
                    is_odd ? uint2{traded, second} : uint2{first, traded};
        }
    }
}

template <bool IS_F16>
DEVICE void mix(const AbsorbedAttention &a, Shared &shared) {
    constexpr int AHEAD = N_STAGES - 1;
    const int group = uniform_warp_index() / 4;
    Loader<IS_F16> loader(a);
    loader.advance(), loader.advance();
#pragma unroll 1
    for (int iteration = 0; iteration <= AHEAD; iteration++)
        loader.start_copies(shared, iteration);
    shared.scored[0].await(0);
#pragma unroll 1
    for (int tile = first_tile(a), iteration = 0; tile >= 0; tile -= gridDim.x) {
        const int end =
            iteration + 1 + __shfl_sync(ALL_LANES, shared.n_key_iterations[stage_of(iteration)], 0);
        float sums[OWN_COLUMNS / 2] = {};
#pragma unroll 1
        for (iteration++; iteration < end; iteration++) {
            shared.scored[stage_of(iteration)].await(parity_of(iteration));
            if (const float2 by = shared.own_factors(iteration); warp_must_rescale(by))
                rescale_sums(sums, by);
            wgmma_begin(sums);
#pragma unroll
            for (int i = 0; i < KEYS / 16 * 2; i++)
                wgmma<128, true>(
                    sums + i % 2 * 64, shared.weights(iteration)[i / 2].descriptor(),
                    shared.rows(iteration).descriptor(group * 4 + i % 2 * 2, i / 2 * 16, 0));
            wgmma_commit();
            loader.start_copies(shared, iteration + AHEAD);
            wgmma_wait(sums);
        }
        shared.scored[stage_of(iteration)].await(parity_of(iteration));
        const float2 shares = shared.own_factors(iteration);
        loader.start_copies(shared, iteration + AHEAD);
        write_mixes(a, tile, sums, shares);
    }
    copies_commit();
    copies_wait<0>();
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
            mix<IS_F16>(a, shared);
        } else {
            take_registers<SCORER_REGISTERS>();
            score(a, shared);
        }
    }
}

} // namespace

void launch_absorbed_wgmma(Device &device, const AbsorbedAttention &a) {
    device.launch(a.cache.type == TYPE_F16 ? attend<true> : attend<false>,
                  MIN(a.n_tiles(WGMMA_QUERIES), device.n_multiprocessors), THREADS, sizeof(Shared),
                  a);
}
