/* Finds each weight and checks its shape. Weights are used where they are mapped, unless their
 * type, layout or alignment forces a copy. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "model/loading.h"

enum { MATRIX_ALIGNMENT = 4, VECTOR_ALIGNMENT = 16 };

struct model_copy {
    struct model_copy *next;
    _Alignas(VECTOR_ALIGNMENT) uint8_t bytes[];
};

/* Zeroed memory that lives as long as the model, or NULL. */
static void *keep(const loading *load, size_t bytes) {
    struct model_copy *copy = calloc(1, sizeof *copy + bytes);
    if (!copy)
        return NULL;
    copy->next = load->model->copies;
    load->model->copies = copy;
    return copy->bytes;
}

void weights_free(gloam_model *model) {
    while (model->copies) {
        struct model_copy *copy = model->copies;
        model->copies = copy->next;
        free(copy);
    }
}

static gloam_status find_shaped(const gguf_tensor **found, const loading *load, const char *name,
                                int64_t n_in, int64_t n_out, int64_t n_planes) {
    TRY(loading_require(found, load, name));
    const int64_t *ne = (*found)->ne;
    if (ne[0] != n_in || ne[1] != n_out || ne[2] != n_planes || ne[3] != 1)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "tensor %.*s has the shape [%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
                    "], but the rest of the model needs [%" PRId64 ", %" PRId64 ", %" PRId64 ", 1]",
                    GGUF_PRINTED((*found)->name), ne[0], ne[1], ne[2], ne[3], n_in, n_out,
                    n_planes);
    if (n_in > MAX_DIMENSION || n_out > MAX_DIMENSION)
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                    "tensor %.*s has a dimension above the limit of %d",
                    GGUF_PRINTED((*found)->name), MAX_DIMENSION);
    return GLOAM_OK;
}

static gloam_status bind_planes(matrix *bound, const loading *load, const char *name, int64_t n_in,
                                int64_t n_out, int32_t n_planes) {
    const gguf_tensor *tensor;
    TRY(find_shaped(&tensor, load, name, n_in, n_out, n_planes));
    *bound = (matrix){tensor->data,   tensor->type, (int32_t)n_in,
                      (int32_t)n_out, n_planes,     quant_row_bytes(tensor->type, n_in) * n_out,
                      false};
    if ((uintptr_t)tensor->data % MATRIX_ALIGNMENT == 0)
        return GLOAM_OK;
    void *aligned = keep(load, tensor->bytes);
    if (!aligned)
        return FAIL_MEMORY(load->error);
    bound->data = memcpy(aligned, tensor->data, tensor->bytes);
    return GLOAM_OK;
}

static gloam_status bind_matrix(matrix *bound, const loading *load, const char *name, int64_t n_in,
                                int64_t n_out) {
    return bind_planes(bound, load, name, n_in, n_out, 1);
}

static gloam_status bind_floats(const float **bound, const loading *load, const char *name,
                                int32_t n_in, int32_t n_out) {
    const gguf_tensor *tensor;
    TRY(find_shaped(&tensor, load, name, n_in, n_out, 1));
    const size_t n = (size_t)n_in * n_out;
    if (tensor->type == TYPE_F32 && (uintptr_t)tensor->data % VECTOR_ALIGNMENT == 0) {
        *bound = tensor->data;
    } else {
        float *values = keep(load, n * sizeof *values);
        if (!values)
            return FAIL_MEMORY(load->error);
        quant_format_of(tensor->type)->decode(values, tensor->data, n);
        *bound = values;
    }
    for (size_t i = 0; i < n; i++)
        if (!isfinite((*bound)[i]))
            return FAIL(load->error, GLOAM_ERROR_NUMERIC, "tensor %.*s holds a NaN or an infinity",
                        GGUF_PRINTED(tensor->name));
    return GLOAM_OK;
}

static gloam_status bind_vector(const float **bound, const loading *load, const char *name,
                                int32_t n) {
    return bind_floats(bound, load, name, n, 1);
}

static gloam_status bind_optional(const float **bound, const loading *load, const char *name,
                                  int32_t n) {
    return loading_find(load, name) ? bind_vector(bound, load, name, n) : GLOAM_OK;
}

/* Some rows of every plane. */
static matrix rows_of(matrix whole, int32_t first, int32_t count) {
    whole.data = (const char *)whole.data + first * quant_row_bytes(whole.type, whole.n_in);
    whole.n_out = count;
    return whole;
}

