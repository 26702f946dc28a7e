/* What the conformance suite cannot see of the CPU back end: single weights, the limits of its
 * integer sums, and other thread counts. */
#include <string.h>

#include "backend/cpu/grids.h"
#include "backend/cpu/kernels.h"
#include "backend/selector.h"
#include "base/os/processor.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "check/compare.h"
#include "format/gguf.h"
#include "quant/blocks.h"
#include "quant/synthetic.h"
#include "support/test.h"

enum { WIDTH = 512, MOST_ROWS = 3 };

static const kernel_set *kernels_of(void **state) {
#define SKIP_IF_LACKING(name, needs, ...)                                                          \
    if (*state == &name##_kernels && !processor_has(needs))                                        \
        skip();
    FAMILY_SETS(SKIP_IF_LACKING, )
    cpu_prepare_grids();
    return *state;
}

static panel panel_of(const void *data, tensor_type type, int64_t n_out) {
    return (panel){.data = data,
                   .type = type,
                   .n_in = WIDTH,
                   .n_out = (int32_t)MIN(n_out, PANEL),
                   .row_bytes = quant_row_bytes(type, WIDTH)};
}

/* Returns the tile of the product, which has the same bits alone and in a batch. */
static const float *multiply(const kernel_set *kernels, const panel *weights, float *values) {
    static float alone[PANEL], together[MOST_ROWS * PANEL];
    input_run runs[WIDTH / RUN];
    kernels->quantize(runs, NULL, values, WIDTH, order_of(weights->type));
    const input_row row = {values, {runs, runs}}, rows[MOST_ROWS] = {row, row, row};
    kernels->multiply(alone, weights, rows, 1);
    kernels->multiply(together, weights, rows, MOST_ROWS);
    for (size_t r = 0; r < MOST_ROWS; r++)
        assert_memory_equal(alone, together + r * PANEL, weights->n_out * sizeof *alone);
    return alone;
}

/* For inputs that quantise exactly, so that only F32's rounding is left. */
static void assert_exact_product(const kernel_set *kernels, const panel *weights, float *values) {
    const float *products = multiply(kernels, weights, values);
    const quant_format *format = quant_format_of(weights->type);
    for (int32_t o = 0; o < weights->n_out; o++) {
        float decoded[WIDTH];
        format->decode(decoded, weights->data + o * weights->row_bytes, WIDTH);
        double expected = 0, size = 0;
        for (int run = 0; run < WIDTH; run += RUN) {
            double largest = 0, inputs = 0;
            for (int i = run; i < run + RUN; i++) {
                expected += (double)decoded[i] * values[i];
                largest = fmax(largest, fabsf(decoded[i]));
                inputs += fabsf(values[i]);
            }
            size += largest * inputs;
        }
        if (!(fabs(products[o] - expected) <= 1e-5 * size))
            fail_msg("%s: row %d gives %g, not %g", format->name, o, products[o], expected);
    }
}

/* Distinct inputs on one run: a wrong weight moves the sum far past the tolerance. */
static void assert_every_weight(const kernel_set *kernels, const panel *weights) {
    for (int run = 0; run < WIDTH; run += RUN) {
        float values[WIDTH] = {0};
        for (int i = 0; i < RUN; i++)
            values[run + i] = (float)(127 - 3 * i) * (i % 3 ? -1 : 1);
        assert_exact_product(kernels, weights, values);
    }
}

static void every_weight_of_the_table_types_is_decoded(void **state) {
    enum { N_ROWS = 5 };
    const kernel_set *kernels = kernels_of(state);
    uint64_t rng = 1;
    for (tensor_type type = TYPE_NVFP4; type < TYPE_ID_LIMIT; type++) {
        if (!quant_format_of(type))
            continue;
        uint32_t blocks[N_ROWS * WIDTH / 4];
        quant_fill_random_rows(blocks, type, WIDTH, N_ROWS, 1, &rng);
        const panel weights = panel_of(blocks, type, N_ROWS);
        assert_every_weight(kernels, &weights);
    }
}

/* The vectors use every entry of every grid, and zero and subnormal scales. */
static void every_weight_of_the_vectors_is_decoded(void **state) {
    const kernel_set *kernels = kernels_of(state);
    gloam_error error;
    gguf *file;
    assert_ok(gguf_open(&file, "tests/data/quant-vectors.gguf", &error), &error);
    uint64_t types = 0;
    for (const gguf_tensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        if (t->type == TYPE_F32 && types & 1U << TYPE_F32)
            continue;
        types |= 1ULL << t->type;
        const size_t row_bytes = quant_row_bytes(t->type, WIDTH);
        for (int64_t first = 0; first < t->ne[1]; first += PANEL) {
            const panel weights =
                panel_of((const uint8_t *)t->data + first * row_bytes, t->type, t->ne[1] - first);
            assert_every_weight(kernels, &weights);
        }
    }
    assert_int_equal(__builtin_popcountll(types), 23);
    gguf_close(file);
}

/* Batches that leave every remainder of a tile of inputs, and rows of weights that end within a
 * stretch of unpacked weights. */
static void a_batch_has_the_bits_of_its_rows(void **state) {
    enum { N_ROWS = 17 };
    const kernel_set *kernels = kernels_of(state);
    const int32_t batches[] = {2, 3, 4, 5, 6, 7, N_ROWS};
    static input_run runs[N_ROWS][WIDTH / RUN];
    static uint8_t blocks[PANEL * 2 * WIDTH];
    uint64_t rng = 1;
    for (uint32_t type = 0; type < TYPE_ID_LIMIT; type++) {
        const quant_format *format = quant_format_of(type);
        if (!format || is_float_type(type))
            continue;
        panel weights = panel_of(blocks, type, PANEL);
        weights.n_in = WIDTH - (format->block_weights == RUN ? 3 * RUN : 0);
        weights.row_bytes = quant_row_bytes(type, weights.n_in);
        quant_fill_random_rows(blocks, type, weights.n_in, PANEL, 1, &rng);
        input_row rows[N_ROWS];
        float alone[N_ROWS][PANEL], together[N_ROWS][PANEL], values[WIDTH];
        for (size_t r = 0; r < N_ROWS; r++) {
            quant_fill_random(values, TYPE_F32, WIDTH, 1, &rng);
            input_run *own = runs[r * 7 % N_ROWS]; /* experts' rows lie anywhere */
            kernels->quantize(own, NULL, values, weights.n_in, order_of(type));
            rows[r] = (input_row){.runs = {own, own}};
            kernels->multiply(alone[r], &weights, &rows[r], 1);
        }
        for (size_t i = 0; i < COUNT_OF(batches); i++) {
            memcpy(together, alone, sizeof alone);
            memset(together, 0xFF, batches[i] * sizeof *together);
            kernels->multiply(together[0], &weights, rows, batches[i]);
            assert_memory_equal(alone, together, sizeof alone);
        }
    }
}

/* A row of one repeated byte, except for 1.0 in the F16 scales at a block's start or end. */
static void fill_blocks(uint8_t *blocks, tensor_type type, uint8_t fill) {
    const size_t size = quant_format_of(type)->block_bytes,
                 row_bytes = quant_row_bytes(type, WIDTH);
    const bool has_two = type == TYPE_Q4_1 || type == TYPE_Q5_1 || type == TYPE_Q2_K ||
                         type == TYPE_Q4_K || type == TYPE_Q5_K;
    const bool at_end =
        type == TYPE_Q2_K || type == TYPE_Q3_K || type == TYPE_Q6_K || type == TYPE_IQ1_M;
    const uint16_t ones[] = {0x3C00, 0x3C00};
    const size_t scale_bytes = has_two ? 4 : 2;
    memset(blocks, fill, row_bytes);
    if (quant_format_of(type)->row_scale_bytes) {
        memcpy(blocks, ones, quant_format_of(type)->row_scale_bytes); /* as F32, about 0.008 */
        return;
    }
    for (uint8_t *block = blocks; block < blocks + row_bytes; block += size)
        memcpy(at_end ? block + size - scale_bytes : block, ones, scale_bytes);
    for (size_t at = 0; type == TYPE_MXFP4 && at < row_bytes; at += size)
        blocks[at] = 128;
}

/* The largest weights times the largest inputs, where sums in 16 bits come closest to their limit.
 */
static void the_largest_sums_do_not_overflow(void **state) {
    const kernel_set *kernels = kernels_of(state);
    const uint8_t fills[] = {0x00, 0x7F, 0x80, 0xFF};
    for (uint32_t type = 0; type < TYPE_ID_LIMIT; type++) {
        const quant_format *format = quant_format_of(type);
        if (!format || is_float_type(type))
            continue;
        for (size_t f = 0; f < 2 * COUNT_OF(fills); f++) {
            uint8_t blocks[2 * WIDTH];
            fill_blocks(blocks, type, fills[f / 2]);
            float values[WIDTH];
            for (int i = 0; i < WIDTH; i++)
                values[i] = f % 2 ? 127 : -127;
            const panel weights = panel_of(blocks, type, 1);
            assert_exact_product(kernels, &weights, values);
        }
    }
}

/* The weights of -32 and scales of -128 that no repeated byte gives. AVX2 multiplies the two as
 * integers. */
static void the_largest_scaled_sums_do_not_overflow(void **state) {
    const kernel_set *kernels = kernels_of(state);
    block_q6_k blocks[WIDTH / SUPER_BLOCK];
    fill_blocks((uint8_t *)blocks, TYPE_Q6_K, 0);
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        memset(blocks[i].sc, INT8_MIN, sizeof blocks[i].sc);
    const panel weights = panel_of(blocks, TYPE_Q6_K, 1);
    for (int sign = -1; sign <= 1; sign += 2) {
        float values[WIDTH];
        for (int i = 0; i < WIDTH; i++)
            values[i] = (float)(127 * sign);
        assert_exact_product(kernels, &weights, values);
    }
}

/* Slow gathers work too, but permutes need the processor to have them. */
static void grids_decode_alike_by_every_kind_of_look_up(void **state) {
    kernels_of(state);
    const bool can_permute = cpu_grids.permutes_bytes, gathered = cpu_grids.gathers;
    for (int permutes = 0; permutes <= can_permute; permutes++)
        for (int gathers = 0; gathers <= 1; gathers++) {
            if (permutes == can_permute && gathers == gathered)
                continue; /* the other tests' way */
            cpu_grids.permutes_bytes = permutes;
            cpu_grids.gathers = gathers;
            every_weight_of_the_vectors_is_decoded(state);
            the_largest_sums_do_not_overflow(state);
        }
    cpu_grids.permutes_bytes = can_permute;
    cpu_grids.gathers = gathered;
}

static void inputs_of_any_size_reach_the_output(void **state) {
    const kernel_set *kernels = kernels_of(state);
    float values[WIDTH];
    uint8_t blocks[2 * WIDTH];
    for (int i = 0; i < WIDTH; i++)
        values[i] = 1;
    quant_format_of(TYPE_Q4_0)->encode(blocks, values, WIDTH);
    const panel ones = panel_of(blocks, TYPE_Q4_0, 1);

    const float inputs[] = {0, 1e-44F, 1e-30F, -7e4F, 1e35F, INFINITY, -INFINITY, NAN};
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        memset(values, 0, sizeof values);
        values[77] = inputs[i];
        const float product = *multiply(kernels, &ones, values);
        if (isfinite(inputs[i]))
            assert_true(fabsf(product - inputs[i]) <= 1e-6F * fabsf(inputs[i]) + 1e-36F);
        else
            assert_false(isfinite(product));
    }
}

