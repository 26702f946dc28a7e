/* The fixtures, rewritten as other converters would write them, are the same models. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "support/rewrite.h"
#include "support/rig.h"

enum { N_LAYERS = 4, MTP = 4, MAX_ROW = 1024, FEW_TOKENS = 2, PAST_TOP_K = 80 };

static gloam_model *open_model(const char *path, const char *draft_path) {
    gloam_error error;
    gloam_model *model;
    assert_ok(model_open(&model, path, draft_path, &error), &error);
    return model;
}

static gloam_model *open_edited(const rewrite *edit) {
    return open_model(rewrite_save(edit, "dialect.gguf").text, NULL);
}

static void assert_same_floats(const float *a, const float *b, int n) {
    assert_int_equal(!a, !b);
    for (int i = 0; a && b && i < n; i++)
        if (a[i] != b[i])
            fail_msg("value %d is %g, not %g", i, a[i], b[i]);
}

static const char *row_of(matrix weights, int plane, int row) {
    return (const char *)weights.data + plane * weights.plane_bytes +
           row * quant_row_bytes(weights.type, weights.n_in);
}

static void assert_same_matrix(matrix a, matrix b) {
    assert_true(a.n_in == b.n_in && a.n_out == b.n_out && a.n_planes == b.n_planes);
    assert_int_equal((uintptr_t)a.data % 2, 0);
    for (int i = 0; i < a.n_planes * a.n_out; i++) {
        const char *row_a = row_of(a, i / a.n_out, i % a.n_out),
                   *row_b = row_of(b, i / a.n_out, i % a.n_out);
        if (a.type == b.type && memcmp(row_a, row_b, quant_row_bytes(a.type, a.n_in)) == 0)
            continue;
        float values_a[MAX_ROW], values_b[MAX_ROW];
        quant_format_of(a.type)->decode(values_a, row_a, a.n_in);
        quant_format_of(b.type)->decode(values_b, row_b, b.n_in);
        assert_same_floats(values_a, values_b, a.n_in);
    }
}

#define SAME_MATRIX(field) assert_same_matrix(a->field, b->field)
#define SAME_VECTOR(field, n) assert_same_floats(a->field, b->field, n)

static void assert_same_layer(const layer_weights *a, const layer_weights *b,
                              const model_config *c) {
    SAME_VECTOR(attention.norm, c->width);
    SAME_MATRIX(attention.query_down);
    SAME_VECTOR(attention.query_norm, c->query_rank);
    SAME_MATRIX(attention.query_up);
    SAME_MATRIX(attention.latent_down);
    SAME_VECTOR(attention.latent_norm, c->latent_rank);
    SAME_MATRIX(attention.key_up);
    SAME_MATRIX(attention.value_up);
    SAME_MATRIX(attention.output);
    SAME_MATRIX(indexer.query);
    SAME_MATRIX(indexer.key);
    SAME_MATRIX(indexer.head_weights);
    SAME_VECTOR(indexer.key_weight, c->index_dims);
    SAME_VECTOR(indexer.key_bias, c->index_dims);
    SAME_VECTOR(ffn_norm, c->width);
    SAME_VECTOR(router, c->n_experts * c->width);
    SAME_VECTOR(router_bias, c->n_experts);
    SAME_MATRIX(routed.gate);
    SAME_MATRIX(routed.up);
    SAME_MATRIX(routed.down);
    SAME_MATRIX(shared.gate);
    SAME_MATRIX(shared.up);
    SAME_MATRIX(shared.down);
    assert_int_equal((uintptr_t)a->ffn_norm % 16, 0);
}

static void assert_same_weights(const model_weights *a, const model_weights *b,
                                const model_config *c) {
    SAME_MATRIX(embedding);
    SAME_VECTOR(output_norm, c->width);
    SAME_MATRIX(output);
    for (int layer = 0; layer < c->n_layers + c->has_mtp; layer++)
        assert_same_layer(&a->layers[layer], &b->layers[layer], c);
    if (!c->has_mtp)
        return;
    SAME_VECTOR(mtp.embedding_norm, c->width);
    SAME_VECTOR(mtp.hidden_norm, c->width);
    SAME_MATRIX(mtp.projection);
    SAME_VECTOR(mtp.output_norm, c->width);
}

/* Also that the two need the same cache. */
static void assert_same_logits(gloam_model *a, gloam_model *b, const char *backend_name,
                               int32_t n_tokens, float tolerance) {
    int32_t tokens[PAST_TOP_K];
    for (int32_t i = 0; i < n_tokens; i++)
        tokens[i] = 300 + 17 * i;
    rig rigs[2] = {{.backend = backend_name, .model = a}, {.backend = backend_name, .model = b}};
    float *logits[2];
    size_t cache_bytes[2];
    for (int i = 0; i < 2; i++) {
        rig_start(&rigs[i], (engine_options){.n_threads = 1});
        logits[i] = rig_logits(&rigs[i], rigs[i].sequence, tokens, n_tokens,
                               n_tokens > FEW_TOKENS ? PASS_PREFILL : PASS_DECODE);
        cache_bytes[i] = engine_plan_of(rigs[i].engine)->cache_bytes_per_token;
        rig_stop(&rigs[i]);
    }
    assert_true(largest_difference(logits[0], logits[1], (size_t)n_tokens * TINY_VOCABULARY) <=
                tolerance);
    assert_int_equal(cache_bytes[0], cache_bytes[1]);
    free(logits[0]);
    free(logits[1]);
}

