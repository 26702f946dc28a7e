/* A routed expert of any type gives the same bits on the card as on the CPU. If this fails after a
 * change to backend/cpu/kernels, make the same change in backend/cuda/split. */
#include <math.h>
#include <stdlib.h>

#include "backend/open.h"
#include "backend/selector.h"
#include "backend/split/split.h"
#include "base/sizes.h"
#include "quant/synthetic.h"
#include "support/test.h"

enum { N_EXPERTS = 2, N_SLOTS = 2, MAX_ROWS = 134, MAX_WIDTH = 256 };

typedef struct {
    tensor_type types[3];
    int32_t width, n_hidden, n_rows;
    pass_kind card_pass;
    float limit;
} comparison;

static matrix random_planes(tensor_type type, int32_t n_in, int32_t n_out, uint64_t *rng) {
    const size_t plane_bytes = quant_row_bytes(type, n_in) * n_out;
    void *data = malloc(N_EXPERTS * plane_bytes);
    quant_fill_random_rows(data, type, n_in, (size_t)N_EXPERTS * n_out, 2 / sqrtf((float)n_in),
                           rng);
    return (matrix){data, type, n_in, n_out, N_EXPERTS, plane_bytes, true};
}

static void *copy_to(backend *card, const void *data, size_t bytes) {
    gloam_error error;
    void *copy;
    assert_ok(card->allocate(card, &copy, bytes, &error), &error);
    card->write(card, copy, data, bytes);
    return copy;
}

/* The card holds the even layers, and lacks the odd ones. The first row has a slot off. */
static void run_layer(float *x, backend *card, int32_t layer, const ffn *held,
                      const comparison *c) {
    int32_t experts[MAX_ROWS * N_SLOTS];
    float weights[MAX_ROWS * N_SLOTS];
    for (int32_t i = 0; i < c->n_rows * N_SLOTS; i++) {
        experts[i] = i == 0 ? NO_EXPERT : (i + i / 6) % N_EXPERTS;
        weights[i] = i == 0 ? 0 : 1 / (float)(i % 5 + 2);
    }
    const size_t bytes = (size_t)c->n_rows * c->width * sizeof *x;
    op o = {.kind = OP_EXPERTS,
            .pass = layer % 2 == 0 ? c->card_pass : PASS_DECODE,
            .n_rows = c->n_rows,
            .layer = layer,
            .experts = {.x = copy_to(card, x, bytes),
                        .width = c->width,
                        .routes = {copy_to(card, experts, sizeof experts),
                                   copy_to(card, weights, sizeof weights), N_SLOTS},
                        .routed = *held}};
    gloam_error error;
    card->run(card, &(program){.ops = &o, .n_ops = 1}, NULL);
    assert_ok(card->read(card, x, o.experts.x, bytes, &error), &error);
    card->release(card, o.experts.x);
    card->release(card, o.experts.routes.experts);
    card->release(card, o.experts.routes.weights);
}

static void compare_layers(backend *card, const expert_split *split, int32_t first,
                           const comparison *c) {
    static float rows[3][MAX_ROWS * MAX_WIDTH];
    const size_t n = (size_t)c->n_rows * c->width;
    for (size_t i = 0; i < 3; i++)
        quant_fill_random(rows[i], TYPE_F32, n, 1, &(uint64_t){1});
    const uint64_t n_before = split->counts.n_computed_uses;
    run_layer(rows[0], card, first, split->layers[first].held, c);
    assert_int_equal(split->counts.n_computed_uses, n_before);
    run_layer(rows[1], card, first + 1, split->layers[first].held, c);
    assert_int_equal(split->counts.n_computed_uses - n_before, c->n_rows * N_SLOTS - 1);
    assert_memory_not_equal(rows[0], rows[2], n * sizeof(float));
    for (size_t i = 0; split->sides_agree && i < n; i++)
        if (rows[0][i] != rows[1][i])
            fail_msg("%s, %s and %s: value %zu is %a on the card and %a on the CPU",
                     quant_format_of(c->types[0])->name, quant_format_of(c->types[1])->name,
                     quant_format_of(c->types[2])->name, i, rows[0][i], rows[1][i]);
}

/* Adds two layers with the same experts. */
static void add_layers(ffn *held, backend *card, expert_split *split, int32_t first,
                       const comparison *c) {
    gloam_error error;
    uint64_t rng = first;
    ffn host = {.limit = c->limit};
    *held = host;
    matrix *parts[][2] = {
        {&host.gate, &held->gate}, {&host.up, &held->up}, {&host.down, &held->down}};
    for (size_t i = 0; i < 3; i++) {
        *parts[i][0] = random_planes(c->types[i], i < 2 ? c->width : c->n_hidden,
                                     i < 2 ? c->n_hidden : c->width, &rng);
        assert_ok(card->upload(card, parts[i][1], parts[i][0], &error), &error);
        parts[i][0]->is_table = parts[i][1]->is_table = false;
    }
    for (int32_t i = first; i < first + 2; i++) {
        assert_ok(split_add_layer(split, i, &host, (rms_norm){0}, &error), &error);
        split->layers[i].held = held;
        residency_start(&split->layers[i].residents, N_EXPERTS, i == first ? N_EXPERTS : 0);
    }
}

