/* A model's configuration. Writers disagree about what some keys mean, so dimensions are measured
 * from the tensors, and only the keys that all writers agree on must match them. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "model/loader.h"

enum { GATING_SOFTMAX = 1, GATING_SIGMOID = 2 };

static gloam_status read_architecture(const loader *load) {
    gguf_string kind = gguf_string_of("model"), name = {0};
    TRY(gguf_get_string(&kind, load->file, "general.type", load->error));
    TRY(gguf_get_string(&name, load->file, "general.architecture", load->error));
    if (!gguf_string_is(kind, "model"))
        return FAIL(load->error, GLOAM_ERROR_INPUT, "not a model: general.type is \"%.*s\"",
                    GGUF_PRINTED(kind));
    if (!name.data)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "not a model: key general.architecture is missing");
    const model_family *family;
    TRY(family_of_architecture(&family, (text_view){name.data, name.length}, load->error));
    load->model->config = family_config(family);
    return GLOAM_OK;
}

/* These keys ask for maths that gloam lacks. Each is refused unless it has its neutral value, or is
 * zero where GGUF takes that for "off". */
static gloam_status refuse_unsupported_keys(const loader *load) {
    const model_family *family = load->model->config.family;
    const bool lacks_multipliers = !family->has_multipliers;
    const struct {
        const char *name;
        bool applies;
        float neutral;
        bool is_flag;
    } keys[] = {
        {"attention.causal", true, 1, true},
        {"attention.sliding_window", true, 0, false},
        {"attention.clamp_kqv", true, 0, false},
        {"attention.max_alibi_bias", true, 0, false},
        {"attention.output_scale", true, 1, false},
        {"attention.temperature_scale", true, 0, false},
        {"attention.indexer.top_k", !family->has_indexer, 0, false},
        {"attn_logit_softcapping", true, 0, false},
        {"router_logit_softcapping", true, 0, false},
        {"final_logit_softcapping", true, 0, false},
        {"swiglu_clamp_exp", !family->is_hybrid, 0, false},
        {"swiglu_clamp_shexp", !family->is_hybrid, 0, false},
        {"swiglu_limit", !family->is_hybrid, 0, false},
        {"attention.indexer.kpool_select_tail", true, 1, true},
        {"kda.safe_gate", true, 1, true},
        {"use_parallel_residual", true, 0, true},
        {"rope.scale_linear", true, 1, false},
        {"rope.scaling.factor", !gguf_find(load->file, loader_key(load, "rope.scaling.type").text),
         1, false},
        {"rope.scaling.attn_factor", true, 1, false},
        /* It switches Granite's RoPE. */
        {"rope.scaling.finetuned", family->has_multipliers, 1, true},
        {"expert_gating_func", !family->sigmoid_routing, GATING_SOFTMAX, false},
        {"embedding_scale", lacks_multipliers, 1, false},
        {"residual_scale", lacks_multipliers, 1, false},
        {"logit_scale", lacks_multipliers, 1, false},
    };
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const full_name key = loader_key(load, keys[i].name);
        float value = keys[i].neutral;
        const gloam_status status =
            gguf_get_real(&value, load->file, key.text, -FLT_MAX, FLT_MAX, NULL);
        if (keys[i].applies &&
            (status != GLOAM_OK || (value != keys[i].neutral && (value != 0 || keys[i].is_flag))))
            return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED, "%s is supported only as %g",
                        key.text, keys[i].neutral);
    }
    return GLOAM_OK;
}

static gloam_status require_integer(int32_t *integer, const loader *load, const char *name,
                                    int32_t max) {
    TRY(loader_require_key(load, name));
    return loader_integer(integer, load, name, 1, max);
}

static gloam_status require_real(float *real, const loader *load, const char *name, float min,
                                 float max) {
    TRY(loader_require_key(load, name));
    return loader_real(real, load, name, min, max);
}

/* Either of two tensors marks each kind of block, so a block that lacks one is still recognised,
 * and the error names the missing tensor. */

static bool is_mtp_block(const loader *load, int32_t layer) {
    const loader block = loader_at(load, layer);
    return loader_find(&block, "nextn.eh_proj.weight") || loader_find(&block, "nextn.enorm.weight");
}