/* For dialects whose planes do not lie back to back, which kernels must allow for. */
static void assert_same_tuned_logits(gloam_model *a, gloam_model *b, float tolerance) {
    assert_same_logits(a, b, "cpu", FEW_TOKENS, tolerance);
    assert_same_logits(a, b, "cpu", PAST_TOP_K / 2, tolerance);
}

/* Closes both. */
static void assert_same_model(gloam_model *model, gloam_model *expected) {
    expected->config.architecture = model->config.architecture;
    expected->config.family = model->config.family;
    assert_memory_equal(&model->config, &expected->config, sizeof(model_config));
    assert_same_weights(&model->weights, &expected->weights, &model->config);
    assert_same_logits(model, expected, "ref", FEW_TOKENS, 0);
    assert_int_equal(model->n_warnings, 0);
    model_close(model);
    model_close(expected);
}

static void assert_still(const rewrite *edit, const char *original) {
    assert_same_model(open_edited(edit), open_model(original, NULL));
}

static void the_fixtures_match_their_checkpoints(void **state) {
    (void)state;
    gloam_model *flash = open_model(TINY_FLASH, NULL), *dsa = open_model(TINY_DSA, NULL);
    const model_config *c = &flash->config;
    assert_string_equal(flash->name, "Tiny Flash");
    assert_true(c->n_layers == 4 && c->n_dense_layers == 1 && c->has_mtp && c->context == 1024);
    assert_true(c->width == 256 && c->n_vocabulary == 2048 && c->n_heads == 4);
    assert_true(c->latent_rank == 128 && c->rope_dims == 32 && c->nope_dims == 64);
    assert_true(c->n_experts == 4 && c->n_experts_used == 2 && c->normalize_experts);
    assert_true(c->layers[0].indexer == INDEXER_NONE && c->layers[MTP].indexer == INDEXER_NONE);
    c = &dsa->config;
    assert_true(c->n_dense_layers == 2 && c->latent_rank == 64 && c->index_top_k == 64);
    const indexer_role roles[] = {INDEXER_FULL, INDEXER_SHARED, INDEXER_FULL, INDEXER_SHARED,
                                  INDEXER_FULL};
    for (size_t layer = 0; layer < COUNT_OF(roles); layer++)
        assert_int_equal(c->layers[layer].indexer, roles[layer]);
    assert_true(c->mtp_shares_selection);
    model_close(flash);
    model_close(dsa);
}

static void flash_under_its_other_names_and_keys(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    rewrite_drop(edit, "*_length_mla");
    assert_still(edit, TINY_FLASH);
    rewrite_architecture(edit, "glm4-moe-lite");
    assert_still(edit, TINY_FLASH);

    rewrite_architecture(edit, "glm4moelite"); /* Ollama's, with the head sizes swapped */
    rewrite_integer(edit, ".attention.key_length", GGUF_U32, 96);
    rewrite_integer(edit, ".attention.key_length_mla", GGUF_U32, 160);
    rewrite_integer(edit, ".attention.value_length_mla", GGUF_U32, 128);
    rewrite_integer(edit, ".attention.head_count_kv", GGUF_U32, 4);
    rewrite_integer(edit, ".attention.head_count", GGUF_U64, 4);
    rewrite_text(edit, ".rope.scaling.type", "none");
    assert_still(edit, TINY_FLASH);
    rewrite_close(edit);
}

