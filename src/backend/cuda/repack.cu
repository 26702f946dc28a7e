#include "backend/cuda/repack.cuh"

#include "backend/cuda/blocks.cuh"
#include "backend/cuda/packed.cuh"

namespace {

/* Word `index` of the stream whose fields are field(0), field(1), and so on, one in each half. */
template <int BITS, class Field>
DEVICE uint32_t stream_word(int index, Field field) {
    uint32_t low = 0, high = 0;
    for (int i = index * 16 / BITS; i * BITS < index * 16 + 16; i++) {
        const uint32_t both = field(i);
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
    DEVICE uint32_t scale_word(DirectScales, int word) const {
        return word * 32 < n_columns ? rows[0][word].d | (uint32_t)rows[1][word].d << 16 : 0;
    }
    template <int BITS>
    DEVICE uint32_t scale_word(SignedScales<BITS>, int word) const {
        if (word == BITS)
            return rows[0]->d | (uint32_t)rows[1]->d << 16;
        return stream_word<BITS>(
            word, [&](int j) { return scale(*rows[0], j) | scale(*rows[1], j) << 16; });
    }
    template <int BITS, int GROUP>
    DEVICE uint32_t scale_word(ScalesAndMinimums<BITS, GROUP> kind, int word) const {
        const Block &b = *(word < kind.ROW_WORDS ? rows[0] : rows[1]);
        word %= kind.ROW_WORDS;
        if (word == kind.ROW_WORDS - 1)
            return b.d | (b.dmin ^ 0x8000U) << 16;
        return stream_word<BITS>(word, [&](int j) { return scale_and_minimum(b, j); });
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
        return stream_word<Tile::BITS>(warp_index(), [&](int step) {
            return pair.codes(row, step * 16 + offset + lane_index() % 4 * 2);
        });
    };
    ((uint4 *)tile)[threadIdx.x] = {word(0, 0), word(1, 0), word(0, 8), word(1, 8)};
    for (int i = warp_index() * 4 + lane_index() % 4; i < Tile::Scales::WORDS; i += Tile::BITS * 4)
        *(uint32_t *)(tile + Tile::scale_offset(i, g)) =
            pair.scale_word(typename Tile::Scales(), i);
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

} // namespace

bool can_repack(tensor_type type) {
    return type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16 ||
           tile_bytes(type) != HalfTile::BYTES;
}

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
        device.launch(repack_floats, grid, TILE_STEPS * 32, 0, (uint4 *)strips, (const void *)rows,
                      type, n_in);
    }
}
