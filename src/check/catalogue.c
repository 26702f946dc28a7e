/* The cases of the conformance suite. */
#include <stdlib.h>

#include "base/sizes.h"
#include "check/cases.h"
#include "quant/subblocks.h"

static const attention_shape TINY_ATTENTION = {4, 64, 32, 32, 64};

static case_rows decode(int32_t n_rows) {
    return (case_rows){PASS_DECODE, n_rows, n_rows, 0};
}

static case_rows decode_at(int32_t depth, int32_t n_rows, int32_t n_sequences) {
    return (case_rows){PASS_DECODE, n_rows, n_sequences, depth};
}

static case_rows prefill_at(int32_t depth, int32_t n_rows) {
    return (case_rows){PASS_PREFILL, n_rows, 1, depth};
}

static case_rows prefill(int32_t n_rows) {
    return prefill_at(0, n_rows);
}

enum { N_DECODE_SIZES = 4, N_SIZES = 7 };

static case_rows usual_size(size_t i) {
    static const int32_t n_rows[N_SIZES] = {1, 3, 9, 32, 1, 70, 300};
    return i % N_SIZES < N_DECODE_SIZES ? decode(n_rows[i % N_SIZES])
                                        : prefill(n_rows[i % N_SIZES]);
}

/* Decode for an even `i` and prefill for an odd one, in sizes that change with `i`. */
static case_rows either_pass(size_t i) {
    return i % 2 ? prefill(i % 8 == 7 ? 1 : 70) : usual_size(i / 2 % N_DECODE_SIZES);
}

static void add(case_list *list, check_case c, unsigned traits) {
    if (list->count == list->capacity) {
        const size_t capacity = MAX(256, 2 * list->capacity);
        check_case *grown = realloc(list->at, capacity * sizeof *grown);
        if (!grown) {
            list->out_of_memory = true;
            return;
        }
        list->at = grown;
        list->capacity = capacity;
    }
    c.traits = traits;
    list->at[list->count++] = c;
}

static ffn plain_ffn(tensor_type type, int32_t width, int32_t hidden, int32_t n_planes) {
    return shape_ffn(type, type, type, width, hidden, n_planes);
}

static check_case project_one(case_rows rows, tensor_type type, int32_t n_in, int32_t n_out) {
    const matrix m = shape_matrix(type, n_in, n_out, 1);
    return shape_project(rows, 1, &m);
}

static check_case without_norm(check_case c) {
    rms_norm *norm = c.shape.kind == OP_PROJECT   ? &c.shape.project.norm
                     : c.shape.kind == OP_EXPERTS ? &c.shape.experts.norm
                     : c.shape.kind == OP_ROUTE   ? &c.shape.route.norm
                                                  : &c.shape.normalize.norm;
    norm->weight = NULL;
    return c;
}

static check_case accumulating(check_case c) {
    c.shape.project.accumulate = true;
    return without_norm(c);
}

static check_case selecting(check_case c, int32_t top_k) {
    c.shape.attend.selected = shape_selection(top_k);
    return c;
}

static check_case by_softmax(check_case c) {
    c.shape.route.softmax = true;
    c.shape.route.bias = NULL;
    return c;
}

static check_case without_biases(check_case c) {
    grouped_op *grouped = &c.shape.grouped;
    grouped->queries.bias = grouped->keys.bias = grouped->values.bias = NULL;
    return c;
}

static check_case without_head_norms(check_case c) {
    c.shape.grouped.queries.norm.weight = c.shape.grouped.keys.norm.weight = NULL;
    return c;
}

static check_case with_probabilities(check_case c) {
    c.shape.sample.probabilities = OP_PRESENT;
    return c;
}

static void add_weight_type(case_list *list, tensor_type type) {
    const quant_format *format = quant_format_of(type);
    const bool short_blocks = format->block_weights <= 32;
    const int32_t narrow = short_blocks ? 96 : 256, wide = short_blocks ? 192 : 512;
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = either_pass(2 * (size_t)type + pass);
        const case_rows several = pass ? prefill(70) : decode(3);
        add(list, shape_embed(several, shape_matrix(type, wide, 37, 1)), 0);
        add(list, project_one(rows, type, 768, 64), 0);
        add(list, accumulating(project_one(several, type, narrow, 37)), 0);
        add(list, without_norm(project_one(pass ? prefill(9) : decode(1), type, 512, 48)),
            TRAIT_HUGE);
        add(list, project_one(pass ? prefill(5) : decode(2), type, 256, 32), TRAIT_NAN);
        add(list,
            shape_experts(pass ? prefill(21) : decode(3), plain_ffn(type, wide, narrow, 4), 2,
                          plain_ffn(type, wide, narrow, 1)),
            0);
    }
    const case_rows batches[] = {decode(1), decode(8), prefill(1), prefill(8), prefill(64)};
    for (size_t i = 0; format->encode && i < COUNT_OF(batches); i++)
        add(list, without_norm(project_one(batches[i], type, 256, 16)), TRAIT_SUM_131072);
}

