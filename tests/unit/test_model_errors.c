/* Models that must be refused, each with its cause. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/sizes.h"
#include "support/rewrite.h"
#include "support/rig.h"

static void bad_integers_are_refused(void **state) {
    (void)state;
    static const struct {
        const char *key;
        int64_t value;
        const char *words;
    } cases[] = {
        {".block_count", 0, "block_count is 0"},
        {".block_count", 1LL << 32, "block_count is 4294967296"},
        {".block_count", 7, "layer 4 is missing"},
        {".block_count", 3, "layer 3 is one too many"},
        {".nextn_predict_layers", 5, "nextn_predict_layers is 5"},
        {".context_length", -1, "context_length is -1"},
        {".embedding_length", 512, "the shape of tensor token_embd.weight says 256"},
        {".leading_dense_block_count", 1, "2 layers have no experts"},
        {".attention.head_count", 0, "head_count is 0"},
        {".attention.head_count", 5, "head_count is 5"},
        {".attention.head_count", 2, "blk.0.attn_k_b.weight has the shape"},
        {".attention.kv_lora_rank", 512, "kv_lora_rank is 512"},
        {".rope.dimension_count", 16, "dimension_count is 16"},
        {".expert_count", 8, "expert_count is 8"},
        {".expert_used_count", 5, "expert_used_count is 5, but must be from 1 to 4"},
        {".expert_group_count", 2, "expert groups"},
        {".expert_gating_func", 3, "expert_gating_func is 3"},
        {".attention.indexer.top_k", 0, "top_k is 0"},
        {".attention.indexer.types", 1, "layer 0 has no entry"},
        {"general.architecture", 1, "must be a string"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rewrite *edit = rewrite_open(TINY_DSA);
        rewrite_integer(edit, cases[i].key, GGUF_I64, cases[i].value);
        assert_edit_is_refused(edit, cases[i].words);
    }
}

static void bad_reals_are_refused(void **state) {
    (void)state;
    static const char *const keys[] = {".rope.freq_base", ".attention.layer_norm_rms_epsilon",
                                       ".expert_weights_scale", "general.sampling.temp",
                                       "general.sampling.top_p"};
    static const float values[] = {NAN, INFINITY, -1};
    for (size_t i = 0; i < COUNT_OF(keys) * COUNT_OF(values); i++) {
        rewrite *edit = rewrite_open(TINY_FLASH);
        rewrite_real(edit, keys[i / COUNT_OF(values)], values[i % COUNT_OF(values)]);
        assert_edit_is_refused(edit, keys[i / COUNT_OF(values)]);
    }
}

static void other_kinds_of_model_are_refused(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"general.architecture", "gemma3", "architecture \"gemma3\" is not supported"},
        {"general.architecture", "\x1b[2J", "architecture \"?[2J\""},
        {"general.type", "imatrix", "not a model"},
        {".rope.scaling.type", "yarn", "RoPE scaling is not supported"},
        {"tokenizer.ggml.pre", "deepseek-llm", "softmax routing is not supported"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rewrite *edit = rewrite_open(TINY_FLASH);
        rewrite_drop(edit, "*.expert_gating_func");
        rewrite_text(edit, cases[i][0], cases[i][1]);
        assert_edit_is_refused(edit, cases[i][2]);
    }
}

static void what_is_missing_is_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"general.architecture", "general.architecture is missing"},
        {"*.rope.freq_base", "glm-dsa.rope.freq_base is missing"},
        {"token_embd.weight", "token_embd.weight is missing"},
        {"blk.3.attn_norm.weight", "blk.3.attn_norm.weight is missing"},
        {"blk.3.*", "layer 3 is missing"},
        {"blk.2.ffn_gate_inp.weight", "blk.2.ffn_gate_inp.weight is missing"},
        {"*_shexp.weight", "blk.2.ffn_down_shexp.weight is missing"},
        {"blk.1.attn_v_b.weight", "blk.1.attn_v_b.weight is missing"},
        {"blk.4.nextn.hnorm.weight", "blk.4.nextn.hnorm.weight is missing"},
        {"blk.4.indexer.*", "blk.4.indexer.attn_q_b.weight is missing"},
        {"blk.2.indexer.k_norm.bias", "layer 2 Full, but tensor blk.2.indexer.k_norm.bias"},
        {"blk.[0123].*", "only an MTP block"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rewrite *edit = rewrite_open(TINY_DSA);
        rewrite_drop(edit, cases[i][0]);
        assert_edit_is_refused(edit, cases[i][1]);
    }
}

static void a_broken_schedule_names_the_layer(void **state) {
    (void)state;
    static const struct {
        size_t count;
        uint8_t flags[5];
        const char *words;
    } cases[] = {
        {3, {1, 0, 1}, "layer 3 has no entry"}, {5, {1, 0, 1, 0, 1}, "layer 4 is not in the trunk"},
        {4, {0, 0, 1, 0}, "layer 0 Shared"},    {4, {1, 0, 1, 1}, "layer 3 Full, but"},
        {4, {1, 2, 1, 0}, "layer 1 neither"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rewrite *edit = rewrite_open(TINY_DSA);
        rewrite_array(edit, ".attention.indexer.types", GGUF_U8, cases[i].count, cases[i].flags,
                      cases[i].count);
        assert_edit_is_refused(edit, cases[i].words);
    }
}

static void a_wrong_shape_in_any_tensor_is_refused(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_DSA);
    const mapped_file *source = edit->source->parts;
    uint8_t *bytes = memcpy(rewrite_allocate(edit, source->size), source->bytes, source->size);
    /* Names point into a copy of the header, whose first key follows 32 bytes of counts. */
    const char *header = edit->source->values[0].key.data - 32;
    for (const gguf_tensor *t = edit->tensors; t < edit->tensors + edit->n_tensors; t++) {
        /* The last dimension, which follows the name, the number of dimensions and the others. */
        uint8_t *field = bytes + (t->name.data - header) + t->name.length + sizeof(uint32_t) +
                         sizeof(int64_t) * (t->n_dims - 1);
        memcpy(field, &(int64_t){t->ne[t->n_dims - 1] - 1}, sizeof(int64_t));
        gloam_model *model;
        if (model_open_memory(&model, bytes, source->size, NULL, NULL) != GLOAM_ERROR_INPUT)
            fail_msg("%.*s may be short", GGUF_PRINTED(t->name));
        memcpy(field, &t->ne[t->n_dims - 1], sizeof(int64_t));
    }
    rewrite_find(edit, "token_embd.weight", 0)->ne[1]--;
    rewrite_find(edit, "output.weight", 0)->ne[1]--;
    assert_edit_is_refused(edit, "the vocabulary has 2048 tokens");
}

