/* Every tensor of a model: its name in GGUF and in the checkpoint, and the shape it must have. */
#include <stdio.h>

#include "convert/family.h"

enum { NO_LAYER = -1 };

/* The first failure sticks, and nothing is added after it. */
typedef struct {
    model_source *source;
    const model_shapes *shapes;
    int layer;
    bool is_dropped; /* tensors are checked, and not added */
    gloam_status status;
    gloam_error *error;
} listing;

typedef struct {
    char text[160];
} stored_name;

static stored_name name_in_checkpoint(const listing *list, const char *stem, const char *suffix) {
    stored_name name;
    if (list->layer == NO_LAYER)
        snprintf(name.text, sizeof name.text, "%s%s", stem, suffix);
    else
        snprintf(name.text, sizeof name.text, "model.layers.%d.%s%s", list->layer, stem, suffix);
    return name;
}

static bool has(const listing *list, const char *stem, const char *suffix) {
    return checkpoint_has(list->source->checkpoint, name_in_checkpoint(list, stem, suffix).text);
}

/* Returns the piece's index. */
static size_t add_piece(listing *list, source_piece piece) {
    buffer *pieces = &list->source->pieces;
    const size_t index = pieces->length / sizeof piece;
    buffer_append(pieces, &piece, sizeof piece);
    if (list->status == GLOAM_OK)
        list->status = buffer_status(pieces, list->error);
    return index;
}

static size_t take(listing *list, const char *stem, const char *suffix, size_t n_rows,
                   size_t n_columns) {
    source_piece piece;
    if (list->status == GLOAM_OK)
        list->status = checkpoint_take(&piece, list->source->checkpoint,
                                       name_in_checkpoint(list, stem, suffix).text, n_rows,
                                       n_columns, list->error);
    return list->status == GLOAM_OK ? add_piece(list, piece) : 0;
}

static void add(listing *list, const char *stem, const char *suffix, source_tensor tensor) {
    if (list->status != GLOAM_OK || list->is_dropped)
        return;
    if (list->layer == NO_LAYER)
        snprintf(tensor.name, sizeof tensor.name, "%s%s", stem, suffix);
    else
        snprintf(tensor.name, sizeof tensor.name, "blk.%d.%s%s", list->layer, stem, suffix);
    const stored_matrix *stored =
        &((const source_piece *)list->source->pieces.data)[tensor.first_piece].values;
    tensor.type = stored->is_fp8 ? TYPE_BF16 : stored->type;
    buffer_append(&list->source->tensors, &tensor, sizeof tensor);
    list->status = buffer_status(&list->source->tensors, list->error);
}

static source_tensor shaped(int n_dims, size_t n_columns, size_t n_rows, size_t n_planes,
                            size_t first_piece) {
    return (source_tensor){.n_dims = n_dims,
                           .n_columns = n_columns,
                           .n_rows = n_rows,
                           .n_planes = n_planes,
                           .first_piece = first_piece};
}

static source_tensor laid_out(source_tensor tensor, source_layout layout, size_t head_rows) {
    tensor.layout = layout;
    tensor.head_rows = head_rows;
    return tensor;
}

static void add_norm(listing *list, const char *name, const char *stored, size_t n) {
    add(list, name, ".weight", shaped(1, n, 1, 1, take(list, stored, ".weight", 1, n)));
}

static void add_matrix(listing *list, const char *name, const char *stored, size_t n_in,
                       size_t n_out) {
    add(list, name, ".weight",
        shaped(2, n_in, n_out, 1, take(list, stored, ".weight", n_out, n_in)));
}

/* A matrix of grouped attention, with its bias if it has one. */
static void add_projection(listing *list, const char *name, const char *stored, size_t n_in,
                           size_t n_out, source_layout layout) {
    const size_t head_rows = list->shapes->head_dims;
    const size_t weights = take(list, stored, ".weight", n_out, n_in);
    add(list, name, ".weight", laid_out(shaped(2, n_in, n_out, 1, weights), layout, head_rows));
    if (!has(list, stored, ".bias"))
        return;
    const size_t bias = take(list, stored, ".bias", 1, n_out);
    add(list, name, ".bias", laid_out(shaped(1, n_out, 1, 1, bias), layout, head_rows));
}

