#include "model/tensors.h"

#include <assert.h>
#include <ctype.h>

#include "base/sizes.h"

const char *tensor_role_name(tensor_role role) {
    static const char *const names[ROLE_COUNT] = {[ROLE_MATRIX] = "other matrices",
                                                  [ROLE_EMBEDDING] = "embedding",
                                                  [ROLE_HEAD] = "head",
                                                  [ROLE_VALUES] = "values",
                                                  [ROLE_ATTENTION_OUTPUT] = "attention output",
                                                  [ROLE_DOWN] = "down matrices",
                                                  [ROLE_GATE] = "linear gates",
                                                  [ROLE_EXACT] = "indexer weights",
                                                  [ROLE_FLOATS] = "vectors, routers"};
    return names[role];
}

static presence when(bool condition, presence then) {
    return condition ? then : ABSENT;
}

static tensor_table table_of(const tensor_spec *rows, size_t count) {
    assert(count <= MAX_TABLE_ROWS);
    tensor_table table = {count, {{0}}};
    memcpy(table.rows, rows, count * sizeof *rows);
    return table;
}

// clang-format off
#define AT(member) .field = offsetof(model_weights, member)

static tensor_table every_model_tensor(const model_config *c) {
    const int64_t width = c->width;
    const tensor_spec rows[] = {
        {REQUIRED, "token_embd.weight", "model.embed_tokens.weight", {width, c->n_vocabulary}, ROLE_EMBEDDING, AT(embedding)},
        {REQUIRED, "output_norm.weight", "model.norm.weight", {width}, ROLE_FLOATS, AT(output_norm)},
        {c->family->head, "output.weight", "lm_head.weight", {width, c->n_vocabulary}, ROLE_HEAD, AT(output)},
        /* The file has divisors of the frequencies, with which Llama 3.1 lengthens its context. */
        {when(c->rope_dims > 0, OPTIONAL), "rope_freqs.weight", NULL, {c->rope_dims / 2}, ROLE_FLOATS, AT(rope_frequencies)},
    };
    return table_of(rows, COUNT_OF(rows));
}

#undef AT
#define AT(member) .field = offsetof(layer_weights, member)