/* These differ from the other types in their decoders alone, so a few cases will do. */
static void add_table_type(case_list *list, tensor_type type) {
    const int32_t width = quant_format_of(type)->block_weights < 256 ? 320 : 512;
    add(list, shape_embed(decode(2), shape_matrix(type, width, 5, 1)), 0);
    add(list, project_one(decode(1), type, width, 21), 0);
    add(list, project_one(prefill(9), type, width, 21), 0);
    if (type == TYPE_NVFP4 || type == TYPE_IQ2_KL || type == TYPE_IQ5_KS || type == TYPE_IQ3_KT)
        for (size_t pass = 0; pass < 2; pass++)
            add(list,
                shape_experts(pass ? prefill(9) : decode(2), plain_ffn(type, 256, 256, 3), 2,
                              NO_FFN),
                0);
}

static void add_normalize(case_list *list) {
    static const int32_t widths[N_SIZES] = {6144, 32, 96, 2048, 6144, 192, 256};
    for (size_t i = 0; i < N_SIZES; i++) {
        check_case c = shape_normalize(usual_size(i), widths[i]);
        add(list, i % 2 ? without_norm(c) : c, 0);
        c.shape.normalize.sources = NULL;
        c.shape.normalize.out_stride *= 2;
        add(list, c, i % 4 == 1 ? TRAIT_NAN : i % 3 == 2 ? TRAIT_HUGE : 0);
    }
}

static void add_project(case_list *list) {
    const matrix mixed[] = {
        shape_matrix(TYPE_Q4_K, 512, 72, 1), shape_matrix(TYPE_Q8_0, 512, 19, 1),
        shape_matrix(TYPE_Q6_K, 512, 130, 1), shape_matrix(TYPE_F32, 512, 32, 1)};
    const matrix flash[] = {shape_matrix(TYPE_Q4_K, 2048, 768, 1),
                            shape_matrix(TYPE_Q8_0, 2048, 576, 1)};
    const matrix glm52[] = {
        shape_matrix(TYPE_Q2_K, 6144, 2048, 1), shape_matrix(TYPE_Q4_K, 6144, 576, 1),
        shape_matrix(TYPE_Q8_0, 6144, 128, 1), shape_matrix(TYPE_F32, 6144, 32, 1)};
    for (size_t i = 0; i < N_SIZES; i++) {
        const case_rows rows = usual_size(i);
        const check_case several = shape_project(rows, 4 - (int32_t)i % 3, mixed);
        add(list, i % 2 ? accumulating(several) : several, 0);
        add(list, project_one(rows, i % 2 ? TYPE_Q8_0 : TYPE_F16, 32, 13), 0);
        add(list, project_one(rows, i % 2 ? TYPE_Q5_0 : TYPE_Q4_0, 192, 270), 0);
        add(list, shape_project(rows, 2, flash), TRAIT_LARGE);
    }
    const case_rows batches[] = {decode(1), decode(9), prefill(300)};
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        const case_rows rows = batches[i];
        add(list, project_one(rows, TYPE_Q4_K, 768, 5120), TRAIT_LARGE);
        add(list, accumulating(project_one(rows, TYPE_Q4_K, 5120, 2048)), TRAIT_LARGE);
        add(list, project_one(rows, TYPE_Q6_K, 2048, 4840), TRAIT_LARGE);
        add(list, shape_project(rows, 4, glm52), TRAIT_LARGE);
        add(list, accumulating(project_one(rows, TYPE_Q3_K, 16384, 768)), TRAIT_LARGE);
    }
    add(list, project_one(decode(1), TYPE_Q6_K, 256, 154880), TRAIT_LARGE);
}

