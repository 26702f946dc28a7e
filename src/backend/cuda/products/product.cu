/* Each block stays on its multiprocessor, and works through every gridDim.x-th item.
 *
 * Its first warpgroup only loads. In the others, each warp decodes a tile of its strip into
 * registers, multiplies it by the rows, and adds the scaled result to its sums. Those instructions
 * take most of their time from the tensor cores, even in another warp, and branches are slow. So
 * where it can, a warp chooses once for each item among loops for one type and number of rows. */
#include "backend/cuda/products/product.cuh"

#include "backend/cuda/products/product_results.cuh"

namespace {

constexpr int LOADER_REGISTERS = 40, MULTIPLIER_REGISTERS = 232;

template <int N>
using Constant = std::integral_constant<int, N>;

/* Adds a tile's products to the sums. `factors` are those of the lane's two rows of weights. Rows
 * past the item's last hold anything, which reaches only their own sums. */
template <int N>
DEVICE void add_scaled(float *sums, const float (&c)[N], float2 factors, const float *scales) {
#pragma unroll
    for (int i = 0; i < N; i += 8) {
        const float4 four = load_4(scales + i * 2 + lane_index() % 4 * 4);
        const float backs[4] = {four.x, four.y, four.z, four.w};
        constexpr int N_SUMS = N < 8 ? 4 : 8; /* N is 4, or a multiple of 8. */
#pragma unroll
        for (int j = 0; j < N_SUMS; j++)
            sums[i + j] = fmaf(c[i + j] * (j % 4 < 2 ? factors.x : factors.y),
                               backs[j / 4 * 2 + j % 2], sums[i + j]);
    }
}

/* ---- With mma ---- */

template <int ROWS, class Tile>
DEVICE void add_by_mma(float *sums, const Tile &tile, const RowStage &stage, int first_row) {
    const int lane = lane_index();
    float c[ROWS / 2] = {};
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step += 2) {
        const uint4 even = tile.operand(step), odd = tile.operand(step + 1);
        uint4 b[ROWS / 8];
#pragma unroll
        for (int i = 0; i < ROWS / 8; i++) {
            b[i] = load_matrices(stage.piece(lane % 8, step / 4, step % 4 * 2 + lane / 8) +
                                 (first_row + i * 8) * TILE_ROW_BYTES);
            mma(c + i * 4, even, b[i].x, b[i].y);
        }
#pragma unroll
        for (int i = 0; i < ROWS / 8; i++)
            mma(c + i * 4, odd, b[i].z, b[i].w);
    }
    add_scaled(sums + first_row / 2, c, tile.row_factors(), stage.scales + first_row);
}

/* Few rows leave the tensor cores' latency exposed, so decoding fills the waits. */
template <int ROWS, class Tile>
DEVICE void multiply_few_by_mma(float *sums, Tile tile, Consumer &in, int n_tiles) {
#pragma unroll 1
    for (;;) {
        tile.load(in.tile(), 0);
        add_by_mma<ROWS>(sums, tile, in.await_rows(), 0);
        in.release_weights();
        in.release_rows();
        if (--n_tiles == 0)
            return;
        in.await_weights();
    }
}

/* Reading the rows from shared memory bounds this, so it takes the fewest that cover n_rows. */
template <int MOST_ROWS, TypeSet TYPES>
DEVICE void multiply_by_mma(float *sums, const Weights &w, Consumer &in, int n_rows) {
    if constexpr (MOST_ROWS <= FEW_ITEM_ROWS) {
        with_tile<TYPES>(
            w.type, w, [&](auto empty) __attribute__((always_inline)) {
                if (n_rows <= 8)
                    multiply_few_by_mma<8>(sums, scaled(empty), in, w.n_tiles);
                else if (MOST_ROWS == 16 || n_rows <= 16)
                    multiply_few_by_mma<16>(sums, scaled(empty), in, w.n_tiles);
                else if constexpr (MOST_ROWS > 16)
                    multiply_few_by_mma<32>(sums, scaled(empty), in, w.n_tiles);
            });
    } else {
        const tensor_type type = w.type;
#pragma unroll 1
        for (int n_left = w.n_tiles;; in.await_weights()) {
            DecodedTile tile;
            tile.decode(type, w, in.tile(), 0);
            in.release_weights();
            const RowStage stage = in.await_rows();
#pragma unroll
            for (int first = 0; first < MOST_ROWS; first += 32) {
                if (n_rows > first + 16)
                    add_by_mma<32>(sums, tile, stage, first);
                else if (n_rows > first + 8)
                    add_by_mma<16>(sums, tile, stage, first);
                else if (first == 0 || n_rows > first)
                    add_by_mma<8>(sums, tile, stage, first);
            }
            in.release_rows();
            if (--n_left == 0)
                return;
        }
    }
}

