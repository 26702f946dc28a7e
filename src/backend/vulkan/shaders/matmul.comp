#version 460
/* results = weights inputs, where the inputs are scaled F16 rows from round_rows. With `tiles`, a
 * tile's rows are slots that chose one expert. Grid: outputs, tiles of rows, planes. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t weights, inputs;
    ConstFloats scales;
    ConstInts tiles, sorted_slots;
    uint64_t results;
    product_arguments a;
};

#include "tile.glsl"

ConstUvec4s input_rows[LEFT_ITEMS];
Row weight_rows[RIGHT_ITEMS];
Halves fetched_inputs[LEFT_ITEMS];
Subblock fetched_weights[RIGHT_ITEMS];

void fetch_step(int step) {
    const uint index = step * STEP_SUBBLOCKS + LEFT_SUBBLOCK;
    FOR_UNROLLED (i, RIGHT_ITEMS)
        fetched_weights[i] = load_subblock(TYPE, weight_rows[i], index);
    FOR_UNROLLED (i, LEFT_ITEMS)
        fetched_inputs[i] = Halves(input_rows[i].at[2 * index], input_rows[i].at[2 * index + 1]);
}

#ifdef COOPERATIVE
/* A byte in the mantissa of 1024 is its value, so two codes are decoded at once. Each four weights
 * come out in the order 0, 2, 1, 3, and round_rows interleaves the inputs likewise. */
Halves weight_halves(Subblock s) {
    if (!is_quantized(TYPE))
        return halves_of(TYPE, s);
    const f16vec2 scale = f16vec2(s.scale), offset = f16vec2(s.offset);
    Halves h;
    FOR_UNROLLED (i, 8) {
        const uint bits = (s.words[0][i / 2] >> 8 * (i % 2) & 0x00FF00FFU) ^ 0x64806480U;
        precise const f16vec2 codes = unpackFloat2x16(bits) - 1152.0HF;
        const uint pair = packFloat2x16(fma(codes, scale, offset));
        if (i < 4)
            h.first[i % 4] = pair;
        else
            h.second[i % 4] = pair;
    }
    return h;
}
#else
Halves weight_halves(Subblock s) {
    return halves_of(TYPE, s);
}
#endif

void stage_step(int step) {
    FOR_UNROLLED (i, LEFT_ITEMS)
        stage_left(i, fetched_inputs[i]);
    FOR_UNROLLED (i, RIGHT_ITEMS)
        stage_right(i, weight_halves(fetched_weights[i]));
}

/* The slot, or the row, that is at this place in the tile. */
uint row_at(slot_tile tile, int place) {
    const int index = tile.first + min(place, tile.count - 1);
    return entry_or(sorted_slots, index, index, codebooks);
}

uint input_of(uint row) {
    return row / a.slots_per_input * gl_NumWorkGroups.z + gl_WorkGroupID.z;
}

void write_four(uint64_t row, int column, vec4 values) {
    const uint64_t address = row + uint(4 * column);
    if (column + 4 <= a.weights.n_out && uint(address) % 16 == 0) {
        Vec4s(address).at[0] = a.accumulates != 0 ? Vec4s(address).at[0] + values : values;
        return;
    }
    FOR_UNROLLED (i, 4)
        if (column + i < a.weights.n_out)
            Floats(address).at[i] = a.accumulates != 0 ? Floats(address).at[i] + values[i] : values[i];
}

void main() {
    const int first_row = GROUP.y * TILE_ROWS;
    const slot_tile tile = slot_tile(entry_or(tiles, 3 * GROUP.y, GROUP.z, codebooks), entry_or(tiles, 3 * GROUP.y + 1, first_row, codebooks),
                  entry_or(tiles, 3 * GROUP.y + 2, min(a.n_rows - first_row, TILE_ROWS), codebooks));
    if (tile.count == 0)
        return;
    const int first_column = GROUP.x * TILE_COLUMNS;
    const uint64_t plane = plane_address(weights, a.weights, tile.expert);
    FOR_UNROLLED (i, RIGHT_ITEMS)
        weight_rows[i] = weight_row(plane, a.weights, first_column + RIGHT_ROW(i));
    FOR_UNROLLED (i, LEFT_ITEMS)
        input_rows[i] = ConstUvec4s(inputs + uint64_t(input_of(row_at(tile, LEFT_ROW(i)))) * uint(2 * a.in_stride));
    multiply_tile(ceil_div(a.weights.n_in, STEP_DEPTH));

    [[dont_unroll]] for (int slice = 0; slice * SLICE_ROWS < tile.count; slice++) {
        const uint row = row_at(tile, RESULT_ROW(slice));
        const float scale = scales.at[input_of(row)];
        const uint64_t to = results + 4 * (uint64_t(row) * uint(a.out_stride) + uint(GROUP.z * a.out_plane_stride));
        vec4 products[OWN_FOURS];
        take_next_slice(products);
        if (RESULT_ROW(slice) < tile.count)
            FOR_UNROLLED (i, OWN_FOURS)
                write_four(to, first_column + RESULT_COLUMN(i), scale * products[i]);
    }
}