static void add_experts(case_list *list) {
    const ffn small = plain_ffn(TYPE_Q8_0, 192, 96, 10), shared = plain_ffn(TYPE_Q8_0, 192, 96, 1);
    const ffn mixed = shape_ffn(TYPE_Q4_K, TYPE_Q5_K, TYPE_Q6_K, 256, 256, 4);
    const ffn narrow = shape_ffn(TYPE_F16, TYPE_Q4_0, TYPE_Q5_0, 256, 32, 1);
    for (int32_t n_slots = 1; n_slots <= 8; n_slots++)
        add(list, shape_experts(usual_size(n_slots % N_DECODE_SIZES), small, n_slots, shared), 0);
    for (size_t i = 0; i < N_SIZES; i++) {
        const case_rows rows = usual_size(i);
        const ffn tiny = plain_ffn(TYPE_Q4_0, 96, 32, 70);
        add(list, shape_experts(rows, small, 2, shared), TRAIT_SKEWED);
        add(list, shape_experts(rows, tiny, 8 - (int32_t)i, NO_FFN), TRAIT_SLOTS_OFF);
        add(list, shape_experts(rows, NO_FFN, 0, i % 2 ? narrow : shared), 0);
    }
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = pass ? prefill(19) : decode(3);
        add(list, shape_experts(rows, mixed, 2, narrow), 0);
        add(list, shape_experts(rows, mixed, 1, plain_ffn(TYPE_Q8_0, 256, 512, 1)), 0);
        add(list, shape_experts(rows, mixed, 3, plain_ffn(TYPE_Q6_K, 256, 256, 1)),
            TRAIT_SLOTS_OFF);
        add(list, shape_experts(rows, small, 8, shared), TRAIT_NAN);
        add(list, without_norm(shape_experts(rows, small, 2, shared)), TRAIT_HUGE_PRODUCTS);
        add(list, without_norm(shape_experts(rows, mixed, 2, NO_FFN)), TRAIT_HUGE_PRODUCTS);
        add(list, without_norm(shape_experts(rows, small, 2, shared)), TRAIT_HUGE);
    }
}

static void add_real_experts(case_list *list) {
    const ffn flash = shape_ffn(TYPE_Q4_K, TYPE_Q4_K, TYPE_Q6_K, 2048, 1536, 5);
    const ffn flash_shared = shape_ffn(TYPE_Q4_K, TYPE_Q4_K, TYPE_Q6_K, 2048, 1536, 1);
    const ffn glm52 = shape_ffn(TYPE_Q2_K, TYPE_Q2_K, TYPE_Q3_K, 6144, 2048, 3);
    const ffn glm52_shared = plain_ffn(TYPE_Q4_K, 6144, 2048, 1);
    const ffn glm52_thin = shape_ffn(TYPE_Q2_K, TYPE_Q2_K, TYPE_Q3_K, 6144, 256, 9);
    add(list, shape_experts(decode(1), flash, 4, flash_shared), TRAIT_LARGE);
    add(list, shape_experts(decode(1), glm52, 2, glm52_shared), TRAIT_LARGE);
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = pass ? prefill(300) : decode(9);
        add(list, shape_experts(rows, flash, 2, flash_shared), TRAIT_LARGE | TRAIT_SKEWED);
        add(list, shape_experts(pass ? prefill(70) : decode(3), glm52, 1, NO_FFN), TRAIT_LARGE);
        add(list, shape_experts(pass ? prefill(70) : decode(32), glm52_thin, 8, NO_FFN),
            TRAIT_LARGE);
        add(list,
            shape_experts(pass ? prefill(70) : decode(1), NO_FFN, 0,
                          plain_ffn(TYPE_Q4_K, 2048, 10240, 1)),
            TRAIT_LARGE);
    }
}

static void add_route(case_list *list) {
    for (size_t i = 0; i < N_SIZES; i++) {
        const case_rows rows = usual_size(i);
        add(list, shape_route(rows, 2048, 64, 4), i < 2 ? 0 : TRAIT_LARGE);
        add(list, shape_route(rows, 6144, 256, 8), TRAIT_LARGE);
        check_case awkward = shape_route(rows, 96, 13, 1 + (int32_t)i);
        awkward.shape.route.normalize = i % 3 != 1;
        awkward.shape.route.min_share = i < 2 ? 0 : 0.9F / (1 + (float)i);
        add(list, awkward, 0);
    }
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = pass ? prefill(9) : decode(3);
        add(list, shape_route(rows, 32, MAX_EXPERTS, MAX_EXPERTS_USED), 0);
        add(list, shape_route(rows, 192, 4, 4), 0);
        add(list, shape_route(rows, 256, 4, 2), TRAIT_CLOSE_BIASES);
        add(list, shape_route(rows, 256, 64, 4), TRAIT_NAN);
        check_case unbiased = without_norm(shape_route(rows, 256, 70, 2));
        unbiased.shape.route.bias = NULL;
        add(list, unbiased, TRAIT_FALLING_LOGITS);
        add(list, unbiased, TRAIT_TIES);
        add(list, by_softmax(unbiased), TRAIT_TIES);
        check_case softmax = by_softmax(shape_route(rows, 256, 128, 8));
        add(list, softmax, 0);
        add(list, softmax, TRAIT_NAN);
        softmax.shape.route.normalize = false;
        add(list, softmax, 0);
    }
}

