/* The decode product: a block multiplies consecutive strips of a plane by a group of up to 8 rows.
 *
 * The block puts the rows in shared memory as F16, each tile of each row with a scale of its own.
 * Its warps multiply a tile at a time, and a strip's tiles are then added in order. The rows are
 * the columns of a tensor-core operand, where they never mix. So a row's bits depend neither on its
 * batch nor on which warp took which tile.
 *
 * A small product takes as long as one warp's chain of instructions from the inputs to the results,
 * about 6 cycles each. So whatever needs no input, addresses included, is done before the wait for
 * the previous kernel. */
#pragma once

#include "backend/cuda/products/strip_inputs.cuh"

/* A warp's tiles of one matrix are every `stride`th of the block's `count`, from `next` on. */
struct Share {
    int next, stride, count;
};

/* A warp's only tile, decoded into its registers. */
template <TypeSet TYPES, int MOST_WARPS = MOST_HOLDING_WARPS>
class HeldTile {
    DecodedTile tile;

  public:
    static constexpr int MOST_THREADS = MOST_WARPS * 32;
    static constexpr bool IS_HELD = true;

    DEVICE HeldTile(const StripLayout &, int) {}

    DEVICE void fetch(const StripLayout &layout, const Weights &w, const uint8_t *tiles,
                      const Share &share) {
        if (share.next < share.count)
            tile.template decode<TYPES>(w.type, w, tiles + share.next * w.bytes_per_tile,
                                        layout.copies.policy);
    }
    DEVICE void fetch_rest(const StripLayout &, const Weights &, const Share &) {}

    template <class Use>
    DEVICE void take_until(const StripLayout &, const Weights &, Share &share, int end, Use use) {
        if (share.next < end)
            use(tile);
    }
};

/* A warp's tiles on their way through its own ring of slots in shared memory. */
template <TypeSet TYPES>
class TileQueue {
    uint8_t *slots;
    Arrival<32> *arrivals;
    const uint8_t *source; /* Where the next request starts. */
    int slot = 0, phase = 0;

    DEVICE void request(const StripLayout &layout, int stride, int bytes, int to) {
        arrivals[to].copy(slots + to * layout.slot_bytes, source, bytes, layout.copies);
        source += stride * bytes;
    }

    DEVICE void fill(const StripLayout &layout, const Weights &w, const Share &share, int first,
                     int end) {
#pragma unroll 1
        for (int i = first; i < end && share.next + i * share.stride < share.count; i++)
            request(layout, share.stride, w.bytes_per_tile, i);
    }

  public:
    static constexpr int MOST_THREADS = MOST_STRIP_WARPS * 32;
    static constexpr bool IS_HELD = false;

    DEVICE TileQueue(const StripLayout &layout, int warp)
        : slots(shared_memory() + layout.slots_at + warp * layout.depth * layout.slot_bytes),
          arrivals((Arrival<32> *)(shared_memory() + layout.arrivals_at) + warp * layout.depth),
          source(nullptr) {
        if (warp < layout.n_multipliers && lane_index() < layout.depth)
            arrivals[lane_index()].prepare(1, layout.copies);
        __syncwarp();
    }

    DEVICE void fetch(const StripLayout &layout, const Weights &w, const uint8_t *tiles,
                      const Share &share) {
        source = tiles + share.next * w.bytes_per_tile;
        fill(layout, w, share, 0, layout.early_depth);
    }
    DEVICE void fetch_rest(const StripLayout &layout, const Weights &w, const Share &share) {
        fill(layout, w, share, layout.early_depth, layout.depth);
    }

    template <class Use>
    DEVICE void take_until(const StripLayout &layout, const Weights &w, Share &share, int end,
                           Use use) {
        const int last_requester = share.count - layout.depth * share.stride;
        with_scaled_tile<TYPES>(w, [&](auto tile) {
#pragma unroll 1
            for (; share.next < end; share.next += share.stride) {
                arrivals[slot].await(phase);
                tile.load(slots + slot * layout.slot_bytes, 0);
                use(tile);

                __syncwarp();
                if (share.next < last_requester)
                    request(layout, share.stride, tile.bytes(), slot);
                if (++slot == layout.depth)
                    slot = 0, phase ^= 1;
            }
        });
    }
};

#define STRIP_KERNEL(Supply) __global__ void __launch_bounds__(Supply::MOST_THREADS, 1)

/* On an H100, a launch for one type takes about 0.5 us less than one for any type. */
template <class Pick>
auto strip_instance_for(const StripWork &work, Pick pick) {
    return instance_for<only(TYPE_Q4_K), only(TYPE_Q6_K), only(TYPE_Q2_K), only(TYPE_Q3_K),
                        ANY_CODED>(work.types, pick);
}

