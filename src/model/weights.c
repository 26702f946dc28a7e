/* Finds each tensor of the tables and checks its shape. Weights are used where they are mapped,
 * unless their type, layout or alignment forces a copy. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "model/loader.h"
#include "model/rearranged.h"
#include "model/tensors.h"
#include "ops/reference.h"

enum { MATRIX_ALIGNMENT = 4, VECTOR_ALIGNMENT = 16 };

struct model_copy {
    struct model_copy *next;
    _Alignas(VECTOR_ALIGNMENT) uint8_t bytes[];
};

void *weights_keep(const loader *load, size_t bytes) {
    struct model_copy *copy = calloc(1, sizeof *copy + bytes);
    if (!copy)
        return NULL;
    copy->next = load->model->copies;
    load->model->copies = copy;
    return copy->bytes;
}

void weights_free(gloam_model *model) {
    rearranged_free(model);
    while (model->copies) {
        struct model_copy *copy = model->copies;
        model->copies = copy->next;
        free(copy);
    }
}

static gloam_status check_shape(const gguf_tensor *tensor, const loader *load, int64_t n_in,
                                int64_t n_out, int64_t n_planes) {
    const int64_t *ne = tensor->ne;
    if (ne[0] != n_in || ne[1] != n_out || ne[2] != n_planes || ne[3] != 1)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "tensor %.*s has the shape [%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
                    "], but the rest of the model needs [%" PRId64 ", %" PRId64 ", %" PRId64 ", 1]",
                    GGUF_PRINTED(tensor->name), ne[0], ne[1], ne[2], ne[3], n_in, n_out, n_planes);
    if (n_in > MAX_DIMENSION || n_out > MAX_DIMENSION)
        return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                    "tensor %.*s has a dimension above the limit of %d", GGUF_PRINTED(tensor->name),
                    MAX_DIMENSION);
    return GLOAM_OK;
}

static gloam_status bind_matrix(matrix *bound, const loader *load, const gguf_tensor *tensor) {
    *bound = (matrix){.data = tensor->data,
                      .type = tensor->type,
                      .n_in = (int32_t)tensor->ne[0],
                      .n_out = (int32_t)tensor->ne[1],
                      .n_planes = (int32_t)tensor->ne[2],
                      .plane_bytes = quant_row_bytes(tensor->type, tensor->ne[0]) * tensor->ne[1]};
    if (tensor->stored)
        return rearranged_reserve(&bound->data, load, tensor);
    if ((uintptr_t)tensor->data % MATRIX_ALIGNMENT == 0)
        return GLOAM_OK;
    void *aligned = weights_keep(load, tensor->bytes);
    if (!aligned)
        return FAIL_MEMORY(load->error);
    bound->data = memcpy(aligned, tensor->data, tensor->bytes);
    return GLOAM_OK;
}

static void decode_plane(float *values, const matrix *m, int32_t plane) {
    for (int32_t row = 0; row < m->n_out; row++)
        ref_decode_row(values + (size_t)row * m->n_in, m, plane, row);
}

static gloam_status bind_floats(const float **bound, const loader *load,
                                const gguf_tensor *tensor) {
    const size_t n = tensor->ne[0] * tensor->ne[1] * tensor->ne[2];
    if (tensor->type == TYPE_F32 && (uintptr_t)tensor->data % VECTOR_ALIGNMENT == 0) {
        *bound = tensor->data;
    } else {
        float *values = weights_keep(load, n * sizeof *values);
        if (!values)
            return FAIL_MEMORY(load->error);
        matrix rows;
        TRY(bind_matrix(&rows, load, tensor));
        TRY(rearranged_fill(load->model, &rows, load->error));
        for (int32_t p = 0; p < rows.n_planes; p++)
            decode_plane(values + (size_t)p * rows.n_in * rows.n_out, &rows, p);
        *bound = values;
    }
    for (size_t i = 0; i < n; i++)
        if (!isfinite((*bound)[i]))
            return FAIL(load->error, GLOAM_ERROR_NUMERIC, "tensor %.*s holds a NaN or an infinity",
                        GGUF_PRINTED(tensor->name));
    return GLOAM_OK;
}

/* Returns a range of the rows of every plane. */
static matrix rows_of(matrix whole, int32_t first, int32_t count) {
    whole.data = (const char *)whole.data + first * quant_row_bytes(whole.type, whole.n_in);
    whole.n_out = count;
    return whole;
}

/* Quantised blocks cannot be transposed, so such a matrix becomes F32, which loses nothing. */
static gloam_status transpose(matrix *transposed, const loader *load, matrix from) {
    const quant_format *source = quant_format_of(from.type);
    const tensor_type type = source->block_weights == 1 ? from.type : TYPE_F32;
    const size_t n_in = from.n_in, n_out = from.n_out, n = n_in * n_out;
    const size_t plane_bytes = quant_row_bytes(type, n);
    TRY(rearranged_fill(load->model, &from, load->error));
    char *data = weights_keep(load, plane_bytes * from.n_planes);
    float *plane = data ? calloc(2 * n, sizeof *plane) : NULL;
    if (!plane)
        return FAIL_MEMORY(load->error);
    for (int32_t p = 0; p < from.n_planes; p++) {
        decode_plane(plane, &from, p);
        for (size_t row = 0; row < n_out; row++)
            for (size_t column = 0; column < n_in; column++)
                plane[n + column * n_out + row] = plane[row * n_in + column];
        quant_format_of(type)->encode(data + p * plane_bytes, plane + n, n);
    }
    free(plane);
    *transposed = (matrix){data, type, from.n_out, from.n_in, from.n_planes, plane_bytes, false};
    return GLOAM_OK;
}