static bool is_trunk_layer(const loader *load, int32_t layer) {
    const loader block = loader_at(load, layer);
    return !is_mtp_block(load, layer) &&
           (loader_find(&block, "attn_norm.weight") || loader_find(&block, "attn_output.weight"));
}

static bool is_routed(const loader *load, int32_t layer) {
    const loader block = loader_at(load, layer);
    return loader_find(&block, "ffn_gate_inp.weight") ||
           loader_find(&block, "ffn_down_exps.weight");
}

/* block_count may include the MTP block or not, and the file may hold that block or not. */
static gloam_status count_layers(const loader *load) {
    int32_t n_blocks = 0, n_declared = 0, n = 0;
    TRY(require_integer(&n_blocks, load, "block_count", MAX_LAYERS));
    TRY(loader_integer(&n_declared, load, "nextn_predict_layers", 0, n_blocks - 1));
    while (is_trunk_layer(load, n))
        n++;
    if (n == 0 && is_mtp_block(load, n_blocks - 1))
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "this file holds only an MTP block; give it as the draft model of a whole one");
    const int32_t n_extra = MAX(n_declared, is_mtp_block(load, n));
    if (n == 0 || (n != n_blocks && n != n_blocks - n_extra))
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "%s is %d, but the tensors of %d layers are present: layer %d is %s",
                    loader_key(load, "block_count").text, n_blocks, n, MIN(n, n_blocks),
                    n < n_blocks ? "missing" : "one too many");
    if (n == n_blocks && n_declared > 0 && !is_mtp_block(load, n))
        loader_warn(
            load,
            "an MTP block is declared but none is marked as one, so all %d blocks run as layers",
            n);
    load->model->config.n_layers = n;
    return GLOAM_OK;
}

static gloam_status count_dense_layers(const loader *load) {
    model_config *config = &load->model->config;
    while (config->n_dense_layers < config->n_layers && !is_routed(load, config->n_dense_layers))
        config->n_dense_layers++;
    int32_t stated = config->n_dense_layers;
    TRY(loader_integer(&stated, load, "leading_dense_block_count", 0, MAX_LAYERS));
    if (MIN(stated, config->n_layers) != config->n_dense_layers)
        return FAIL(load->error, GLOAM_ERROR_INPUT, "%s is %d, but %d layers have no experts",
                    loader_key(load, "leading_dense_block_count").text, stated,
                    config->n_dense_layers);
    if (config->n_dense_layers == 0)
        return GLOAM_OK;
    const loader first = loader_at(load, 0);
    return loader_measure(&config->dense_width, &first, "ffn_down.weight", 0,
                          "feed_forward_length");
}

static gloam_status read_rope(const loader *load) {
    model_config *config = &load->model->config;
    gguf_string scaling = gguf_string_of("none");
    TRY(gguf_get_string(&scaling, load->file, loader_key(load, "rope.scaling.type").text,
                        load->error));
    if (!gguf_string_is(scaling, "none"))
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                    "RoPE scaling is not supported, and %s is \"%.*s\"",
                    loader_key(load, "rope.scaling.type").text, GGUF_PRINTED(scaling));
    if (config->rope_base == 0 && !config->family->is_hybrid)
        TRY(loader_require_key(load, "rope.freq_base"));
    if (!config->family->is_hybrid)
        TRY(loader_real(&config->rope_base, load, "rope.freq_base", 1, 1e15F));
    return require_integer(&config->context, load, "context_length", MAX_MODEL_CONTEXT);
}