/* Blocks do not survive turning, so a quantised matrix becomes F32, which loses nothing. */
static gloam_status transpose(matrix *turned, const loading *load, matrix from) {
    const quant_format *source = quant_format_of(from.type);
    const tensor_type type = source->block_weights == 1 ? from.type : TYPE_F32;
    const size_t n_in = from.n_in, n_out = from.n_out, n = n_in * n_out;
    const size_t plane_bytes = quant_row_bytes(type, n);
    char *data = keep(load, plane_bytes * from.n_planes);
    float *plane = data ? calloc(2 * n, sizeof *plane) : NULL;
    if (!plane)
        return FAIL_MEMORY(load->error);
    for (int32_t p = 0; p < from.n_planes; p++) {
        source->decode(plane, (const char *)from.data + p * from.plane_bytes, n);
        for (size_t row = 0; row < n_out; row++)
            for (size_t column = 0; column < n_in; column++)
                plane[n + column * n_out + row] = plane[row * n_in + column];
        quant_format_of(type)->encode(data + p * plane_bytes, plane + n, n);
    }
    free(plane);
    *turned = (matrix){data, type, from.n_out, from.n_in, from.n_planes, plane_bytes, false};
    return GLOAM_OK;
}

/* Older files keep one matrix, in which each head has its key rows and then its value rows. */
static gloam_status bind_joint_key_value(attention_weights *bound, const loading *load) {
    const model_config *c = &load->model->config;
    const int32_t head_rows = c->nope_dims + c->value_dims;
    matrix heads;
    TRY(bind_matrix(&heads, load, "attn_kv_b.weight", c->latent_rank,
                    (int64_t)c->n_heads * head_rows));
    heads.n_planes = c->n_heads;
    heads.plane_bytes /= c->n_heads;
    bound->value_up = rows_of(heads, c->nope_dims, c->value_dims);
    return transpose(&bound->key_up, load, rows_of(heads, 0, c->nope_dims));
}

static gloam_status bind_latent_attention(attention_weights *bound, const loading *load) {
    const model_config *c = &load->model->config;
    const int64_t n_heads = c->n_heads;
    TRY(bind_matrix(&bound->query_down, load, "attn_q_a.weight", c->width, c->query_rank));
    TRY(bind_vector(&bound->query_norm, load, "attn_q_a_norm.weight", c->query_rank));
    TRY(bind_matrix(&bound->query_up, load, "attn_q_b.weight", c->query_rank,
                    n_heads * (c->nope_dims + c->rope_dims)));
    TRY(bind_matrix(&bound->latent_down, load, "attn_kv_a_mqa.weight", c->width,
                    c->latent_rank + c->rope_dims));
    TRY(bind_vector(&bound->latent_norm, load, "attn_kv_a_norm.weight", c->latent_rank));
    const bool is_split =
        loading_find(load, "attn_k_b.weight") && loading_find(load, "attn_v_b.weight");
    if (!is_split && loading_find(load, "attn_kv_b.weight"))
        return bind_joint_key_value(bound, load);
    TRY(bind_planes(&bound->key_up, load, "attn_k_b.weight", c->nope_dims, c->latent_rank,
                    c->n_heads));
    return bind_planes(&bound->value_up, load, "attn_v_b.weight", c->latent_rank, c->value_dims,
                       c->n_heads);
}

/* Queries, keys and values may be three matrices or one, and so may their biases. */
static gloam_status bind_grouped_attention(attention_weights *bound, const loading *load) {
    const model_config *c = &load->model->config;
    const struct {
        grouped_weights *bound;
        const char *weight, *bias;
        int32_t n_rows;
    } parts[] = {{&bound->queries, "attn_q.weight", "attn_q.bias", c->n_heads * c->value_dims},
                 {&bound->keys, "attn_k.weight", "attn_k.bias", c->cache_width / 2},
                 {&bound->values, "attn_v.weight", "attn_v.bias", c->cache_width / 2}};
    const int32_t n_all = parts[0].n_rows + c->cache_width;
    matrix all = {0};
    const float *all_biases = NULL;
    if (loading_find(load, "attn_qkv.weight"))
        TRY(bind_matrix(&all, load, "attn_qkv.weight", c->width, n_all));
    TRY(bind_optional(&all_biases, load, "attn_qkv.bias", n_all));
    int32_t first = 0;
    for (size_t i = 0; i < COUNT_OF(parts); first += parts[i++].n_rows) {
        grouped_weights *part = parts[i].bound;
        if (all.data)
            part->projection = rows_of(all, first, parts[i].n_rows);
        else
            TRY(bind_matrix(&part->projection, load, parts[i].weight, c->width, parts[i].n_rows));
        part->bias = all_biases ? all_biases + first : NULL;
        TRY(bind_optional(&part->bias, load, parts[i].bias, parts[i].n_rows));
    }
    if (!loading_find(load, "attn_q_norm.weight") && !loading_find(load, "attn_k_norm.weight"))
        return GLOAM_OK;
    TRY(bind_vector(&bound->queries.norm, load, "attn_q_norm.weight", c->value_dims));
    return bind_vector(&bound->keys.norm, load, "attn_k_norm.weight", c->value_dims);
}

