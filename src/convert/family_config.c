/* config.json, as the keys that llama.cpp's converter writes. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "convert/family.h"
#include "model/model.h"
#include "text/json.h"

static const checkpoint_family families[] = {
    {"glm4_moe_lite", "deepseek2", IS_GLM | HAS_EXPERTS | HAS_LATENTS, "ffn_norm"},
    {"glm_moe_dsa", "glm-dsa", IS_GLM | HAS_EXPERTS | HAS_LATENTS | HAS_INDEXER, "ffn_norm"},
    {"glm4_moe", "glm4moe", IS_GLM | HAS_EXPERTS, "post_attention_norm"},
    {"qwen3_moe", "qwen3moe", HAS_EXPERTS, "ffn_norm"},
    {"llama", "llama", PAIRS_ROPE, "ffn_norm"},
};

enum { REQUIRED = -1, GATING_SIGMOID = 2 };

/* The first failure sticks, and sizes read after it are 1. */
typedef struct {
    const json_t *config;
    model_shapes *shapes;
    model_source *source;
    gloam_status status;
    gloam_error *error;
} reading;

static void refuse(reading *r, gloam_status status, const char *name, const char *complaint) {
    if (r->status == GLOAM_OK)
        r->status = FAIL(r->error, status, "config.json: %s %s", name, complaint);
}

/* NULL if it is absent or null. Since transformers 5, RoPE's settings have an object of their own.
 */
static const json_t *setting(const reading *r, const char *name) {
    static const char *const objects[] = {"rope_parameters", "rope_scaling", NULL};
    for (size_t i = 0; i < COUNT_OF(objects); i++) {
        const json_t *place = objects[i] ? json_object_get(r->config, objects[i]) : r->config;
        const json_t *value = json_object_get(place, name);
        if (value && !json_is_null(value))
            return value;
    }
    return NULL;
}

/* It may be 0 only if that is the fallback. */
static size_t get_size(reading *r, const char *name, json_int_t fallback, json_int_t max) {
    const json_t *value = setting(r, name);
    const json_int_t size = value ? json_integer_value(value) : fallback;
    if ((value && !json_is_integer(value)) || size < (fallback != 0) || size > max) {
        char complaint[64];
        snprintf(complaint, sizeof complaint, "must be a whole number from %d to %d", fallback != 0,
                 (int)max);
        refuse(r, GLOAM_ERROR_INPUT, name, value ? complaint : "is missing");
        return 1;
    }
    return r->status == GLOAM_OK ? (size_t)size : 1;
}

static size_t get_dimension(reading *r, const char *name) {
    return get_size(r, name, REQUIRED, MAX_DIMENSION);
}

static float get_real(reading *r, const char *name, float fallback) {
    const json_t *value = setting(r, name);
    const float real = value ? (float)json_number_value(value) : fallback;
    if (!(real > 0 && isfinite(real)))
        refuse(r, GLOAM_ERROR_INPUT, name, value ? "must be a positive number" : "is missing");
    return real;
}

typedef struct {
    char text[96];
} model_key;

static model_key key_of(const reading *r, const char *name) {
    model_key key;
    snprintf(key.text, sizeof key.text, "%s.%s", r->shapes->family->architecture, name);
    return key;
}

static size_t put_count(const reading *r, const char *name, size_t count) {
    metadata_add_count(&r->source->keys, key_of(r, name).text, (uint32_t)count);
    return count;
}

static void put_real(const reading *r, const char *name, float real) {
    metadata_add_number(&r->source->keys, key_of(r, name).text, GGUF_F32, &real);
}

