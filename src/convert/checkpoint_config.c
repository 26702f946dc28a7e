#include "convert/checkpoint_config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"
#include "text/json.h"

enum { NO_DEFAULT = -1, GATING_SIGMOID = 2 };

/* Only the first failure is kept, and every size read after it is 1. */
typedef struct {
    const json_t *json;
    model_config *config;
    model_source *source;
    gloam_status status;
    gloam_error *error;
    json_t *asked; /* Its keys are the names of the settings that have been looked up. */
} reading;

static void refuse(reading *r, gloam_status status, const char *name, const char *problem) {
    if (r->status == GLOAM_OK)
        r->status = FAIL(r->error, status, "%s %s", name, problem);
}

/* NULL if it is absent or null. RoPE's settings may be in an object of their own, of which
 * transformers prefers the older, rope_scaling. A model with a vision tower has text_config. */
static const json_t *setting(const reading *r, const char *name) {
    name = family_spelling(r->config->family, name, 0);
    json_object_set_new(r->asked, name, json_true());
    const json_t *value = member_of(member_of(r->json, "rope_scaling"), name);
    value = value ? value : member_of(member_of(r->json, "rope_parameters"), name);
    value = value ? value : member_of(member_of(r->json, "text_config"), name);
    return value ? value : member_of(r->json, name);
}

/* A size may be 0 only if that is its fallback. */
static int32_t get_size(reading *r, const char *name, json_int_t fallback, int32_t max) {
    const json_t *value = setting(r, name);
    const json_int_t size = value ? json_integer_value(value) : fallback;
    if ((value && !json_is_integer(value)) || size < (fallback != 0) || size > max) {
        char problem[64];
        snprintf(problem, sizeof problem, "must be a whole number from %d to %d", fallback != 0,
                 max);
        refuse(r, GLOAM_ERROR_INPUT, name, value ? problem : "is missing");
    }
    return r->status == GLOAM_OK ? (int32_t)size : 1;
}

static int32_t get_dimension(reading *r, const char *name) {
    return get_size(r, name, NO_DEFAULT, MAX_DIMENSION);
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
    snprintf(key.text, sizeof key.text, "%s.%s", r->config->architecture, name);
    return key;
}

static int32_t put_count(const reading *r, const char *name, int32_t count) {
    metadata_add_count(&r->source->keys, key_of(r, name).text, (uint32_t)count);
    return count;
}

static void put_real(const reading *r, const char *name, float real) {
    metadata_add_number(&r->source->keys, key_of(r, name).text, GGUF_F32, &real);
}

/* `supported` is a JSON list of the values that the setting may have. */
static void require_one_of(reading *r, const char *name, const json_t *value,
                           const char *supported) {
    json_t *list = json_loads(supported, 0, NULL);
    bool is_supported = !value;
    for (size_t i = 0; value && i < json_array_size(list); i++) {
        const json_t *one = json_array_get(list, i);
        is_supported |= json_is_number(one) && json_is_number(value)
                            ? json_number_value(one) == json_number_value(value)
                            : json_equal(one, value);
    }
    json_decref(list);
    char problem[160];
    snprintf(problem, sizeof problem, "is supported only as %.*s", (int)strlen(supported) - 2,
             supported + 1);
    if (!is_supported)
        refuse(r, GLOAM_ERROR_UNSUPPORTED, name, problem);
}

