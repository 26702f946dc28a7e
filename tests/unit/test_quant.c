#include <math.h>
#include <stdio.h>

#include "base/random.h"
#include "base/sizes.h"
#include "format/gguf.h"
#include "quant/blocks.h"
#include "quant/half.h"
#include "quant/synthetic.h"
#include "support/test.h"

enum { N = 1 << 16 };

static float values[N], decoded[N];
static uint8_t storage[4 * N + 1];
static uint8_t *const unaligned = storage + 1;

static void every_type_decodes_its_vectors_exactly(void **state) {
    (void)state;
    gloam_error error;
    gguf *file;
    assert_ok(gguf_open(&file, "tests/data/quant-vectors.gguf", &error), &error);
    int n_types = 0;
    for (size_t t = 0; t < file->n_tensors; t++) {
        const gguf_tensor *tensor = &file->tensors[t];
        char name[128];
        snprintf(name, sizeof name, "%.*s", GGUF_PRINTED(tensor->name));
        tensor_type type;
        if (!quant_type_named(&type, name))
            continue;
        assert_int_equal(type, tensor->type);
        snprintf(name, sizeof name, "%.*s.f32", GGUF_PRINTED(tensor->name));
        const float *expected = gguf_find_tensor(file, name)->data;
        const size_t n = tensor->ne[0] * tensor->ne[1];
        memcpy(unaligned, tensor->data, tensor->bytes);
        quant_format_of(type)->decode(decoded, unaligned, n);
        for (size_t i = 0; i < n; i++)
            if (decoded[i] != expected[i])
                fail_msg("%s[%zu] is %a, not %a", name, i, decoded[i], expected[i]);
        n_types++;
    }
    assert_int_equal(n_types, 23);
    gguf_close(file);
}

/* As tools/make_type_vectors.py computes it. */
static int64_t checksum(size_t n) {
    uint64_t sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += f32_to_bits(decoded[i] + 0.0F) * (2 * (uint64_t)i + 1);
    return (int64_t)(sum & INT64_MAX);
}

static void table_and_interleaved_types_decode_as_in_their_own_projects(void **state) {
    (void)state;
    gloam_error error;
    gguf *file;
    thread_pool *pool;
    assert_ok(gguf_open(&file, "tests/data/table-vectors.gguf", &error), &error);
    assert_ok(pool_open(&pool, 1, &error), &error);
    for (size_t t = 0; t < file->n_tensors; t++) {
        const gguf_tensor *tensor = &file->tensors[t];
        const quant_format *format = quant_format_of(tensor->type);
        const char *name = tensor->stored ? tensor->stored->name : format->name;
        const size_t n = tensor->ne[0], n_rows = tensor->ne[1];
        assert_true(gguf_string_is(tensor->name, name));
        if (tensor->stored)
            stored_rearrange(unaligned,
                             &(stored_tensor){tensor->stored, tensor->data, n, n_rows, NULL, 0},
                             pool);
        else
            memcpy(unaligned, tensor->data, tensor->bytes);
        for (size_t row = 0; row < n_rows; row++)
            format->decode(decoded + row * n, unaligned + row * quant_row_bytes(tensor->type, n),
                           n);
        int64_t expected = 0;
        assert_ok(gguf_get_integer(&expected, file, name, 0, INT64_MAX, &error), &error);
        if (checksum(n * n_rows) != expected)
            fail_msg("%s has other values", name);
    }
    assert_int_equal(file->n_tensors, 17 + 26);
    pool_close(pool);
    gguf_close(file);
}

static void f16_rounds_to_nearest_even(void **state) {
    (void)state;
    for (uint16_t bits = 0; bits < 0x7BFF; bits++) {
        const float low = f16_to_f32(bits), middle = 0.5F * (low + f16_to_f32(bits + 1));
        assert_int_equal(f32_to_f16(low), bits);
        assert_int_equal(f32_to_f16(-low), bits | 0x8000);
        assert_int_equal(f32_to_f16(nextafterf(middle, 0)), bits);
        assert_int_equal(f32_to_f16(middle), bits + bits % 2);
        assert_int_equal(f32_to_f16(nextafterf(middle, INFINITY)), bits + 1);
    }
    assert_true(f16_to_f32(1) == 0x1p-24F && f16_to_f32(0x7BFF) == 65504);
    assert_int_equal(f32_to_f16(65519.99F), 0x7BFF);
    assert_int_equal(f32_to_f16(65520), 0x7C00);
    assert_true(f16_to_f32(f32_to_f16(-1e9F)) == -INFINITY);
    assert_true(isnan(f16_to_f32(f32_to_f16(NAN))));
}