/* Settings that GGUF cannot state: any other value would give a model that runs, and is wrong. */
static void refuse_variations(reading *r) {
    static const struct {
        unsigned traits; /* of the families that it concerns */
        const char *name, *value;
    } fixed[] = {
        {0, "hidden_act", "\"silu\""},
        {0, "use_sliding_window", "false"},
        {0, "mlp_only_layers", "[]"},
        {0, "decoder_sparse_step", "1"},
        {IS_GLM, "scoring_func", "\"sigmoid\""},
        {HAS_LATENTS, "rope_interleave", "true"},
        {HAS_INDEXER, "indexer_rope_interleave", "true"},
    };
    for (size_t i = 0; i < COUNT_OF(fixed); i++) {
        const json_t *value = setting(r, fixed[i].name);
        json_t *supported = json_loads(fixed[i].value, JSON_DECODE_ANY, NULL);
        char complaint[64];
        snprintf(complaint, sizeof complaint, "is supported only as %s", fixed[i].value);
        if (value && (r->shapes->family->traits & fixed[i].traits) == fixed[i].traits &&
            !json_equal(value, supported))
            refuse(r, GLOAM_ERROR_UNSUPPORTED, fixed[i].name, complaint);
        json_decref(supported);
    }
}

static void read_latent_attention(reading *r) {
    model_shapes *s = r->shapes;
    s->n_groups = 1;
    s->query_rank = put_count(r, "attention.q_lora_rank", get_dimension(r, "q_lora_rank"));
    s->latent_rank = put_count(r, "attention.kv_lora_rank", get_dimension(r, "kv_lora_rank"));
    s->nope_dims = get_dimension(r, "qk_nope_head_dim");
    s->rope_dims = get_dimension(r, "qk_rope_head_dim");
    s->value_dims = get_dimension(r, "v_head_dim");
    put_count(r, "attention.key_length", s->latent_rank + s->rope_dims);
    put_count(r, "attention.value_length", s->latent_rank);
    put_count(r, "attention.key_length_mla", s->nope_dims + s->rope_dims);
    put_count(r, "attention.value_length_mla", s->value_dims);
}

static void read_grouped_attention(reading *r) {
    model_shapes *s = r->shapes;
    s->n_groups = get_size(r, "num_key_value_heads", (json_int_t)s->n_heads, MAX_DIMENSION);
    s->head_dims = get_size(r, "head_dim", (json_int_t)(s->width / s->n_heads), MAX_DIMENSION);
    s->value_dims = s->head_dims;
    const float turned =
        s->family->traits & IS_GLM ? get_real(r, "partial_rotary_factor", 0.5F) : 1;
    s->rope_dims = (size_t)((float)s->head_dims * fminf(fmaxf(turned, 0), 1));
    if (s->head_dims % 2 != 0)
        refuse(r, GLOAM_ERROR_INPUT, "head_dim", "must be even");
    put_count(r, "attention.key_length", s->head_dims);
    put_count(r, "attention.value_length", s->head_dims);
}

/* Llama 3.1 slows its low frequencies, keeps the high ones, and blends those between. */
static void read_rope_divisors(reading *r, float base) {
    const float factor = get_real(r, "factor", REQUIRED);
    const float low = get_real(r, "low_freq_factor", REQUIRED);
    const float high = get_real(r, "high_freq_factor", REQUIRED);
    const float context = get_real(r, "original_max_position_embeddings", REQUIRED);
    const size_t n_dims = r->shapes->rope_dims;
    float *divisors = r->source->rope_divisors = calloc(n_dims / 2 + 1, sizeof *divisors);
    if (!divisors)
        r->status = FAIL_MEMORY(r->error);
    for (size_t i = 0; divisors && i < n_dims / 2; i++) {
        const double turns = context * pow(base, -2.0 * (double)i / (double)n_dims) / (2 * M_PI);
        const double kept = fmin(fmax((turns - low) / (high - low), 0), 1);
        divisors[i] = (float)(1 / ((1 - kept) / factor + kept));
    }
}

static void read_rope(reading *r) {
    const float base = get_real(r, "rope_theta", 10000);
    put_real(r, "rope.freq_base", base);
    put_count(r, "rope.dimension_count", r->shapes->rope_dims);
    const json_t *kind = setting(r, "rope_type") ? setting(r, "rope_type") : setting(r, "type");
    if (view_equals(view_of_json(kind), view_of("llama3")) &&
        (r->shapes->family->traits & PAIRS_ROPE))
        read_rope_divisors(r, base);
    else if (kind && !view_equals(view_of_json(kind), view_of("default")))
        refuse(r, GLOAM_ERROR_UNSUPPORTED, "rope_type", "asks for a scaling that is not supported");
}