/* Settings that gloam or GGUF lacks: any other value would give a model that runs, and is wrong. */
static void refuse_variations(reading *r) {
    const model_family *family = r->config->family;
    const bool is_latent = family->mixer == MIXER_LATENT;
    const bool lacks_multipliers = !family->has_multipliers;
    const struct {
        bool applies;
        const char *name, *values;
    } fixed[] = {
        {true, "hidden_act", "[\"silu\", \"swish\"]"},
        {true, "is_causal", "[true]"},
        {true, "use_sliding_window", "[false]"},
        {!setting(r, "use_sliding_window"), "sliding_window", "[null]"},
        {true, "attention_chunk_size", "[null]"},
        {true, "attn_logit_softcapping", "[null]"},
        {true, "final_logit_softcapping", "[null]"},
        {true, "clip_qkv", "[null]"},
        {!family->is_hybrid, "swiglu_limit", "[null]"},
        {family->is_hybrid, "qk_rope_head_dim", "[0]"},
        {family->is_hybrid, "mla_use_nope", "[true]"},
        {family->is_hybrid, "mhc", "[true]"},
        {family->is_hybrid, "hc_mult", "[4]"},
        {family->is_hybrid, "index_kpool", "[4]"},
        {family->is_hybrid, "index_kpool_compress", "[true]"},
        {family->is_hybrid, "index_kpool_always_select_tail", "[true]"},
        {true, "mlp_bias", "[false]"},
        {true, "mlp_only_layers", "[[]]"},
        {true, "decoder_sparse_step", "[1]"},
        {true, "moe_layer_freq", "[1]"},
        {is_latent, "attention_bias", "[false]"},
        {family->head_norms == ABSENT, "use_qk_norm", "[false]"},
        {!family->half_rope, "partial_rotary_factor", "[1]"},
        {true, "rope_interleave", is_latent ? "[true]" : "[false]"},
        {true, "rope_interleaved", is_latent ? "[true]" : "[false]"},
        {family->has_indexer && !family->is_hybrid, "indexer_rope_interleave", "[true]"},
        {true, "scoring_func", family->sigmoid_routing ? "[\"sigmoid\"]" : "[\"softmax\"]"},
        {family->sigmoid_routing, "topk_method", "[\"noaux_tc\"]"},
        {!family->sigmoid_routing, "norm_topk_prob", "[true]"},
        {!family->sigmoid_routing, "routed_scaling_factor", "[1]"},
        {lacks_multipliers, "attention_multiplier", "[null]"},
        {lacks_multipliers, "embedding_multiplier", "[1]"},
        {lacks_multipliers, "residual_multiplier", "[1]"},
        {lacks_multipliers, "logits_scaling", "[1]"},
    };
    for (size_t i = 0; i < COUNT_OF(fixed); i++) {
        const json_t *value = setting(r, fixed[i].name);
        if (fixed[i].applies)
            require_one_of(r, fixed[i].name, value, fixed[i].values);
    }
    const json_t *kinds = setting(r, "layer_types");
    for (size_t i = 0; i < json_array_size(kinds); i++)
        require_one_of(r, "each of layer_types", json_array_get(kinds, i),
                       family->is_hybrid ? "[\"linear_attention\", \"deepseek_sparse_attention\", "
                                           "\"indexed_attention\", \"full_attention\"]"
                       : family->has_indexer ? "[\"deepseek_sparse_attention\", \"full_attention\"]"
                                             : "[\"full_attention\"]");

    /* These methods can store FP8. Their other formats are refused by the types of the tensors. */
    const json_t *quantization = setting(r, "quantization_config");
    require_one_of(r, "quantization_config.quant_method", member_of(quantization, "quant_method"),
                   "[\"fp8\", \"compressed-tensors\", \"fbgemm_fp8\", \"modelopt\"]");
    require_one_of(r, "quantization_config.transform_config",
                   member_of(quantization, "transform_config"), "[{}]");
}

static void read_latent_attention(reading *r) {
    model_config *c = r->config;
    c->query_rank = put_count(r, "attention.q_lora_rank", get_dimension(r, "q_lora_rank"));
    c->latent_rank = put_count(r, "attention.kv_lora_rank", get_dimension(r, "kv_lora_rank"));
    c->nope_dims = get_dimension(r, "qk_nope_head_dim");
    c->rope_dims = c->family->is_hybrid ? 0 : get_dimension(r, "qk_rope_head_dim");
    c->value_dims = get_dimension(r, "v_head_dim");
    put_count(r, "attention.key_length", c->latent_rank + c->rope_dims);
    put_count(r, "attention.value_length", c->latent_rank);
    put_count(r, "attention.key_length_mla", c->nope_dims + c->rope_dims);
    put_count(r, "attention.value_length_mla", c->value_dims);
}

