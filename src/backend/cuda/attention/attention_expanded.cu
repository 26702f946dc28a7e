/* Flash attention over a segment's expanded keys, on Hopper: 128 rows of a head by 64 keys a turn.
 *
 * Each of two warpgroups has 64 rows. A turn scores its own keys and mixes the values of the turn
 * before, so that its softmax runs while the tensor cores are mixing. A third warpgroup brings
 * the next turn's tiles, since starting so many copies would hold the others up. */
#include "backend/cuda/attention/attention_expanded.cuh"

namespace {

constexpr int ROWS = 128, KEYS = EXPANDED_KEYS, SLABS = KEY_DIMS / SLAB_COLUMNS;
constexpr int LOADERS = 128, THREADS = ROWS * 2 + LOADERS;
constexpr int ATTENDING_REGISTERS = 224, LOADER_REGISTERS = 56;
static_assert(KEY_DIMS == VALUE_DIMS && KEY_DIMS - PLAIN_DIMS == SLAB_COLUMNS);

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

/* A lane's share of two rows, as wgmma() leaves them. */
struct Rows : RunningSoftmax {
    float mix[VALUE_DIMS / 2] = {};

    /* Against the whole mass of a long context, a key's weight would be too small for F16. */
    DEVICE void resume(int q, const float *mean, float log_mass) {
        constexpr int HEADROOM_BITS = 12;
        constexpr float TOTAL = 1 << HEADROOM_BITS;
        reference[q] = log_mass - HEADROOM_BITS, mass[q] = TOTAL / 4;
#pragma unroll
        for (int i = 0; i < VALUE_DIMS / 8; i++) {
            const float2 pair = *(const float2 *)(mean + i * 8);
            mix[i * 4 + q * 2] = pair.x * TOTAL, mix[i * 4 + q * 2 + 1] = pair.y * TOTAL;
        }
    }

    /* The branch also keeps ptxas from moving the wait for the mix ahead of the softmax. */
    DEVICE void rescale(float2 by) {
        if (!warp_must_rescale(by))
            return;
        wgmma_wait(mix);
        rescale_sums(mix, by);
    }

    DEVICE void store(int q, float *mean, float *log_mass, bool is_wanted) const {
        const float sum = total(q), share = 1 / sum;
        if (!is_wanted)
            return;
        if (lane_index() % 4 == 0)
            *log_mass = reference[q] + log2f(sum);
#pragma unroll
        for (int i = 0; i < VALUE_DIMS / 8; i++)
            *(float2 *)(mean + i * 8) = {mix[i * 4 + q * 2] * share,
                                         mix[i * 4 + q * 2 + 1] * share};
    }
};

/* The grid is (heads, blocks of rows), and the rows with the most keys come first. */
struct Block {
    const ExpandedAttention &a;
    const int head = blockIdx.x, first_row = (gridDim.y - 1 - blockIdx.y) * ROWS;
    const int n_turns = CEIL_DIV(min(n_seen(first_row + ROWS - 1), a.segment_keys), KEYS);
    Shared &shared = *(Shared *)shared_memory();

    /* How many of the segment's keys a row attends to. */
    DEVICE int n_seen(int row) const {
        return a.places.max_length - a.n_rows + min(row + 1, a.n_rows) - a.first_key;
    }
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
    const Half *expanded = a.expanded + (size_t)block.head * a.segment_keys * EXPANDED_DIMS;
    start_tile(block.queries(), [&](int row, int slab) {
        return a.query_at(min(block.first_row + row, a.n_rows - 1), block.head,
                          slab * SLAB_COLUMNS);
    });
#pragma unroll 1
    for (int turn = 0; turn <= block.n_turns; turn++) {
        const Half *own = expanded + turn * KEYS * EXPANDED_DIMS;
        const Half *rotated = a.latents + turn * KEYS * MOST_WIDTH + MOST_RANK;
        if (turn < block.n_turns)
            start_tile(block.keys(turn), [&](int row, int slab) {
                return slab + 1 < SLABS ? own + row * EXPANDED_DIMS + slab * SLAB_COLUMNS
                                        : rotated + row * MOST_WIDTH;
            });
        if (turn > 0)
            start_tile(block.values(turn - 1), [&](int row, int slab) {
                return own + (row - KEYS) * EXPANDED_DIMS + PLAIN_DIMS + slab * SLAB_COLUMNS;
            });
        hand_over_copies();
    }
}

DEVICE void attend_rows(const Block &block) {
    const ExpandedAttention &a = block.a;
    const int own_row = block.first_row + warp_index() * 16 + lane_index() / 4;
    const int limits[2] = {block.n_seen(own_row), block.n_seen(own_row + 8)};
    const auto query = [&](int q) {
        return (size_t)min(own_row + 8 * q, a.n_rows - 1) * a.n_heads + block.head;
    };
    const auto mean = [&](int q) { return a.out + query(q) * VALUE_DIMS + lane_index() % 4 * 2; };
    Rows rows;
    if (a.first_key > 0)
#pragma unroll
        for (int q = 0; q < 2; q++)
            rows.resume(q, mean(q), a.log_masses[query(q)]);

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
        rows.rescale(rescale);
        wgmma_wait(rows.mix);
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
            weights[step] = operand_from(scores + step * 8);
    };
    take(0, std::false_type());
#pragma unroll 1
    for (int turn = 1; turn < block.n_turns; turn++)
        take(turn, std::true_type());
    block_barrier();
    start_mixing(block.n_turns - 1);
    wgmma_wait(rows.mix);
#pragma unroll
    for (int q = 0; q < 2; q++)
        rows.store(q, mean(q), a.log_masses + query(q), own_row + 8 * q < a.n_rows);
}

__global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ ExpandedAttention a) {
    if constexpr (HAS_WGMMA) {
        const Block block = {a};
        await_earlier_kernels();
        if (block.n_turns <= 0)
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

void launch_attention_expanded(Device &device, const ExpandedAttention &a) {
    device.launch(attend, dim3(a.n_heads, CEIL_DIV(a.n_rows, ROWS)), THREADS, sizeof(Shared), a);
}
