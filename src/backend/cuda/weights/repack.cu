#include "backend/cuda/weights/repack.cuh"

#include "backend/cuda/weights/blocks.cuh"
#include "backend/cuda/weights/packed.cuh"

namespace {

/* Word `index` of the stream whose fields are field(0), field(1), and so on, one in each half. */
template <int BITS, class Field>
DEVICE uint32_t stream_word(int index, Field field) {
    uint32_t low = 0, high = 0;
    for (int i = index * 16 / BITS; i * BITS < index * 16 + 16; i++) {
        uint32_t both = field(i);
        if (const int n_low = i * BITS % 16 + BITS - 16; n_low > 0)
            both = blend_bits(both >> n_low, both << (BITS - n_low),
                              ((1U << (BITS - n_low)) - 1) * 0x10001U) &
                   ((1U << BITS) - 1) * 0x10001U;
        const int at = i * BITS - index * 16 + 8;
        low |= (both & 0xFFFF) << at, high |= both >> 16 << at;
    }
    return bits(low, 8, 16) | bits(high, 8, 16) << 16;
}

/* The blocks that make up a lane's two rows of one tile. */
template <class Block>
struct RowPair {
    static constexpr int WEIGHTS = BLOCK_WEIGHTS<Block>;
    const Block *rows[2];
    int n_columns;

    DEVICE uint32_t codes(int row, int column) const {
        const Block &b = rows[row][min(column, n_columns - 2) / WEIGHTS];
        return code(b, column % WEIGHTS) | code(b, column % WEIGHTS + 1) << 16;
    }

    /* Field `index` of the four lanes' streams, and lane t's factor. */
    template <int BITS>
    DEVICE uint32_t field(SignedScales<BITS>, int index) const {
        return scale(*rows[0], index) | scale(*rows[1], index) << 16;
    }
    template <int BITS>
    DEVICE Halves factor(SignedScales<BITS>, int) const {
        return rows[0]->d | (uint32_t)rows[1]->d << 16;
    }
    template <int BITS, int GROUP>
    DEVICE uint32_t field(ScalesAndMinimums<BITS, GROUP>, int index) const {
        constexpr int N_GROUPS = TILE_COLUMNS / GROUP;
        return scale_and_minimum(*(index < N_GROUPS ? rows[0] : rows[1]), index % N_GROUPS);
    }
    template <int BITS, int GROUP>
    DEVICE Halves factor(ScalesAndMinimums<BITS, GROUP>, int t) const {
        const Block &b = *(t < 2 ? rows[0] : rows[1]);
        return b.d | (b.dmin ^ 0x8000U) << 16;
    }