static void a_nan_in_a_vector_is_named(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    gguf_tensor *bias = rewrite_find(edit, "blk.%d.exp_probs_b.bias", 2);
    float *weights = rewrite_decode(edit, bias);
    weights[3] = NAN;
    bias->data = weights;
    assert_edit_is_refused(edit, "blk.2.exp_probs_b.bias holds a NaN");
}

static void a_draft_file_must_fit_the_model(void **state) {
    (void)state;
    assert_paths_refused(TINY_FLASH, TINY_DSA, "cannot draft for this model: tensor blk.4.");
    assert_paths_refused(TINY_FLASH, "tests/data/quant-vectors.gguf", "no MTP block");
    assert_paths_refused(TINY_FLASH, "absent.gguf", "cannot open absent.gguf");
}

static size_t header_bytes(const gguf *file) {
    return (const uint8_t *)file->tensors[0].data - file->parts->bytes;
}

/* Each piece has an allocation of its own, so that AddressSanitizer sees a read past its end. */
static void a_file_cut_off_anywhere_is_refused(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_DSA);
    const size_t size = edit->source->bytes, header = header_bytes(edit->source);
    for (size_t length = 4; length < size; length += length < 2000     ? 1
                                                     : length < header ? 61
                                                                       : 99991) {
        void *piece = malloc(length);
        assert_non_null(piece);
        memcpy(piece, edit->source->parts->bytes, length);
        gloam_error error;
        gloam_model *model;
        assert_fails_with(model_open_memory(&model, piece, length, NULL, &error), &error,
                          "cut off");
        free(piece);
    }
    rewrite_close(edit);
}

static void assert_within(const matrix *weights, const uint8_t *bytes, size_t size) {
    const uint8_t *start = weights->data;
    assert_true(!start || (start >= bytes &&
                           start + weights->plane_bytes * weights->n_planes <= bytes + size));
}