static void add_grouped_attention(listing *list) {
    const model_shapes *s = list->shapes;
    const size_t all_heads = s->n_heads * s->head_dims, all_groups = s->n_groups * s->head_dims;
    const source_layout turned = s->family->traits & PAIRS_ROPE ? LAYOUT_PAIRED : LAYOUT_STACKED;
    add_projection(list, "attn_q", "self_attn.q_proj", s->width, all_heads, turned);
    add_projection(list, "attn_k", "self_attn.k_proj", s->width, all_groups, turned);
    add_projection(list, "attn_v", "self_attn.v_proj", s->width, all_groups, LAYOUT_STACKED);
    add_projection(list, "attn_output", "self_attn.o_proj", all_heads, s->width, LAYOUT_STACKED);
    if (turned == LAYOUT_STACKED && has(list, "self_attn.q_norm", ".weight")) {
        add_norm(list, "attn_q_norm", "self_attn.q_norm", s->head_dims);
        add_norm(list, "attn_k_norm", "self_attn.k_norm", s->head_dims);
    }
}

static void add_latent_attention(listing *list) {
    const model_shapes *s = list->shapes;
    add_matrix(list, "attn_q_a", "self_attn.q_a_proj", s->width, s->query_rank);
    add_norm(list, "attn_q_a_norm", "self_attn.q_a_layernorm", s->query_rank);
    add_matrix(list, "attn_q_b", "self_attn.q_b_proj", s->query_rank,
               s->n_heads * (s->nope_dims + s->rope_dims));
    add_matrix(list, "attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", s->width,
               s->latent_rank + s->rope_dims);
    add_norm(list, "attn_kv_a_norm", "self_attn.kv_a_layernorm", s->latent_rank);
    add_matrix(list, "attn_output", "self_attn.o_proj", s->n_heads * s->value_dims, s->width);

    const size_t head_rows = s->nope_dims + s->value_dims;
    const size_t both =
        take(list, "self_attn.kv_b_proj", ".weight", s->n_heads * head_rows, s->latent_rank);
    const source_tensor keys = shaped(3, s->nope_dims, s->latent_rank, s->n_heads, both);
    const source_tensor values = shaped(3, s->latent_rank, s->value_dims, s->n_heads, both);
    add(list, "attn_k_b", ".weight", laid_out(keys, LAYOUT_HEAD_FRONT, head_rows));
    add(list, "attn_v_b", ".weight", laid_out(values, LAYOUT_HEAD_BACK, head_rows));
}

static void add_indexer(listing *list) {
    const model_shapes *s = list->shapes;
    add_matrix(list, "indexer.attn_q_b", "self_attn.indexer.wq_b", s->query_rank,
               s->n_index_heads * s->index_dims);
    add_matrix(list, "indexer.attn_k", "self_attn.indexer.wk", s->width, s->index_dims);
    add_matrix(list, "indexer.proj", "self_attn.indexer.weights_proj", s->width, s->n_index_heads);
    add_norm(list, "indexer.k_norm", "self_attn.indexer.k_norm", s->index_dims);
    const size_t bias = take(list, "self_attn.indexer.k_norm", ".bias", 1, s->index_dims);
    add(list, "indexer.k_norm", ".bias", shaped(1, s->index_dims, 1, 1, bias));
}

static void add_routed(listing *list, const char *name, const char *stored, size_t n_in,
                       size_t n_out) {
    const size_t first = list->source->pieces.length / sizeof(source_piece);
    for (size_t expert = 0; expert < list->shapes->n_experts; expert++) {
        char stem[64];
        snprintf(stem, sizeof stem, "mlp.experts.%zu.%s", expert, stored);
        take(list, stem, ".weight", n_out, n_in);
    }
    add(list, name, ".weight", shaped(3, n_in, n_out, list->shapes->n_experts, first));
}