static void add_latent_type(case_list *list, tensor_type cache) {
    const attention_shape real_rows = {5, 512, 192, 64, 256};
    add(list, shape_attend(decode_at(130, 3, 2), real_rows, cache, TYPE_Q8_0), 0);
    add(list, shape_attend(prefill_at(61, 9), real_rows, cache, TYPE_Q8_0), 0);
    check_case before_selecting = shape_attend(prefill_at(61, 9), real_rows, cache, TYPE_Q8_0);
    before_selecting.shape.attend.selected.top_k = 70;
    add(list, before_selecting, 0);
    add(list, selecting(shape_attend(decode_at(300, 2, 1), real_rows, cache, TYPE_F16), 70), 0);
    add(list, selecting(shape_attend(prefill_at(66, 9), real_rows, cache, TYPE_F16), 70), 0);
    add(list, shape_attend(decode_at(200, 9, 4), TINY_ATTENTION, cache, TYPE_Q5_0), 0);
    add(list, selecting(shape_attend(prefill(70), TINY_ATTENTION, cache, TYPE_Q5_0), 8), 0);
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = pass ? prefill_at(60, 70) : decode_at(63, 9, 3);
        check_case store_only = shape_attend(rows, real_rows, cache, TYPE_F16);
        store_only.shape.attend.queries = store_only.shape.attend.out = NULL;
        add(list, store_only, 0);
    }
    add(list, shape_attend(decode_at(4100, 1, 1), FLASH_ATTENTION, cache, TYPE_Q8_0), TRAIT_LARGE);
}

static void add_attend(case_list *list) {
    const attention_shape awkward[] = {
        {1, 32, 32, 32, 32}, {5, 160, 96, 32, 40}, {20, 64, 32, 32, 64}, {64, 64, 32, 32, 32}};
    const case_rows batches[] = {decode_at(0, 1, 1),    decode_at(64, 3, 1), decode_at(700, 9, 9),
                                 decode_at(100, 32, 5), prefill(1),          prefill_at(127, 1),
                                 prefill_at(50, 70),    prefill(300)};
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        const attention_shape shape = awkward[(i + 1) % COUNT_OF(awkward)];
        const attention_shape other = awkward[i % 2];
        const unsigned large = batches[i].n_rows > 1 ? TRAIT_LARGE : 0;
        add(list, shape_attend(batches[i], shape, TYPE_F16, i % 2 ? TYPE_F16 : TYPE_Q8_0), 0);
        add(list, selecting(shape_attend(batches[i], other, TYPE_F16, TYPE_Q4_0), 37), 0);
        add(list, shape_attend(batches[i], FLASH_ATTENTION, TYPE_F16, TYPE_Q8_0), large);
    }
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = pass ? prefill_at(90, 5) : decode_at(90, 3, 2);
        check_case attend_only = shape_attend(rows, TINY_ATTENTION, TYPE_F16, TYPE_BF16);
        add(list, attend_only, TRAIT_NAN);
        attend_only.shape.attend.latents = NULL;
        add(list, attend_only, 0);
        add(list, selecting(attend_only, 64), pass ? 0 : TRAIT_FEW_SELECTED);
        check_case k_quants = shape_attend(rows, (attention_shape){3, 512, 192, 64, 256}, TYPE_F16,
                                           pass ? TYPE_F32 : TYPE_Q5_0);
        k_quants.shape.attend.value_up = shape_matrix(pass ? TYPE_Q6_K : TYPE_Q4_K, 512, 256, 3);
        add(list, k_quants, 0);
    }
    const attention_shape long_heads = {3, 64, 288, 32, 40};
    add(list, shape_attend(decode_at(40, 2, 2), long_heads, TYPE_F16, TYPE_Q8_0), 0);
    const case_rows deep[] = {decode_at(3000, 3, 1), decode_at(2500, 9, 4), prefill_at(2010, 70)};
    for (size_t i = 0; i < COUNT_OF(deep); i++) {
        add(list, shape_attend(deep[i], FLASH_ATTENTION, TYPE_F16, TYPE_Q8_0), TRAIT_LARGE);
        add(list, selecting(shape_attend(deep[i], GLM52_ATTENTION, TYPE_F16, TYPE_Q8_0), 2048),
            TRAIT_LARGE);
    }
    add(list, shape_attend(prefill_at(100, 600), FLASH_ATTENTION, TYPE_F16, TYPE_Q8_0),
        TRAIT_LARGE);
    const attention_shape one_head = {1, 512, 192, 64, 256};
    add(list, shape_attend(prefill_at(3950, 300), one_head, TYPE_F16, TYPE_Q8_0), TRAIT_LARGE);
    add(list, shape_attend(prefill_at(65500, 3), one_head, TYPE_F16, TYPE_Q8_0), TRAIT_LARGE);
    add(list, shape_attend(decode_at(4400, 5, 4), one_head, TYPE_F16, TYPE_Q8_0),
        TRAIT_SHARED_PREFIX);
    const case_rows long_batches[] = {decode_at(5000, 12, 6), decode_at(20000, 9, 9)};
    for (size_t i = 0; i < COUNT_OF(long_batches); i++)
        add(list, shape_attend(long_batches[i], FLASH_ATTENTION, TYPE_F16, TYPE_Q8_0),
            TRAIT_SHARED_PREFIX | TRAIT_LARGE);
    add(list, shape_attend(decode_at(200, 1, 1), GLM52_ATTENTION, TYPE_F16, TYPE_Q8_0),
        TRAIT_LARGE);
    add(list, shape_attend(prefill(70), GLM52_ATTENTION, TYPE_F16, TYPE_Q8_0), TRAIT_LARGE);
}

