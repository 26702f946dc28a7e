/* Expands cache rows into each head's keys and values. The general product is bound here by the way
 * from the L2 cache, so a block instead keeps a part of a head's weights in shared memory, as F16,
 * and each of its warps streams keys through its registers. */
#include "backend/cuda/attention/expanded.cuh"

#include "backend/cuda/weights/packed.cuh"

namespace {

constexpr int GROUPS = 3, THREADS = GROUPS * 128, KEYS = TILE_KEYS;
constexpr int SLABS = MOST_RANK / SLAB_COLUMNS;
constexpr int KEY_UP_TILES = MOST_RANK / STRIP_ROWS, DECODING_WARPS = 4;
constexpr int VALUE_UP_TILES = VALUE_DIMS / STRIP_ROWS * MOST_RANK / TILE_COLUMNS;
constexpr int MMA_BLOCK_ITERATIONS = 4; /* So many repay a block's loading of its weights. */

/* A part is as many of a head's outputs as shared memory holds. With mma(), a warp takes two tiles
 * of keys at once, to read the weights half as often. */
template <Cores CORES>
struct Part {
    static constexpr int DIMS = CORES == Cores::WGMMA ? 224 : 64, PER_HEAD = EXPANDED_DIMS / DIMS;
    static constexpr int KEY_TILES = CORES == Cores::WGMMA ? 1 : 2,
                         ITERATION_KEYS = GROUPS * KEY_TILES * KEYS;
    static constexpr int BYTES = SLABS * SharedTile<DIMS>::SLAB_BYTES;

    DEVICE static SharedTile<DIMS> weights() {
        return {shared_memory()};
    }

    /* The tensor cores give a lane two of every eight of 32 inputs or outputs. With the weights in
     * this order, those are eight neighbours, which the lane reads or writes at once. */
    DEVICE static unsigned place_of(unsigned i) {
        return i / 32 * 32 + i % 8 / 2 * 8 + i % 32 / 8 * 2 + i % 2;
    }
    /* Where a weight lies among the images of a head's parts. The latent is given by its place. */
    DEVICE static unsigned offset_of(unsigned dim, unsigned latent) {
        const unsigned row = place_of(stored_dim(dim)) % DIMS;
        return dim / DIMS * BYTES + latent / SLAB_COLUMNS * SharedTile<DIMS>::SLAB_BYTES +
               row * 128 + (latent / 8 ^ row) % 8 * 16 + latent % 8 * sizeof(Half);
    }
};

/* Each warp decodes a tile of a head's weights, and writes it as it is to lie in shared memory. The
 * kernel before has waited for its own predecessor and leaves `images` alone, so the two run
 * together. */
template <Cores CORES>
__global__ void __launch_bounds__(DECODING_WARPS * 32)
    decode_weights(uint8_t *images, const __grid_constant__ Weights key_up,
                   const __grid_constant__ Weights value_up) {
    using P = Part<CORES>;
    const int head = blockIdx.y, job = blockIdx.x * DECODING_WARPS + uniform_warp_index();
    const bool of_keys = job < KEY_UP_TILES;
    const Weights &w = of_keys ? key_up : value_up;
    const unsigned index = of_keys ? job : job - KEY_UP_TILES, g = lane_index() / 4,
                   t = lane_index() % 4;
    uint4 operands[TILE_STEPS];
    with_tile(w.type, w, [&](auto tile) {
        tile.load(w.strip(head, 0) + index * w.bytes_per_tile, READ_AGAIN);
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++)
            operands[step] = tile.operand(step);
    });
    uint8_t *image = images + head * P::PER_HEAD * P::BYTES;
    if (of_keys) {
        /* key_up takes queries into the latent space, so its transpose takes latents to keys. A
         * product with the identity transposes it. */
        const Halves diagonal = halves_from(g == 2 * t, g == 2 * t + 1);
        const unsigned latent = index / 2 * 32 + t * 8 + index % 2 * 4;
#pragma unroll
        for (int step = 0; step < PLAIN_DIMS / 16; step++) {
            float c[8] = {};
            mma(c, {diagonal, 0, 0, diagonal}, operands[step].x, operands[step].z);
            mma(c + 4, {diagonal, 0, 0, diagonal}, operands[step].y, operands[step].w);
#pragma unroll
            for (int i = 0; i < 4; i += 2)
                *(uint2 *)(image + P::offset_of(step * 16 + i * 4 + g, latent)) =
                    halves_from(float4{c[i], c[i + 1], c[i + 4], c[i + 5]});
        }
    } else {
        const unsigned dim = PLAIN_DIMS + index / 2 * STRIP_ROWS + g;
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step += 2) {
            const unsigned latent = index % 2 * TILE_COLUMNS + step * 16 + t * 8;
            const uint4 a = operands[step], b = operands[step + 1];
            *(uint4 *)(image + P::offset_of(dim, latent)) = {a.x, a.z, b.x, b.z};
            *(uint4 *)(image + P::offset_of(dim + 8, latent)) = {a.y, a.w, b.y, b.w};
        }
    }
    follow_previous_kernel();
}