/* Binds a tensor to its rows within a fused one. */
static gloam_status bind_fused(void *field, const loader *load, const tensor_spec *spec,
                               const gguf_tensor *tensor) {
    const fused_tensor *fused = &spec->fused;
    if (spec->role == ROLE_FLOATS) {
        TRY(check_shape(tensor, load, fused->n_rows, 1, 1));
        TRY(bind_floats(field, load, tensor));
        *(const float **)field += fused->first_row;
        return GLOAM_OK;
    }
    /* The planes may be stored as one tall matrix. */
    const int64_t n_planes = tensor_planes(spec), n_stored = tensor->ne[2] == 1 ? 1 : n_planes;
    TRY(check_shape(tensor, load, spec->shape[fused->is_transposed],
                    fused->n_rows * (n_planes / n_stored), n_stored));
    matrix whole;
    TRY(bind_matrix(&whole, load, tensor));
    whole.n_planes = (int32_t)n_planes;
    whole.plane_bytes = whole.plane_bytes * n_stored / n_planes;
    const matrix share =
        rows_of(whole, (int32_t)fused->first_row, (int32_t)spec->shape[!fused->is_transposed]);
    *(matrix *)field = share;
    return fused->is_transposed ? transpose(field, load, share) : GLOAM_OK;
}

/* Writers differ in where they put dimensions of 1. */
static bool has_shape_but_for_ones(const gguf_tensor *tensor, const tensor_spec *spec) {
    size_t next = 0;
    for (size_t i = 0; i <= GGUF_MAX_DIMS; i++) {
        while (next < COUNT_OF(spec->shape) && spec->shape[next] <= 1)
            next++;
        if (i < GGUF_MAX_DIMS && tensor->ne[i] != 1 &&
            (next == COUNT_OF(spec->shape) || tensor->ne[i] != spec->shape[next++]))
            return false;
    }
    return next == COUNT_OF(spec->shape) && tensor->ne[3] == 1;
}

/* Leaves the field as it is if the tensor is optional and absent. */
static gloam_status bind_tensor(void *field, const loader *load, const tensor_spec *spec) {
    const gguf_tensor *tensor = loader_find(load, spec->name);
    const gguf_tensor *fused = loader_find(load, spec->fused.name);
    if (!tensor && fused)
        return bind_fused(field, load, spec, fused);
    if (!tensor && spec->presence == EXPECTED)
        loader_warn(load, "tensor %s is missing, though every %s model has it; %s", spec->name,
                    load->model->config.architecture,
                    spec->role == ROLE_HEAD ? "using the embedding" : "running without it");
    if (!tensor && spec->presence != REQUIRED)
        return GLOAM_OK;
    TRY(loader_require(&tensor, load, spec->name));
    if (spec->role != ROLE_FLOATS || !has_shape_but_for_ones(tensor, spec))
        TRY(check_shape(tensor, load, spec->shape[0], tensor_rows(spec), tensor_planes(spec)));
    return spec->role == ROLE_FLOATS ? bind_floats(field, load, tensor)
                                     : bind_matrix(field, load, tensor);
}

gloam_status weights_bind_table(void *weights, const loader *load, tensor_table table) {
    for (const tensor_spec *spec = table.rows; spec < table.rows + table.count; spec++)
        if (spec->presence != UNUSED)
            TRY(bind_tensor(tensor_field(spec, weights), load, spec));
    return GLOAM_OK;
}

static gloam_status bind_layer(const loader *block, int32_t layer) {
    const model_config *c = &block->model->config;
    layer_weights *bound = &block->model->weights.layers[layer];
    TRY(weights_bind_table(bound, block, layer_tensors(c, layer)));
    bound->routed.limit = bound->routed.gate.data ? c->ffn_limit : 0;
    bound->shared.limit = bound->shared.gate.data ? c->ffn_limit : 0;
    if (c->layers[layer].mixer != MIXER_LINEAR)
        return GLOAM_OK;
    float *rates = weights_keep(block, c->n_linear_heads * sizeof *rates);
    if (!rates)
        return FAIL_MEMORY(block->error);
    TRY(hybrid_decay_rates(rates, block, bound->linear.rates));
    bound->linear.rates = rates;
    return GLOAM_OK;
}