static void silu_is_accurate_everywhere(void **state) {
    const kernel_set *kernels = kernels_of(state);
    float gates[WIDTH], ups[WIDTH], inputs[WIDTH] = {NAN, INFINITY, -INFINITY, 1e30F, -1e30F};
    for (int i = 0; i < WIDTH; i++) {
        gates[i] = inputs[i] = i < 5 ? inputs[i] : (float)(2 * i - WIDTH) * 0.23F;
        ups[i] = 3;
    }
    kernels->activate(gates, ups, 0, WIDTH);
    for (int i = 0; i < WIDTH; i++) {
        const double expected = 3.0 * inputs[i] / (1 + exp(-(double)inputs[i]));
        if (isfinite(inputs[i]))
            assert_true(fabs(gates[i] - expected) <= 1e-6 * fabs(expected) + 1e-30);
        else
            assert_false(isfinite(gates[i]));
    }
}

static op_data run_on_threads(const case_data *data, int n_threads) {
    gloam_error error;
    backend *cpu;
    assert_ok(cpu_open(&cpu, &(backend_options){.n_threads = n_threads}, &error), &error);
    op_data result;
    assert_ok(op_data_clone(&result, NULL, &data->start, BUFFER_WRITTEN, &error), &error);
    op_data view = {.op = result.op, .extent = result.extent, .home = cpu};
    assert_ok(selector_choose(&view.op, &(selector){.backend = cpu}, &error), &error);
    assert_ok(op_data_run(&view, view.op.variant, false, &error), &error);
    cpu->close(cpu);
    return result;
}

