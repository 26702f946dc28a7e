/* Expands cache rows into each head's keys and values, on Hopper. The general product is bound here
 * by the way from the L2 cache, so a block instead keeps half of a head's weights in shared memory,
 * as F16, and each of its warpgroups streams 64 keys at a time through its registers. */
#include "backend/cuda/attention/expanded.cuh"

#include "backend/cuda/weights/packed.cuh"

namespace {

constexpr int GROUPS = 3, KEYS = MOST_TURN_KEYS, DIMS = EXPANDED_DIMS / 2;
constexpr int SLABS = MOST_RANK / SLAB_COLUMNS;

using Tile = SharedTile<DIMS>;

/* The tensor cores give a lane two of every eight of 32 inputs or outputs. With the weights in this
 * order, those are eight neighbours, which the lane reads or writes at once. */
DEVICE int place_of(int i) {
    return i / 32 * 32 + i % 8 / 2 * 8 + i % 32 / 8 * 2 + i % 2;
}

DEVICE Half *weight_at(int dim, int latent) {
    const int column = place_of(latent);
    return (Half *)Tile{shared_memory()}.piece(column / SLAB_COLUMNS, place_of(dim),
                                               column / 8 % 8) +
           column % 8;
}

/* A warp decodes one tile. put(row, column, weights) takes two neighbours in a row. */
template <class Put>
DEVICE void decode_tile(const Weights &w, int head, int strip, int index, Put put) {
    with_tile(w.type, w, [&](auto tile) {
        tile.load(w.strip(head, strip) + index * w.bytes_per_tile, READ_AGAIN);
        const int row = strip * STRIP_ROWS + lane_index() / 4;
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            const uint4 a = tile.operand(step);
            const int column = index * TILE_COLUMNS + step * 16 + lane_index() % 4 * 2;
            put(step, row, column, a.x), put(step, row + 8, column, a.y);
            put(step, row, column + 8, a.z), put(step, row + 8, column + 8, a.w);
        }
    });
}

/* key_up takes queries into the latent space, so its transpose takes latents to keys. */
DEVICE void load_weights(const Weights &key_up, const Weights &value_up, int head, int first_dim) {
    const int first_value = first_dim - PLAIN_DIMS;
#pragma unroll 1
    for (int strip = uniform_warp_index(); first_dim == 0 && strip < key_up.n_strips;
         strip += GROUPS * 4)
        decode_tile(key_up, head, strip, 0, [&](int step, int latent, int dim, Halves pair) {
            if (step < PLAIN_DIMS / 16)
                *weight_at(dim, latent) = (Half)pair, *weight_at(dim + 1, latent) = pair >> 16;
        });
#pragma unroll 1
    for (int i = max(first_value, 0) / STRIP_ROWS * 2 + uniform_warp_index();
         i < (first_value + DIMS) / STRIP_ROWS * 2; i += GROUPS * 4)
        decode_tile(value_up, head, i / 2, i % 2, [&](int, int value, int latent, Halves pair) {
            *(Halves *)weight_at(value - first_value, latent) = pair;
        });
    wgmma_publish();
    __syncthreads();
}

/* A slab of a lane's two keys. */
struct Latents {
    uint4 runs[2][2];

    DEVICE void load(const Half *top, int slab) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            runs[i / 2][i % 2] = __ldcg(
                (const uint4 *)(top + i % 2 * 8 * MOST_WIDTH + slab * SLAB_COLUMNS + i / 2 * 32));
    }
    DEVICE uint4 operand(int step) const {
        const uint4 a = runs[step / 2][0], b = runs[step / 2][1];
        return step % 2 ? uint4{a.z, b.z, a.w, b.w} : uint4{a.x, b.x, a.y, b.y};
    }
};

/* The grid is (halves of a head, heads, blocks that share out the keys). */
__global__ void __launch_bounds__(GROUPS * 128, 1)
    expand(const __grid_constant__ ExpandedAttention a, const __grid_constant__ Weights key_up,
           const __grid_constant__ Weights value_up, int n_keys) {
    if constexpr (HAS_WGMMA) {
        const int head = blockIdx.y, first_dim = blockIdx.x * DIMS,
                  stride = gridDim.z * GROUPS * KEYS;
        const int own_key = warp_index() % 4 * 16 + lane_index() / 4,
                  own_column = lane_index() % 4 * 8;
        const Half *latents = a.latents + own_key * MOST_WIDTH + own_column;
        load_weights(key_up, value_up, head, first_dim);
        await_earlier_kernels();
        int first = (blockIdx.z * GROUPS + uniform_warp_index() / 4) * KEYS;
        Latents next;
        next.load(latents + min(first, n_keys - KEYS) * MOST_WIDTH, 0);
#pragma unroll 1
        for (; first < n_keys; first += stride) {
            float sums[DIMS / 2] = {};
#pragma unroll 1
            for (int slab = 0; slab < SLABS; slab++) {
                uint4 operands[4] = {next.operand(0), next.operand(1), next.operand(2),
                                     next.operand(3)};
                const int coming = slab + 1 < SLABS ? first : min(first + stride, n_keys - KEYS);
                next.load(latents + coming * MOST_WIDTH, (slab + 1) % SLABS);
                wgmma_begin(sums, operands);
#pragma unroll
                for (int i = 0; i < 8; i++)
                    wgmma<DIMS / 2>(
                        sums + i % 2 * (DIMS / 4), operands[i / 2],
                        Tile{shared_memory()}.descriptor(slab, i % 2 * (DIMS / 2), i / 2));
                wgmma_commit();
                wgmma_wait(sums);
            }
            Half *out = a.expanded +
                        ((size_t)head * a.room_keys + first + own_key) * EXPANDED_DIMS + first_dim +
                        own_column;
#pragma unroll
            for (int i = 0; i < DIMS / 16; i++) {
                const float *c = sums + i / 2 * 16 + i % 2 * 2;
                *(uint4 *)(out + i % 2 * 8 * EXPANDED_DIMS + i / 2 * 32) =
                    halves_from(float4{c[0], c[1], c[4], c[5]}, float4{c[8], c[9], c[12], c[13]});
            }
        }
    }
}

} // namespace

void launch_expand_wgmma(Device &device, const ExpandedAttention &a, const attend_op &o,
                         int n_keys) {
    const int n_sharers =
        MIN(MAX(device.n_multiprocessors / (2 * a.n_heads), 1), CEIL_DIV(n_keys, GROUPS * KEYS));
    device.launch(expand, dim3(2, a.n_heads, n_sharers), GROUPS * 128, SLABS * Tile::SLAB_BYTES, a,
                  Weights(o.key_up), Weights(o.value_up), n_keys);
}
