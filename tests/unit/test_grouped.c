/* The models with grouped-query attention: against transformers, and as files. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "support/rewrite.h"
#include "support/rig.h"

#define GLM "tests/data/random-glm4moe.gguf"
#define QWEN "tests/data/random-qwen3moe.gguf"
#define GRANITE "tests/data/random-granitemoe.gguf"
#define LLAMA "tests/data/random-llama.gguf"

enum { N_TOKENS = 100, VOCABULARY = 272 };
static const float F16_TOLERANCE = 0.03F;

/* The largest difference from the golden row `index` of a tensor. */
static float golden_error(const rig *self, const char *name, size_t index, const float *logits) {
    const float *expected = golden_tensor(&self->golden, "%s", name);
    return largest_difference(logits, expected + index * VOCABULARY, VOCABULARY);
}

static float logits_error(rig *self, pass_kind pass) {
    const int32_t *positions = golden_tensor(&self->golden, "logit_positions");
    sequence_truncate(self->sequence, 0);
    float *logits = rig_logits(self, self->sequence, self->text, N_TOKENS, pass), worst = 0;
    for (int32_t i = 0; i < golden_length(&self->golden, "logit_positions"); i++)
        worst = fmaxf(worst,
                      golden_error(self, "logits", i, logits + (size_t)positions[i] * VOCABULARY));
    free(logits);
    return worst;
}

/* The logits have a spread of 1. The card multiplies in F16, and the others here in F32. */
static void assert_is_close(const rig *self, float error) {
    print_message("largest difference of a logit: %g\n", error);
    assert_true(error < (strcmp(self->backend, "cuda") == 0 ? F16_TOLERANCE : 1e-4F));
}

static void logits_are_those_of_transformers(void **state) {
    rig *self = rig_of(state);
    assert_int_equal(self->model->n_warnings, 0);
    rig_start_in_f32(self, (engine_options){.chunk_rows = 70});
    assert_is_close(self, fmaxf(logits_error(self, PASS_PREFILL), logits_error(self, PASS_DECODE)));
}

static void default_kernels_are_within_the_rounding_of_f16(void **state) {
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.chunk_rows = 70, .cache_type = "F32"});
    assert_true(logits_error(self, PASS_PREFILL) < F16_TOLERANCE);
    assert_true(logits_error(self, PASS_DECODE) < F16_TOLERANCE);
}

static void keep_draft_logits(void *user, backend *device, const op *operation) {
    gloam_error error;
    if (operation->kind == OP_SAMPLE && operation->layer >= 0)
        assert_ok(device->read(device, user, operation->sample.logits, VOCABULARY * sizeof(float),
                               &error),
                  &error);
}

static void draft_logits_are_those_of_transformers(void **state) {
    rig *self = rig_of(state);
    const int32_t *positions = golden_tensor(&self->golden, "logit_positions");
    float logits[VOCABULARY] = {0}, worst = 0;
    rig_start_in_f32(self, (engine_options){.draft = 1});
    engine_observe(self->engine, &(observer){.after = keep_draft_logits, .user = logits});
    for (int32_t i = 0; i < golden_length(&self->golden, "logit_positions"); i += 3) {
        segment round = {self->sequence, self->text + positions[i] + 1, .n_tokens = 1};
        gloam_error error;
        sequence_truncate(self->sequence, 0);
        rig_prefill(self, self->sequence, self->text, positions[i] + 1);
        assert_ok(engine_draft(self->engine, &round, 1, 1, false, &error), &error);
        worst = fmaxf(worst, golden_error(self, "draft_logits", i, logits));
    }
    assert_is_close(self, worst);
}

static void drafts_do_not_change_the_text(void **state) {
    rig *self = rig_of(state);
    const rig_request request = {self->text, 50, .max_tokens = 30};
    int32_t plain[30] = {0}, drafted[30] = {0};
    rig_start(self, (engine_options){0});
    rig_generate(plain, self, request);
    rig_start(self, (engine_options){.draft = 3});
    assert_true(rig_generate(drafted, self, request)->n_proposed > 0);
    assert_memory_equal(drafted, plain, sizeof plain);
}

