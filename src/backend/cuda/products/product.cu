/* A block multiplies WARPS strips by ROWS rows. Each warp decodes its own strip straight into
 * tensor-core operands, while the rows pass through shared memory, a tile's columns at a time. */
#include "backend/cuda/products/product.cuh"

#include "backend/cuda/clamp.cuh"
#include "backend/cuda/tiles.cuh"

namespace {

constexpr int TILE_SLABS = TILE_COLUMNS / SLAB_COLUMNS;

__global__ void to_halves(HalfRows out, const float *in, rms_norm norm, const int32_t *planes) {
    await_earlier_kernels();
    if (planes && planes[blockIdx.x] == NO_EXPERT)
        return;
    in += (size_t)blockIdx.x * out.stride;
    const auto weighted = [&](int i) {
        return norm.weight ? load_4(in + i) * load_4(norm.weight + i) : load_4(in + i);
    };
    float squares = 0;
    uint32_t magnitude = 0;
#pragma unroll 4
    for (int i = threadIdx.x * 4; i < out.stride; i += blockDim.x * 4) {
        squares = add_dot(squares, load_4(in + i), load_4(in + i));
        magnitude = max(magnitude, magnitude_bits(weighted(i)));
    }
    const HalfRange range(block_reduce(magnitude, Larger()));
    Half *values = out.values + (size_t)blockIdx.x * out.stride;
#pragma unroll 4
    for (int i = threadIdx.x * 4; i < out.stride; i += blockDim.x * 4)
        *(uint2 *)(values + i) = halves_from(weighted(i) * range.to_half);
    if (norm.weight)
        squares = block_reduce(squares, Add());
    if (threadIdx.x == 0)
        out.factors[blockIdx.x] = range.back * norm_factor(norm, squares, out.stride);
}

/* The matrix of one block, and the first of its strips. */
struct BlockStrips {
    int part = 0, first;

    DEVICE BlockStrips(const Product &p, int n_strips) {
        int first_block = 0;
        while ((int)blockIdx.x >= p.parts[part].end_block)
            first_block = p.parts[part++].end_block;
        first = (blockIdx.x - first_block) * n_strips;
    }
};

/* The rows of one block. */
struct BlockRows {
    const Grouping &groups;
    int plane, first, count;

    DEVICE BlockRows(const Product &p, int most) : groups(p.groups) {
        if (groups.blocks) {
            const ExpertRows block = groups.blocks[blockIdx.y];
            plane = block.expert, first = block.first, count = block.count;
        } else {
            plane = blockIdx.z, first = blockIdx.y * most, count = min(most, p.n_rows - first);
        }
    }
    DEVICE int output(int i) const {
        return groups.blocks ? groups.order[first + i] : first + i;
    }
    DEVICE int input_of(int output_row) const {
        return groups.blocks ? output_row / groups.pairs_per_row : output_row;
    }
};

/* Brings the rows to shared memory in two alternating stages; eight threads copy each. */
template <int ROWS, int WARPS>
struct RowLoader {
    static constexpr int STAGE_BYTES = ROWS * TILE_COLUMNS * sizeof(Half);
    static constexpr int AT_ONCE = WARPS * 4, TURNS = ROWS / AT_ONCE;
    const Product &p;
    int sources[TURNS]; /* input rows; -1 past the block's last */

    DEVICE RowLoader(const Product &product, const BlockRows &rows) : p(product) {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const int row = turn * AT_ONCE + threadIdx.x / 8;
            sources[turn] = row < rows.count ? rows.input_of(rows.output(row)) : -1;
        }
    }
    DEVICE static SharedTile<ROWS> stage(int tile) {
        return {shared_memory() + tile % 2 * STAGE_BYTES};
    }
    DEVICE void start(int tile, int n_in) const {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            if (sources[turn] < 0)
                continue; /* whatever is there reaches only results that nobody stores */
            const Half *from =
                p.in.values + blockIdx.z * p.head_offset + (size_t)sources[turn] * p.in.stride;
#pragma unroll
            for (int slab = 0; slab < TILE_SLABS; slab++) {
                const int column = tile * TILE_COLUMNS + slab * SLAB_COLUMNS + threadIdx.x % 8 * 8;
                copy_async(
                    stage(tile).piece(slab, turn * AT_ONCE + threadIdx.x / 8, threadIdx.x % 8),
                    from + (column < n_in ? column : 0), column < n_in);
            }
        }
        copies_commit();
    }
};