/* Returns the products of the tile's 16 rows and the inputs, as mma() leaves them. */
template <class Tile>
DEVICE float4 multiply_tile(const Tile &weights, const uint8_t *inputs) {
    float c[4] = {};
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step += 2) {
        const uint4 b = load_matrices(inputs + step * 32);
        mma(c, weights.operand(step), b.x, b.y);
        mma(c, weights.operand(step + 1), b.z, b.w);
    }
    const float2 factors = weights.row_factors();
    return float4{c[0], c[1], c[2], c[3]} * float4{factors.x, factors.x, factors.y, factors.y};
}

/* One output of one row, which a thread adds up from its tiles' sums. */
template <class T>
struct StripResult {
    const float4 *sums, *scales;
    T *to; /* NULL if there is no such output. */
};

/* With MATRICES = 2, the warps alternate between `matrices[0]` and `matrices[1]`.
 *
 * A kernel calls fetch_weights(), stages its inputs(), and then calls multiply(). It should create
 * the inputs and the first_result() before it waits. place(row, output) gives a result's address.
 */
template <class Supply, int MATRICES = 1>
class StripBlock {
    const StripLayout &layout;
    const Weights *matrices;
    const Divisor &n_tiles;
    const int warp, first_strip, n_strips;
    Share share;
    Supply supply;

    /* These three are of the warp's next tile. */
    int column;
    const uint8_t *operands; /* The lane's row of the inputs. */
    float *strip_sums;       /* The lane's place among the sums of the strip's first tile. */
    int n_own_rows;          /* The rows from the lane's first on. */

    DEVICE const Weights &own() const {
        return matrices[warp % MATRICES];
    }

    DEVICE void multiply_round(int end) {
        const int strip_step = n_tiles.quotient(share.stride);
        const int column_step = share.stride - strip_step * n_tiles.value;
        supply.take_until(layout, own(), share, end * n_tiles.value, [&](const auto &tile) {
            const int at = Supply::IS_HELD ? 0 : column;
            const float4 c = multiply_tile(tile, operands + at * (TILE_COLUMNS * sizeof(Half)));
            float *sums = strip_sums + layout.tile_offset(at);
            if (n_own_rows > 0)
                sums[0] = c.x, sums[8 * QUAD] = c.z;
            if (n_own_rows > 1)
                sums[16 * QUAD] = c.y, sums[24 * QUAD] = c.w;
            if (Supply::IS_HELD)
                return;
            const bool wraps = (column += column_step) >= n_tiles.value;
            column -= wraps ? n_tiles.value : 0;
            strip_sums += (strip_step + wraps) * layout.strip_floats;
            let_next_kernel_start();
        });
        strip_sums -= layout.strips_per_round * layout.strip_floats;
    }

    template <class Place>
    DEVICE auto result_of(int first, int end, unsigned job, int n_rows, Place place) const {
        const int strip = job / STRIP_ROWS >> layout.row_bits;
        const int within = job - (strip * STRIP_ROWS << layout.row_bits), row = within >> 4;
        const int output = (first_strip + first + strip) * STRIP_ROWS + job % STRIP_ROWS;
        const bool exists = first + strip < end && row < n_rows && output < matrices->n_out;
        auto *to = precomputed(exists ? place(row, output) : nullptr);
        return StripResult<std::remove_pointer_t<decltype(to)>>{
            precomputed_shared((const float4 *)layout.sums_of(strip) + within),
            precomputed_shared((const float4 *)layout.scales_of(row, 0)), to};
    }

    template <class T, class Store>
    DEVICE void add_tiles(StripResult<T> r, const rms_norm &norm, Store store) const {
        float values[MATRICES] = {}, squares = 0;
#pragma unroll 2
        for (int n_left = n_tiles.value; n_left > 0; n_left -= QUAD) {
            const float4 backs = r.scales[0], tile_squares = r.scales[1];
            const auto add = [&](float &total, float4 a, float4 b) {
                total = fmaf(a.x, b.x, total);
                total = n_left > 1 ? fmaf(a.y, b.y, total) : total;
                total = n_left > 2 ? fmaf(a.z, b.z, total) : total;
                total = n_left > 3 ? fmaf(a.w, b.w, total) : total;
            };
            add(squares, tile_squares, {1, 1, 1, 1});
#pragma unroll
            for (int m = 0; m < MATRICES; m++)
                add(values[m], r.sums[m * STRIP_ROWS << layout.row_bits], backs);
            r.scales += 2, r.sums += layout.quad_floats / QUAD;
        }
        const float factor = norm_factor(norm, squares, matrices->n_in);
#pragma unroll
        for (float &value : values)
            value *= factor;
        store(r.to, values);
    }