/* ---- With wgmma ---- */

/* Calls use(Constant<ROWS>()) with the fewest ITEM_ROWS that cover n_rows. */
template <int FIRST = 0, int LAST = COUNT_OF(ITEM_ROWS) - 1, class Use>
DEVICE void with_item_rows(int n_rows, Use use) {
    constexpr int MIDDLE = (FIRST + LAST) / 2, MIDDLE_ROWS = ITEM_ROWS[MIDDLE];
    if constexpr (FIRST == LAST)
        use(Constant<MIDDLE_ROWS>());
    else if (n_rows > MIDDLE_ROWS)
        with_item_rows<MIDDLE + 1, LAST>(n_rows, use);
    else
        with_item_rows<FIRST, MIDDLE>(n_rows, use);
}

template <class Tile>
constexpr bool HAS_ROW_FACTORS = false;
template <class Tile>
constexpr bool HAS_ROW_FACTORS<ScaledTile<Tile>> = true;

/* Returns the scale of an item's rows if all have the same, as they usually do, and otherwise 0.
 * It is also so moderate that its product with a weight's factor is exact. */
DEVICE float common_scale(const float *scales, int n_rows) {
    const float4 own = load_4(scales + min(lane_index() * 4, ROUND_UP(n_rows, ROW_STEP) - 4));
    const float first = *scales;
    const bool agrees = (own.x == first) & (own.y == first) & (own.z == first) & (own.w == first) &
                        (first > 0x1p-40F) & (first < 0x1p40F);
    return __ballot_sync(ALL_LANES, agrees) == ALL_LANES ? first : 0;
}

/* meanwhile() runs while the tensor cores work, and may replace the tile. */
template <int ROWS, class Tile, class Meanwhile>
DEVICE void add_by_wgmma(float *sums, const Tile &tile, Consumer &in, int n_rows,
                         Meanwhile meanwhile) {
    constexpr bool TAKES_TURNS = ROWS >= 64, SEEKS_COMMON = ROWS >= 64 && HAS_ROW_FACTORS<Tile>;
    const RowStage stage = in.await_rows();
    wgmma_publish(); /* This thread has now seen the loaders' copies. */
    float c[ROWS / 2];
    uint4 a[TILE_STEPS];
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step++)
        a[step] = tile.operand(step);
    if (TAKES_TURNS)
        in.await_turn();
    wgmma_begin_afresh(c, a);
    wgmma<ROWS, false, false>(c, a[0], stage.descriptor(0));
#pragma unroll
    for (int step = 1; step < TILE_STEPS; step++)
        wgmma<ROWS>(c, a[step], stage.descriptor(step));
    wgmma_commit();
    if (TAKES_TURNS)
        in.pass_turn();
    const float2 factors = tile.row_factors();
    const float common = SEEKS_COMMON ? common_scale(stage.scales, n_rows) : 0;
    meanwhile();
    wgmma_wait(c);
    if (common > 0) {
        const float2 both = {factors.x * common, factors.y * common};
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++)
            sums[i] = fmaf(c[i], i % 4 < 2 ? both.x : both.y, sums[i]);
    } else {
        add_scaled(sums, c, factors, stage.scales);
    }
    in.release_rows();
}

/* This needs a kind of tile that load() brings into registers whole. */
template <class Tile>
DEVICE void multiply_held_by_wgmma(float *sums, Tile tile, Consumer &in, int n_tiles, int n_rows) {
    const auto load = [&] {
        tile.load(in.tile(), 0);
        in.release_weights();
    };
    load();
    with_item_rows(
        n_rows, [&](auto rows) __attribute__((always_inline)) {
#pragma unroll 1
            do
                add_by_wgmma<decltype(rows)::value>(sums, tile, in, n_rows, [&] {
                    if (--n_tiles > 0)
                        in.await_weights(), load();
                });
            while (n_tiles > 0);
        });
}

/* One loop serves every type, and branches for each tile. */
[[maybe_unused]] DEVICE void multiply_decoded_by_wgmma(float *sums, const Weights &w, Consumer &in,
                                                       int n_rows) {
    const tensor_type type = w.type;
#pragma unroll 1
    for (int n_left = w.n_tiles;; in.await_weights()) {
        DecodedTile tile;
        tile.decode(type, w, in.tile(), 0);
        in.release_weights();
        with_item_rows(
            n_rows, [&](auto rows) __attribute__((always_inline)) {
                add_by_wgmma<decltype(rows)::value>(sums, tile, in, n_rows, [] {});
            });
        if (--n_left == 0)
            return;
    }
}