static gloam_status measure_grouped_attention(const loader *load) {
    model_config *config = &load->model->config;
    const loader first = loader_at(load, 0);
    int32_t all_values;
    TRY(loader_measure(&all_values, &first, "attn_output.weight", 0, NULL));
    config->n_groups = config->n_heads;
    TRY(loader_integer(&config->n_groups, load, "attention.head_count_kv", 1, config->n_heads));
    if (all_values % config->n_heads != 0 || config->n_heads % config->n_groups != 0)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "%s is %d, which does not fit %d heads of keys and the %d columns of "
                    "blk.0.attn_output.weight",
                    loader_key(load, "attention.head_count").text, config->n_heads,
                    config->n_groups, all_values);
    const int32_t head_dims = all_values / config->n_heads;
    TRY(loader_integer(&(int32_t){0}, load, "attention.key_length", head_dims, head_dims));
    TRY(loader_integer(&(int32_t){0}, load, "attention.value_length", head_dims, head_dims));
    config->rope_dims = config->family->half_rope ? head_dims / 2 : head_dims;
    TRY(loader_integer(&config->rope_dims, load, "rope.dimension_count", 2, head_dims));
    if (config->rope_dims < 2 || config->rope_dims % 2 != 0)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "RoPE turns pairs, but is given %d dimensions of each head", config->rope_dims);
    config->nope_dims = head_dims - config->rope_dims;
    config->value_dims = head_dims;
    config->cache_width = config->n_groups * 2 * head_dims;
    config->has_head_norms =
        config->family->head_norms == REQUIRED ||
        (config->family->head_norms == OPTIONAL &&
         (loader_find(&first, "attn_q_norm.weight") || loader_find(&first, "attn_k_norm.weight")));
    return GLOAM_OK;
}

static loader first_latent_layer(const loader *load) {
    int32_t layer = 0;
    while (load->model->config.layers[layer].mixer == MIXER_LINEAR)
        layer++;
    return loader_at(load, layer);
}

static gloam_status measure_latent_attention(const loader *load) {
    model_config *config = &load->model->config;
    const loader first = first_latent_layer(load);
    int32_t all_queries, all_values;
    TRY(loader_measure(&config->query_rank, &first, "attn_q_a_norm.weight", 0,
                       "attention.q_lora_rank"));
    TRY(loader_measure(&config->latent_rank, &first, "attn_kv_a_norm.weight", 0,
                       "attention.kv_lora_rank"));
    TRY(loader_measure(&config->cache_width, &first, "attn_kv_a_mqa.weight", 1, NULL));
    TRY(loader_measure(&all_queries, &first, "attn_q_b.weight", 1, NULL));
    TRY(loader_measure(&all_values, &first, "attn_output.weight", 0, NULL));

    config->rope_dims = config->cache_width - config->latent_rank;
    config->nope_dims = all_queries / config->n_heads - config->rope_dims;
    config->value_dims = all_values / config->n_heads;
    const bool lacks_rope = config->family->is_hybrid;
    if (lacks_rope ? config->rope_dims != 0 : config->rope_dims < 2 || config->rope_dims % 2 != 0)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "tensor blk.%d.attn_kv_a_mqa.weight leaves %d dimensions to RoPE, which %s",
                    first.layer, config->rope_dims,
                    lacks_rope ? "this model lacks" : "turns pairs");
    if (all_queries % config->n_heads != 0 || all_values % config->n_heads != 0 ||
        config->nope_dims < 1)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "%s is %d, which does not fit the %d rows of blk.%d.attn_q_b.weight and the %d "
                    "columns of blk.%d.attn_output.weight",
                    loader_key(load, "attention.head_count").text, config->n_heads, all_queries,
                    first.layer, all_values, first.layer);
    return loader_integer(&(int32_t){0}, load, "rope.dimension_count", config->rope_dims,
                          config->rope_dims);
}

/* GLM-4.7-Flash shares its architecture's name with DeepSeek, whose default is softmax. */
static gloam_status check_gating(const loader *load) {
    gguf_string splitter = {0};
    TRY(gguf_get_string(&splitter, load->file, "tokenizer.ggml.pre", load->error));
    const bool is_glm = gguf_string_is(splitter, "glm4") ||
                        strcmp(load->model->config.architecture, "deepseek2") != 0;
    int32_t gating = 0;
    TRY(loader_integer(&gating, load, "expert_gating_func", 0, GATING_SIGMOID));
    if (!is_glm && gating != GATING_SIGMOID)
        return FAIL(
            load->error, GLOAM_ERROR_UNSUPPORTED,
            "not a GLM (tokenizer.ggml.pre is not glm4), and its softmax routing is not supported");
    if (gating == GATING_SOFTMAX)
        loader_warn(load,
                    "the file asks for softmax routing, which no GLM uses; routing by sigmoid");
    return GLOAM_OK;
}