    /* Two warps write a tile's scales. */
    DEVICE void write_scales(DirectScales, uint32_t *words) const {
        const int i = warp_index() * 4 + lane_index() % 4;
        words[threadIdx.x] = i * 32 < n_columns ? rows[0][i].d | (uint32_t)rows[1][i].d << 16 : 0;
    }
    template <class Scales>
    DEVICE void write_scales(Scales kind, uint32_t *words) const {
        const int lane = lane_index(), t = lane % 4;
        uint32_t word = stream_word<Scales::BITS>(warp_index(), [&](int i) {
            return i < Scales::LANE_FIELDS ? field(kind, t * Scales::LANE_FIELDS + i) : 0;
        });
        if (warp_index() == 0) {
            words[lane] = word;
            words[Scales::FACTORS_AT + lane / Scales::FACTOR_LANES] = factor(kind, t);
            return;
        }
        if (Scales::SECOND_LANES == 2)
            word |= __shfl_xor_sync(ALL_LANES, word, 1) << 8;
        if (lane % Scales::SECOND_LANES == 0)
            words[32 + lane / Scales::SECOND_LANES] = word;
    }
};

/* The grid is (strips, tiles). A warp packs one 16-byte word for each lane. */
template <class Tile, class Block>
__global__ void repack_codes(uint8_t *strips, const Block *rows, int n_in) {
    await_earlier_kernels();
    constexpr int WEIGHTS = BLOCK_WEIGHTS<Block>;
    const int g = lane_index() / 4, first_column = blockIdx.y * TILE_COLUMNS;
    rows += (((size_t)blockIdx.x * STRIP_ROWS + g) * n_in + first_column) / WEIGHTS;
    const RowPair<Block> pair = {{rows, rows + 8 * (n_in / WEIGHTS)}, n_in - first_column};
    uint8_t *tile = strips + ((size_t)blockIdx.x * gridDim.y + blockIdx.y) * Tile::BYTES;

    const auto word = [&](int row, int offset) {
        return stream_word<Tile::BITS>(warp_index(), [&](int field) {
            return pair.codes(row, Tile::field_of(field) * 16 + offset + lane_index() % 4 * 2);
        });
    };
    ((uint4 *)tile)[threadIdx.x] = {word(0, 0), word(1, 0), word(0, 8), word(1, 8)};
    if (warp_index() < 2)
        pair.write_scales(typename Tile::Scales(), (uint32_t *)(tile + Tile::CODE_BYTES));
}

/* A warp packs one step. */
__global__ void repack_floats(uint4 *strips, const void *rows, tensor_type type, int n_in) {
    await_earlier_kernels();
    const auto value = [&](int row, int column) {
        const size_t at = ((size_t)blockIdx.x * STRIP_ROWS + row) * n_in + column;
        return column < n_in ? plain_value(rows, type, at) : 0;
    };
    const auto pair = [&](int row, int column) {
        return halves_from(value(row, column), value(row, column + 1));
    };
    const int g = lane_index() / 4;
    const int column = blockIdx.y * TILE_COLUMNS + warp_index() * 16 + lane_index() % 4 * 2;
    strips[((size_t)blockIdx.x * gridDim.y + blockIdx.y) * blockDim.x + threadIdx.x] = {
        pair(g, column), pair(g + 8, column), pair(g, column + 8), pair(g + 8, column + 8)};
}

constexpr int STEP_THREADS = TILE_STEPS * 32; /* Each step has a warp. */

/* Where the block's tile starts, in weights, for one of its rows. */
DEVICE size_t tile_start(int row, int n_in) {
    return ((size_t)blockIdx.x * STRIP_ROWS + row) * n_in + blockIdx.y * TILE_COLUMNS;
}

/* This lane's word `index` of a plane for quartet_bits(). bit(row, column) is one weight's. */
template <class Bit>
DEVICE uint32_t quartet_word(int index, Bit bit) {
    uint32_t word = 0;
#pragma unroll 4
    for (int i = 0; i < 32; i++)
        word |= bit(lane_index() / 4 + i / 16 * 8,
                    index * 64 + i % 8 * 8 + lane_index() % 4 * 2 + i / 8 % 2)
                << i;
    return word;
}

/* This lane's word `index` of the planes that start at `planes`. */
DEVICE uint32_t &lane_word(uint8_t *planes, int index) {
    return ((uint32_t *)(planes + index / 4 * PLANE_BYTES))[lane_index() * 4 + index % 4];
}

__global__ void repack_levels(uint8_t *strips, const void *rows, LevelLayout layout, int n_in) {
    await_earlier_kernels();
    uint8_t *tile = strips + ((size_t)blockIdx.x * gridDim.y + blockIdx.y) * layout.bytes();
    const auto weight = [&](int row, int column) {
        const bool present = (int)blockIdx.y * TILE_COLUMNS + column < n_in;
        return present ? level_weight(rows, layout.type, tile_start(row, n_in) + column)
                       : LevelWeight{};
    };
    const int g = lane_index() / 4, t = lane_index() % 4, warp = warp_index();
    uint32_t codes = 0;
#pragma unroll 1
    for (int i = 0; i < 8; i++)
        codes |= weight(g + i / 2 % 2 * 8, warp * 16 + i / 4 * 8 + t * 2 + i % 2).code % 16
                 << 4 * i;
    lane_word(tile, warp) = codes;
    if (warp >= layout.LANE_BLOCKS)
        return;

    const LevelWeight first = weight(g + warp % 2 * 8, (2 * t + warp / 2) * SMALL_BLOCK);
    uint8_t *field =
        tile + layout.SCALES_AT + (lane_index() * layout.LANE_BLOCKS + warp) * layout.scale_bytes();
    for (int i = 0; i < layout.scale_bytes(); i++)
        field[i] = bits(first.scale, 8 * i, 8);
    if (layout.type == TYPE_IQ4_XS && t == 0 && warp < 2)
        ((Half *)(tile + layout.rest_at()))[2 * g + warp] = first.d;
    if (layout.type == TYPE_Q5_1)
        lane_word(tile + layout.rest_at(), warp) =
            quartet_word(warp, [&](int row, int column) { return weight(row, column).code >> 4; });
}

/* A tile's groups, in shared memory. */
struct TileGroups {
    GridGroup of_row[STRIP_ROWS][TILE_COLUMNS / 8 + 1];

    DEVICE const GridGroup &group(int lane, int step, int half) const {
        return of_row[lane / 4 + lane % 2 * 8][2 * step + half];
    }
    DEVICE uint32_t looked_up(GridLayout layout, int lane, int step, int lookup) const {
        return layout.n_lookups == 1 ? group(lane, step, lane / 2 % 2).indices[0]
                                     : group(lane, step, lookup).indices[lane / 2 % 2];
    }