static gloam_status bind_attention(attention_weights *bound, const loading *load) {
    const model_config *c = &load->model->config;
    TRY(bind_vector(&bound->norm, load, "attn_norm.weight", c->width));
    TRY(c->family->is_grouped ? bind_grouped_attention(bound, load)
                              : bind_latent_attention(bound, load));
    return bind_matrix(&bound->output, load, "attn_output.weight",
                       (int64_t)c->n_heads * c->value_dims, c->width);
}

static gloam_status bind_indexer(indexer_weights *bound, const loading *load) {
    const model_config *c = &load->model->config;
    TRY(bind_matrix(&bound->query, load, "indexer.attn_q_b.weight", c->query_rank,
                    (int64_t)c->n_index_heads * c->index_dims));
    TRY(bind_matrix(&bound->key, load, "indexer.attn_k.weight", c->width, c->index_dims));
    TRY(bind_matrix(&bound->head_weights, load, "indexer.proj.weight", c->width, c->n_index_heads));
    TRY(bind_vector(&bound->key_weight, load, "indexer.k_norm.weight", c->index_dims));
    return bind_vector(&bound->key_bias, load, "indexer.k_norm.bias", c->index_dims);
}

typedef struct {
    const char *gate, *up, *down;
    const char *gate_then_up; /* one tensor in place of two; NULL if no file has it */
} ffn_names;

static const ffn_names dense_names = {"ffn_gate.weight", "ffn_up.weight", "ffn_down.weight", NULL};
static const ffn_names shared_names = {"ffn_gate_shexp.weight", "ffn_up_shexp.weight",
                                       "ffn_down_shexp.weight", NULL};
static const ffn_names routed_names = {"ffn_gate_exps.weight", "ffn_up_exps.weight",
                                       "ffn_down_exps.weight", "ffn_gate_up_exps.weight"};

static gloam_status bind_ffn(ffn *bound, const loading *load, const ffn_names *names,
                             int32_t n_hidden, int32_t n_planes) {
    const int32_t width = load->model->config.width;
    if (names->gate_then_up && loading_find(load, names->gate_then_up)) {
        matrix both;
        TRY(bind_planes(&both, load, names->gate_then_up, width, 2 * (int64_t)n_hidden, n_planes));
        bound->gate = rows_of(both, 0, n_hidden);
        bound->up = rows_of(both, n_hidden, n_hidden);
    } else {
        TRY(bind_planes(&bound->gate, load, names->gate, width, n_hidden, n_planes));
        TRY(bind_planes(&bound->up, load, names->up, width, n_hidden, n_planes));
    }
    return bind_planes(&bound->down, load, names->down, n_hidden, width, n_planes);
}

static gloam_status bind_experts(layer_weights *bound, const loading *load) {
    const model_config *c = &load->model->config;
    if (c->n_experts == 0)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "layer %d needs experts, and the model has none", load->layer);
    TRY(bind_floats(&bound->router, load, "ffn_gate_inp.weight", c->width, c->n_experts));
    if (c->family->is_glm)
        TRY(bind_optional(&bound->router_bias, load, "exp_probs_b.bias", c->n_experts));
    if (c->family->is_glm && !bound->router_bias)
        loading_warn(
            load,
            "a router lacks the bias that every GLM has (exp_probs_b.bias); routing without it");
    if (c->shared_width > 0)
        TRY(bind_ffn(&bound->shared, load, &shared_names, c->shared_width, 1));
    return bind_ffn(&bound->routed, load, &routed_names, c->expert_width, c->n_experts);
}