/* A slab of a lane's two keys. */
struct Latents {
    uint4 runs[2][2];

    DEVICE void load(const Half *top, int slab) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            runs[i / 2][i % 2] = __ldcg(
                (const uint4 *)(top + i % 2 * 8 * MOST_RANK + slab * SLAB_COLUMNS + i / 2 * 32));
    }
    DEVICE uint4 operand(int step) const {
        const uint4 a = runs[step / 2][0], b = runs[step / 2][1];
        return step % 2 ? uint4{a.z, b.z, a.w, b.w} : uint4{a.x, b.x, a.y, b.y};
    }
};

template <int DIMS>
DEVICE void multiply_slab(float (&sums)[1][DIMS / 2], uint4 (&operands)[1][4],
                          SharedTile<DIMS> weights, int slab) {
    wgmma_begin(sums[0], operands[0]);
#pragma unroll
    for (int i = 0; i < 8; i++)
        wgmma<DIMS / 2>(sums[0] + i % 2 * (DIMS / 4), operands[0][i / 2],
                        weights.descriptor(slab, i % 2 * (DIMS / 2), i / 2));
    wgmma_commit();
    wgmma_wait(sums[0]);
}

template <int DIMS>
DEVICE void multiply_slab(float (&sums)[2][DIMS / 2], uint4 (&operands)[2][4],
                          SharedTile<DIMS> weights, int slab) {
#pragma unroll
    for (int step = 0; step < 4; step++)
#pragma unroll
        for (int dim = 0; dim < DIMS; dim += 16) {
            const uint4 b = weights.square(slab, dim, step);
#pragma unroll
            for (int t = 0; t < 2; t++) {
                mma(sums[t] + dim / 2, operands[t][step], b.x, b.y);
                mma(sums[t] + dim / 2 + 4, operands[t][step], b.z, b.w);
            }
        }
}

/* The block takes an iteration's keys from `first` on, and from every `stride` further, below
 * n_keys. */
template <Cores CORES>
DEVICE void expand_keys(const ExpandedAttention &a, const uint8_t *images, int part, int first,
                        int stride, int n_keys) {
    using P = Part<CORES>;
    constexpr int TILES = P::KEY_TILES;
    const int own_key = warp_index() % 4 * 16 + lane_index() / 4, own_column = lane_index() % 4 * 8;
    const Half *latents = a.latents + own_key * MOST_RANK + own_column;
    /* A part is whole runs of 32 dimensions, of which a slab has two. */
    const int first_run = part % P::PER_HEAD * (P::DIMS / 32);
    const auto place = [&](int first_key, int row, int run) {
        const KeyTile tile = {a.expanded_tile(part / P::PER_HEAD, first_key / KEYS)};
        return (uint4 *)tile.piece(run / 2, own_key, run % 2 * 4 + lane_index() % 4) + row * 8;
    };
    Latents next[TILES];
    const auto load = [&](int key, int slab) {
#pragma unroll
        for (int t = 0; t < TILES; t++)
            next[t].load(latents + min(key + t * KEYS, n_keys - KEYS) * MOST_RANK, slab);
    };
    for (int at = threadIdx.x * 16; at < P::BYTES; at += THREADS * 16)
        copy_async(shared_memory() + at, images + (size_t)part * P::BYTES + at, true);
    first += uniform_warp_index() / 4 * TILES * KEYS;
    load(first, 0);
    hand_over_copies();
#pragma unroll 1
    for (; first < n_keys; first += stride) {
        float sums[TILES][P::DIMS / 2] = {};
#pragma unroll 1
        for (int slab = 0; slab < SLABS; slab++) {
            uint4 operands[TILES][4];
#pragma unroll
            for (int i = 0; i < TILES * 4; i++)
                operands[i / 4][i % 4] = next[i / 4].operand(i % 4);
            load(slab + 1 < SLABS ? first : first + stride, (slab + 1) % SLABS);
            multiply_slab<P::DIMS>(sums, operands, P::weights(), slab);
        }
#pragma unroll
        for (int t = 0; t < TILES; t++)
#pragma unroll
            for (int i = 0; i < P::DIMS / 16; i++)
                if (const float *c = sums[t] + i / 2 * 16 + i % 2 * 2;
                    t == 0 || first + t * KEYS < n_keys)
                    *place(first + t * KEYS, i % 2 * 8, first_run + i / 2) = halves_from(
                        float4{c[0], c[1], c[4], c[5]}, float4{c[8], c[9], c[12], c[13]});
    }
}

