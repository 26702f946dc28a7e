/* The inputs of products: rows of F16 values, with a scale for each tile of columns.
 *
 * Activations can pass F16's range, so each tile is scaled by a power of two before it is rounded.
 * The RMS norm's weight is applied here, and its factor to the product's results. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/weights/packed_codes.cuh"

struct alignas(8) TileScale {
    float back;    /* undoes the scaling */
    float squares; /* the sum of the inputs' squares, if they have a norm */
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
        const HalfRange range(
            warp_max(max(magnitude_bits(weighted[0]), magnitude_bits(weighted[1]))));
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (n_columns >= TILE_COLUMNS || column_of(i) < n_columns)
                *(uint2 *)(to + column_of(i)) = halves_from(weighted[i] * range.to_half);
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

    /* By a warp. fetch(column) gives four of the row's inputs. Returns the sum of their squares. */
    template <class Fetch>
    DEVICE float round_tile(size_t row, int tile, Fetch fetch) const {
        const int first = tile * TILE_COLUMNS;
        const TileScale scale = InputTile(tile, stride, norm, fetch)
                                    .round(norm, values + row * stride + first, stride - first);
        if (lane_index() == 0)
            scales[row * CEIL_DIV(stride, TILE_COLUMNS) + tile] = scale.back;
        return scale.squares;
    }
};

/* F32 rows that are to become HalfRows. */
struct Rounding {
    HalfRows out;
    const float *in;
    int in_stride, n_rows;
    const int32_t *planes; /* NULL, or NO_EXPERT for each row that is to be left out */
};

/* Either may have no rows. With a norm, there is no second. */
void launch_rounding(Device &, const Rounding &first, const Rounding &second = {});