    /* The low bytes of four steps' indices. */
    DEVICE uint32_t low_word(GridLayout layout, int lookup, int index) const {
        uint32_t word = 0;
        for (int i = 0; i < 4; i++)
            word |= looked_up(layout, lane_index(), 4 * index + i, lookup) % 256 << 8 * i;
        return word;
    }

    DEVICE uint32_t high_word(GridLayout layout, int index) const {
        uint32_t word = 0;
        for (int bit = 0; bit < 4; bit += layout.high_bits) {
            const int run = (4 * index + bit) / layout.high_bits;
            for (int i = 0; i < 8; i++)
                for (int lookup = 0; lookup < layout.n_lookups; lookup++)
                    word |= looked_up(layout, run / 2, run % 2 * 8 + i, lookup) >>
                            8 << (i % 4 * 8 + i / 4 * 4 + bit + lookup);
        }
        return word;
    }

    DEVICE uint32_t sign_word(GridLayout layout, int index) const {
        if (layout.n_lookups == 2)
            return quartet_word(index, [&](int row, int column) {
                return bits(of_row[row][column / 8].signs, column % 8, 1);
            });
        const int lane = lane_index();
        uint32_t word = 0;
#pragma unroll 4
        for (int i = 0; i < 32; i++)
            word |= bits(group(lane, 4 * index + i % 4, lane / 2 % 2).signs, i / 4, 1) << i;
        return word;
    }

    DEVICE uint32_t scale_word(GridLayout layout, int index) const {
        return stream_word<4>(0, [&](int i) {
            const int at =
                layout.has_odd_scales ? 4 * index + i % 2 * 2 + i / 2 : 8 * index + 2 * i;
            const int pair = at / TILE_STEPS, step = at % TILE_STEPS;
            return of_row[pair][2 * step].scale | of_row[pair + 8][2 * step].scale << 16;
        });
    }
};

/* Each thread reads a group. Then each four warps write a plane, and the last four the rest. */
__global__ void repack_grids(uint8_t *strips, const void *rows, tensor_type type, GridLayout layout,
                             int n_in) {
    __shared__ TileGroups groups;
    await_earlier_kernels();
    groups.of_row[warp_index()][lane_index()] =
        grid_group(rows, type, tile_start(warp_index(), n_in) + 8 * lane_index());
    __syncthreads();
    uint8_t *tile = strips + ((size_t)blockIdx.x * gridDim.y + blockIdx.y) * layout.bytes();
    const int team = warp_index() / 4, word = warp_index() % 4, i = threadIdx.x % 128;
    if (team < layout.n_lookups)
        lane_word(tile + team * PLANE_BYTES, word) = groups.low_word(layout, team, word);
    if (team == 2 && layout.has_signs)
        lane_word(tile + layout.signs_at(), word) = groups.sign_word(layout, word);
    if (team != 3)
        return;
    if (i < 16 * layout.high_bits)
        ((uint32_t *)(tile + layout.high_at()))[i] = groups.high_word(layout, i);
    if (i < 16 << layout.has_odd_scales)
        ((uint32_t *)(tile + layout.scales_at()))[i] = groups.scale_word(layout, i);
    if (i < STRIP_ROWS)
        ((Half *)(tile + layout.d_at()))[i] = groups.of_row[i / 2 + i % 2 * 8][0].d;
}

} // namespace

void launch_repack(Device &device, uint8_t *strips, const uint8_t *rows, tensor_type type, int n_in,
                   int n_strips) {
    const dim3 grid(n_strips, CEIL_DIV(n_in, TILE_COLUMNS));
    switch (type) {
#define CASE(name, Block, ...)                                                                     \
    case TYPE_##name:                                                                              \
        device.launch(repack_codes<__VA_ARGS__, Block>, grid, __VA_ARGS__::BITS * 32, 0, strips,   \
                      (const Block *)rows, n_in);                                                  \
        break;
        CODED_TYPES(CASE)
#undef CASE
    default:
        if (subblock_layout(type).n_planes)
            launch_repack_subblocks(device, grid, strips, rows, type, n_in);
        else if (has_levels(type))
            device.launch(repack_levels, grid, STEP_THREADS, 0, strips, (const void *)rows,
                          LevelLayout{type}, n_in);
        else if (has_grid(type))
            device.launch(repack_grids, grid, STEP_THREADS, 0, strips, (const void *)rows, type,
                          grid_layout(type), n_in);
        else
            device.launch(repack_floats, grid, STEP_THREADS, 0, (uint4 *)strips, (const void *)rows,
                          type, n_in);
    }
}