static const grouped_shape GLM45_HEADS = {96, 8, 128, 64, true};
static const grouped_shape QWEN3_HEADS = {32, 4, 128, 128, true};
static const grouped_shape SMOLLM_HEADS = {9, 3, 64, 64, false};

static void add_grouped_type(case_list *list, tensor_type cache) {
    const grouped_shape wide = {12, 1, 128, 64, true};
    add(list, shape_grouped(decode_at(300, 3, 2), wide, cache), 0);
    add(list, shape_grouped(prefill_at(61, 9), wide, cache), 0);
    add(list, without_biases(shape_grouped(decode_at(130, 9, 4), SMOLLM_HEADS, cache)), 0);
    add(list, without_head_norms(shape_grouped(prefill(70), SMOLLM_HEADS, cache)), 0);
    for (size_t pass = 0; pass < 2; pass++) {
        check_case store_only =
            shape_grouped(pass ? prefill_at(60, 9) : decode_at(63, 9, 3), SMOLLM_HEADS, cache);
        store_only.shape.grouped.queries = (head_inputs){0};
        store_only.shape.grouped.out = NULL;
        add(list, store_only, 0);
    }
    add(list, shape_grouped(decode_at(9000, 1, 1), QWEN3_HEADS, cache), TRAIT_LARGE);
    add(list, shape_grouped(prefill_at(1000, 70), QWEN3_HEADS, cache), TRAIT_LARGE);
}

static void add_grouped(case_list *list) {
    const grouped_shape awkward[] = {
        {2, 2, 32, 16, false}, {20, 1, 40, 24, true}, {10, 2, 96, 96, true}, {1, 1, 64, 32, true}};
    const case_rows batches[] = {decode_at(0, 1, 1),    decode_at(64, 3, 1), decode_at(700, 2, 2),
                                 decode_at(100, 32, 5), prefill(1),          prefill_at(50, 70),
                                 prefill_at(127, 1),    prefill(300)};
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        const unsigned large = batches[i].n_rows > 1 ? TRAIT_LARGE : 0;
        add(list, shape_grouped(batches[i], awkward[i % COUNT_OF(awkward)], TYPE_F16), 0);
        add(list, without_head_norms(shape_grouped(batches[i], GLM45_HEADS, TYPE_F16)), large);
        add(list, without_biases(shape_grouped(batches[i], QWEN3_HEADS, TYPE_F16)), large);
    }
    add(list, shape_grouped(decode_at(90, 3, 2), SMOLLM_HEADS, TYPE_F16), TRAIT_NAN);
    add(list, shape_grouped(prefill_at(90, 5), SMOLLM_HEADS, TYPE_F16), TRAIT_NAN);
    add(list, shape_grouped(prefill_at(1100, 3), SMOLLM_HEADS, TYPE_F16), 0);
    add(list, shape_grouped(prefill_at(500, 600), awkward[3], TYPE_F16), TRAIT_LARGE);
    add(list, shape_grouped(decode_at(2500, 9, 4), GLM45_HEADS, TYPE_F16), TRAIT_LARGE);
    add(list, shape_grouped(decode_at(40000, 2, 1), SMOLLM_HEADS, TYPE_F16), TRAIT_LARGE);
    add(list, shape_grouped(prefill_at(100, 600), GLM45_HEADS, TYPE_F16), TRAIT_LARGE);
}

/* A vision encoder stores all keys first, and then attends without a mask. */
static void add_unmasked(case_list *list, case_rows rows, grouped_shape heads, unsigned traits) {
    check_case c = without_head_norms(shape_grouped(rows, heads, TYPE_F16));
    c.shape.grouped.rope = (rope){0};
    c.shape.grouped.keys = c.shape.grouped.values = (head_inputs){0};
    add(list, c, traits | TRAIT_UNMASKED);
}