static void read_grouped_attention(reading *r) {
    model_config *c = r->config;
    c->n_groups = get_size(r, "num_key_value_heads", c->n_heads, c->n_heads);
    c->value_dims = get_size(r, "head_dim", MAX(c->width / c->n_heads, 1), MAX_DIMENSION);
    const float turned = get_real(r, "partial_rotary_factor", c->family->half_rope ? 0.5F : 1);
    c->rope_dims = (int32_t)((float)c->value_dims * fminf(fmaxf(turned, 0), 1));
    c->has_head_norms =
        c->family->head_norms == REQUIRED || json_is_true(setting(r, "use_qk_norm"));
    if (c->value_dims % 2 != 0)
        refuse(r, GLOAM_ERROR_INPUT, "head_dim", "must be even");
    put_count(r, "attention.key_length", c->value_dims);
    put_count(r, "attention.value_length", c->value_dims);
}

/* Llama 3.1 slows its low frequencies, keeps the high ones, and blends those between. */
static void read_rope_divisors(reading *r, float base) {
    const float factor = get_real(r, "factor", NO_DEFAULT);
    const float low = get_real(r, "low_freq_factor", NO_DEFAULT);
    const float high = get_real(r, "high_freq_factor", NO_DEFAULT);
    const float context = get_real(r, "original_max_position_embeddings", NO_DEFAULT);
    const int32_t n_dims = r->config->rope_dims;
    for (int32_t i = 0; r->status == GLOAM_OK && i < n_dims / 2; i++) {
        const double turns = context * pow(base, -2.0 * i / n_dims) / (2 * M_PI);
        const double kept = fmin(fmax((turns - low) / (high - low), 0), 1);
        const float divisor = (float)(1 / ((1 - kept) / factor + kept));
        buffer_append(&r->source->rope_divisors, &divisor, sizeof divisor);
        r->status = buffer_status(&r->source->rope_divisors, r->error);
    }
}

static void read_rope(reading *r) {
    const float base = get_real(r, "rope_theta", 10000);
    put_real(r, "rope.freq_base", base);
    put_count(r, "rope.dimension_count", r->config->rope_dims);

    /* llama.cpp reads the divisors only in the architectures that it runs as Llama. */
    const bool has_divisors = r->config->family->mixer == MIXER_GROUPED && !r->config->rope_halves;
    bool is_llama3 = false;
    static const char *const names[] = {"rope_type", "type"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const json_t *kind = setting(r, names[i]);
        if (has_divisors && view_equals(view_of_json(kind), view_of("llama3")))
            is_llama3 = true;
        else if (kind && !view_equals(view_of_json(kind), view_of("default")))
            refuse(r, GLOAM_ERROR_UNSUPPORTED, "rope_type",
                   "asks for a scaling that is not supported");
    }
    if (is_llama3)
        read_rope_divisors(r, base);
}

/* Newer checkpoints list each layer's kind, which then overrides the count. */
static int32_t count_dense_layers(reading *r) {
    const json_t *kinds = setting(r, "mlp_layer_types");
    if (!kinds)
        return get_size(r, "first_k_dense_replace", 0, MAX_LAYERS);
    int32_t n_dense = 0;
    for (int32_t layer = 0; layer < r->config->n_layers; layer++) {
        const text_view kind = view_of_json(json_array_get(kinds, layer));
        if (layer == n_dense && view_equals(kind, view_of("dense")))
            n_dense++;
        else if (!view_equals(kind, view_of("sparse")))
            refuse(r, GLOAM_ERROR_UNSUPPORTED, "mlp_layer_types",
                   "must list every layer, the dense ones before the sparse ones");
    }
    return n_dense;
}

static void read_sigmoid_routing(reading *r) {
    model_config *c = r->config;
    c->n_dense_layers = put_count(r, "leading_dense_block_count", count_dense_layers(r));
    const int32_t n_shared = get_size(r, "n_shared_experts", 0, MAX_EXPERTS);
    c->shared_width = put_count(r, "expert_shared_count", n_shared) * c->expert_width;
    const int32_t n_groups = get_size(r, "n_group", 1, MAX_EXPERTS);
    const int32_t n_groups_used = get_size(r, "topk_group", 1, MAX_EXPERTS);
    if (n_groups_used < n_groups)
        refuse(r, GLOAM_ERROR_UNSUPPORTED, "topk_group", "asks for routing by expert groups");
    put_count(r, "expert_group_count", n_groups);
    put_count(r, "expert_group_used_count", n_groups_used);
    put_count(r, "expert_gating_func", GATING_SIGMOID);
    put_real(r, "expert_weights_scale", get_real(r, "routed_scaling_factor", NO_DEFAULT));
    metadata_add_number(&r->source->keys, key_of(r, "expert_weights_norm").text, GGUF_BOOL,
                        &(bool){!json_is_false(setting(r, "norm_topk_prob"))});
}