static gloam_status refuse_expert_groups(const loader *load) {
    int32_t n_groups = 1, n_groups_used = 1;
    TRY(loader_integer(&n_groups, load, "expert_group_count", 0, MAX_EXPERTS));
    TRY(loader_integer(&n_groups_used, load, "expert_group_used_count", 0, MAX_EXPERTS));
    if (n_groups > 1 && n_groups_used < n_groups)
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                    "routing by expert groups is not supported, and %s is %d",
                    loader_key(load, "expert_group_count").text, n_groups);
    return GLOAM_OK;
}

static gloam_status read_experts(const loader *load) {
    model_config *config = &load->model->config;
    const loader first = loader_at(load, config->n_dense_layers);
    if (!is_routed(load, first.layer))
        return GLOAM_OK;
    TRY(loader_measure(&config->n_experts, &first, "ffn_gate_inp.weight", 1, "expert_count"));
    if (config->n_experts > MAX_EXPERTS)
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                    "the model has %d experts, and the limit is %d", config->n_experts,
                    MAX_EXPERTS);
    TRY(require_integer(&config->n_experts_used, load, "expert_used_count",
                        MIN(config->n_experts, MAX_EXPERTS_USED)));
    TRY(loader_measure(&config->expert_width, &first, "ffn_down_exps.weight", 0,
                       "expert_feed_forward_length"));

    int32_t n_shared = 0, normalize = config->softmax_routing;
    TRY(loader_integer(&n_shared, load, "expert_shared_count", 0, MAX_EXPERTS));
    if (n_shared > 0 || loader_find(&first, "ffn_down_shexp.weight"))
        TRY(loader_measure(&config->shared_width, &first, "ffn_down_shexp.weight", 0, NULL));

    TRY(loader_integer(&normalize, load, "expert_weights_norm", 0, 1));
    TRY(loader_real(&config->expert_scale, load, "expert_weights_scale", 0, 1e4F));
    config->normalize_experts = normalize;
    if (config->expert_scale == 0)
        config->expert_scale = 1;
    return GLOAM_OK;
}

static gloam_status read_indexer(const loader *load) {
    model_config *config = &load->model->config;
    const loader first = first_latent_layer(load);
    TRY(indexer_roles_read(load));
    TRY(require_integer(&config->index_top_k, load, "attention.indexer.top_k", MAX_DIMENSION));
    TRY(loader_measure(&config->n_index_heads, &first, "indexer.proj.weight", 1,
                       "attention.indexer.head_count"));
    TRY(loader_measure(&config->index_dims, &first, "indexer.attn_k.weight", 1,
                       "attention.indexer.key_length"));
    if (config->pools_keys && config->index_top_k % POOL_SIZE != 0)
        return FAIL(load->error, GLOAM_ERROR_INPUT, "%s is %d, which is not whole pools of %d",
                    loader_key(load, "attention.indexer.top_k").text, config->index_top_k,
                    POOL_SIZE);
    if (config->index_dims < config->rope_dims)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "the indexer's heads have %d dimensions, fewer than RoPE's %d",
                    config->index_dims, config->rope_dims);
    return GLOAM_OK;
}

/* Granite starts from x = e * embedding, adds r times each layer's outputs to x, and divides its
 * logits by l. gloam keeps x / r instead, so that layers add their outputs as in any other model.
 * An RMS norm gives the same result for x / r if its epsilon is divided by r^2. */
static gloam_status read_scales(const loader *load) {
    model_config *config = &load->model->config;
    float embedding = 0, residual = 0, logits = 1, attention = 0;
    TRY(loader_real(&attention, load, "attention.scale", 0, 1e4F));
    if (config->family->has_multipliers) {
        TRY(loader_real(&embedding, load, "embedding_scale", 0, 1e4F));
        TRY(loader_real(&residual, load, "residual_scale", 0, 1e4F));
        TRY(require_real(&logits, load, "logit_scale", 1e-4F, 1e4F));
    }
    residual = residual > 0 ? residual : 1; /* GGUF takes 0 for "not set". */
    config->embedding_scale = (embedding > 0 ? embedding : 1) / residual;
    config->rms_eps /= residual * residual;
    config->logit_scale = 1 / logits;
    config->attention_scale =
        attention > 0 ? attention : 1 / sqrtf((float)(config->nope_dims + config->rope_dims));
    return GLOAM_OK;
}