static void read_glm_router(reading *r) {
    model_shapes *s = r->shapes;
    s->n_dense_layers = put_count(r, "leading_dense_block_count",
                                  get_size(r, "first_k_dense_replace", 0, MAX_LAYERS));
    s->n_shared_experts =
        put_count(r, "expert_shared_count", get_size(r, "n_shared_experts", 0, MAX_EXPERTS));
    put_count(r, "expert_group_count", get_size(r, "n_group", 1, MAX_EXPERTS));
    put_count(r, "expert_group_used_count", get_size(r, "topk_group", 1, MAX_EXPERTS));
    put_count(r, "expert_gating_func", GATING_SIGMOID);
    put_real(r, "expert_weights_scale", get_real(r, "routed_scaling_factor", REQUIRED));
    metadata_add_number(&r->source->keys, key_of(r, "expert_weights_norm").text, GGUF_BOOL,
                        &(bool){!json_is_false(setting(r, "norm_topk_prob"))});
}

static void read_experts(reading *r) {
    model_shapes *s = r->shapes;
    const bool is_glm = s->family->traits & IS_GLM;
    const char *count = is_glm                            ? "n_routed_experts"
                        : setting(r, "num_local_experts") ? "num_local_experts"
                                                          : "num_experts";
    s->n_experts = put_count(r, "expert_count", get_size(r, count, REQUIRED, MAX_EXPERTS));
    put_count(r, "expert_used_count",
              get_size(r, "num_experts_per_tok", REQUIRED, (json_int_t)s->n_experts));
    s->expert_width =
        put_count(r, "expert_feed_forward_length", get_dimension(r, "moe_intermediate_size"));
    if (is_glm)
        read_glm_router(r);
    else if (!json_is_true(setting(r, "norm_topk_prob")))
        refuse(r, GLOAM_ERROR_UNSUPPORTED, "norm_topk_prob", "is supported only as true");
}

/* 'F' or 'S', or something else if config.json says neither. */
static char indexer_letter(const json_t *config, size_t layer) {
    const json_t *list = json_object_get(config, "indexer_types");
    const json_t *pattern = json_object_get(config, "index_topk_pattern");
    if (json_is_array(list)) {
        const text_view word = view_of_json(json_array_get(list, layer));
        return view_equals(word, view_of("full"))     ? 'F'
               : view_equals(word, view_of("shared")) ? 'S'
                                                      : 0;
    }
    if (json_is_string(pattern))
        return layer < json_string_length(pattern) ? json_string_value(pattern)[layer] : 0;
    const json_t *frequency = json_object_get(config, "index_topk_freq");
    const json_t *offset = json_object_get(config, "index_skip_topk_offset");
    const json_int_t skipped = json_is_integer(offset) ? json_integer_value(offset) : 2;
    const json_int_t place = MAX((json_int_t)layer + 1 - skipped, 0);
    return place % MAX(json_integer_value(frequency), 1) == 0 ? 'F' : 'S';
}

bool family_is_full_layer(const json_t *config, size_t layer) {
    return indexer_letter(config, layer) == 'F';
}

static void read_indexer(reading *r) {
    model_shapes *s = r->shapes;
    s->n_index_heads =
        put_count(r, "attention.indexer.head_count", get_dimension(r, "index_n_heads"));
    s->index_dims =
        put_count(r, "attention.indexer.key_length", get_dimension(r, "index_head_dim"));
    put_count(r, "attention.indexer.top_k", get_dimension(r, "index_topk"));
    get_size(r, "index_topk_freq", 1, MAX_LAYERS);
    get_size(r, "index_skip_topk_offset", 0, MAX_LAYERS);
    buffer schedule = {0};
    for (size_t layer = 0; r->status == GLOAM_OK && layer < s->n_layers; layer++) {
        const char letter = indexer_letter(r->config, layer);
        if (letter != 'F' && (letter != 'S' || layer == 0))
            refuse(r, GLOAM_ERROR_INPUT, "the indexer schedule",
                   "must make the first layer full, and each other one full or shared");
        buffer_append(&schedule, &(bool){letter == 'F'}, 1);
    }
    metadata_add_array(&r->source->keys, key_of(r, "attention.indexer.types").text, GGUF_BOOL,
                       s->n_layers, &schedule);
}