static void add_experts(listing *list) {
    const model_shapes *s = list->shapes;
    add_matrix(list, "ffn_gate_inp", "mlp.gate", s->width, s->n_experts);
    if (s->family->traits & IS_GLM) {
        const size_t bias = take(list, "mlp.gate.e_score_correction_bias", "", 1, s->n_experts);
        add(list, "exp_probs_b", ".bias", shaped(1, s->n_experts, 1, 1, bias));
    }
    add_routed(list, "ffn_gate_exps", "gate_proj", s->width, s->expert_width);
    add_routed(list, "ffn_up_exps", "up_proj", s->width, s->expert_width);
    add_routed(list, "ffn_down_exps", "down_proj", s->expert_width, s->width);
    const size_t shared_width = s->n_shared_experts * s->expert_width;
    if (shared_width == 0)
        return;
    add_matrix(list, "ffn_gate_shexp", "mlp.shared_experts.gate_proj", s->width, shared_width);
    add_matrix(list, "ffn_up_shexp", "mlp.shared_experts.up_proj", s->width, shared_width);
    add_matrix(list, "ffn_down_shexp", "mlp.shared_experts.down_proj", shared_width, s->width);
}

static void add_layer(listing *list) {
    const model_shapes *s = list->shapes;
    const size_t layer = (size_t)list->layer;
    add_norm(list, "attn_norm", "input_layernorm", s->width);
    if (s->family->traits & HAS_LATENTS)
        add_latent_attention(list);
    else
        add_grouped_attention(list);
    if ((s->family->traits & HAS_INDEXER) &&
        (layer == s->n_layers || has(list, "self_attn.indexer.wk", ".weight") ||
         family_is_full_layer(list->source->checkpoint->config, layer)))
        add_indexer(list);
    add_norm(list, s->family->ffn_norm, "post_attention_layernorm", s->width);
    if (layer >= s->n_dense_layers) {
        add_experts(list);
        return;
    }
    add_matrix(list, "ffn_gate", "mlp.gate_proj", s->width, s->dense_width);
    add_matrix(list, "ffn_up", "mlp.up_proj", s->width, s->dense_width);
    add_matrix(list, "ffn_down", "mlp.down_proj", s->dense_width, s->width);
}

static void add_mtp_block(listing *list) {
    const model_shapes *s = list->shapes;
    add_layer(list);
    add_matrix(list, "nextn.eh_proj", "eh_proj", 2 * s->width, s->width);
    add_norm(list, "nextn.enorm", "enorm", s->width);
    add_norm(list, "nextn.hnorm", "hnorm", s->width);
    if (has(list, "shared_head.norm", ".weight"))
        add_norm(list, "nextn.shared_head_norm", "shared_head.norm", s->width);
    if (has(list, "embed_tokens", ".weight"))
        add_matrix(list, "nextn.embed_tokens", "embed_tokens", s->width, s->n_vocabulary);
    if (has(list, "shared_head.head", ".weight"))
        add_matrix(list, "nextn.shared_head_head", "shared_head.head", s->width, s->n_vocabulary);
}

static void add_ends(listing *list) {
    const model_shapes *s = list->shapes;
    add_matrix(list, "token_embd", "model.embed_tokens", s->width, s->n_vocabulary);
    add_norm(list, "output_norm", "model.norm", s->width);
    if (!s->is_tied || has(list, "lm_head", ".weight"))
        add_matrix(list, "output", "lm_head", s->width, s->n_vocabulary);
    const stored_matrix divisors = {(const uint8_t *)list->source->rope_divisors, 1,
                                    s->rope_dims / 2, TYPE_F32, false};
    if (divisors.data)
        add(list, "rope_freqs", ".weight",
            shaped(1, divisors.n_columns, 1, 1,
                   add_piece(list, (source_piece){.values = divisors})));
}

gloam_status source_open_checkpoint(model_source *source, const char *folder, mtp_choice mtp,
                                    gloam_error *error) {
    model_shapes shapes;
    TRY(checkpoint_open(&source->checkpoint, folder, error));
    TRY(family_read_config(&shapes, source, mtp, error));
    TRY(family_read_tokenizer(source, &shapes, error));
    TRY(metadata_status(&source->keys, error));
    if (mtp == MTP_ALONE && !shapes.has_mtp)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s has no MTP block", folder);

    listing list = {source, &shapes, NO_LAYER, false, GLOAM_OK, error};
    add_ends(&list);
    list.is_dropped = mtp == MTP_ALONE;
    for (list.layer = 0; (size_t)list.layer < shapes.n_layers; list.layer++)
        add_layer(&list);
    list.is_dropped = mtp == MTP_DROP;
    if (shapes.has_mtp)
        add_mtp_block(&list);
    TRY(list.status);
    return checkpoint_check_taken(source->checkpoint, error);
}