static void gating_is_by_sigmoid_whatever_the_key(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    rewrite_drop(edit, "*.expert_gating_func");
    assert_still(edit, TINY_FLASH);
    rewrite_integer(edit, ".expert_gating_func", GGUF_U32, 1);
    gloam_model *model = open_edited(edit);
    assert_int_equal(model->n_warnings--, 1);
    assert_non_null(strstr(model->warnings[0], "routing by sigmoid"));
    assert_same_model(model, open_model(TINY_FLASH, NULL));
    rewrite_close(edit);
}

/* Adds attn_kv_b in `type`, and rounds attn_k_b and attn_v_b to its values. */
static void add_joint_key_value(rewrite *edit, int layer, tensor_type type) {
    gguf_tensor *key = rewrite_find(edit, "blk.%d.attn_k_b.weight", layer),
                *value = rewrite_find(edit, "blk.%d.attn_v_b.weight", layer);
    const int64_t n_keys = key->ne[0], rank = key->ne[1], n_values = value->ne[1];
    const int64_t n_rows = key->ne[2] * (n_keys + n_values);
    float *keys = rewrite_decode(edit, key), *values = rewrite_decode(edit, value);
    float *joint = rewrite_allocate(edit, n_rows * rank * sizeof(float));
    float **sources = rewrite_allocate(edit, n_rows * rank * sizeof(float *));
    for (int64_t i = 0; i < n_rows * rank; i++) {
        const int64_t head = i / rank / (n_keys + n_values), row = i / rank % (n_keys + n_values);
        sources[i] = row < n_keys ? &keys[(head * rank + i % rank) * n_keys + row]
                                  : &values[(head * n_values + row - n_keys) * rank + i % rank];
        joint[i] = *sources[i];
    }
    gguf_tensor tensor = {.n_dims = 2, .ne = {rank, n_rows, 1, 1}};
    rewrite_encode(edit, &tensor, type, joint);
    rewrite_add(edit, "blk.%d.attn_kv_b.weight", layer, tensor);
    joint = rewrite_decode(edit, &tensor);
    for (int64_t i = 0; i < n_rows * rank; i++)
        *sources[i] = joint[i];
    rewrite_encode(edit, key, TYPE_F32, keys);
    rewrite_encode(edit, value, TYPE_F32, values);
}

static void key_and_value_in_one_matrix(void **state) {
    (void)state;
    static const tensor_type types[] = {TYPE_Q8_0, TYPE_F16, TYPE_BF16, TYPE_F32, TYPE_Q5_0};
    rewrite *edit = rewrite_open(TINY_DSA);
    for (int layer = 0; layer <= MTP; layer++)
        add_joint_key_value(edit, layer, types[layer]);
    gloam_model *with_all_three = open_edited(edit);
    assert_int_equal(with_all_three->weights.layers[0].attention.value_up.type, TYPE_F32);
    rewrite_drop(edit, "*.attn_[kv]_b.weight");
    gloam_model *joint = open_edited(edit);
    /* The tuned path rounds activations for quantised value rows, and not for their F32 twins. */
    assert_same_tuned_logits(joint, with_all_three, 0.5F);
    assert_same_model(joint, with_all_three);
    rewrite_close(edit);
}

static void gate_and_up_in_one_tensor(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    for (int layer = 1; layer <= MTP; layer++) {
        const gguf_tensor *gate = rewrite_find(edit, "blk.%d.ffn_gate_exps.weight", layer),
                          *up = rewrite_find(edit, "blk.%d.ffn_up_exps.weight", layer);
        const size_t plane = gate->bytes / gate->ne[2];
        char *data = rewrite_allocate(edit, 2 * gate->bytes);
        for (int64_t i = 0; i < 2 * gate->ne[2]; i++)
            memcpy(data + i * plane, (const char *)(i % 2 ? up : gate)->data + i / 2 * plane,
                   plane);
        gguf_tensor both = *gate;
        both.ne[1] *= 2;
        both.data = data;
        rewrite_add(edit, "blk.%d.ffn_gate_up_exps.weight", layer, both);
    }
    rewrite_drop(edit, "*.ffn_gate_exps.weight");
    rewrite_drop(edit, "*.ffn_up_exps.weight");
    gloam_model *fused = open_edited(edit), *original = open_model(TINY_FLASH, NULL);
    assert_same_tuned_logits(fused, original, 0);
    assert_same_model(fused, original);
    rewrite_close(edit);
}

