/* Flash attention over a split's expanded keys, on Hopper: 128 rows of a head by 64 keys a turn.
 *
 * Each of two warpgroups has 64 rows. A turn scores its own keys and mixes the values of the turn
 * before, so that its softmax runs while the tensor cores are mixing. A third warpgroup brings
 * the next turn's tiles, since starting so many copies would hold the others up. */
#include "backend/cuda/attention/expanded.cuh"

namespace {

constexpr int ROWS = BLOCK_ROWS, KEYS = MOST_TURN_KEYS, SLABS = KEY_DIMS / SLAB_COLUMNS;
constexpr int LOADERS = 128, THREADS = ROWS * 2 + LOADERS;
constexpr int ATTENDING_REGISTERS = 224, LOADER_REGISTERS = 56;

struct Shared {
    uint8_t queries[SLABS * SharedTile<ROWS>::SLAB_BYTES];
    uint8_t keys[2][SLABS * SharedTile<KEYS>::SLAB_BYTES], values[2][sizeof keys[0]];
};

/* Starts filling a tile, eight threads to a row. source(row, slab) is where that slab's part is. */
template <int N, class Source>
DEVICE void start_tile(SharedTile<N> tile, Source source) {
#pragma unroll
    for (int i = 0; i < N / 16 * SLABS; i++) {
        const int row = i / SLABS * 16 + threadIdx.x % LOADERS / 8, slab = i % SLABS,
                  index = threadIdx.x % 8;
        copy_async(tile.piece(slab, row, index), source(row, slab) + index * 8, true);
    }
}

struct Block : ExpandedBlock {
    const int n_all_turns = n_turns(KEYS);
    Shared &shared = *(Shared *)shared_memory();

    DEVICE SharedTile<ROWS> queries() const {
        return {shared.queries};
    }
    DEVICE SharedTile<KEYS> keys(int turn) const {
        return {shared.keys[turn % 2]};
    }
    DEVICE SharedTile<KEYS> values(int turn) const {
        return {shared.values[turn % 2]};
    }
};

DEVICE void load(const Block &block) {
    const ExpandedAttention &a = block.a;
    start_tile(block.queries(), [&](int row, int slab) {
        return a.query_at(min(block.first_row + row, a.n_rows - 1), block.head,
                          slab * SLAB_COLUMNS);
    });
#pragma unroll 1
    for (int turn = 0; turn <= block.n_all_turns; turn++) {
        if (turn < block.n_all_turns)
            start_tile(block.keys(turn),
                       [&](int row, int slab) { return block.key_slab(turn * KEYS + row, slab); });
        if (turn > 0)
            start_tile(block.values(turn - 1), [&](int row, int slab) {
                return block.value_slab((turn - 1) * KEYS + row, slab);
            });
        hand_over_copies();
    }
}

DEVICE void attend_rows(const Block &block) {
    const int limits[2] = {block.n_seen(block.own_row()), block.n_seen(block.own_row() + 8)};
    ExpandedRows rows;
    uint4 weights[KEYS / 16];
    const int group_row = uniform_warp_index() / 4 * 64;
    const auto start_mixing = [&](int turn) {
        wgmma_begin(rows.mix, weights);
#pragma unroll
        for (int i = 0; i < KEYS / 16 * 2; i++)
            wgmma<128, true>(rows.mix + i % 2 * 64, weights[i / 2],
                             block.values(turn).descriptor(i % 2 * 2, i / 2 * 16, 0));
        wgmma_commit();
    };
    const auto take = [&](int turn, auto has_earlier) {
        constexpr bool MIXES = decltype(has_earlier)::value;
        float scores[KEYS / 2] = {};
        block_barrier();
        wgmma_begin(scores);
#pragma unroll
        for (int step = 0; step < KEY_DIMS / 16; step++)
            wgmma<KEYS>(scores, block.queries().descriptor(step / 4, group_row, step % 4),
                        block.keys(turn).descriptor(step / 4, 0, step % 4));
        wgmma_commit();
        if constexpr (MIXES)
            start_mixing(turn - 1);

        wgmma_wait<MIXES ? 1 : 0>(scores);
        mask_scores(scores, turn * KEYS, limits);
        const float2 rescale = rows.weigh(scores);
        pin(scores);
        /* The branch also keeps ptxas from moving the wait for the mix ahead of the softmax. */
        if (warp_must_rescale(rescale)) {
            wgmma_wait(rows.mix);
            rescale_sums(rows.mix, rescale);
        }
        wgmma_wait(rows.mix);
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
            weights[step] = operand_from(scores + step * 8);
    };
    take(0, std::false_type());
#pragma unroll 1
    for (int turn = 1; turn < block.n_all_turns; turn++)
        take(turn, std::true_type());
    block_barrier();
    start_mixing(block.n_all_turns - 1);
    wgmma_wait(rows.mix);
    rows.store(block);
}

__global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ ExpandedAttention a) {
    if constexpr (HAS_WGMMA) {
        const Block block = {{a}};
        take_turn();
        if (block.n_all_turns <= 0)
            return;
        if (uniform_warp_index() < ROWS / 16) {
            take_registers<ATTENDING_REGISTERS>();
            attend_rows(block);
        } else {
            give_up_registers<LOADER_REGISTERS>();
            load(block);
        }
    }
}

} // namespace

void launch_expanded_wgmma(Device &device, const ExpandedAttention &a) {
    device.launch(attend, a.grid(), THREADS, sizeof(Shared), a);
}