/* All have the same width and rows. */
static void assert_sides_agree(const comparison *list, int32_t count) {
    gloam_error error;
    backend *card;
    if (backend_open(&card, NULL, "cuda", &(backend_options){.n_threads = 1}, &error) != GLOAM_OK)
        skip();
    expert_split split = {.n_layers = 2 * count,
                          .width = list->width,
                          .n_slots = N_SLOTS,
                          .chunk_rows = list->n_rows,
                          .decode_rows = list->n_rows,
                          .fixed = true};
    assert_ok(split_open(&split, 1, &error), &error);
    ffn held[TYPE_ID_LIMIT];
    for (int32_t i = 0; i < count; i++)
        add_layers(&held[i], card, &split, 2 * i, &list[i]);
    assert_ok(split.cpu->reserve(split.cpu, split.cpu_scratch_bytes, &error), &error);
    assert_ok(card->start_split(card, &split, &error), &error);
    for (int32_t i = 0; i < count; i++)
        compare_layers(card, &split, 2 * i, &list[i]);
    card->close(card);
    for (int32_t i = 0; i < split.n_layers; i += 2) {
        const ffn *host = &split.layers[i].host;
        free((void *)host->gate.data), free((void *)host->up.data), free((void *)host->down.data);
    }
    split_close(&split);
}

/* Only `down` shows a difference in the last bit, since the hidden values are rounded to bytes. */
static void every_type_gives_the_same_bits(void **state) {
    (void)state;
    comparison list[TYPE_ID_LIMIT];
    int32_t count = 0;
    for (tensor_type type = 0; type < TYPE_ID_LIMIT; type++)
        if (quant_format_of(type))
            list[count++] = (comparison){{TYPE_F16, TYPE_F32, type}, 64, 512, 2, PASS_DECODE, 0};
    assert_sides_agree(list, count);
}

static void mixed_types_ragged_shapes_and_clamps_give_the_same_bits(void **state) {
    (void)state;
    const comparison list[] = {{{TYPE_Q4_K, TYPE_IQ4_KS, TYPE_F32}, 256, 80, 11, PASS_DECODE, 0},
                               {{TYPE_BF16, TYPE_Q5_0, TYPE_Q4_0}, 256, 96, 11, PASS_PREFILL, 1},
                               {{TYPE_Q4_K, TYPE_Q5_K, TYPE_F16}, 256, 80, 11, PASS_PREFILL, 1}};
    assert_sides_agree(list, COUNT_OF(list));
}

/* Gate and up share a launch here, on tensor cores in prefill and without them in decode. */
static void each_shape_of_run_gives_the_same_bits_in_both_kernels(void **state) {
    (void)state;
    const comparison list[] = {
        {{TYPE_Q4_K, TYPE_Q5_K, TYPE_Q6_K}, 256, 256, 3, PASS_DECODE, 0},
        {{TYPE_Q3_K, TYPE_Q6_K, TYPE_Q2_K}, 256, 256, 3, PASS_PREFILL, 0},
        {{TYPE_Q8_0, TYPE_IQ4_NL, TYPE_Q4_K}, 256, 256, 3, PASS_PREFILL, 1},
        {{TYPE_IQ2_XS, TYPE_IQ2_S, TYPE_IQ1_S}, 256, 256, 3, PASS_PREFILL, 0}};
    assert_sides_agree(list, COUNT_OF(list));
}

static void more_pairs_than_an_item_holds_give_the_same_bits(void **state) {
    (void)state;
    const comparison list[] = {
        {{TYPE_Q8_0, TYPE_Q4_1, TYPE_Q5_1}, 32, 32, MAX_ROWS, PASS_DECODE, 0},
        {{TYPE_Q8_0, TYPE_Q4_1, TYPE_Q5_1}, 32, 32, MAX_ROWS, PASS_PREFILL, 0}};
    assert_sides_agree(list, COUNT_OF(list));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_gives_the_same_bits),
        cmocka_unit_test(mixed_types_ragged_shapes_and_clamps_give_the_same_bits),
        cmocka_unit_test(each_shape_of_run_gives_the_same_bits_in_both_kernels),
        cmocka_unit_test(more_pairs_than_an_item_holds_give_the_same_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