static void read_experts(reading *r) {
    model_config *c = r->config;
    const char *count = setting(r, "n_routed_experts")    ? "n_routed_experts"
                        : setting(r, "num_local_experts") ? "num_local_experts"
                                                          : "num_experts";
    c->n_experts = put_count(r, "expert_count", get_size(r, count, NO_DEFAULT, MAX_EXPERTS));
    put_count(r, "expert_used_count",
              get_size(r, "num_experts_per_tok", NO_DEFAULT, MIN(c->n_experts, MAX_EXPERTS_USED)));
    c->expert_width =
        put_count(r, "expert_feed_forward_length", get_dimension(r, "moe_intermediate_size"));
    if (c->family->sigmoid_routing)
        read_sigmoid_routing(r);
    /* Its default is false. */
    else if (!c->family->has_multipliers && !setting(r, "norm_topk_prob"))
        refuse(r, GLOAM_ERROR_UNSUPPORTED, "norm_topk_prob", "is supported only as true");
}

static void read_multipliers(reading *r) {
    put_real(r, "attention.scale", get_real(r, "attention_multiplier", 1));
    put_real(r, "embedding_scale", get_real(r, "embedding_multiplier", 1));
    put_real(r, "residual_scale", get_real(r, "residual_multiplier", 1));
    put_real(r, "logit_scale", get_real(r, "logits_scaling", 1));
}

/* INDEXER_NONE if config.json makes the layer neither Full nor Shared. */
static indexer_role read_indexer_role(reading *r, int32_t layer) {
    const json_t *listed = setting(r, "indexer_types");
    listed = listed ? listed : setting(r, "index_topk_pattern");
    if (!listed) {
        const int32_t offset = setting(r, "index_skip_topk_offset")
                                   ? get_size(r, "index_skip_topk_offset", 0, MAX_LAYERS)
                                   : 2;
        return MAX(layer + 1 - offset, 0) % get_size(r, "index_topk_freq", 1, MAX_LAYERS) == 0
                   ? INDEXER_FULL
                   : INDEXER_SHARED;
    }
    const text_view word = view_of_json(json_array_get(listed, layer));
    const text_view letters = view_of_json(listed);
    const int letter = (size_t)layer < letters.length ? letters.bytes[layer] : 0;
    return letter == 'F' || view_equals(word, view_of("full"))     ? INDEXER_FULL
           : letter == 'S' || view_equals(word, view_of("shared")) ? INDEXER_SHARED
                                                                   : INDEXER_NONE;
}

static void read_indexer(reading *r) {
    model_config *c = r->config;
    c->n_index_heads =
        put_count(r, "attention.indexer.head_count", get_dimension(r, "index_n_heads"));
    c->index_dims =
        put_count(r, "attention.indexer.key_length", get_dimension(r, "index_head_dim"));
    put_count(r, "attention.indexer.top_k", get_dimension(r, "index_topk"));
    buffer schedule = {0};
    for (int32_t layer = 0; layer < c->n_layers; layer++) {
        const indexer_role role = c->layers[layer].indexer =
            c->layers[layer].mixer == MIXER_LINEAR ? INDEXER_FULL : read_indexer_role(r, layer);
        if (role == INDEXER_SHARED && c->family->is_hybrid)
            refuse(r, GLOAM_ERROR_UNSUPPORTED, "the indexer schedule",
                   "must make every latent layer full");
        if (role == INDEXER_NONE || (role == INDEXER_SHARED && layer == 0))
            refuse(r, GLOAM_ERROR_INPUT, "the indexer schedule",
                   "must make the first layer full, and each other one full or shared");
        buffer_append(&schedule, &(bool){role == INDEXER_FULL}, 1);
    }
    c->layers[c->n_layers].indexer = INDEXER_FULL;
    metadata_add_array(&r->source->keys, key_of(r, "attention.indexer.types").text, GGUF_BOOL,
                       c->n_layers, &schedule);
}