/* The checkpoint was BF16, so nothing is lost. */
static void routers_and_norms_in_other_types(void **state) {
    (void)state;
    static const char *const names[] = {"blk.2.ffn_gate_inp.weight", "blk.2.ffn_norm.weight",
                                        "blk.2.indexer.proj.weight"};
    rewrite *edit = rewrite_open(TINY_DSA);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        gguf_tensor *tensor = rewrite_find(edit, names[i], 0);
        rewrite_encode(edit, tensor, tensor->type == TYPE_F32 ? TYPE_BF16 : TYPE_F32,
                       rewrite_decode(edit, tensor));
    }
    assert_still(edit, TINY_DSA);
    rewrite_close(edit);
}

static gloam_model *open_without_mtp(const char *path) {
    gloam_model *model = open_model(path, NULL);
    model->config.has_mtp = false;
    model->config.layers[MTP].indexer = INDEXER_NONE;
    return model;
}

static void the_mtp_block_counted_or_not_and_present_or_not(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_DSA);
    rewrite_drop(edit, "*.nextn_predict_layers");
    assert_still(edit, TINY_DSA);
    rewrite_integer(edit, ".block_count", GGUF_U32, N_LAYERS);
    assert_still(edit, TINY_DSA);
    rewrite_drop(edit, "blk.4.*");
    assert_same_model(open_edited(edit), open_without_mtp(TINY_DSA));
    rewrite_integer(edit, ".block_count", GGUF_U32, N_LAYERS + 1);
    rewrite_integer(edit, ".nextn_predict_layers", GGUF_U32, 1);
    assert_same_model(open_edited(edit), open_without_mtp(TINY_DSA));
    rewrite_close(edit);
}

static void optional_tensors_fall_back_on_their_twins(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    rewrite_drop(edit, "*.nextn.shared_head_head.weight");
    rewrite_drop(edit, "*.nextn.embed_tokens.weight");
    assert_still(edit, TINY_FLASH);
    rewrite_drop(edit, "*.nextn.shared_head_norm.weight");
    rewrite_drop(edit, "output.weight");
    gloam_model *model = open_edited(edit);
    assert_ptr_equal(model->weights.mtp.output_norm, model->weights.output_norm);
    assert_ptr_equal(model->weights.output.data, model->weights.embedding.data);
    assert_int_equal(model->n_warnings, 1);
    model_close(model);
    rewrite_close(edit);
}

static void the_mtp_block_in_a_file_of_its_own(void **state) {
    (void)state;
    rewrite *trunk = rewrite_open(TINY_DSA), *draft = rewrite_open(TINY_DSA);
    rewrite_drop(trunk, "blk.4.*");
    rewrite_drop(draft, "blk.[0123].*");
    assert_same_model(
        open_model(rewrite_save(trunk, "trunk.gguf").text, rewrite_save(draft, "mtp.gguf").text),
        open_model(TINY_DSA, NULL));
    rewrite_close(trunk);
    rewrite_close(draft);
}

static void every_way_to_state_the_schedule(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_DSA);
    const int32_t flags[] = {1, 0, 1, 0};
    rewrite_array(edit, ".attention.indexer.types", GGUF_I32, N_LAYERS, flags, sizeof flags);
    assert_still(edit, TINY_DSA);
#define FULL_THEN_SHARED "\4\0\0\0\0\0\0\0full\6\0\0\0\0\0\0\0shared"
    static const char words[] = FULL_THEN_SHARED FULL_THEN_SHARED;
    rewrite_array(edit, ".attention.indexer.types", GGUF_STRING, N_LAYERS, words, sizeof words - 1);
    assert_still(edit, TINY_DSA);
    rewrite_drop(edit, "*.indexer.types");
    assert_still(edit, TINY_DSA);
    rewrite_close(edit);
}

static void assert_schedule(const rewrite *edit, const char *letters) {
    gloam_model *model = open_edited(edit);
    for (int layer = 0; layer <= MTP; layer++) {
        const bool is_full = letters[layer] == 'F';
        assert_int_equal(model->config.layers[layer].indexer,
                         is_full ? INDEXER_FULL : INDEXER_SHARED);
        assert_int_equal(model->weights.layers[layer].indexer.key.data != NULL, is_full);
    }
    assert_int_equal(model->config.mtp_shares_selection, strchr(letters, 'S') != NULL);
    model_close(model);
}