/* Fine-tunes often declare an MTP block that they lack, so the tensors decide. */
static void read_layers(reading *r, mtp_choice mtp) {
    model_shapes *s = r->shapes;
    s->n_layers = get_size(r, "num_hidden_layers", REQUIRED, MAX_LAYERS - 1);
    s->n_dense_layers = s->family->traits & HAS_EXPERTS ? 0 : s->n_layers;
    char adapter[64];
    snprintf(adapter, sizeof adapter, "model.layers.%zu.eh_proj.weight", s->n_layers);
    s->has_mtp = (s->family->traits & IS_GLM) && checkpoint_has(r->source->checkpoint, adapter);
    const bool writes_mtp = s->has_mtp && mtp != MTP_DROP;
    r->source->n_blocks = (int)put_count(r, "block_count", s->n_layers + writes_mtp);
    if (writes_mtp)
        put_count(r, "nextn_predict_layers", 1);
}

static void read_model(reading *r) {
    model_shapes *s = r->shapes;
    put_count(r, "context_length",
              get_size(r, "max_position_embeddings", REQUIRED, MAX_MODEL_CONTEXT));
    s->width = put_count(r, "embedding_length", get_dimension(r, "hidden_size"));
    s->n_vocabulary = put_count(r, "vocab_size", get_dimension(r, "vocab_size"));
    s->dense_width = put_count(r, "feed_forward_length", get_dimension(r, "intermediate_size"));
    s->is_tied = json_is_true(setting(r, "tie_word_embeddings"));
    put_real(r, "attention.layer_norm_rms_epsilon", get_real(r, "rms_norm_eps", REQUIRED));
    s->n_heads = put_count(r, "attention.head_count", get_dimension(r, "num_attention_heads"));
    if (s->family->traits & HAS_LATENTS)
        read_latent_attention(r);
    else
        read_grouped_attention(r);
    r->source->heads_per_group =
        (int)(s->n_heads / put_count(r, "attention.head_count_kv", s->n_groups));
    read_rope(r);
    if (s->family->traits & HAS_EXPERTS)
        read_experts(r);
    if (s->family->traits & HAS_INDEXER)
        read_indexer(r);
}

static void read_sampling(metadata *keys, const json_t *suggested) {
    static const char *const reals[][2] = {{"temperature", "general.sampling.temp"},
                                           {"top_p", "general.sampling.top_p"},
                                           {"min_p", "general.sampling.min_p"}};
    for (size_t i = 0; i < COUNT_OF(reals); i++) {
        const json_t *value = json_object_get(suggested, reals[i][0]);
        if (json_is_number(value))
            metadata_add_number(keys, reals[i][1], GGUF_F32, &(float){json_number_value(value)});
    }
    const json_t *top_k = json_object_get(suggested, "top_k");
    if (json_is_integer(top_k))
        metadata_add_number(keys, "general.sampling.top_k", GGUF_I32,
                            &(int32_t){(int32_t)json_integer_value(top_k)});
}

gloam_status family_read_config(model_shapes *shapes, model_source *source, mtp_choice mtp,
                                gloam_error *error) {
    reading r = {source->checkpoint->config, shapes, source, GLOAM_OK, error};
    *shapes = (model_shapes){0};
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (member_is(r.config, "model_type", families[i].model_type))
            shapes->family = &families[i];
    if (!shapes->family)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "config.json: the model_type \"%.100s\" is not supported; gloam converts "
                    "glm4_moe_lite, glm_moe_dsa, glm4_moe, qwen3_moe and llama",
                    view_of_json(setting(&r, "model_type")).bytes);
    metadata_add_text(&source->keys, "general.architecture", view_of(shapes->family->architecture));
    metadata_add_text(&source->keys, "general.type", view_of("model"));
    read_sampling(&source->keys, source->checkpoint->generation_config);
    refuse_variations(&r);
    read_layers(&r, mtp);
    read_model(&r);
    return r.status;
}