static void add_vision(case_list *list) {
    add_unmasked(list, prefill_at(84, 12), (grouped_shape){2, 2, .head_dims = 32}, 0);
    add_unmasked(list, prefill_at(20, 76), (grouped_shape){1, 1, .head_dims = 64}, 0);
    add_unmasked(list, prefill_at(900, 300), (grouped_shape){16, 16, .head_dims = 64}, TRAIT_LARGE);
    const epilogue_op steps[] = {
        {OP_PRESENT, 1, 200, .bias = OP_PRESENT},
        {OP_PRESENT, 16, 64, OP_PRESENT, EXAMPLE_NORM, .rotations = OP_PRESENT},
        {OP_PRESENT, 1, 4096, .norm = EXAMPLE_NORM, .norm_bias = OP_PRESENT, .gelu = true},
        {OP_PRESENT, 1, 136, OP_PRESENT, .gates = OP_PRESENT, .gate_bias = OP_PRESENT, .limit = 1},
        {OP_PRESENT, 1, 64, .gates = OP_PRESENT, .limit = 10}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        check_case c = shape_example(prefill(5), OP_EPILOGUE);
        c.shape.epilogue = steps[i];
        add(list, c, i == 3 ? TRAIT_NAN : 0);
    }
}

static void add_index_type(case_list *list, tensor_type cache, size_t turn) {
    const struct {
        case_rows rows;
        indexer_shape shape;
        unsigned traits;
    } shapes[] = {{decode_at(0, 1, 1), {128, 64, 32, 2048}, 0},
                  {decode_at(200, 1, 1), {128, 64, 32, 64}, 0},
                  {decode_at(62, 3, 1), {64, 32, 8, 64}, 0},
                  {decode_at(300, 9, 4), {32, 32, 1, 8}, 0},
                  {decode_at(90, 32, 32), {96, 32, 5, 17}, 0},
                  {decode_at(150, 3, 2), {192, 64, 20, 1}, 0},
                  {decode_at(400, 3, 1), {128, 64, 32, 100}, TRAIT_TIES},
                  {prefill_at(129, 1), {128, 64, 64, 33}, 0},
                  {prefill(70), {64, 32, 8, 8}, 0},
                  {prefill_at(70, 9), {128, 64, 32, 40}, 0},
                  {prefill_at(200, 5), {64, 32, 5, 50}, TRAIT_TIES},
                  {prefill_at(30, 300), {32, 16, 4, 64}, TRAIT_LARGE},
                  {decode_at(4100, 1, 1), {128, 64, 32, 2048}, TRAIT_LARGE},
                  {prefill_at(2030, 70), {128, 64, 32, 2048}, TRAIT_LARGE}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        add(list, shape_index(shapes[i].rows, shapes[i].shape, cache), shapes[i].traits);
    check_case store_only =
        shape_index(turn % 2 ? prefill_at(60, 70) : decode_at(63, 9, 3), shapes[0].shape, cache);
    store_only.shape.index.queries = NULL;
    add(list, store_only, 0);
}

static void add_index(case_list *list) {
    for (size_t i = 0; i < COUNT_OF(INDEX_CACHES); i++)
        add_index_type(list, INDEX_CACHES[i], i);
    const indexer_shape real = GLM52_INDEXER, tiny = {64, 32, 8, 64};
    add(list, shape_index(decode_at(100, 3, 1), tiny, TYPE_F16), TRAIT_NAN);
    add(list, shape_index(prefill_at(100, 3), tiny, TYPE_F16), TRAIT_NAN);
    /* Long rows, of which a kernel may look closely at only some candidates. */
    const indexer_shape narrow = {32, 16, 2, 500}, greedy = {32, 16, 2, 4096};
    add(list, shape_index(decode_at(6200, 1, 1), narrow, TYPE_F16), 0);
    add(list, shape_index(decode_at(131068, 9, 1), narrow, TYPE_F16), TRAIT_LARGE | TRAIT_TIES);
    add(list, shape_index(prefill_at(163836, 9), greedy, TYPE_F16), TRAIT_LARGE);
    add(list, shape_index(decode_at(17000, 3, 3), real, TYPE_F16), TRAIT_LARGE);
    add(list, shape_index(decode_at(17000, 2, 1), real, TYPE_Q8_0), TRAIT_LARGE | TRAIT_TIES);
    add(list, shape_index(prefill_at(17000, 70), real, TYPE_F16), TRAIT_LARGE);
    add(list, shape_index(decode_at(131100, 1, 1), real, TYPE_Q4_0), TRAIT_LARGE);
    add(list, shape_index(prefill_at(131100, 3), tiny, TYPE_F16), TRAIT_LARGE);
}

static void add_pooled_index(case_list *list) {
    const indexer_shape tiny = {32, 0, 16, 36}, real = {128, 0, 32, 2052};
    const case_rows batches[] = {decode_at(3, 1, 1),   decode_at(33, 6, 1), decode_at(300, 9, 4),
                                 decode_at(258, 3, 1), prefill(45),         prefill_at(253, 19),
                                 prefill_at(131, 1),   decode_at(70, 5, 5), prefill_at(62, 3)};
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        const tensor_type cache = INDEX_CACHES[i % COUNT_OF(INDEX_CACHES)];
        add(list, shape_pooled_index(batches[i], tiny, cache), i % 3 == 2 ? TRAIT_TIES : 0);
    }
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = pass ? prefill_at(61, 9) : decode_at(62, 6, 3);
        check_case c = shape_pooled_index(rows, (indexer_shape){128, 0, 32, 20}, TYPE_F16);
        add(list, c, 0);
        add(list, c, TRAIT_NAN);
        c.shape.index.queries = NULL;
        add(list, c, 0);
    }
    add(list, shape_pooled_index(decode_at(2049, 4, 1), real, TYPE_F16), TRAIT_LARGE);
    add(list, shape_pooled_index(prefill_at(2030, 70), real, TYPE_F16), TRAIT_LARGE);
    add(list, shape_pooled_index(decode_at(131101, 3, 2), real, TYPE_F16), TRAIT_LARGE);
}