static tensor_table every_layer_tensor(const model_config *c, layer_kind layer) {
    const presence grouped = when(layer.mixer == MIXER_GROUPED, REQUIRED);
    const presence biases = when(grouped, OPTIONAL);
    const presence head_norms = when(c->has_head_norms, grouped);
    const presence latent = when(layer.mixer == MIXER_LATENT, REQUIRED);
    const presence indexer = layer.indexer == INDEXER_FULL ? REQUIRED : when(layer.indexer == INDEXER_SHARED, UNUSED);
    const presence pooled = when(c->pools_keys, indexer);
    const presence linear = when(layer.mixer == MIXER_LINEAR, REQUIRED);
    const presence streams = when(layer.has_streams, REQUIRED);
    const presence dense = when(layer.ffn == FFN_DENSE, REQUIRED);
    const presence routed = when(layer.ffn == FFN_EXPERTS, REQUIRED);
    const presence router_bias = when(routed && !c->softmax_routing, EXPECTED);
    const presence shared = when(c->shared_width > 0, routed);

    const int64_t width = c->width, n_heads = c->n_heads, n_experts = c->n_experts;
    const int64_t n_q = n_heads * c->value_dims, n_kv = (int64_t)c->n_groups * c->value_dims, n_qkv = n_q + 2 * n_kv;
    const int64_t kv_rows = c->nope_dims + c->value_dims, expert_width = c->expert_width;
    const int64_t linear_dims = c->linear_dims, n_linear = c->n_linear_heads * linear_dims;

    const tensor_spec rows[] = {
        {REQUIRED, "attn_norm.weight", "input_layernorm.weight", {width}, ROLE_FLOATS, AT(attention.norm)},

        {grouped, "attn_q.weight", "self_attn.q_proj.weight", {width, n_q}, AT(attention.queries.projection),
         .fused = {"attn_qkv.weight", NULL, 0, n_qkv}, .is_rotated = true},
        {grouped, "attn_k.weight", "self_attn.k_proj.weight", {width, n_kv}, AT(attention.keys.projection),
         .fused = {"attn_qkv.weight", NULL, n_q, n_qkv}, .is_rotated = true},
        {grouped, "attn_v.weight", "self_attn.v_proj.weight", {width, n_kv}, ROLE_VALUES, AT(attention.values.projection),
         .fused = {"attn_qkv.weight", NULL, n_q + n_kv, n_qkv}},
        {biases, "attn_q.bias", "self_attn.q_proj.bias", {n_q}, ROLE_FLOATS, AT(attention.queries.bias),
         .fused = {"attn_qkv.bias", NULL, 0, n_qkv}, .is_rotated = true},
        {biases, "attn_k.bias", "self_attn.k_proj.bias", {n_kv}, ROLE_FLOATS, AT(attention.keys.bias),
         .fused = {"attn_qkv.bias", NULL, n_q, n_qkv}, .is_rotated = true},
        {biases, "attn_v.bias", "self_attn.v_proj.bias", {n_kv}, ROLE_FLOATS, AT(attention.values.bias),
         .fused = {"attn_qkv.bias", NULL, n_q + n_kv, n_qkv}},
        {head_norms, "attn_q_norm.weight", "self_attn.q_norm.weight", {c->value_dims}, ROLE_FLOATS, AT(attention.queries.norm)},
        {head_norms, "attn_k_norm.weight", "self_attn.k_norm.weight", {c->value_dims}, ROLE_FLOATS, AT(attention.keys.norm)},

        {latent, "attn_q_a.weight", "self_attn.q_a_proj.weight", {width, c->query_rank}, AT(attention.query_down)},
        {latent, "attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight", {c->query_rank}, ROLE_FLOATS, AT(attention.query_norm)},
        {latent, "attn_q_b.weight", "self_attn.q_b_proj.weight", {c->query_rank, n_heads * (c->nope_dims + c->rope_dims)}, AT(attention.query_up)},
        {latent, "attn_kv_a_mqa.weight", "self_attn.kv_a_proj_with_mqa.weight", {width, c->latent_rank + c->rope_dims}, AT(attention.latent_down)},
        {latent, "attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight", {c->latent_rank}, ROLE_FLOATS, AT(attention.latent_norm)},
        {latent, "attn_k_b.weight", NULL, {c->nope_dims, c->latent_rank, n_heads}, AT(attention.key_up),
         .fused = {"attn_kv_b.weight", "self_attn.kv_b_proj.weight", 0, kv_rows, .is_transposed = true}},
        {latent, "attn_v_b.weight", NULL, {c->latent_rank, c->value_dims, n_heads}, AT(attention.value_up),
         .fused = {"attn_kv_b.weight", "self_attn.kv_b_proj.weight", c->nope_dims, kv_rows}},

        {indexer, "indexer.attn_q_b.weight", "self_attn.indexer.wq_b.weight", {c->query_rank, (int64_t)c->n_index_heads * c->index_dims}, AT(indexer.query)},
        {indexer, "indexer.attn_k.weight", "self_attn.indexer.wk.weight", {width, c->index_dims}, AT(indexer.key)},
        {indexer, "indexer.proj.weight", "self_attn.indexer.weights_proj.weight", {width, c->n_index_heads}, ROLE_EXACT, AT(indexer.head_weights)},
        {indexer, "indexer.k_norm.weight", "self_attn.indexer.k_norm.weight", {c->index_dims}, ROLE_FLOATS, AT(indexer.key_weight)},
        {indexer, "indexer.k_norm.bias", "self_attn.indexer.k_norm.bias", {c->index_dims}, ROLE_FLOATS, AT(indexer.key_bias)},
        {pooled, "indexer_compressor_gate.weight", "self_attn.indexer.index_kpool_compress_gate", {width, c->index_dims}, ROLE_EXACT, AT(indexer.gate)},
        {pooled, "indexer_compressor_ape.weight", "self_attn.indexer.index_kpool_compress_ape", {c->index_dims, POOL_SIZE}, ROLE_FLOATS, AT(indexer.gate_bias)},

        {linear, "attn_q.weight", "self_attn.q_proj.weight", {width, n_linear}, AT(linear.projections[LINEAR_QUERIES])},
        {linear, "attn_k.weight", "self_attn.k_proj.weight", {width, n_linear}, AT(linear.projections[LINEAR_KEYS])},
        {linear, "attn_v.weight", "self_attn.v_proj.weight", {width, n_linear}, ROLE_VALUES, AT(linear.projections[LINEAR_VALUES])},
        {linear, "ssm_conv1d_q.weight", "self_attn.q_conv1d.weight", {CONV_TAPS, 1, n_linear}, ROLE_FLOATS, AT(linear.taps[LINEAR_QUERIES])},
        {linear, "ssm_conv1d_k.weight", "self_attn.k_conv1d.weight", {CONV_TAPS, 1, n_linear}, ROLE_FLOATS, AT(linear.taps[LINEAR_KEYS])},
        {linear, "ssm_conv1d_v.weight", "self_attn.v_conv1d.weight", {CONV_TAPS, 1, n_linear}, ROLE_FLOATS, AT(linear.taps[LINEAR_VALUES])},
        {linear, "ssm_f_a.weight", "self_attn.f_a_proj.weight", {width, linear_dims}, ROLE_GATE, AT(linear.decay_down)},
        {linear, "ssm_f_b.weight", "self_attn.f_b_proj.weight", {linear_dims, n_linear}, ROLE_GATE, AT(linear.decay_up)},
        {linear, "ssm_g_a.weight", "self_attn.g_a_proj.weight", {width, linear_dims}, ROLE_GATE, AT(linear.gate_down)},
        {linear, "ssm_g_b.weight", "self_attn.g_b_proj.weight", {linear_dims, n_linear}, ROLE_GATE, AT(linear.gate_up)},
        {linear, "ssm_beta.weight", "self_attn.b_proj.weight", {width, c->n_linear_heads}, ROLE_GATE, AT(linear.beta)},
        {linear, "ssm_dt.bias", "self_attn.dt_bias", {n_linear}, ROLE_FLOATS, AT(linear.decay_bias)},
        {linear, "ssm_a", "self_attn.A_log", {c->n_linear_heads}, ROLE_FLOATS, AT(linear.rates), .is_negated_exp = true},
        {linear, "ssm_norm.weight", "self_attn.o_norm.weight", {linear_dims}, ROLE_FLOATS, AT(linear.head_norm)},

        {streams, "hc_attn_fn.weight", "hc_attn_fn", {N_STREAMS * width, N_MIXING}, ROLE_FLOATS, AT(attention_streams.weights)},
        {streams, "hc_attn_base.weight", "hc_attn_base", {N_MIXING}, ROLE_FLOATS, AT(attention_streams.bias)},
        {streams, "hc_attn_scale.weight", "hc_attn_scale", {3}, ROLE_FLOATS, AT(attention_streams.scales)},
        {streams, "hc_ffn_fn.weight", "hc_ffn_fn", {N_STREAMS * width, N_MIXING}, ROLE_FLOATS, AT(ffn_streams.weights)},
        {streams, "hc_ffn_base.weight", "hc_ffn_base", {N_MIXING}, ROLE_FLOATS, AT(ffn_streams.bias)},
        {streams, "hc_ffn_scale.weight", "hc_ffn_scale", {3}, ROLE_FLOATS, AT(ffn_streams.scales)},

        {REQUIRED, "attn_output.weight", "self_attn.o_proj.weight", {linear ? n_linear : n_q, width}, ROLE_ATTENTION_OUTPUT, AT(attention.output)},
        {REQUIRED, "ffn_norm.weight", "post_attention_layernorm.weight", {width}, ROLE_FLOATS, AT(ffn_norm)},

        {dense, "ffn_gate.weight", "mlp.gate_proj.weight", {width, c->dense_width}, AT(shared.gate)},
        {dense, "ffn_up.weight", "mlp.up_proj.weight", {width, c->dense_width}, AT(shared.up)},
        {dense, "ffn_down.weight", "mlp.down_proj.weight", {c->dense_width, width}, ROLE_DOWN, AT(shared.down)},

        {routed, "ffn_gate_inp.weight", "mlp.gate.weight", {width, n_experts}, ROLE_FLOATS, AT(router)},
        {router_bias, "exp_probs_b.bias", "mlp.gate.e_score_correction_bias", {n_experts}, ROLE_FLOATS, AT(router_bias)},
        {shared, "ffn_gate_shexp.weight", "mlp.shared_experts.gate_proj.weight", {width, c->shared_width}, AT(shared.gate)},
        {shared, "ffn_up_shexp.weight", "mlp.shared_experts.up_proj.weight", {width, c->shared_width}, AT(shared.up)},
        {shared, "ffn_down_shexp.weight", "mlp.shared_experts.down_proj.weight", {c->shared_width, width}, ROLE_DOWN, AT(shared.down)},
        {routed, "ffn_gate_exps.weight", "mlp.experts.*.gate_proj.weight", {width, expert_width, n_experts}, AT(routed.gate),
         .fused = {"ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj", 0, 2 * expert_width}},
        {routed, "ffn_up_exps.weight", "mlp.experts.*.up_proj.weight", {width, expert_width, n_experts}, AT(routed.up),
         .fused = {"ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj", expert_width, 2 * expert_width}},
        {routed, "ffn_down_exps.weight", "mlp.experts.*.down_proj.weight", {expert_width, width, n_experts}, ROLE_DOWN, AT(routed.down),
         .fused = {NULL, "mlp.experts.down_proj", 0, width}},
    };
    return table_of(rows, COUNT_OF(rows));
}