static void surplus_indexers_are_ignored(void **state) {
    (void)state;
    static const char *const names[] = {
        "blk.%d.indexer.attn_q_b.weight", "blk.%d.indexer.attn_k.weight",
        "blk.%d.indexer.k_norm.weight", "blk.%d.indexer.k_norm.bias", "blk.%d.indexer.proj.weight"};
    rewrite *edit = rewrite_open(TINY_DSA);
    for (int layer = 1; layer < N_LAYERS; layer += 2)
        for (size_t i = 0; i < COUNT_OF(names); i++)
            rewrite_add(edit, names[i], layer, *rewrite_find(edit, names[i], layer - 1));
    gloam_model *filled = open_edited(edit), *original = open_model(TINY_DSA, NULL);
    assert_same_logits(filled, original, "ref", PAST_TOP_K, 0);
    assert_same_model(filled, original);

    rewrite_drop(edit, "*.indexer.types");
    assert_schedule(edit, "FFFFF"); /* GLM-5.1 */
    rewrite_integer(edit, ".context_length", GGUF_U32, 1 << 20);
    assert_schedule(edit, "FFFSF"); /* GLM-5.2 */
    rewrite_integer(edit, ".attention.indexer.top_k_frequency", GGUF_U32, 2);
    assert_schedule(edit, "FFSFF");
    rewrite_integer(edit, ".attention.indexer.skip_top_k_offset", GGUF_U32, 1);
    assert_schedule(edit, "FSFSF");
    rewrite_close(edit);
}

static void split_with_no_tensors_in_the_first_part(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_DSA);
    assert_same_model(open_model(rewrite_save_split(edit, 3).text, NULL),
                      open_model(TINY_DSA, NULL));
    rewrite_close(edit);
}

/* Padding to 64 MiB makes a sparse file, with its last layers beyond 4 GiB. */
static void tensors_beyond_4_gib(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_DSA);
    rewrite_integer(edit, GGUF_ALIGNMENT_KEY, GGUF_U32, 1 << 26);
    gloam_model *model = open_edited(edit);
    assert_true(model->file->bytes > 5ULL << 30);
    assert_same_model(model, open_model(TINY_DSA, NULL));
    rewrite_close(edit);
}

static void bytes_in_memory_at_an_odd_address(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    const mapped_file *source = edit->source->parts;
    char *bytes = rewrite_allocate(edit, source->size + 1);
    memcpy(bytes + 1, source->bytes, source->size);
    gloam_error error;
    gloam_model *model;
    assert_ok(model_open_memory(&model, bytes + 1, source->size, NULL, &error), &error);
    assert_same_model(model, open_model(TINY_FLASH, NULL));
    rewrite_close(edit);
}

static void a_name_that_is_not_plain_text_is_replaced(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"智谱 GLM", "智谱 GLM"}, {"\x1b[2J", "deepseek2"}, {"\xff", "deepseek2"}};
    rewrite *edit = rewrite_open(TINY_FLASH);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rewrite_text(edit, "general.name", cases[i][0]);
        gloam_model *model = open_edited(edit);
        assert_string_equal(model->name, cases[i][1]);
        model_close(model);
    }
    rewrite_close(edit);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fixtures_match_their_checkpoints),
        cmocka_unit_test(flash_under_its_other_names_and_keys),
        cmocka_unit_test(gating_is_by_sigmoid_whatever_the_key),
        cmocka_unit_test(key_and_value_in_one_matrix),
        cmocka_unit_test(gate_and_up_in_one_tensor),
        cmocka_unit_test(routers_and_norms_in_other_types),
        cmocka_unit_test(the_mtp_block_counted_or_not_and_present_or_not),
        cmocka_unit_test(optional_tensors_fall_back_on_their_twins),
        cmocka_unit_test(the_mtp_block_in_a_file_of_its_own),
        cmocka_unit_test(every_way_to_state_the_schedule),
        cmocka_unit_test(surplus_indexers_are_ignored),
        cmocka_unit_test(split_with_no_tensors_in_the_first_part),
        cmocka_unit_test(tensors_beyond_4_gib),
        cmocka_unit_test(bytes_in_memory_at_an_odd_address),
        cmocka_unit_test(a_name_that_is_not_plain_text_is_replaced),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