static void bf16_rounds_to_nearest_even(void **state) {
    (void)state;
    assert_int_equal(f32_to_bf16(f32_from_bits(0x3F808000)), 0x3F80);
    assert_int_equal(f32_to_bf16(f32_from_bits(0x3F808001)), 0x3F81);
    assert_int_equal(f32_to_bf16(f32_from_bits(0x3F818000)), 0x3F82);
    assert_true(isnan(bf16_to_f32(f32_to_bf16(f32_from_bits(0x7F800001)))));
}

static void canonical_encoders_write_the_canonical_bytes(void **state) {
    (void)state;
    const float halves[SMALL_BLOCK] = {-127, 0.5F, -0.5F, 2.5F, 126.49F};
    block_q8_0 q8;
    quant_format_of(TYPE_Q8_0)->encode(&q8, halves, SMALL_BLOCK);
    assert_memory_equal(&q8, (&(block_q8_0){0x3C00, {-127, 1, -1, 3, 126}}), sizeof q8);

    /* The first extreme sets the scale's sign, so the second is clipped. */
    const float tie[SMALL_BLOCK] = {8, -8, 0.5F, -0.5F, [16] = 3};
    block_q4_0 q4, expected = {0xBC00, {0x50, 0x8F, 0x88, 0x89}};
    memset(expected.qs + 4, 0x88, 12);
    quant_format_of(TYPE_Q4_0)->encode(&q4, tie, SMALL_BLOCK);
    assert_memory_equal(&q4, &expected, sizeof q4);
}

static void round_trip(tensor_type type, size_t n) {
    quant_format_of(type)->encode(unaligned, values, n);
    quant_format_of(type)->decode(decoded, unaligned, n);
}

static void encoders_lose_no_more_than_their_step(void **state) {
    (void)state;
    /* For values in [-1, 1]: half the widest step, or a whole one where a type clips one end. */
    static const struct {
        tensor_type type;
        float loss;
    } cases[] = {{TYPE_F32, 0},        {TYPE_F16, 0x1p-12F}, {TYPE_BF16, 0x1p-9F},
                 {TYPE_Q8_0, 0.0045F}, {TYPE_Q5_1, 0.034F},  {TYPE_Q5_0, 0.063F},
                 {TYPE_Q4_1, 0.068F},  {TYPE_Q4_0, 0.126F},  {TYPE_IQ4_NL, 0.111F}};
    uint64_t rng = 1;
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        for (int i = 0; i < N; i++)
            values[i] = i < SMALL_BLOCK ? 0 : random_signed(&rng);
        round_trip(cases[c].type, N);
        for (int i = 0; i < N; i++)
            assert_true(fabsf(decoded[i] - values[i]) <= (i < SMALL_BLOCK ? 0 : cases[c].loss));
        values[5] = NAN;
        round_trip(cases[c].type, SMALL_BLOCK);
        assert_true(isnan(decoded[5]));
    }
}

static void random_blocks_have_the_spread_and_vary_every_bit(void **state) {
    (void)state;
    uint64_t rng = 2;
    for (int type = 0; type < TYPE_ID_LIMIT; type++) {
        const quant_format *format = quant_format_of(type);
        if (!format)
            continue;
        const size_t row_bytes = quant_row_bytes(type, SUPER_BLOCK);
        quant_fill_random_rows(unaligned, type, SUPER_BLOCK, N / SUPER_BLOCK, 0.02F, &rng);
        for (size_t row = 0; row < N / SUPER_BLOCK; row++)
            format->decode(decoded + row * SUPER_BLOCK, unaligned + row * row_bytes, SUPER_BLOCK);
        double sum = 0, squares = 0;
        for (int i = 0; i < N; i++) {
            sum += decoded[i];
            squares += decoded[i] * decoded[i];
        }
        if (!(fabs(sum / N) < 0.001 && fabs(sqrt(squares / N) / 0.02 - 1) < 0.12))
            fail_msg("%s: mean %g, spread %g", format->name, sum / N, sqrt(squares / N));

        uint8_t varied[SUPER_BLOCK] = {0};
        const size_t period = format->row_scale_bytes ? row_bytes : (size_t)format->block_bytes;
        for (size_t i = 0; i < N / SUPER_BLOCK * row_bytes; i++)
            varied[i % period] |= unaligned[i] ^ unaligned[i % period];
        int n_fixed = 0;
        for (size_t i = 0; i < period; i++)
            n_fixed += 8 - __builtin_popcount(varied[i]);
        assert_in_range(n_fixed, 0, 10); /* only the exponents of scales */
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_decodes_its_vectors_exactly),
        cmocka_unit_test(table_and_interleaved_types_decode_as_in_their_own_projects),
        cmocka_unit_test(f16_rounds_to_nearest_even),
        cmocka_unit_test(bf16_rounds_to_nearest_even),
        cmocka_unit_test(canonical_encoders_write_the_canonical_bytes),
        cmocka_unit_test(encoders_lose_no_more_than_their_step),
        cmocka_unit_test(random_blocks_have_the_spread_and_vary_every_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
