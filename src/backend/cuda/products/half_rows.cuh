/* The inputs of products: rows of F16 values, with a scale for each tile of columns.
 *
 * Activations can pass F16's range, so each tile is scaled by a power of two before it is rounded.
 * The RMS norm's weight is applied here, and its factor to the product's results. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/weights/packed_codes.cuh"

/* The power of two that takes values up to `magnitude` below 2^15, and the rounding that follows.
 *
 * Scales lie 2^12 apart, and values are first rounded to F16's 11 bits whatever their size. A tile
 * therefore gets the same bits if pieces of it are rounded with scales of their own and then
 * brought to the tile's, and most pieces have that scale already. */
struct InputScale {
    float to_half, back;

    DEVICE explicit InputScale(uint32_t magnitude) {
        /* This is a biased exponent. */
        const uint32_t top = max(magnitude >> 23, 24U) / 12 * 12 + 11;
        to_half = __uint_as_float((268 - top) << 23);
        back = __uint_as_float((top - 14) << 23);
    }

    /* The sum in the product rounds away the 13 bits that F16 lacks, as in Veltkamp's splitting. */
    DEVICE uint2 round(float4 v) const {
        const float shift = to_half * 8192, both = to_half * 8193;
        const auto one = [&](float x) { return fmaf(x, -shift, __fmul_rn(x, both)); };
        return halves_from(float4{one(v.x), one(v.y), one(v.z), one(v.w)});
    }
};

/* Brings two rounded values to another scale. */
DEVICE Halves scale_halves(Halves pair, float factor) {
    const float2 values = halves_to_floats(pair);
    return halves_from(values.x * factor, values.y * factor);
}

struct alignas(8) TileScale {
    float back;    /* It undoes the scaling. */
    float squares; /* The sum of the inputs' squares, if they have a norm. */
};

/* A tile of one row, of which each lane of a warp holds eight values. */
class InputTile {
    float4 x[2] = {}, weight[2] = {};

    DEVICE static int column_of(int i) {
        return i * 128 + lane_index() * 4;
    }

  public:
    InputTile() = default;

    /* fetch(column) gives four inputs. */
    template <class Fetch>
    DEVICE InputTile(int tile, int width, const rms_norm &norm, Fetch fetch) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int column = tile * TILE_COLUMNS + column_of(i);
            const bool inside = column < width;
            x[i] = inside ? fetch(column) : float4{};
            weight[i] = inside && norm.weight ? load_4(norm.weight + column) : float4{1, 1, 1, 1};
        }
    }

    /* Replaces the inputs: those from the lane's first column on, and those 128 further. */
    DEVICE void refill(const float4 (&inputs)[2]) {
        x[0] = inputs[0], x[1] = inputs[1];
    }

    /* Writes the tile's first n_columns as F16. */
    DEVICE TileScale round(const rms_norm &norm, Half *to, int n_columns) const {
        const float4 weighted[2] = {x[0] * weight[0], x[1] * weight[1]};
        const InputScale range(
            warp_max(max(magnitude_bits(weighted[0]), magnitude_bits(weighted[1]))));
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (n_columns >= TILE_COLUMNS || column_of(i) < n_columns)
                *(uint2 *)(to + column_of(i)) = range.round(weighted[i]);
        if (!norm.weight)
            return {range.back, 0};
        return {range.back, warp_sum(add_dot(0, x[0], x[0]) + add_dot(0, x[1], x[1]))};
    }
};

struct HalfRows {
    Half *values;
    float *scales;  /* [rows, tiles]: TileScale::back; NULL if the values need none */
    float *factors; /* [rows]: the norm's; NULL without one */
    int stride;
    rms_norm norm;

    HalfRows() = default;
    HalfRows(Half *first, int row_stride)
        : values(first), scales(nullptr), factors(nullptr), stride(row_stride), norm() {}
    HalfRows(Scratch &scratch, size_t n_rows, int width, const rms_norm &its_norm = {})
        : values(scratch.take<Half>(n_rows * width)),
          scales(scratch.take<float>(n_rows * CEIL_DIV(width, TILE_COLUMNS))),
          factors(scratch.take<float>(n_rows)), stride(width), norm(its_norm) {
        factors = norm.weight ? factors : nullptr;
    }

    /* A warp calls this. fetch(column) gives four of the row's inputs. Returns the sum of their
     * squares. */
    template <class Fetch>
    DEVICE float round_tile(size_t row, int tile, Fetch fetch) const {
        const int first = tile * TILE_COLUMNS;
        const TileScale scale = InputTile(tile, stride, norm, fetch)
                                    .round(norm, values + row * stride + first, stride - first);
        if (lane_index() == 0)
            scales[row * CEIL_DIV(stride, TILE_COLUMNS) + tile] = scale.back;
        return scale.squares;
    }

    /* The whole block calls this, and needs row_shared_bytes() of shared memory. The squares are
     * added in order. */
    DEVICE void round_row(size_t row, const float *in) const {
        float *squares = (float *)shared_memory(), total = 0;
        const int n_tiles = CEIL_DIV(stride, TILE_COLUMNS);
        for (int tile = warp_index(); tile < n_tiles; tile += warp_count())
            squares[tile] = round_tile(
                row, tile, [&](int column) { return __ldcg((const float4 *)(in + column)); });
        __syncthreads();
        if (threadIdx.x > 0 || !factors)
            return;
        for (int tile = 0; tile < n_tiles; tile++)
            total += squares[tile];
        factors[row] = norm_factor(norm, total, stride);
    }
    size_t row_shared_bytes() const {
        return CEIL_DIV(stride, TILE_COLUMNS) * sizeof(float);
    }
};

constexpr int PIECE_COLUMNS = 32, TILE_PIECES = TILE_COLUMNS / PIECE_COLUMNS;

/* The values of HalfRows from a kernel that never sees a whole tile, and so gives each piece of one
 * a scale of its own. launch_joining() then makes them HalfRows. */
struct HalfPieces {
    Half *values;
    float *scales; /* [rows, pieces_per_row]: InputScale::back */
    int width, pieces_per_row;

    HalfPieces() = default;
    HalfPieces(Scratch &scratch, size_t n_rows, const HalfRows &rows)
        : values(rows.values), scales(nullptr), width(rows.stride),
          pieces_per_row(CEIL_DIV(width, TILE_COLUMNS) * TILE_PIECES) {
        scales = scratch.take<float>(n_rows * pieces_per_row);
    }

    /* A warp calls this, and each eight of its lanes have one piece. */
    DEVICE void round_piece(bool exists, size_t row, int column, float4 v) const {
        const InputScale scale(warp_reduce<8>(exists ? magnitude_bits(v) : 0, Larger()));
        if (exists)
            *(uint2 *)(values + row * width + column) = scale.round(v);
        if (exists && column % PIECE_COLUMNS == 0)
            scales[row * pieces_per_row + (unsigned)column / PIECE_COLUMNS] = scale.back;
    }
};

/* F32 rows that are to become HalfRows. */
struct Rounding {
    HalfRows out;
    const float *in;
    int in_stride, n_rows;
};

void launch_rounding(Device &, const Rounding &);

/* Pieces that are to take the scales of their tiles. */
struct Joining {
    HalfPieces pieces;
    float *tile_scales;
    int n_rows;
};

/* Either may have no rows. The next kernel may start before the previous one has ended. */
void launch_joining(Device &, const Joining &first, const Joining &second);