#undef AT
#define AT(member) .field = offsetof(mtp_weights, member)

tensor_table mtp_tensors(const model_config *c) {
    const int64_t width = c->width;
    const tensor_spec rows[] = {
        {REQUIRED, "nextn.eh_proj.weight", "eh_proj.weight", {2 * width, width}, AT(projection)},
        {REQUIRED, "nextn.enorm.weight", "enorm.weight", {width}, ROLE_FLOATS, AT(embedding_norm)},
        {REQUIRED, "nextn.hnorm.weight", "hnorm.weight", {width}, ROLE_FLOATS, AT(hidden_norm)},
        {OPTIONAL, "nextn.shared_head_norm.weight", "shared_head.norm.weight", {width}, ROLE_FLOATS, AT(output_norm)},
        /* These two are copies of the trunk's. */
        {UNUSED, "nextn.embed_tokens.weight", "embed_tokens.weight", {width, c->n_vocabulary}, .role = ROLE_MATRIX},
        {UNUSED, "nextn.shared_head_head.weight", "shared_head.head.weight", {width, c->n_vocabulary}, .role = ROLE_MATRIX},
    };
    return table_of(rows, COUNT_OF(rows));
}

#undef AT
#define AT(member) .field = offsetof(vision_weights, member)

tensor_table vision_tensors(const vision_config *c) {
    const int64_t width = c->width, out = c->out_width, hidden = c->merger_width;
    const tensor_spec rows[] = {
        {REQUIRED, NULL, NULL, {PATCH_INPUTS, width}, ROLE_MATRIX, AT(patch.weights)},
        {REQUIRED, "v.patch_embd.bias", "patch_embed.proj.bias", {width}, ROLE_FLOATS, AT(patch.bias)},
        {REQUIRED, "v.post_ln.weight", "post_layernorm.weight", {width}, ROLE_FLOATS, AT(output_norm)},
        {REQUIRED, NULL, NULL, {TOKEN_PATCHES * width, out}, ROLE_MATRIX, AT(merge.weights)},
        {REQUIRED, "mm.patch_merger.bias", "downsample.bias", {out}, ROLE_FLOATS, AT(merge.bias)},
        {REQUIRED, "mm.model.fc.weight", "merger.proj.weight", {out, out}, ROLE_MATRIX, AT(projection.weights)},
        {REQUIRED, "mm.post_norm.weight", "merger.post_projection_norm.weight", {out}, ROLE_FLOATS, AT(merger_norm)},
        {REQUIRED, "mm.post_norm.bias", "merger.post_projection_norm.bias", {out}, ROLE_FLOATS, AT(merger_norm_bias)},
        {REQUIRED, "mm.gate.weight", "merger.gate_proj.weight", {out, hidden}, ROLE_MATRIX, AT(network.gate.weights)},
        {REQUIRED, "mm.up.weight", "merger.up_proj.weight", {out, hidden}, ROLE_MATRIX, AT(network.up.weights)},
        {REQUIRED, "mm.down.weight", "merger.down_proj.weight", {hidden, out}, ROLE_DOWN, AT(network.down.weights)},
    };
    return table_of(rows, COUNT_OF(rows));
}