/* NVFP4's input scale is for kernels that round their inputs to NVFP4 too, and gloam's do not. */
static void mark_tensor(bool *is_known, const gguf *file, const gguf_tensor *tensor) {
    if (!tensor)
        return;
    const gguf_tensor *all[3] = {tensor, rearranged_companion(file, tensor, "scale"),
                                 rearranged_companion(file, tensor, "input_scale")};
    for (size_t i = 0; i < 3; i++)
        if (all[i])
            is_known[all[i] - file->tensors] = true;
}

void weights_mark_known(bool *is_known, const loader *load, tensor_table table) {
    for (const tensor_spec *spec = table.rows; spec < table.rows + table.count; spec++) {
        mark_tensor(is_known, load->file, loader_find(load, spec->name));
        mark_tensor(is_known, load->file, loader_find(load, spec->fused.name));
    }
}

/* A tensor that no table has, such as a bias, would change the answers if it were used. Blocks past
 * the trunk only draft, so theirs cannot. */
static gloam_status refuse_unknown_tensors(const loader *load) {
    const model_config *c = &load->model->config;
    bool *is_known = weights_keep(load, load->file->n_tensors * sizeof *is_known);
    if (!is_known)
        return FAIL_MEMORY(load->error);
    weights_mark_known(is_known, load, model_tensors(c));
    for (loader block = loader_at(load, 0); block.layer < c->n_layers; block.layer++)
        weights_mark_known(is_known, &block, layer_tensors(c, block.layer));
    for (size_t i = 0; i < load->file->n_tensors; i++) {
        const gguf_string name = load->file->tensors[i].name;
        text_view rest;
        if (!is_known[i] &&
            tensor_layer_of(&rest, (text_view){name.data, name.length}) < c->n_layers)
            return FAIL(load->error, GLOAM_ERROR_UNSUPPORTED,
                        "tensor %.*s is not supported in a %s model, and the answers would be "
                        "wrong without it",
                        GGUF_PRINTED(name), c->architecture);
    }
    return GLOAM_OK;
}

/* Computes RoPE's frequencies from the file's divisors, if any, and scales the last norm. */
static gloam_status derive_vectors(model_weights *bound, const loader *load) {
    const model_config *c = &load->model->config;
    const float *divisors = bound->rope_frequencies;
    float *frequencies = weights_keep(load, c->rope_dims / 2 * sizeof *frequencies);
    float *norm = weights_keep(load, c->width * sizeof *norm);
    if (!frequencies || !norm)
        return FAIL_MEMORY(load->error);
    for (int32_t i = 0; i < c->rope_dims / 2; i++)
        frequencies[i] = 1 / powf(c->rope_base, (float)(2 * i) / (float)c->rope_dims) /
                         (divisors ? divisors[i] : 1);
    for (int32_t i = 0; i < c->width; i++)
        norm[i] = bound->output_norm[i] * c->logit_scale;
    bound->rope_frequencies = c->rope_dims > 0 ? frequencies : NULL;
    bound->output_norm = norm;
    return GLOAM_OK;
}

gloam_status weights_bind_trunk(const loader *load) {
    const model_config *c = &load->model->config;
    model_weights *bound = &load->model->weights;
    bound->layers = weights_keep(load, (c->n_layers + 1) * sizeof *bound->layers);
    if (!bound->layers)
        return FAIL_MEMORY(load->error);
    TRY(weights_bind_table(bound, load, model_tensors(c)));
    TRY(derive_vectors(bound, load));
    if (!bound->output.data)
        bound->output = bound->embedding;
    for (loader block = loader_at(load, 0); block.layer < c->n_layers; block.layer++)
        TRY(bind_layer(&block, block.layer));
    return refuse_unknown_tensors(load);
}

gloam_status weights_bind_mtp(const loader *load) {
    model_config *c = &load->model->config;
    /* The REAP-50 fork's draft files store the block as layer 0, and its last norm as
     * output_norm. */
    const bool stands_alone =
        load->file != load->model->file && gguf_find(load->file, "glm5-next-mtp.block_count");
    const loader block = loader_at(load, stands_alone ? 0 : c->n_layers);
    model_weights *bound = &load->model->weights;
    if (!loader_find(&block, "nextn.eh_proj.weight"))
        return GLOAM_OK;
    if (c->n_experts == 0)
        return FAIL(load->error, GLOAM_ERROR_INPUT,
                    "layer %d needs experts, and the model has none", c->n_layers);
    c->has_mtp = true;
    c->layers[c->n_layers].indexer = c->n_index_heads > 0 ? INDEXER_FULL : INDEXER_NONE;

    /* The block reads the trunk's embedding, so a draft file must have the same vocabulary. */
    const gguf_tensor *embedding = loader_find(load, "token_embd.weight");
    if (embedding)
        TRY(check_shape(embedding, load, c->width, c->n_vocabulary, 1));
    bound->mtp.output_norm = bound->output_norm;
    TRY(weights_bind_table(&bound->mtp, &block, mtp_tensors(c)));
    const tensor_spec own_norm = {
        REQUIRED, "output_norm.weight", NULL, {c->width}, .role = ROLE_FLOATS};
    if (stands_alone)
        TRY(bind_tensor(&bound->mtp.output_norm, load, &own_norm));
    return bind_layer(&block, c->n_layers);
}
