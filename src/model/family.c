#include "model/family.h"

#include "base/sizes.h"

static const name_alias glm4moe_aliases[] = {{"ffn_norm.weight", "post_attention_norm.weight"},
                                             {0}};

/* IBM's checkpoints have the first of each pair of names, and transformers 5 uses the second. */
static const name_alias granitemoe_aliases[] = {
    {"moe_intermediate_size", "intermediate_size"},
    {"mlp.gate.weight", "block_sparse_moe.router.layer.weight"},
    {"mlp.gate.weight", "block_sparse_moe.router.weight"},
    {"mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"},
    {"mlp.experts.gate_up_proj", "block_sparse_moe.experts.gate_up_proj"},
    {"mlp.experts.down_proj", "block_sparse_moe.output_linear.weight"},
    {"mlp.experts.down_proj", "block_sparse_moe.experts.down_proj"},
    {0}};

static const name_alias glm5_next_dialects[] = {
    /* Early conversions. */
    {"indexer_compressor_gate.weight", "indexer.kpool_gate.weight"},
    {"indexer_compressor_ape.weight", "indexer.kpool_ape.weight"},
    /* The fork of llama.cpp that wrote the REAP-50 files. */
    {"hc_attn_fn.weight", "hc_attn_fn"},
    {"hc_attn_base.weight", "hc_attn_base"},
    {"hc_attn_scale.weight", "hc_attn_scale"},
    {"hc_ffn_fn.weight", "hc_ffn_fn"},
    {"hc_ffn_base.weight", "hc_ffn_base"},
    {"hc_ffn_scale.weight", "hc_ffn_scale"},
    {"indexer_compressor_gate.weight", "indexer.kpool_gate"},
    {"indexer_compressor_ape.weight", "indexer.kpool_ape"},
    {"hyper_connection.count", "attention.hc.mult"},
    {"hyper_connection.sinkhorn_iterations", "attention.hc.sinkhorn_iters"},
    {"hyper_connection.epsilon", "attention.hc.eps"},
    {"kda.gate_lower_bound", "ssm.gate_lower_bound"},
    /* That fork and ds4 share these. */
    {"swiglu_clamp_exp", "swiglu_limit"},
    {"swiglu_clamp_shexp", "swiglu_limit"},
    /* These are ds4's own. */
    {"attn_q.weight", "kda_q.weight"},
    {"attn_k.weight", "kda_k.weight"},
    {"attn_v.weight", "kda_v.weight"},
    {"attn_output.weight", "kda_output.weight"},
    {"ssm_conv1d_q.weight", "kda_q_conv.weight"},
    {"ssm_conv1d_k.weight", "kda_k_conv.weight"},
    {"ssm_conv1d_v.weight", "kda_v_conv.weight"},
    {"ssm_f_a.weight", "kda_f_a.weight"},
    {"ssm_f_b.weight", "kda_f_b.weight"},
    {"ssm_g_a.weight", "kda_g_a.weight"},
    {"ssm_g_b.weight", "kda_g_b.weight"},
    {"ssm_beta.weight", "kda_beta.weight"},
    {"ssm_norm.weight", "kda_o_norm.weight"},
    {"ssm_dt.bias", "kda_dt_bias.weight"},
    {"ssm_a", "kda_a_log.weight"},
    {"indexer_compressor_gate.weight", "indexer.pool_gate.weight"},
    {"indexer_compressor_ape.weight", "indexer.pool_ape.weight"},
    {"kda.gate_lower_bound", "linear_attention.gate_lower_bound"},
    {"kda.head_dim", "linear_attention.head_dimension"},
    {"ssm.conv_kernel", "linear_attention.conv_kernel"},
    {"attention.indexer.kpool", "attention.indexer.pool_size"},
    {"rope.dimension_count", "attention.rope_dimension_count"},
    {0}};

#define GLM5_NEXT                                                                                  \
    .has_indexer = true, .is_hybrid = true, .has_vision = true, .chat_format = CHAT_GLM_5_3,       \
    .dialects = glm5_next_dialects

#define GLM                                                                                        \
    .has_experts = true, .sigmoid_routing = true, .has_mtp = true, .glm_tokens = true,             \
    .head = EXPECTED