/* A setting of linear_attn_config, which overrides transformers' own name for it. */
static const char *linear_setting(reading *within, const reading *r, const char *name,
                                  const char *flat_name) {
    const json_t *nested = setting(r, "linear_attn_config");
    within->json = member_of(nested, name) ? nested : r->json;
    return member_of(nested, name) ? name : flat_name;
}

static void read_linear_attention(reading *r) {
    model_config *c = r->config;
    const json_t *kinds = setting(r, "layer_types");
    if (kinds && json_array_size(kinds) != (size_t)c->n_layers)
        refuse(r, GLOAM_ERROR_INPUT, "layer_types", "must list every layer");
    for (int32_t layer = 0; layer < c->n_layers; layer++)
        if (kinds ? view_equals(view_of_json(json_array_get(kinds, layer)),
                                view_of("linear_attention"))
                  : layer % 4 != 3)
            c->layers[layer].mixer = MIXER_LINEAR;

    reading in = *r;
    const char *name = linear_setting(&in, r, "num_heads", "linear_num_heads");
    c->n_linear_heads = get_dimension(&in, name);
    name = linear_setting(&in, r, "head_dim", "linear_head_dim");
    c->linear_dims = put_count(r, "kda.head_dim", get_dimension(&in, name));
    name = linear_setting(&in, r, "short_conv_kernel_size", "linear_conv_kernel_dim");
    require_one_of(&in, name, setting(&in, name), "[4]");
    put_count(r, "ssm.conv_kernel", CONV_TAPS);
    name = linear_setting(&in, r, "gate_lower_bound", "linear_lower_bound");
    const float bound = (float)json_number_value(setting(&in, name));
    if (!(bound < 0 && isfinite(bound)))
        refuse(&in, GLOAM_ERROR_UNSUPPORTED, name, "must be a negative number");
    put_real(r, "kda.gate_lower_bound", bound);
    r->status = in.status;
}

static void put_flag(const reading *r, const char *name, bool flag) {
    metadata_add_number(&r->source->keys, key_of(r, name).text, GGUF_BOOL, &flag);
}

static void read_hybrid(reading *r) {
    read_linear_attention(r);
    put_count(r, "rope.dimension_count", 0);
    put_count(r, "hyper_connection.count", N_STREAMS);
    put_count(r, "hyper_connection.sinkhorn_iterations",
              get_size(r, "hc_sinkhorn_iters", 20, 1000));
    put_real(r, "hyper_connection.epsilon", get_real(r, "hc_eps", 1e-6F));
    r->config->ffn_limit = get_real(r, "swiglu_limit", 10);
    put_count(r, "attention.indexer.kpool", get_dimension(r, "index_kpool"));
    put_flag(r, "attention.indexer.kpool_select_tail", true);
    put_flag(r, "attention.indexer.index_share_mtp",
             json_is_true(setting(r, "index_share_for_mtp_iteration")));
    put_real(r, "attention.layer_norm_epsilon", INDEX_KEY_EPS);
}

void checkpoint_list_layers(model_source *source, const model_config *config) {
    if (!config->family->is_hybrid)
        return;
    static const char *const names[] = {"attention.head_count_kv", "swiglu_clamp_exp",
                                        "swiglu_clamp_shexp"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        buffer entries = {0};
        for (int32_t layer = 0; layer < source->n_blocks; layer++) {
            const int32_t n_key_heads = config->layers[layer].mixer != MIXER_LINEAR;
            buffer_append(&entries, i ? (const void *)&config->ffn_limit : &n_key_heads, 4);
        }
        model_key key;
        snprintf(key.text, sizeof key.text, "%s.%s", config->architecture, names[i]);
        metadata_add_array(&source->keys, key.text, i ? GGUF_F32 : GGUF_I32, source->n_blocks,
                           &entries);
    }
}

/* Settings that are for training or for other programs, that other code reads, or that the
 * tensors and the settings above repeat. */