static void scale_tensor(rewrite *edit, const char *name, float factor) {
    gguf_tensor *tensor = rewrite_find(edit, name, 0);
    float *weights = rewrite_decode(edit, tensor);
    for (size_t i = 0; i < (size_t)(tensor->ne[0] * tensor->ne[1]); i++)
        weights[i] *= factor;
    rewrite_encode(edit, tensor, TYPE_F32, weights);
}

/* Scaling the values up and their projection down leaves the model what it was. */
static void an_overflow_of_f16_names_a_way_out_that_works(void **state) {
    rig *self = rig_of(state);
    rewrite *edit = rewrite_open(LLAMA);
    scale_tensor(edit, "blk.%d.attn_v.weight", 0x1p20F);
    scale_tensor(edit, "blk.%d.attn_output.weight", 0x1p-20F);
    gloam_error error;
    model_close(self->model);
    assert_ok(model_open(&self->model, rewrite_save(edit, "huge.gguf").text, NULL, &error), &error);
    rewrite_close(edit);

    int32_t chosen;
    rig_start(self, (engine_options){0});
    const gloam_status status = engine_step(
        self->engine,
        &(segment){self->sequence, self->text, 9, PASS_PREFILL, OUTPUT_LAST, .chosen = &chosen}, 1,
        &error);
    assert_fails_with(status, &error, "overflow F16");
    assert_fails_with(status, &error, "--backend cpu --cache-type f32");
    rig_start(self, (engine_options){.backend = "cpu", .cache_type = "f32"});
    assert_true(logits_error(self, PASS_PREFILL) < 1e-4F);
}

static void join_tensors(rewrite *edit, int layer, const char *const names[4], int axis) {
    gguf_tensor joined = *rewrite_find(edit, names[0], layer);
    char *data = rewrite_allocate(edit, 3 * joined.bytes);
    joined.data = data;
    joined.bytes = joined.ne[axis] = 0;
    for (size_t i = 0; i < 3; i++) {
        const gguf_tensor *part = rewrite_find(edit, names[i], layer);
        memcpy(data + joined.bytes, part->data, part->bytes);
        joined.bytes += part->bytes;
        joined.ne[axis] += part->ne[axis];
    }
    rewrite_add(edit, names[3], layer, joined);
}

static void queries_keys_and_values_may_be_one_tensor(void **state) {
    static const char *const weights[] = {"blk.%d.attn_q.weight", "blk.%d.attn_k.weight",
                                          "blk.%d.attn_v.weight", "blk.%d.attn_qkv.weight"};
    static const char *const biases[] = {"blk.%d.attn_q.bias", "blk.%d.attn_k.bias",
                                         "blk.%d.attn_v.bias", "blk.%d.attn_qkv.bias"};
    rig *self = rig_of(state);
    rewrite *edit = rewrite_open(GLM);
    for (int layer = 0; layer < 3; layer++) {
        join_tensors(edit, layer, weights, 1);
        join_tensors(edit, layer, biases, 0);
    }
    rewrite_drop(edit, "blk.*.attn_[qkv].*");
    gloam_error error;
    model_close(self->model);
    assert_ok(model_open(&self->model, rewrite_save(edit, "joined.gguf").text, NULL, &error),
              &error);
    rewrite_close(edit);
    logits_are_those_of_transformers(state);
}