static void assert_threads_agree(check_case shape) {
    gloam_error error;
    case_data data;
    assert_ok(case_fill(&data, &shape, 1, &error), &error);
    op_data expected = run_on_threads(&data, 1);
    for (int n_threads = 3; n_threads <= 12; n_threads *= 4) {
        op_data actual = run_on_threads(&data, n_threads);
        assert_string_equal(compare_bits(&expected, &actual).fault, "");
        op_data_close(&actual);
    }
    op_data_close(&expected);
    case_free(&data);
}

static void bits_do_not_depend_on_the_threads(void **state) {
    (void)state;
    const case_rows passes[] = {
        {PASS_DECODE, 1, 1, 700}, {PASS_DECODE, 6, 3, 300}, {PASS_PREFILL, 37, 1, 70}};
    const matrix pair[] = {shape_matrix(TYPE_Q4_K, 512, 333, 1),
                           shape_matrix(TYPE_F16, 512, 70, 1)};
    const matrix narrow[] = {shape_matrix(TYPE_Q8_0, 512, 20, 1), pair[1]};
    const ffn routed = shape_ffn(TYPE_Q2_K, TYPE_Q2_K, TYPE_Q3_K, 256, 256, 8);
    const ffn shared = shape_ffn(TYPE_Q8_0, TYPE_Q6_K, TYPE_BF16, 256, 96, 1);
    for (size_t i = 0; i < COUNT_OF(passes); i++) {
        assert_threads_agree(shape_project(passes[i], COUNT_OF(pair), pair));
        assert_threads_agree(shape_project(passes[i], COUNT_OF(narrow), narrow));
        assert_threads_agree(shape_experts(passes[i], routed, 3, shared));
        assert_threads_agree(
            shape_attend(passes[i], (attention_shape){5, 96, 64, 32, 64}, TYPE_F16, TYPE_Q5_0));
        assert_threads_agree(shape_index(passes[i], (indexer_shape){64, 32, 3, 48}, TYPE_Q8_0));
        assert_threads_agree(
            shape_pooled_index(passes[i], (indexer_shape){64, 0, 3, 48}, TYPE_F16));
        assert_threads_agree(shape_linear(passes[i], 5, 24));
        assert_threads_agree(shape_streams(passes[i], 600, STREAMS_UPDATE));
    }
}

#define WITH(set, needs, title, test)                                                              \
    {#test " with " #set, test, NULL, NULL, (void *)&set##_kernels},
#define EACH_SET_TESTS                                                                             \
    KERNEL_SETS(WITH, every_weight_of_the_vectors_is_decoded)                                      \
    KERNEL_SETS(WITH, every_weight_of_the_table_types_is_decoded)                                  \
    KERNEL_SETS(WITH, grids_decode_alike_by_every_kind_of_look_up)                                 \
    KERNEL_SETS(WITH, a_batch_has_the_bits_of_its_rows)                                            \
    KERNEL_SETS(WITH, the_largest_sums_do_not_overflow)                                            \
    KERNEL_SETS(WITH, the_largest_scaled_sums_do_not_overflow)                                     \
    KERNEL_SETS(WITH, inputs_of_any_size_reach_the_output)                                         \
    KERNEL_SETS(WITH, silu_is_accurate_everywhere)

int main(void) {
    const struct CMUnitTest tests[] = {
        EACH_SET_TESTS cmocka_unit_test(bits_do_not_depend_on_the_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