template <Cores CORES, int ROWS, int STEPS>
DEVICE void start_steps(float (&sums)[ROWS / 2], uint4 (&a)[STEPS], SharedTile<ROWS> rows,
                        int first) {
    const int slab = first / 4;
    first %= 4;
    if constexpr (CORES == Cores::WGMMA) {
        wgmma_begin(sums, a);
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            wgmma<ROWS>(sums, a[step], rows.descriptor(slab, 0, first + step));
        wgmma_commit();
    } else {
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int row = 0; row < ROWS; row += 16) {
                const uint4 b = rows.square(slab, row, first + step);
                mma(sums + row / 2, a[step], b.x, b.y);
                mma(sums + row / 2 + 4, a[step], b.z, b.w);
            }
    }
}

/* While one group of warps decodes, the products of the others keep the tensor cores busy. */
template <Cores CORES, int ROWS, int WARPS, class Tile>
DEVICE void multiply(float (&sums)[ROWS / 2], Tile weights, const uint8_t *strip, const Weights &w,
                     const RowLoader<ROWS, WARPS> &loader) {
    constexpr int STEPS = ROWS > 64 ? 2 : 4; /* decoded at a time, as registers allow */
    weights.load(strip, READ_AGAIN);
#pragma unroll 1
    for (int tile = 0; tile < w.n_tiles; tile++) {
        const bool more = tile + 1 < w.n_tiles;
        if (tile + 2 < w.n_tiles)
            warp_prefetch(strip + (tile + 2) * weights.bytes(), weights.bytes());
#pragma unroll
        for (int first = 0; first < TILE_STEPS; first += STEPS) {
            uint4 a[STEPS];
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                a[step] = weights.operand(first + step);
            if (first + STEPS == TILE_STEPS && more)
                weights.load(strip + (tile + 1) * weights.bytes(), READ_AGAIN);
            if (first == 0) {
                copies_wait<0>();
                if constexpr (CORES == Cores::WGMMA)
                    wgmma_publish();
                block_barrier();
                if (CORES == Cores::MMA && more)
                    loader.start(tile + 1, w.n_in);
            }
            start_steps<CORES>(sums, a, loader.stage(tile), first);
            if constexpr (CORES == Cores::WGMMA) {
                if (first == 0 && more)
                    loader.start(tile + 1, w.n_in);
                wgmma_wait(sums);
            }
        }
    }
}

DEVICE void write_4(const Output &out, size_t at, float4 v, int n_left) {
    if (n_left >= 4 && at % 4 == 0) {
        if (out.how == Write::HALVES)
            *(uint2 *)((Half *)out.values + at) = halves_from(v);
        else
            *(float4 *)((float *)out.values + at) =
                out.how == Write::ADD ? v + load_4((float *)out.values + at) : v;
        return;
    }
    for (int i = 0; i < min(n_left, 4); i++, at++, v = {v.y, v.z, v.w, 0}) {
        if (out.how == Write::HALVES)
            ((Half *)out.values)[at] = half_from(v.x);
        else
            ((float *)out.values)[at] =
                v.x + (out.how == Write::ADD ? ((float *)out.values)[at] : 0);
    }
}

/* The block's results, turned so that a row's outputs are neighbours. */
template <int ROWS, int WARPS>
struct Results {
    float values[ROWS][WARPS * STRIP_ROWS + 4];
    struct {
        int output;
        float factor;
    } rows[ROWS];
};