/* The commonest types have loops of their own. All warps of a group must be in the same loop. */
template <TypeSet TYPES>
DEVICE void multiply_by_wgmma(float *sums, const ProductPart &part, const Weights &w, Consumer &in,
                              int n_rows) {
    constexpr TypeSet OWN_LOOPS =
        only(TYPE_Q2_K) | only(TYPE_Q3_K) | only(TYPE_Q4_K) | only(TYPE_Q6_K);
    const tensor_type type = w.type;
    if (TYPES != ANY_TYPE ||
        (part.weights[0].type == part.weights[1].type && only(type) & OWN_LOOPS))
        return with_tile<TYPES & OWN_LOOPS>(
            type, w, [&](auto empty) __attribute__((always_inline)) {
                multiply_held_by_wgmma(sums, scaled(empty), in, w.n_tiles, n_rows);
            });
    if constexpr (TYPES == ANY_TYPE)
        multiply_decoded_by_wgmma(sums, w, in, n_rows);
}

/* ---- The kernel ---- */

template <Cores CORES, int MOST_ROWS, TypeSet TYPES>
DEVICE void multiply(const Launch &l, const Shared &shared, int group, int warp) {
    Consumer in(shared, group, warp);
#pragma unroll 1
    for (;;) {
        const ItemHeader item = in.await_item();
        if (item.n_rows == 0)
            return;
        const ProductPart &part = l.product.parts[item.part];
        const Weights &w = part.weights[warp / 2];
        float sums[MOST_ROWS / 2] = {};
        if constexpr (CORES == Cores::WGMMA)
            multiply_by_wgmma<TYPES>(sums, part, w, in, item.n_rows);
        else
            multiply_by_mma<MOST_ROWS, TYPES>(sums, w, in, item.n_rows);
        write_results<MOST_ROWS>(part, item, sums, in.await_rows(), group);
        in.release_rows();
    }
}

/* With few rows, the bound of 512 threads leaves a quarter of the registers to other kernels. With
 * the fewest, two blocks share a multiprocessor. */
template <Cores CORES, int MOST_ROWS, TypeSet TYPES = ANY_TYPE>
__global__ void __launch_bounds__(MOST_ROWS == FEW_ITEM_ROWS ? 512 : 384,
                                  MOST_ROWS == ROW_STEP ? 2 : 1)
    product(const __grid_constant__ Launch l) {
    if constexpr (CORES == Cores::MMA || HAS_WGMMA) {
        constexpr bool DIVIDES_REGISTERS = MOST_ROWS > 64;
        const int warp = uniform_warp_index();
        const Shared shared = {l.layout};
        prepare_barriers(shared.barriers(), l.layout);
        if (warp < GROUP_WARPS) {
            if constexpr (DIVIDES_REGISTERS)
                give_up_registers<LOADER_REGISTERS>();
            if (warp >= MOST_GROUPS) {
                load_rows<MOST_ROWS>(l, shared, warp - MOST_GROUPS);
            } else if (warp < l.layout.n_groups) {
                load_weights(l, shared, warp);
            }
        } else {
            if constexpr (DIVIDES_REGISTERS)
                take_registers<MULTIPLIER_REGISTERS>();
            if (const int group = warp / GROUP_WARPS - 1; group < l.layout.n_groups)
                multiply<CORES, MOST_ROWS, TYPES>(l, shared, group, warp % GROUP_WARPS);
        }
    }
}

/* On an H100, an instance for one type is up to a twentieth faster. */
auto choose_kernel(const Device &device, const Product &p, const ProductLayout &layout) {
    constexpr Cores MMA = Cores::MMA, WGMMA = Cores::WGMMA;
    TypeSet types = 0;
    for (int i = 0; i < p.n_parts; i++)
        types |= only(p.parts[i].weights[0].type) | only(p.parts[i].weights[1].type);
    if (layout.cores == WGMMA)
        return instance_for<only(TYPE_Q4_K), only(TYPE_Q6_K), only(TYPE_Q2_K), only(TYPE_Q3_K)>(
            types, [](auto set) { return &product<WGMMA, most_item_rows(WGMMA), set.value>; });
    if (layout.n_blocks > device.n_multiprocessors)
        return &product<MMA, ROW_STEP>;
    if (layout.rows > FEW_ITEM_ROWS)
        return &product<MMA, most_item_rows(MMA)>;
    return instance_for<only(TYPE_Q4_K), only(TYPE_Q6_K)>(
        types, [](auto set) { return &product<MMA, FEW_ITEM_ROWS, set.value>; });
}

} // namespace

void launch_product(Device &device, Product p, Cores cores) {
    const ProductLayout layout(device, p, cores);
    device.launch(choose_kernel(device, p, layout), layout.n_blocks, BLOCK_WARPS * 32,
                  layout.shared_bytes, Launch{p, layout});
}