#undef AT
#define AT(member) .field = offsetof(vision_block, member)
#define QKV(suffix, index) .fused = {"attn_qkv." suffix, "attn.qkv." suffix, (index) * width, 3 * width, false}

static tensor_table every_vision_block_tensor(const vision_config *c) {
    const presence biases = when(c->has_biases, REQUIRED);
    const int64_t width = c->width, hidden = c->ffn_width;
    const tensor_spec rows[] = {
        {REQUIRED, "ln1.weight", "norm1.weight", {width}, ROLE_FLOATS, AT(attention_norm)},
        {REQUIRED, NULL, NULL, {width, width}, ROLE_MATRIX, AT(queries.weights), QKV("weight", 0)},
        {REQUIRED, NULL, NULL, {width, width}, ROLE_MATRIX, AT(keys.weights), QKV("weight", 1)},
        {REQUIRED, NULL, NULL, {width, width}, ROLE_VALUES, AT(values.weights), QKV("weight", 2)},
        {biases, NULL, NULL, {width}, ROLE_FLOATS, AT(queries.bias), QKV("bias", 0)},
        {biases, NULL, NULL, {width}, ROLE_FLOATS, AT(keys.bias), QKV("bias", 1)},
        {biases, NULL, NULL, {width}, ROLE_FLOATS, AT(values.bias), QKV("bias", 2)},
        {REQUIRED, "attn_q_norm.weight", "attn.q_norm.weight", {c->head_dims}, ROLE_FLOATS, AT(query_norm)},
        {REQUIRED, "attn_k_norm.weight", "attn.k_norm.weight", {c->head_dims}, ROLE_FLOATS, AT(key_norm)},
        {REQUIRED, "attn_out.weight", "attn.proj.weight", {width, width}, ROLE_ATTENTION_OUTPUT, AT(output.weights)},
        {biases, "attn_out.bias", "attn.proj.bias", {width}, ROLE_FLOATS, AT(output.bias)},
        {REQUIRED, "ln2.weight", "norm2.weight", {width}, ROLE_FLOATS, AT(ffn_norm)},
        {REQUIRED, "ffn_gate.weight", "mlp.gate_proj.weight", {width, hidden}, ROLE_MATRIX, AT(network.gate.weights)},
        {biases, "ffn_gate.bias", "mlp.gate_proj.bias", {hidden}, ROLE_FLOATS, AT(network.gate.bias)},
        {REQUIRED, "ffn_up.weight", "mlp.up_proj.weight", {width, hidden}, ROLE_MATRIX, AT(network.up.weights)},
        {biases, "ffn_up.bias", "mlp.up_proj.bias", {hidden}, ROLE_FLOATS, AT(network.up.bias)},
        {REQUIRED, "ffn_down.weight", "mlp.down_proj.weight", {hidden, width}, ROLE_DOWN, AT(network.down.weights)},
        {biases, "ffn_down.bias", "mlp.down_proj.bias", {width}, ROLE_FLOATS, AT(network.down.bias)},
    };
    return table_of(rows, COUNT_OF(rows));
}
// clang-format on

