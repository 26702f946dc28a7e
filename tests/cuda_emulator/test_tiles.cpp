/* The weights and inputs that tiles hold, one by one, at scales that random cases do not reach. */
#include <vector>

#include "backend/cuda/products/half_rows.cuh"
#include "backend/cuda/weights/packed.cuh"

extern "C" {
#include "backend/open.h"
#include "quant/blocks.h"
#include "quant/half.h"
#include "quant/synthetic.h"
#include "support/test.h"
}

namespace {

/* A (d, dmin) for each row: absent, subnormal, large, and far from each other. */
constexpr float FACTORS[STRIP_ROWS][2] = {
    {1e-4F, 8e-4F}, {0, 0},         {0, 0.01F},   {0.01F, 0},  {6e-8F, 6e-8F}, {6e-8F, 0},
    {3e-6F, 2e-5F}, {65504, 65504}, {65504, 0},   {0, 65504},  {6e-8F, 65504}, {65504, 6e-8F},
    {-0.02F, 0.1F}, {0.02F, -0.1F}, {1.999F, 30}, {1e-3F, 900}};

void expand(float *values, Weights w) {
    with_scaled_tile(w, [&](auto tile) {
        tile.load(w.data, READ_ONCE);
        const float2 factors = tile.row_factors();
        for (int step = 0; step < TILE_STEPS; step++) {
            const uint4 operand = tile.operand(step);
            for (int i = 0; i < 4; i++) {
                const float2 pair = halves_to_floats(word_of(operand, i));
                const float factor = i % 2 ? factors.y : factors.x;
                float *to = values + (lane_index() / 4 + i % 2 * 8) * TILE_COLUMNS + step * 16 +
                            i / 2 * 8 + lane_index() % 4 * 2;
                to[0] = pair.x * factor, to[1] = pair.y * factor;
            }
        }
    });
}

std::vector<float> weights_on_card(const void *rows, tensor_type type) {
    std::vector<float> values(STRIP_ROWS * TILE_COLUMNS);
    const backend_options options = {};
    const matrix host = {rows, type, TILE_COLUMNS, STRIP_ROWS, 1};
    backend *card;
    matrix uploaded;
    gloam_error error;
    assert_ok(backend_open(&card, nullptr, "cuda", &options, &error), &error);
    assert_ok(card->upload(card, &uploaded, &host, &error), &error);
    device_of(card).launch(expand, 1, 32, 0, values.data(), Weights(uploaded));
    assert_ok(card->finish(card, &error), &error);
    card->close(card);
    return values;
}

/* The scale, the minimum and the weight are each rounded to 11 bits. */
template <class Block, tensor_type TYPE, int MOST_CODE, int MOST_SCALE>
void weights_are_within_their_roundings(void **) {
    Block rows[STRIP_ROWS];
    uint64_t rng = TYPE;
    quant_fill_random(rows, TYPE, STRIP_ROWS * TILE_COLUMNS, 1, &rng);
    for (int row = 0; row < STRIP_ROWS; row++)
        rows[row].d = f32_to_f16(FACTORS[row][0]), rows[row].dmin = f32_to_f16(FACTORS[row][1]);
    const std::vector<float> values = weights_on_card(rows, TYPE);
    for (int row = 0; row < STRIP_ROWS; row++) {
        float exact[TILE_COLUMNS];
        quant_format_of(TYPE)->decode(exact, &rows[row], TILE_COLUMNS);
        const float largest = MOST_SCALE * (MOST_CODE * fabsf(f16_to_f32(rows[row].d)) +
                                            fabsf(f16_to_f32(rows[row].dmin)));
        for (int i = 0; i < TILE_COLUMNS; i++)
            if (!(fabsf(values[row * TILE_COLUMNS + i] - exact[i]) <= largest * 0x1p-10F))
                fail_msg("row %d, column %d: %g, not %g", row, i, values[row * TILE_COLUMNS + i],
                         exact[i]);
    }
}

/* Calls use(value, the largest magnitude near it, one in its tile that is larger still). */
template <class Use>
void for_inputs_of_every_size(Use use) {
    uint32_t state = 1;
    const auto next = [&] { return (state = state * 1664525 + 1013904223) >> 9; };
    for (uint32_t exponent = 60; exponent < 200; exponent++)
        for (int i = 0; i < 500; i++) {
            const uint32_t piece = exponent + next() % 28, tile = piece + next() % 28;
            use(__uint_as_float((i % 2) << 31 | exponent << 23 | next()), piece << 23 | 0x7FFFFF,
                tile << 23 | 0x7FFFFF);
        }
}

float rounded(const InputScale &scale, float value) {
    return halves_to_floats(scale.round({value, 0, 0, 0}).x).x;
}

void inputs_keep_eleven_bits(void **) {
    for_inputs_of_every_size([](float value, uint32_t largest, uint32_t) {
        const InputScale scale(largest);
        const double error = fabs((double)rounded(scale, value) * scale.back - value);
        assert_true(error <= fabs(value) * 0x1.002p-11 + __uint_as_float(largest) * 0x1p-28);
    });
}

void pieces_round_as_their_tile_does(void **) {
    for_inputs_of_every_size([](float value, uint32_t in_piece, uint32_t in_tile) {
        const InputScale piece(in_piece), tile(in_tile);
        const Halves joined = scale_halves(piece.round({value, 0, 0, 0}).x, piece.back / tile.back);
        assert_true(halves_to_floats(joined).x == rounded(tile, value));
    });
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        cmocka_unit_test(inputs_keep_eleven_bits),
        cmocka_unit_test(pieces_round_as_their_tile_does),
        {"Q2_K", weights_are_within_their_roundings<block_q2_k, TYPE_Q2_K, 3, 15>},
        {"Q4_K", weights_are_within_their_roundings<block_q4_k, TYPE_Q4_K, 15, 63>}};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
