/* The settings of GLM-5.3-Flash, and the three ways in which files store its decay rates. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "model/loader.h"

/* These keep one layer's state within 2^31 bytes. */
enum { MAX_LINEAR_HEADS = 1024, MAX_LINEAR_DIMS = 512, MAX_SINKHORN_ITERATIONS = 1000 };

static gloam_status require_size(const loader *load, const char *name, int32_t supported) {
    int32_t size = supported;
    TRY(loader_integer(&size, load, name, 0, INT32_MAX));
    if (size != supported)
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED, "%s is supported only as %d",
                    loader_key(load, name).text, supported);
    return GLOAM_OK;
}

static gloam_status read_linear_layers(const loader *load) {
    model_config *config = &load->model->config;
    int32_t n_linear = 0;
    for (loader block = loader_at(load, 0); block.layer < config->n_layers; block.layer++) {
        if (!loader_find(&block, "ssm_a") && !loader_find(&block, "ssm_beta.weight"))
            continue;
        config->layers[block.layer].mixer = MIXER_LINEAR;
        if (n_linear++ > 0)
            continue;
        TRY(loader_measure(&config->n_linear_heads, &block, "ssm_beta.weight", 1,
                           "linear_attention.head_count"));
        TRY(loader_measure(&config->linear_dims, &block, "ssm_norm.weight", 0, "kda.head_dim"));
    }
    if (n_linear == config->n_layers)
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                    "all %d layers have linear attention, and gloam needs a latent one", n_linear);
    if (config->n_linear_heads > MAX_LINEAR_HEADS || config->linear_dims > MAX_LINEAR_DIMS)
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                    "linear attention has %d heads of %d, and the limit is %d of %d",
                    config->n_linear_heads, config->linear_dims, MAX_LINEAR_HEADS, MAX_LINEAR_DIMS);
    /* Without a bound, the decay would follow Kimi Linear's formula. */
    TRY(loader_require_key(load, "kda.gate_lower_bound"));
    return loader_real(&config->decay_bound, load, "kda.gate_lower_bound", -1e4F, -FLT_MIN);
}

/* A key has one limit, or one for each layer. Those from `first_layer` on must be the model's. */
static gloam_status read_limit(const loader *load, const char *name, int32_t first_layer) {
    model_config *config = &load->model->config;
    TRY(loader_require_key(load, name));
    const gguf_value *value = gguf_find(load->file, loader_key(load, name).text);
    float limit = 0;
    if (!value->is_array)
        TRY(loader_real(&limit, load, name, FLT_MIN, FLT_MAX));
    else if (value->type != GGUF_F32 || value->count < (size_t)config->n_layers)
        return FAIL(load->error, GLOAM_ERROR_INPUT, "%.*s must have an F32 value for each layer",
                    GGUF_PRINTED(value->key));
    for (int32_t layer = first_layer; layer < config->n_layers; layer++) {
        if (value->is_array)
            memcpy(&limit, (const char *)value->data + layer * sizeof limit, sizeof limit);
        config->ffn_limit = config->ffn_limit > 0 ? config->ffn_limit : limit;
        if (!(limit > 0 && limit == config->ffn_limit))
            return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                        "%.*s is %g in layer %d, but all networks must have one positive limit",
                        GGUF_PRINTED(value->key), limit, layer);
    }
    return GLOAM_OK;
}

gloam_status hybrid_read(const loader *load) {
    model_config *config = &load->model->config;
    TRY(require_size(load, "hyper_connection.count", N_STREAMS));
    TRY(require_size(load, "attention.indexer.kpool", POOL_SIZE));
    TRY(require_size(load, "ssm.conv_kernel", CONV_TAPS));
    TRY(read_linear_layers(load));

    TRY(loader_require_key(load, "hyper_connection.sinkhorn_iterations"));
    TRY(loader_integer(&config->n_sinkhorn_iterations, load, "hyper_connection.sinkhorn_iterations",
                       1, MAX_SINKHORN_ITERATIONS));
    TRY(loader_require_key(load, "hyper_connection.epsilon"));
    TRY(loader_real(&config->stream_eps, load, "hyper_connection.epsilon", 0, 1));

    int32_t n_dense = 0, shares = true;
    TRY(loader_integer(&n_dense, load, "leading_dense_block_count", 0, MAX_LAYERS));
    TRY(read_limit(load, "swiglu_clamp_shexp", 0));
    TRY(read_limit(load, "swiglu_clamp_exp", n_dense));
    TRY(loader_integer(&shares, load, "attention.indexer.index_share_mtp", 0, 1));
    config->mtp_shares_selection = shares;
    return GLOAM_OK;
}

/* A wrong guess would raise no error later, so the names choose the form, and the signs must agree.
 * ds4 stores A_log under a name of its own. The REAP-50 fork, whose hyper-connections have no
 * ".weight", stores exp(A_log). All others store -exp(A_log). */
gloam_status hybrid_decay_rates(float *rates, const loader *load, const float *stored) {
    const gguf_string name = loader_find(load, "ssm_a")->name;
    const gguf_string streams = loader_find(load, "hc_attn_fn.weight")->name;
    const bool is_log = !view_ends_with((text_view){name.data, name.length}, view_of(".ssm_a"));
    const bool is_negated =
        view_ends_with((text_view){streams.data, streams.length}, view_of(".weight"));
    for (int32_t h = 0; h < load->model->config.n_linear_heads; h++) {
        rates[h] = is_log ? expf(stored[h]) : is_negated ? -stored[h] : stored[h];
        if (!(rates[h] > 0 && isfinite(rates[h])))
            return FAIL(load->error, GLOAM_ERROR_INPUT,
                        "tensor %.*s holds %g, but in a file with these names it is %s; how this "
                        "file stores the decay cannot be told, so convert the model again",
                        GGUF_PRINTED(name), stored[h],
                        is_log       ? "A_log"
                        : is_negated ? "-exp(A_log)"
                                     : "exp(A_log)");
    }
    return GLOAM_OK;
}