/* Each part has n_sharers blocks for the first n_main_keys, which all read at about the same time.
 * Any further blocks take the other keys through several parts each. */
template <Cores CORES>
__global__ void __launch_bounds__(THREADS, 1)
    expand(const __grid_constant__ ExpandedAttention a, const uint8_t *images, int n_sharers,
           int n_main_keys, int n_keys) {
    if constexpr (CORES == Cores::MMA || HAS_WGMMA) {
        constexpr int ITERATION_KEYS = Part<CORES>::ITERATION_KEYS;
        const int n_parts = Part<CORES>::PER_HEAD * a.n_heads, n_main = n_parts * n_sharers,
                  block = blockIdx.x;
        const bool is_main = block < n_main;
        follow_previous_kernel();
#pragma unroll 1
        for (int part = is_main ? block % n_parts : block - n_main; part < n_parts;
             part += is_main ? n_parts : gridDim.x - n_main) {
            expand_keys<CORES>(
                a, images, part, is_main ? block / n_parts * ITERATION_KEYS : n_main_keys,
                (is_main ? n_sharers : 1) * ITERATION_KEYS, is_main ? n_main_keys : n_keys);
            __syncthreads();
        }
    }
}

template <Cores CORES>
void decode_parts(Device &device, uint8_t *images, const attend_op &o) {
    device.launch(decode_weights<CORES>,
                  dim3((KEY_UP_TILES + VALUE_UP_TILES) / DECODING_WARPS, o.key_up.n_planes),
                  DECODING_WARPS * 32, 0, images, Weights(o.key_up), Weights(o.value_up));
}

/* The small parts come in many waves of blocks. The large ones have one, which is to end together.
 */
template <Cores CORES>
void expand_parts(Device &device, const ExpandedAttention &a, const uint8_t *images) {
    using P = Part<CORES>;
    const int n_keys = a.n_tiles * KEYS;
    const int n_parts = P::PER_HEAD * a.n_heads, n_iterations = CEIL_DIV(n_keys, P::ITERATION_KEYS);
    const int n_sharers = CORES == Cores::MMA
                              ? CEIL_DIV(n_iterations, MMA_BLOCK_ITERATIONS)
                              : MIN(MAX(device.n_multiprocessors / n_parts, 1), n_iterations);
    const int n_spare = device.n_multiprocessors - n_parts * n_sharers;
    const int spare_parts = CEIL_DIV(n_parts, MAX(n_spare, 1));
    const int main_iterations =
        CEIL_DIV((n_iterations + 1) * spare_parts, spare_parts * n_sharers + 1);
    const int n_main_keys =
        n_spare > 0 ? MIN(main_iterations * n_sharers * P::ITERATION_KEYS, n_keys) : n_keys;
    device.launch(expand<CORES>, n_parts * n_sharers + (n_main_keys < n_keys ? n_spare : 0),
                  THREADS, P::BYTES, a, images, n_sharers, n_main_keys, n_keys);
}

} // namespace

void launch_decode_weights(Device &device, Cores cores, uint8_t *images, const attend_op &o) {
    (cores == Cores::WGMMA ? decode_parts<Cores::WGMMA> : decode_parts<Cores::MMA>)(device, images,
                                                                                    o);
}

void launch_expansion(Device &device, Cores cores, const ExpandedAttention &a,
                      const uint8_t *images) {
    (cores == Cores::WGMMA ? expand_parts<Cores::WGMMA> : expand_parts<Cores::MMA>)(device, a,
                                                                                    images);
}