/* A few llama models have these, and would answer wrongly without them. */
static gloam_status refuse_other_biases(const loading *load) {
    static const char *const names[] = {"attn_output.bias", "ffn_gate.bias", "ffn_up.bias",
                                        "ffn_down.bias"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (loading_find(load, names[i]))
            return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                        "tensor blk.%d.%s is not supported: only queries, keys and values may "
                        "have a bias",
                        load->layer, names[i]);
    return GLOAM_OK;
}

static gloam_status bind_layer(const loading *load) {
    const model_config *c = &load->model->config;
    layer_weights *bound = &load->model->weights.layers[load->layer];
    TRY(refuse_other_biases(load));
    TRY(bind_attention(&bound->attention, load));
    if (c->indexers[load->layer] == INDEXER_FULL)
        TRY(bind_indexer(&bound->indexer, load));
    TRY(bind_vector(&bound->ffn_norm, load, c->family->ffn_norm, c->width));
    if (load->layer < c->n_dense_layers)
        return bind_ffn(&bound->shared, load, &dense_names, c->dense_width, 1);
    return bind_experts(bound, load);
}

static gloam_status bind_frequencies(const float **bound, const loading *load) {
    const model_config *c = &load->model->config;
    const float *divisors = NULL; /* Llama 3.1's way to a longer context */
    TRY(bind_optional(&divisors, load, "rope_freqs.weight", c->rope_dims / 2));
    float *frequencies = keep(load, c->rope_dims / 2 * sizeof *frequencies);
    if (!frequencies)
        return FAIL_MEMORY(load->error);
    for (int32_t i = 0; i < c->rope_dims / 2; i++)
        frequencies[i] = 1 / powf(c->rope_base, (float)(2 * i) / (float)c->rope_dims) /
                         (divisors ? divisors[i] : 1);
    *bound = frequencies;
    return GLOAM_OK;
}

gloam_status weights_bind_trunk(const loading *load) {
    const model_config *c = &load->model->config;
    model_weights *bound = &load->model->weights;
    bound->layers = keep(load, (c->n_layers + 1) * sizeof *bound->layers);
    if (!bound->layers)
        return FAIL_MEMORY(load->error);
    TRY(bind_frequencies(&bound->rope_frequencies, load));
    TRY(bind_matrix(&bound->embedding, load, "token_embd.weight", c->width, c->n_vocabulary));
    TRY(bind_vector(&bound->output_norm, load, "output_norm.weight", c->width));
    if (loading_find(load, "output.weight")) {
        TRY(bind_matrix(&bound->output, load, "output.weight", c->width, c->n_vocabulary));
    } else {
        if (c->family->is_glm) /* others often tie the two */
            loading_warn(load, "tensor output.weight is missing; using the embedding in its place");
        bound->output = bound->embedding;
    }
    for (int32_t layer = 0; layer < c->n_layers; layer++) {
        const loading block = loading_at(load, layer);
        TRY(bind_layer(&block));
    }
    return GLOAM_OK;
}

gloam_status weights_bind_mtp(const loading *load) {
    model_config *c = &load->model->config;
    const loading block = loading_at(load, c->n_layers);
    mtp_weights *bound = &load->model->weights.mtp;
    if (!loading_find(&block, "nextn.eh_proj.weight"))
        return GLOAM_OK;
    c->has_mtp = true;
    c->indexers[block.layer] = c->n_index_heads > 0 ? INDEXER_FULL : INDEXER_NONE;

    /* The block's own embedding and output matrices, where it has them, are copies of the trunk's.
     */
    if (loading_find(load, "token_embd.weight"))
        TRY(find_shaped(&(const gguf_tensor *){NULL}, load, "token_embd.weight", c->width,
                        c->n_vocabulary, 1));
    TRY(bind_matrix(&bound->projection, &block, "nextn.eh_proj.weight", 2 * (int64_t)c->width,
                    c->width));
    TRY(bind_vector(&bound->embedding_norm, &block, "nextn.enorm.weight", c->width));
    TRY(bind_vector(&bound->hidden_norm, &block, "nextn.hnorm.weight", c->width));
    bound->output_norm = load->model->weights.output_norm;
    TRY(bind_optional(&bound->output_norm, &block, "nextn.shared_head_norm.weight", c->width));
    return bind_layer(&block);
}