static void add_linear(case_list *list) {
    const case_rows batches[] = {decode_at(0, 1, 1), decode_at(2, 5, 1), decode_at(700, 9, 4),
                                 prefill(2),         prefill_at(1, 1),   prefill_at(50, 37)};
    static const int32_t head_dims[] = {32, 20, 64, 8};
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        add(list, shape_linear(batches[i], 3, head_dims[i % COUNT_OF(head_dims)]), 0);
        add(list, shape_linear(batches[i], 64, 128), TRAIT_LARGE);
    }
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = pass ? prefill_at(9, 19) : decode_at(10, 3, 2);
        check_case c = shape_linear(rows, 1, 128);
        c.shape.linear.decay_bound = -5;
        add(list, c, 0);
        add(list, shape_linear(rows, 2, 16), TRAIT_NAN);
    }
    add(list, shape_linear(prefill_at(100, 300), 8, 128), TRAIT_LARGE);
    add(list, shape_linear(prefill_at(7, 1600), 24, 32), TRAIT_LARGE);
}

static void add_streams(case_list *list) {
    for (size_t i = 0; i < 6; i++) {
        const case_rows rows = i % 2 ? prefill(19) : decode(3);
        check_case c = shape_streams(rows, i < 3 ? 72 : 520, (streams_step)(i % 3));
        add(list, c, i == 4 ? TRAIT_NAN : i == 3 ? TRAIT_HUGE : 0);
        add(list, shape_streams(usual_size(i), 4096, STREAMS_UPDATE), TRAIT_LARGE);
        c.shape.streams.weights = c.shape.streams.bias = c.shape.streams.scales = NULL;
        if (c.shape.streams.step == STREAMS_UPDATE)
            add(list, c, 0);
    }
}

/* GLM-5.3-Flash clamps its feed-forward networks, and its latent attention has no RoPE. */
static void add_clamps_and_plain_latents(case_list *list) {
    const attention_shape tiny = {3, 96, 64, 0, 32}, real = {64, 512, 256, 0, 256};
    ffn routed = plain_ffn(TYPE_Q8_0, 192, 96, 4), shared = plain_ffn(TYPE_F16, 192, 96, 1);
    routed.limit = shared.limit = 0.7F;
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = pass ? prefill_at(60, 19) : decode_at(130, 3, 2);
        add(list, shape_experts(rows, routed, 2, shared), 0);
        add(list, shape_experts(rows, routed, 2, NO_FFN), TRAIT_NAN);
        add(list, without_norm(shape_experts(rows, NO_FFN, 0, shared)), 0);
        add(list, shape_attend(rows, tiny, TYPE_F16, TYPE_BF16), 0);
        add(list, selecting(shape_attend(rows, tiny, TYPE_Q4_0, TYPE_Q8_0), 36), 0);
        add(list, shape_attend(rows, real, TYPE_F16, TYPE_Q8_0), TRAIT_LARGE);
        const case_rows deep = pass ? prefill_at(2030, 70) : decode_at(3000, 3, 1);
        add(list, selecting(shape_attend(deep, real, TYPE_F16, TYPE_Q8_0), 2052), TRAIT_LARGE);
    }
}