template <Cores CORES, int ROWS, int WARPS>
__global__ void __launch_bounds__(WARPS * 32, 16 / WARPS)
    product(const __grid_constant__ Product p) {
    if constexpr (CORES == Cores::MMA || HAS_WGMMA) {
        const int n_strips = p.gated ? WARPS / 2 : WARPS, warp = uniform_warp_index();
        BlockStrips strips(p, n_strips);
        const Weights &w = p.parts[strips.part + warp / n_strips].weights;
        await_earlier_kernels();
        const BlockRows rows(p, ROWS);
        if (rows.count == 0)
            return;
        const uint8_t *strip =
            w.strip(rows.plane, min(strips.first + warp % n_strips, w.n_strips - 1));
        warp_prefetch(strip, min(w.n_tiles, 2) * w.bytes_per_tile);
        const RowLoader<ROWS, WARPS> loader(p, rows);
        loader.start(0, w.n_in);

        float sums[ROWS / 2] = {};
        with_tile(w, [&](auto tile) { multiply<CORES>(sums, tile, strip, w, loader); });

        strips = BlockStrips(p, n_strips); /* again, as the loop has no registers to keep it in */
        const Output &out = p.parts[strips.part].out;
        const int own_row = rows.output(min((int)threadIdx.x, rows.count - 1));
        const float factor = out.factor * (p.in.factors ? p.in.factors[rows.input_of(own_row)] : 1);
        auto &results = *(Results<ROWS, WARPS> *)shared_memory();
        __syncthreads();
        if (threadIdx.x < ROWS)
            results.rows[threadIdx.x] = {own_row, factor};
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++)
            results.values[i / 4 * 8 + lane_index() % 4 * 2 + i % 2]
                          [warp_index() * STRIP_ROWS + lane_index() / 4 + i / 2 % 2 * 8] = sums[i];
        __syncthreads();

        const int n_outputs = n_strips * STRIP_ROWS, local = threadIdx.x * 4 % n_outputs;
        const int output = strips.first * STRIP_ROWS + local;
#pragma unroll 4
        for (int row = threadIdx.x * 4 / n_outputs; row < rows.count;
             row += WARPS * 128 / n_outputs) {
            float4 v = load_4(&results.values[row][local]) * results.rows[row].factor;
            if (p.gated) {
                const float4 up =
                    load_4(&results.values[row][n_outputs + local]) * results.rows[row].factor;
                v = swiglu(v, up, p.limit);
            }
            write_4(out,
                    (size_t)results.rows[row].output * out.stride + blockIdx.z * out.plane_offset +
                        output,
                    v, w.n_out - output);
        }
    }
}

/* Numbers the blocks of each matrix, and returns the grid. */
dim3 lay_out(Product &p, int rows_per_block, int n_warps) {
    int n_blocks = 0;
    for (int i = 0; i < (p.gated ? 1 : p.n_matrices); i++) {
        n_blocks += CEIL_DIV(p.parts[i].weights.n_strips, p.gated ? n_warps / 2 : n_warps);
        p.parts[i].end_block = n_blocks;
    }
    return dim3(n_blocks, p.groups.blocks ? p.groups.n_blocks : CEIL_DIV(p.n_rows, rows_per_block),
                p.n_heads);
}

template <Cores CORES, int ROWS, int WARPS>
void launch(Device &device, Product &p) {
    const dim3 grid = lay_out(p, ROWS, WARPS);
    const size_t shared_bytes =
        MAX(2 * (size_t)(RowLoader<ROWS, WARPS>::STAGE_BYTES), sizeof(Results<ROWS, WARPS>));
    device.launch(product<CORES, ROWS, WARPS>, grid, WARPS * 32, shared_bytes, p);
}

/* Large blocks decode each weight for more rows, but small products have too few of them to fill
 * the card, and short ones spend their time starting and ending. */
int rows_per_dense_block(const Device &device, Product &p, Cores cores) {
    const auto fills = [&](int rows, int n_warps, int percent) {
        const dim3 grid = lay_out(p, rows, n_warps);
        return p.n_rows > rows / 2 &&
               (int)(grid.x * grid.y * grid.z) * 100 >= device.n_multiprocessors * percent;
    };
    if (cores == Cores::WGMMA && p.parts[0].weights.n_tiles >= 2 && fills(128, 16, 70))
        return 128;
    return fills(64, 8, 60) ? 64 : 32;
}

} // namespace

void launch_to_halves(Device &device, const HalfRows &out, const float *in, const rms_norm &norm,
                      int n_rows, const int32_t *planes) {
    device.launch(to_halves, n_rows, out.stride > 4096 ? 256 : 128, 0, out, in, norm, planes);
}

int rows_per_expert_block(Cores cores, int average_rows) {
    if (cores == Cores::WGMMA && average_rows > 56)
        return 128;
    return average_rows > 24 ? 64 : FEWEST_BLOCK_ROWS;
}

void launch_product(Device &device, Product p, Cores cores) {
    const int rows =
        p.groups.blocks ? p.groups.rows_per_block : rows_per_dense_block(device, p, cores);
    if (cores == Cores::MMA)
        rows == 64 ? launch<Cores::MMA, 64, 8>(device, p) : launch<Cores::MMA, 32, 8>(device, p);
    else if (rows == 128)
        launch<Cores::WGMMA, 128, 16>(device, p);
    else
        rows == 64 ? launch<Cores::WGMMA, 64, 8>(device, p)
                   : launch<Cores::WGMMA, 32, 8>(device, p);
}