    DEVICE int end_of_round(int first) const {
        return Supply::IS_HELD ? n_strips : min(first + layout.strips_per_round, n_strips);
    }

  public:
    /* `strip_tiles` is weights->n_tiles. */
    DEVICE StripBlock(const StripLayout &l, const Weights *weights, const Divisor &strip_tiles,
                      int block)
        : layout(l), matrices(weights), n_tiles(strip_tiles), warp(uniform_warp_index()),
          first_strip(block * l.strips_per_block),
          n_strips(min(l.strips_per_block, weights->n_strips - first_strip)), supply(l, warp) {
        const int count = n_strips * n_tiles.value;
        share = {warp < l.n_multipliers ? warp / MATRICES : count, l.n_multipliers / MATRICES,
                 count};
    }

    /* A queue requests only its first tiles here, or the inputs would arrive behind all of them. */
    DEVICE void fetch_weights(int plane) {
        supply.fetch(layout, own(), own().strip(plane, first_strip), share);
    }

    template <bool FROM_SHARED = false, class Source>
    DEVICE auto inputs(int n_rows, const rms_norm &norm, Source source) const {
        constexpr int AT_ONCE = Supply::IS_HELD || MATRICES > 1 ? 1 : 2; /* Registers limit it. */
        return StripInputs<AT_ONCE, FROM_SHARED, Source>(layout, n_tiles, matrices->n_in, n_rows,
                                                         norm, source);
    }

    DEVICE void locate_operands(int n_rows, int tile = 0) {
        const int row = min(lane_index() % 8, n_rows - 1);
        operands = precomputed_shared(shared_memory() + row * layout.row_bytes +
                                      lane_index() / 8 * 16 + tile * (TILE_COLUMNS * sizeof(Half)));
    }

    /* This also prepares the warp's addresses for multiply(). */
    template <class Place>
    DEVICE auto first_result(int n_rows, Place place) {
        const int lane = lane_index(), strip = n_tiles.quotient(share.next), row = lane % 4 * 2;
        column = share.next - strip * n_tiles.value;
        const int held = Supply::IS_HELD ? column : 0;
        locate_operands(n_rows, held);
        strip_sums = precomputed_shared(
            layout.sums_of(strip) + layout.tile_offset(held) +
            (((warp % MATRICES << layout.row_bits) + row) * STRIP_ROWS + lane / 4) * QUAD);
        n_own_rows = precomputed(n_rows - row);
        return result_of(0, end_of_round(0), threadIdx.x, n_rows, place);
    }

    /* store(address, values) takes each matrix's result. A queue lets the next kernel start once
     * its first weights are in, so that the next one's weights arrive behind the rest. */
    template <class T, class Place, class Store>
    DEVICE void multiply(int n_rows, const rms_norm &norm, StripResult<T> result, Place place,
                         Store store) {
        supply.fetch_rest(layout, own(), share);
#pragma unroll 1
        for (int first = 0;;) {
            const int end = end_of_round(first);
            __syncthreads();
            multiply_round(end);
            __syncthreads();
#pragma unroll 1
            for (int job = threadIdx.x;; result = result_of(first, end, job, n_rows, place)) {
                if (result.to)
                    add_tiles(result, norm, store);
                if ((job += blockDim.x) >= (end - first) * STRIP_ROWS << layout.row_bits)
                    break;
            }
            if (end == n_strips)
                return;
            first = end;
            result = result_of(first, end_of_round(first), threadIdx.x, n_rows, place);
        }
    }

    /* Where each strip is one tile and there is no norm, results go straight from the registers.
     * This follows locate_operands(), and store(address, value) takes each. */
    template <class Place, class Store>
    DEVICE void multiply_single_tiles(int n_rows, Place place, Store store) {
        supply.fetch_rest(layout, own(), share);
        __syncthreads();
        const int row = lane_index() % 4 * 2;
        const float backs[2] = {*layout.scales_of(min(row, n_rows - 1), 0),
                                *layout.scales_of(min(row + 1, n_rows - 1), 0)};
        supply.take_until(layout, own(), share, n_strips, [&](const auto &tile) {
            const int output = (first_strip + share.next) * STRIP_ROWS + lane_index() / 4;
            const float4 c = multiply_tile(tile, operands);
            const float sums[4] = {c.x, c.y, c.z, c.w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (row + i % 2 < n_rows && output + i / 2 * 8 < matrices->n_out)
                    store(place(row + i % 2, output + i / 2 * 8), fmaf(sums[i], backs[i % 2], 0));
        });
    }
};