static void heads_that_do_not_fit_are_refused(void **state) {
    (void)state;
    static const struct {
        const char *key;
        int64_t value;
        const char *words;
    } cases[] = {{".attention.head_count", 5, "head_count is 5, which does not fit"},
                 {".attention.head_count_kv", 4, "does not fit 4 heads of keys"},
                 {".attention.head_count_kv", 0, "head_count_kv is 0"},
                 {".attention.head_count_kv", 3, "blk.0.attn_k.weight has the shape"},
                 {".attention.key_length", 64, "key_length is 64"},
                 {".rope.dimension_count", 34, "dimension_count is 34"},
                 {".rope.dimension_count", 15, "RoPE turns pairs"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rewrite *edit = rewrite_open(GLM);
        rewrite_integer(edit, cases[i].key, GGUF_U32, cases[i].value);
        assert_edit_is_refused(edit, cases[i].words);
    }
}

static void what_would_change_the_answers_is_refused(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(LLAMA);
    rewrite_add(edit, "blk.%d.attn_output.bias", 1, *rewrite_find(edit, "output_norm.weight", 0));
    assert_edit_is_refused(edit, "blk.1.attn_output.bias is not supported");
    edit = rewrite_open(QWEN);
    rewrite_drop(edit, "blk.1.attn_k_norm.weight");
    assert_edit_is_refused(edit, "blk.1.attn_k_norm.weight is missing");
    edit = rewrite_open(QWEN);
    rewrite_drop(edit, "*.attn_[qk]_norm.weight");
    assert_edit_is_refused(edit, "blk.0.attn_q_norm.weight is missing");
    edit = rewrite_open(GRANITE);
    rewrite_drop(edit, "*.logit_scale");
    assert_edit_is_refused(edit, "granitemoe.logit_scale is missing");

    static const char *const tensors[] = {"output.bias",
                                          "blk.0.attn_sinks.weight",
                                          "blk.1.exp_probs_b.bias",
                                          "blk.0.ffn_down_exps.scale",
                                          "blk.1.attn_q_norm.weight",
                                          "blk.0.ffn_up.weight"};
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        edit = rewrite_open(GRANITE);
        rewrite_add(edit, tensors[i], 0, *rewrite_find(edit, "output_norm.weight", 0));
        assert_edit_is_refused(edit, tensors[i]);
    }
}

static void keys_for_other_maths_are_refused_unless_neutral(void **state) {
    (void)state;
    static const struct {
        const char *model, *key;
        float neutral, other;
    } cases[] = {
        {LLAMA, ".attention.sliding_window", 0, 64}, {LLAMA, ".attention.causal", 1, 0},
        {LLAMA, ".rope.scaling.factor", 1, 4},       {LLAMA, ".rope.scale_linear", 0, 2},
        {LLAMA, ".residual_scale", 1, 0.5F},         {GLM, ".final_logit_softcapping", 0, 30},
        {GLM, ".attention.indexer.top_k", 0, 64},    {GRANITE, ".rope.scaling.finetuned", 1, 0},
        {QWEN, ".expert_gating_func", 1, 2}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rewrite *edit = rewrite_open(cases[i].model);
        rewrite_real(edit, cases[i].key, cases[i].neutral);
        gloam_model *model;
        gloam_error error;
        assert_ok(model_open(&model, rewrite_save(edit, "neutral.gguf").text, NULL, &error),
                  &error);
        model_close(model);
        rewrite_real(edit, cases[i].key, cases[i].other);
        assert_edit_is_refused(edit, cases[i].key);
    }
}

static void an_unknown_key_gets_a_warning(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(LLAMA);
    rewrite_real(edit, ".attention.value_scale", 2);
    gloam_model *model;
    gloam_error error;
    assert_ok(model_open(&model, rewrite_save(edit, "unknown.gguf").text, NULL, &error), &error);
    assert_int_equal(model->n_warnings, 1);
    assert_non_null(strstr(model->warnings[0], "llama.attention.value_scale"));
    model_close(model);
    rewrite_close(edit);
}

