/* The searching encoders, against the decoders and against rounding with no search. */
#include <math.h>
#include <string.h>

#include "base/random.h"
#include "base/sizes.h"
#include "quant/half.h"
#include "quant/search.h"
#include "support/test.h"

/* An odd number of blocks, so that the last tile is not full. */
enum { N_COLUMNS = 768, N_ROWS = 11, N = N_COLUMNS * N_ROWS };

/* The root mean square of the error on normal weights of spread 1, with 3 % to spare. */
static const struct {
    tensor_type type;
    double error;
} types[] = {
    {TYPE_Q8_0, 0.0050}, {TYPE_Q6_K, 0.0175}, {TYPE_Q5_1, 0.035},   {TYPE_Q5_K, 0.037},
    {TYPE_Q5_0, 0.041},  {TYPE_Q4_1, 0.073},  {TYPE_Q4_K, 0.074},   {TYPE_Q4_0, 0.084},
    {TYPE_Q3_K, 0.151},  {TYPE_Q2_K, 0.285},  {TYPE_IQ4_NL, 0.078}, {TYPE_IQ4_XS, 0.079},
};

static float values[N], decoded[N], importance[N_COLUMNS];
static uint8_t blocks[2 * N + 1], other_blocks[2 * N + 1];

static void fill_normal(float spread) {
    uint64_t random = 1;
    for (size_t i = 0; i < N; i++) {
        values[i] = 0;
        for (int term = 0; term < 12; term++)
            values[i] += spread * random_signed(&random) / 2;
    }
}

static double error_of(tensor_type type, const uint8_t *encoded, const float *weights) {
    quant_format_of(type)->decode(decoded, encoded, N);
    double sum = 0;
    for (size_t i = 0; i < N; i++)
        sum += (weights ? weights[i % N_COLUMNS] : 1) * pow(decoded[i] - values[i], 2);
    return sqrt(sum / N);
}

/* At an odd address. */
static const uint8_t *encode(tensor_type type, const float *weights) {
    memset(blocks, 0xAA, sizeof blocks);
    search_encode(blocks + 1, type, (search_rows){values, N_ROWS, N_COLUMNS, weights},
                  search_best_isa());
    assert_int_equal(blocks[1 + quant_row_bytes(type, N)], 0xAA);
    return blocks + 1;
}

static void errors_are_small_and_below_those_of_plain_rounding(void **state) {
    (void)state;
    fill_normal(1);
    for (size_t t = 0; t < COUNT_OF(types); t++) {
        const quant_format *format = quant_format_of(types[t].type);
        const double error = error_of(types[t].type, encode(types[t].type, NULL), NULL);
        print_message("%s: %.5f\n", format->name, error);
        assert_true(error < types[t].error);
        if (!format->encode)
            continue;
        format->encode(other_blocks, values, N);
        assert_true(error < error_of(types[t].type, other_blocks, NULL));
    }
}

static void fill_importance(void) {
    for (size_t i = 0; i < N_COLUMNS; i++)
        importance[i] = i % 13 == 0 ? 12 : 0.1F;
}

static void importance_moves_the_error_elsewhere(void **state) {
    (void)state;
    fill_normal(1);
    fill_importance();
    for (size_t t = 0; t < COUNT_OF(types); t++) {
        const tensor_type type = types[t].type;
        const double unguided = error_of(type, encode(type, NULL), importance);
        assert_true(error_of(type, encode(type, importance), importance) < 0.85 * unguided);
    }
}

static void every_instruction_set_gives_the_same_bytes(void **state) {
    (void)state;
    fill_normal(0.02F);
    fill_importance();
    memset(values + 256, 0, 300 * sizeof *values);
    for (size_t t = 0; t < COUNT_OF(types); t++)
        for (search_isa isa = SEARCH_PORTABLE; isa < search_best_isa(); isa++) {
            const tensor_type type = types[t].type;
            search_encode(other_blocks, type, (search_rows){values, N_ROWS, N_COLUMNS, importance},
                          isa);
            assert_memory_equal(other_blocks, encode(type, importance), quant_row_bytes(type, N));
        }
}

static float awkward_value(int kind, size_t i) {
    switch (kind) {
    case 0: return 0;
    case 1: return 0.75F;
    case 2: return -0.75F;
    case 3: return i % 256 == 77 ? -3 : 0;
    case 4: return 5 + (float)(i % 7);
    case 5: return i % 2 ? F16_LARGEST : -F16_LARGEST;
    default: return i % 3 ? 1e-30F : -1e-42F;
    }
}

static void awkward_weights_come_back(void **state) {
    (void)state;
    for (int kind = 0; kind < 7; kind++) {
        float largest = 0;
        for (size_t i = 0; i < N; i++)
            largest = fmaxf(largest, fabsf(values[i] = awkward_value(kind, i)));
        for (size_t t = 0; t < COUNT_OF(types); t++)
            if (!(error_of(types[t].type, encode(types[t].type, NULL), NULL) <=
                  types[t].error * 1.5 * largest + 1e-29))
                fail_msg("%s, weights of kind %d", quant_format_of(types[t].type)->name, kind);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(errors_are_small_and_below_those_of_plain_rounding),
        cmocka_unit_test(importance_moves_the_error_elsewhere),
        cmocka_unit_test(every_instruction_set_gives_the_same_bytes),
        cmocka_unit_test(awkward_weights_come_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