static void a_corrupt_header_never_crashes(void **state) {
    (void)state;
    enum { N_TRIALS = 3000, BUSY_BYTES = 8000 };
    rewrite *edit = rewrite_open(TINY_DSA);
    const uint8_t *source = edit->source->parts->bytes;
    const size_t size = edit->source->bytes, header = header_bytes(edit->source);
    uint8_t *bytes = memcpy(rewrite_allocate(edit, size), source, size);
    uint64_t rng = 3;
    int n_refused = 0;
    for (int trial = 0; trial < N_TRIALS; trial++) {
        /* Most trials avoid the vocabulary, which lies between the keys and the tensors. */
        const size_t pick = random_next(&rng) >> 8;
        const size_t places[] = {pick % 2000, header - 1 - pick % BUSY_BYTES,
                                 header - 1 - pick % BUSY_BYTES, pick % header};
        const size_t at = places[trial % COUNT_OF(places)], length = 1 + random_next(&rng) % 4;
        const uint64_t noise[] = {random_next(&rng), 0, UINT64_MAX};
        memcpy(bytes + at, &noise[trial % COUNT_OF(noise)], length);

        gloam_error error = {""};
        gloam_model *model;
        const gloam_status status = model_open_memory(&model, bytes, size, NULL, &error);
        assert_int_not_equal(status, GLOAM_ERROR_MEMORY);
        assert_true(model ? status == GLOAM_OK : error.message[0] != '\0');
        for (int layer = 0; model && layer < model->config.n_layers; layer++)
            assert_within(&model->weights.layers[layer].routed.down, bytes, size);
        n_refused += !model;
        model_close(model);
        memcpy(bytes + at, source + at, length);
    }
    assert_true(n_refused > N_TRIALS / 2);
    rewrite_close(edit);
}

/* Only the order of the scores matters, so larger keys leave the model what it was. */
static void indexer_keys_beyond_f16_name_a_way_out_that_works(void **state) {
    static const char *const names[] = {"blk.%d.indexer.k_norm.weight",
                                        "blk.%d.indexer.k_norm.bias"};
    rig *self = rig_of(state);
    const engine_options way_out = {.index_cache_type = "f32"};
    rig_start(self, way_out);
    float *expected = rig_logits(self, self->sequence, self->text, 100, PASS_PREFILL);

    rewrite *edit = rewrite_open(TINY_DSA);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        gguf_tensor *tensor = rewrite_find(edit, names[i], 2);
        float *weights = rewrite_decode(edit, tensor);
        for (int32_t j = 0; j < self->model->config.index_dims; j++)
            weights[j] *= 0x1p20F;
        tensor->data = weights;
    }
    gloam_error error;
    engine_close(self->engine);
    self->engine = NULL;
    model_close(self->model);
    assert_ok(model_open(&self->model, rewrite_save(edit, "huge.gguf").text, NULL, &error), &error);
    rewrite_close(edit);
    engine *refused;
    assert_fails_with(
        engine_create(&refused, self->model, &(engine_options){.backend = "cpu"}, &error), &error,
        "layer 2 can overflow F16: run the model with --backend cpu --index-cache-type f32");
    rig_start(self, way_out);
    float *found = rig_logits(self, self->sequence, self->text, 100, PASS_PREFILL);
    assert_memory_equal(found, expected, sizeof *found * 100 * TINY_VOCABULARY);
    free(found);
    free(expected);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_integers_are_refused),
        cmocka_unit_test(bad_reals_are_refused),
        cmocka_unit_test(other_kinds_of_model_are_refused),
        cmocka_unit_test(what_is_missing_is_named),
        cmocka_unit_test(a_broken_schedule_names_the_layer),
        cmocka_unit_test(a_wrong_shape_in_any_tensor_is_refused),
        cmocka_unit_test(a_nan_in_a_vector_is_named),
        ON(indexer_keys_beyond_f16_name_a_way_out_that_works, "cpu", TINY_DSA),
        cmocka_unit_test(a_draft_file_must_fit_the_model),
        cmocka_unit_test(a_file_cut_off_anywhere_is_refused),
        cmocka_unit_test(a_corrupt_header_never_crashes),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