static bool is_harmless(const char *name) {
    static const char names[] =
        " architectures model_type text_config vision_config rope_scaling rope_parameters dtype "
        "torch_dtype moe_router_dtype initializer_range use_cache pretraining_tp ep_size seq_aux "
        "output_router_logits output_attentions output_hidden_states return_dict aux_loss_alpha "
        "router_aux_loss_coef tie_word_embeddings num_nextn_predict_layers num_mtp_layers "
        "max_window_layers num_key_value_heads head_dim qk_head_dim first_k_dense_replace "
        "index_topk_freq index_skip_topk_offset index_topk_pattern index_share_for_mtp_iteration "
        "kda_layers full_attn_layers is_llama_config transformers.js_config unsloth_fixed ";
    char word[96];
    snprintf(word, sizeof word, " %s ", name);
    const text_view text = view_of(name);
    return name[0] == '_' || view_ends_with(text, view_of("_token_id")) ||
           view_ends_with(text, view_of("_dropout")) || view_ends_with(text, view_of("_version")) ||
           strstr(names, word);
}

/* A setting that gloam does not know may matter. It gets a key, so that whoever opens the file is
 * warned of it. */
static void record_unknown_settings(const reading *r, const json_t *settings) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)settings, name, value) {
        if (json_is_null(value) || json_object_get(r->asked, name) || is_harmless(name))
            continue;
        char key[64];
        snprintf(key, sizeof key, UNKNOWN_SETTING_KEY "%s", name);
        if (json_object_get(r->asked, key))
            continue;
        json_object_set_new_nocheck(r->asked, key, json_true());
        put_flag(r, key, true);
    }
}

static void read_model(reading *r) {
    model_config *c = r->config;
    c->n_layers = get_size(r, "num_hidden_layers", NO_DEFAULT, MAX_LAYERS - 1);
    c->n_dense_layers = c->family->has_experts ? 0 : c->n_layers;
    put_count(r, "context_length",
              get_size(r, "max_position_embeddings", NO_DEFAULT, MAX_MODEL_CONTEXT));
    c->width = put_count(r, "embedding_length", get_dimension(r, "hidden_size"));
    c->n_vocabulary = put_count(r, "vocab_size", get_dimension(r, "vocab_size"));
    c->dense_width = put_count(r, "feed_forward_length", get_dimension(r, "intermediate_size"));
    put_real(r, "attention.layer_norm_rms_epsilon", get_real(r, "rms_norm_eps", NO_DEFAULT));
    c->n_heads = put_count(r, "attention.head_count", get_dimension(r, "num_attention_heads"));
    if (c->family->mixer == MIXER_LATENT)
        read_latent_attention(r);
    else
        read_grouped_attention(r);
    r->source->heads_per_group = c->n_heads / MAX(c->n_groups, 1);
    if (c->family->is_hybrid) {
        read_hybrid(r);
    } else {
        put_count(r, "attention.head_count_kv", MAX(c->n_groups, 1));
        read_rope(r);
    }
    if (c->family->has_experts)
        read_experts(r);
    if (c->family->has_multipliers)
        read_multipliers(r);
    if (c->family->has_indexer)
        read_indexer(r);
    family_assign_layers(c);
    /* Inner objects come first, since asking for one makes its own name known. */
    record_unknown_settings(r, setting(r, "rope_scaling"));
    record_unknown_settings(r, setting(r, "rope_parameters"));
    record_unknown_settings(r, setting(r, "linear_attn_config"));
    record_unknown_settings(r, setting(r, "text_config"));
    record_unknown_settings(r, r->json);
}

gloam_status checkpoint_read_config(model_config *config, model_source *source, const json_t *json,
                                    gloam_error *error) {
    reading r = {json, config, source, GLOAM_OK, error, json_object()};
    const model_family *family;
    r.status = family_of_model_type(&family, view_of_json(member_of(json, "model_type")), error);
    if (r.status == GLOAM_OK) {
        *config = family_config(family);
        metadata_add_text(&source->keys, "general.architecture", view_of(config->architecture));
        metadata_add_text(&source->keys, "general.type", view_of("model"));
        refuse_variations(&r);
        read_model(&r);
    }
    json_decref(r.asked);
    if (r.status != GLOAM_OK)
        error_prefix(error, "config.json");
    return r.status;
}

void checkpoint_read_sampling(metadata *keys, const json_t *suggested) {
    static const char *const reals[][2] = {
        {"temperature", "general.sampling.temp"},
        {"top_p", "general.sampling.top_p"},
        {"min_p", "general.sampling.min_p"},
        {"repetition_penalty", "general.sampling.penalty_repeat"}};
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