/* Reads the sampling settings that the file suggests. Those that gloam does not apply get a
 * warning. */
static gloam_status read_sampling(sampling *how, const loader *load) {
    const gguf *file = load->file;
    gloam_error *error = load->error;
    static const struct {
        const char *key;
        float neutral;
    } others[] = {{"general.sampling.penalty_repeat", 1},
                  {"general.sampling.xtc_probability", 0},
                  {"general.sampling.mirostat", 0}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        float value = others[i].neutral;
        TRY(gguf_get_real(&value, file, others[i].key, -FLT_MAX, FLT_MAX, error));
        if (value != others[i].neutral)
            loader_warn(load, "the file suggests %s = %g, which is not applied by default",
                        others[i].key, value);
    }
    *how = (sampling){.temperature = 1, .top_p = 0.95F};
    int64_t top_k = 0; /* Some writers spell "off" as -1. */
    TRY(gguf_get_integer(&top_k, file, "general.sampling.top_k", -1, INT32_MAX, error));
    how->top_k = (int32_t)MAX(top_k, 0);
    TRY(gguf_get_real(&how->temperature, file, "general.sampling.temp", 0, 100, error));
    TRY(gguf_get_real(&how->top_p, file, "general.sampling.top_p", FLT_MIN, 1, error));
    return gguf_get_real(&how->min_p, file, "general.sampling.min_p", 0, 1, error);
}

/* Keys that repeat what the tensors say, or that have no effect on a model that is accepted. */
static const char *const HARMLESS_KEYS[] = {"vocab_size",
                                            "feed_forward_length",
                                            "expert_count",
                                            "expert_used_count",
                                            "expert_feed_forward_length",
                                            "expert_shared_count",
                                            "expert_shared_feed_forward_length",
                                            "expert_weights_norm",
                                            "expert_weights_scale",
                                            "attention.head_count_kv",
                                            "attention.key_length",
                                            "attention.value_length",
                                            "attention.key_length_mla",
                                            "attention.value_length_mla",
                                            "attention.layer_norm_epsilon",
                                            "attention.indexer.top_k_frequency",
                                            "attention.indexer.skip_top_k_offset",
                                            "rope.freq_base",
                                            "rope.scaling.original_context_length",
                                            "trunk_block_count",
                                            "layer_types",
                                            "tensor_data_layout",
                                            "pooling_type",
                                            NULL};

gloam_status config_read(const loader *load) {
    model_config *config = &load->model->config;
    TRY(read_architecture(load));
    TRY(refuse_unsupported_keys(load));
    TRY(refuse_expert_groups(load));
    if (config->family->sigmoid_routing)
        TRY(check_gating(load));
    TRY(read_rope(load));
    TRY(count_layers(load));
    TRY(loader_measure(&config->width, load, "token_embd.weight", 0, "embedding_length"));
    TRY(loader_measure(&config->n_vocabulary, load, "token_embd.weight", 1, NULL));
    TRY(require_real(&config->rms_eps, load, "attention.layer_norm_rms_epsilon", 0, 1));
    TRY(require_integer(&config->n_heads, load, "attention.head_count", MAX_DIMENSION));
    if (config->family->is_hybrid)
        TRY(hybrid_read(load));
    TRY(config->family->mixer == MIXER_GROUPED ? measure_grouped_attention(load)
                                               : measure_latent_attention(load));
    TRY(count_dense_layers(load));
    TRY(read_experts(load));
    TRY(read_scales(load));
    family_assign_layers(config);
    if (config->family->has_indexer)
        TRY(read_indexer(load));
    loader_warn_of_unread_keys(load, HARMLESS_KEYS);
    return read_sampling(&config->suggested, load);
}