static tensor_table without_absent(tensor_table table) {
    size_t n_kept = 0;
    for (size_t i = 0; i < table.count; i++)
        if (table.rows[i].presence != ABSENT)
            table.rows[n_kept++] = table.rows[i];
    table.count = n_kept;
    return table;
}

tensor_table model_tensors(const model_config *config) {
    return without_absent(every_model_tensor(config));
}

tensor_table layer_tensors(const model_config *config, int32_t layer) {
    return without_absent(every_layer_tensor(config, config->layers[layer]));
}

tensor_table vision_block_tensors(const vision_config *config) {
    return without_absent(every_vision_block_tensor(config));
}

int32_t tensor_layer_of(text_view *rest, text_view name) {
    *rest = name;
    if (!view_starts_with(name, view_of("blk.")))
        return NO_LAYER;
    int32_t layer = 0;
    size_t at = strlen("blk.");
    for (; at < name.length && isdigit((unsigned char)name.bytes[at]) && layer < MAX_DIMENSION;
         at++)
        layer = 10 * layer + (name.bytes[at] - '0');
    *rest = view_from(name, MIN(at + 1, name.length));
    return layer;
}

tensor_role tensor_role_of(text_view name) {
    static const model_family no_family;
    static const model_config any = {.family = &no_family};
    const tensor_table table = tensor_layer_of(&name, name) == NO_LAYER
                                   ? every_model_tensor(&any)
                                   : every_layer_tensor(&any, any.layers[0]);
    name = family_usual_name(name);
    /* As in llama.cpp's mixes, a fused tensor counts as values if they are among its parts. */
    if (view_equals(name, view_of("attn_kv_b.weight")) ||
        view_equals(name, view_of("attn_qkv.weight")))
        return ROLE_VALUES;
    for (size_t i = 0; i < table.count; i++)
        if (view_equals(name, view_of(table.rows[i].name)))
            return table.rows[i].role;
    return ROLE_MATRIX;
}