static const model_family families[] = {
    {"glm4moe", "glm4_moe", MIXER_GROUPED, GLM, .rope_halves = true, .half_rope = true,
     .head_norms = OPTIONAL, .chat_format = CHAT_GLM_4_5, .aliases = glm4moe_aliases},
    {"deepseek2", "glm4_moe_lite", MIXER_LATENT, GLM, .chat_format = CHAT_GLM_4_7},
    {"glm4-moe-lite", NULL, MIXER_LATENT, GLM, .chat_format = CHAT_GLM_4_7},
    {"glm4moelite", NULL, MIXER_LATENT, GLM, .chat_format = CHAT_GLM_4_7},
    {"glm-dsa", "glm_moe_dsa", MIXER_LATENT, GLM, .has_indexer = true, .chat_format = CHAT_GLM_5_2},
    {"glm5-next", "glm5_next", MIXER_LATENT, GLM, GLM5_NEXT},
    {"glm5next", NULL, MIXER_LATENT, GLM, GLM5_NEXT},
    {"qwen3moe", "qwen3_moe", MIXER_GROUPED, .has_experts = true, .rope_halves = true,
     .rope_base = 10000, .head = OPTIONAL, .head_norms = REQUIRED, .chat_format = CHAT_QWEN3},
    {"granitemoe", "granitemoe", MIXER_GROUPED, .has_experts = true, .has_multipliers = true,
     .rope_base = 10000, .head = OPTIONAL, .chat_format = CHAT_GRANITE_3_1,
     .aliases = granitemoe_aliases},
    {"llama", "llama", MIXER_GROUPED, .rope_base = 10000, .head = OPTIONAL,
     .chat_format = CHAT_CHATML},
};

static gloam_status find(const model_family **family, text_view name, bool is_model_type,
                         gloam_error *error) {
    char known[COUNT_OF(families) * 32], *end = known;
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const char *own = is_model_type ? families[i].model_type : families[i].architecture;
        *family = &families[i];
        if (own && view_equals(name, view_of(own)))
            return GLOAM_OK;
        if (own)
            end = stpcpy(stpcpy(end, end == known ? "" : ", "), own);
    }
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "the %s \"%.*s\" is not supported; gloam reads %s",
                is_model_type ? "model_type" : "architecture", (int)MIN(name.length, 100),
                name.bytes, known);
}

gloam_status family_of_architecture(const model_family **family, text_view name,
                                    gloam_error *error) {
    return find(family, name, false, error);
}

gloam_status family_of_model_type(const model_family **family, text_view name, gloam_error *error) {
    return find(family, name, true, error);
}

const char *family_spelling(const model_family *family, const char *name, size_t index) {
    for (const name_alias *alias = family->aliases; alias && alias->usual; alias++)
        if (strcmp(alias->usual, name) == 0 && index-- == 0)
            return alias->own;
    if (index-- == 0)
        return name;
    for (const name_alias *alias = family->dialects; alias && alias->usual; alias++)
        if (strcmp(alias->usual, name) == 0 && index-- == 0)
            return alias->own;
    return NULL;
}

text_view family_usual_name(text_view name) {
    for (size_t i = 0; i < COUNT_OF(families); i++)
        for (const name_alias *alias = families[i].dialects; alias && alias->usual; alias++)
            if (view_equals(name, view_of(alias->own)))
                return view_of(alias->usual);
    return name;
}

model_config family_config(const model_family *family) {
    return (model_config){.family = family,
                          .architecture = family->architecture,
                          .trained_with_mtp = family->has_mtp,
                          .rope_base = family->rope_base,
                          .rope_halves = family->rope_halves,
                          .n_streams = family->is_hybrid ? N_STREAMS : 1,
                          .pools_keys = family->is_hybrid,
                          .softmax_routing = !family->sigmoid_routing};
}

void family_assign_layers(model_config *config) {
    for (int32_t layer = 0; layer <= config->n_layers; layer++) {
        layer_kind *kind = &config->layers[layer];
        kind->mixer = kind->mixer == MIXER_LINEAR ? MIXER_LINEAR : config->family->mixer;
        if (config->family->is_hybrid)
            kind->indexer = kind->mixer == MIXER_LINEAR ? INDEXER_NONE : INDEXER_FULL;
        kind->has_streams = config->n_streams > 1 && layer < config->n_layers;
        kind->ffn = layer < config->n_dense_layers ? FFN_DENSE : FFN_EXPERTS;
    }
}