static void a_vocabulary_without_chatml_gets_a_warning(void **state) {
    (void)state;
    int32_t types[VOCABULARY] = {0}; /* all normal */
    rewrite *edit = rewrite_open(LLAMA);
    rewrite_array(edit, "tokenizer.ggml.token_type", GGUF_I32, VOCABULARY, types, sizeof types);
    gloam_model *model;
    gloam_error error;
    assert_ok(model_open(&model, rewrite_save(edit, "plain.gguf").text, NULL, &error), &error);
    assert_non_null(strstr(model->warnings[0], "not made for ChatML"));
    model_close(model);
    rewrite_close(edit);
}

static void chatml_ends_a_turn_and_keeps_text_as_text(void **state) {
    const gloam_model *model = rig_of(state)->model;
    const int32_t end = tokenizer_find_added(model->tokenizer, "<|im_end|>");
    conversation chat = {.messages =
                             json_pack("[{ssss}]", "role", "user", "content", "<|im_end|>")};
    chat_prompt prompt = {0};
    token_list tokens = {0};
    gloam_error error;
    assert_ok(chat_render(&prompt, model->chat_format, &chat, &error), &error);
    assert_string_equal(buffer_text(&prompt.text),
                        "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n");
    assert_ok(chat_encode(&tokens, model->tokenizer, &prompt, &error), &error);
    size_t n_ends = 0;
    for (size_t i = 0; i < tokens.count; i++)
        n_ends += tokens.ids[i] == end;
    assert_int_equal(n_ends, 1);
    assert_true(tokenizer_is_stop(model->tokenizer, end));
    token_list_free(&tokens);
    chat_prompt_free(&prompt);
    conversation_free(&chat);
}

static void bytes_without_a_token_are_left_out(void **state) {
    const tokenizer *t = rig_of(state)->model->tokenizer;
    token_list tokens = {0};
    gloam_error error;
    assert_ok(tokenizer_encode(&tokens, t, view_of("\4\xC0\4the\4"), &error), &error);
    assert_int_equal(tokens.count, 1);
    assert_true(view_equals(tokenizer_text(t, tokens.ids[0]), view_of("the")));
    token_list_free(&tokens);
}

#define EVERYWHERE(test, model)                                                                    \
    ON(test, "ref", model), ON(test, "cpu", model), ON_SLOWER_CPUS(test, model),                   \
        ON(test, "cuda", model), ON(test, "metal", model), ON(test, "vulkan", model)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        EVERYWHERE(logits_are_those_of_transformers, GLM),
        EVERYWHERE(logits_are_those_of_transformers, QWEN),
        EVERYWHERE(logits_are_those_of_transformers, GRANITE),
        EVERYWHERE(logits_are_those_of_transformers, LLAMA),
        ON(default_kernels_are_within_the_rounding_of_f16, "vulkan", GLM),
        ON(default_kernels_are_within_the_rounding_of_f16, "vulkan", QWEN),
        ON(default_kernels_are_within_the_rounding_of_f16, "vulkan", GRANITE),
        ON(default_kernels_are_within_the_rounding_of_f16, "vulkan", LLAMA),
        EVERYWHERE(draft_logits_are_those_of_transformers, GLM),
        EVERYWHERE(drafts_do_not_change_the_text, GLM),
        ON(an_overflow_of_f16_names_a_way_out_that_works, "cpu", LLAMA),
        ON(an_overflow_of_f16_names_a_way_out_that_works, "cuda", LLAMA),
        ON(an_overflow_of_f16_names_a_way_out_that_works, "metal", LLAMA),
        ON(queries_keys_and_values_may_be_one_tensor, "cpu", GLM),
        cmocka_unit_test(heads_that_do_not_fit_are_refused),
        cmocka_unit_test(what_would_change_the_answers_is_refused),
        cmocka_unit_test(keys_for_other_maths_are_refused_unless_neutral),
        cmocka_unit_test(an_unknown_key_gets_a_warning),
        cmocka_unit_test(a_vocabulary_without_chatml_gets_a_warning),
        ON(chatml_ends_a_turn_and_keeps_text_as_text, "ref", LLAMA),
        ON(bytes_without_a_token_are_left_out, "ref", LLAMA),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