static void add_sample(case_list *list) {
    for (size_t i = 0; i < 2; i++) {
        const case_rows rows = i ? prefill(12) : decode(32);
        check_case padded = shape_sample(rows, 2013);
        padded.shape.sample.stride = 2048;
        add(list, padded, 0);
        add(list, padded, TRAIT_TIES);
        add(list, with_probabilities(padded), TRAIT_TINY_TEMPERATURES);
        add(list, with_probabilities(padded), 0);
        add(list, with_probabilities(shape_sample(rows, 300)), TRAIT_NAN | TRAIT_GREEDY);
        add(list, shape_sample(rows, 300), TRAIT_TIES | TRAIT_GREEDY);
        add(list, shape_sample(rows, 1000), TRAIT_NAN);
        add(list, shape_sample(rows, 1000), TRAIT_TINY_TEMPERATURES);
        add(list, shape_sample(rows, 4), TRAIT_NAN | TRAIT_GREEDY);
    }
    add(list, shape_sample(decode(1), 154880), TRAIT_LARGE | TRAIT_GREEDY);
    add(list, shape_sample(decode(11), 154880), TRAIT_LARGE);
    add(list, with_probabilities(shape_sample(decode(11), 154880)), TRAIT_LARGE);
    add(list, shape_sample(decode(9), 154880), TRAIT_LARGE | TRAIT_TIES);
    add(list, shape_sample(decode(4), 154880), TRAIT_LARGE | TRAIT_NAN);
}

static void add_examples(case_list *list) {
    for (op_kind kind = 0; kind < OP_KIND_COUNT; kind++) {
        add(list, shape_example(decode_at(70, 4, 2), kind), 0);
        add(list, shape_example(prefill_at(40, 33), kind), 0);
    }
}

/* For back ends that decode more than 32 rows at once. */
static void add_large_batches(case_list *list) {
    const ffn routed = shape_ffn(TYPE_Q4_K, TYPE_Q4_K, TYPE_Q6_K, 256, 256, 4);
    for (op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        add(list, shape_example(decode_at(90, 70, 35), kind), 0);
    add(list, project_one(decode(100), TYPE_Q4_K, 512, 72), 0);
    add(list, shape_experts(decode(100), routed, 2, plain_ffn(TYPE_Q8_0, 256, 96, 1)), 0);
    const case_rows rows = decode_at(2500, 100, 25);
    add(list, project_one(rows, TYPE_Q4_K, 5120, 2048), TRAIT_LARGE);
    add(list, shape_route(rows, 2048, 64, 4), TRAIT_LARGE);
    add(list, shape_experts(rows, plain_ffn(TYPE_Q4_K, 2048, 1536, 8), 4, NO_FFN), TRAIT_LARGE);
    add(list, shape_attend(rows, FLASH_ATTENTION, TYPE_F16, TYPE_Q8_0), TRAIT_LARGE);
    add(list, shape_index(rows, GLM52_INDEXER, TYPE_F16), TRAIT_LARGE);
    add(list, shape_grouped(rows, QWEN3_HEADS, TYPE_F16), TRAIT_LARGE);
    add(list, shape_sample(decode(70), 154880), TRAIT_LARGE);
}

static void add_outliers(case_list *list) {
    const ffn routed = plain_ffn(TYPE_Q8_0, 256, 96, 3), dense = plain_ffn(TYPE_Q4_0, 256, 256, 1);
    for (size_t pass = 0; pass < 2; pass++) {
        const case_rows rows = pass ? prefill_at(20, 18) : decode_at(70, 2, 2);
        add(list, project_one(rows, TYPE_Q8_0, 576, 64), TRAIT_OUTLIERS);
        add(list, project_one(rows, TYPE_F16, 576, 64), TRAIT_OUTLIERS);
        add(list, shape_experts(rows, routed, 2, dense), TRAIT_OUTLIERS);
        add(list, shape_attend(rows, TINY_ATTENTION, TYPE_Q8_0, TYPE_Q8_0), TRAIT_OUTLIERS);
        add(list, without_head_norms(shape_grouped(rows, SMOLLM_HEADS, TYPE_Q4_0)), TRAIT_OUTLIERS);
    }
}

gloam_status case_catalogue(case_list *list, gloam_error *error) {
    static const tensor_type caches[] = {TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_Q8_0, TYPE_Q4_0};
    *list = (case_list){0};
    for (uint32_t type = 0; type < TYPE_ID_LIMIT; type++)
        if (table_format_of(type).code_bits || is_trellis_type(type))
            add_table_type(list, type);
        else if (quant_format_of(type))
            add_weight_type(list, type);
    add_examples(list);
    add_large_batches(list);
    add_outliers(list);
    add_normalize(list);
    add_project(list);
    add_route(list);
    add_experts(list);
    add_real_experts(list);
    for (size_t i = 0; i < COUNT_OF(caches); i++) {
        add_latent_type(list, caches[i]);
        add_grouped_type(list, caches[i]);
    }
    add_attend(list);
    add_grouped(list);
    add_vision(list);
    add_index(list);
    add_pooled_index(list);
    add_linear(list);
    add_streams(list);
    add_clamps_and_plain_latents(list);
    add_sample(list);
    return list->out_of_memory ? FAIL_MEMORY(error) : GLOAM_OK;
}
