#include "model/vision_forward.h"

#include "base/sizes.h"

#define MERGER_NORM_EPS 1e-5F /* PyTorch's default; no file states it. */

/* Consecutive patches of the image, or their tokens. */
typedef struct {
    forward_pass pass;
    const vision_config *config;
    const vision_activations *buffers;
    int32_t first, n_patches;
    float *x;
} chunk;

int32_t vision_work_width(const vision_config *config) {
    const int32_t of_token = CEIL_DIV(MAX(config->merger_width, config->out_width), TOKEN_PATCHES);
    return MAX(MAX(config->width, config->ffn_width), MAX(of_token, PATCH_INPUTS));
}

static chunk chunk_at(const forward_pass *pass, const vision_activations *buffers,
                      int32_t n_patches, int32_t first) {
    const vision_config *config = &pass->network->config->vision;
    chunk c = {*pass, config,    buffers,
               first, n_patches, buffers->x + (size_t)first * config->width};
    c.pass.pass = PASS_PREFILL;
    c.pass.n_rows = MIN(n_patches - first, buffers->chunk_rows);
    return c;
}

static rms_norm norm(const chunk *c, const float *weight) {
    return (rms_norm){weight, c->config->eps};
}

static void emit_project(chunk *c, const char *label, project_op project) {
    forward_emit(&c->pass, NO_LAYER, label, (op){.kind = OP_PROJECT, .project = project});
}

static void emit_epilogue(chunk *c, const char *label, epilogue_op epilogue) {
    forward_emit(&c->pass, NO_LAYER, label, (op){.kind = OP_EPILOGUE, .epilogue = epilogue});
}

/* out = weights in + bias, or += with `accumulate`. */
static void emit_affine(chunk *c, const char *label, float *out, const affine *layer,
                        const float *in, bool accumulate) {
    emit_project(c, label, (project_op){in, {0}, 1, {layer->weights}, {out}, accumulate});
    if (layer->bias)
        emit_epilogue(c, label, (epilogue_op){out, 1, layer->weights.n_out, .bias = layer->bias});
}

/* out = the clamped SwiGLU network of norm(in), or += with `accumulate`. */
static void emit_network(chunk *c, float *out, const vision_ffn *layers, const float *in,
                         const float *norm_weight, bool accumulate) {
    float *gates = c->buffers->work[1], *hidden = c->buffers->work[2];
    emit_project(c, "vision gates",
                 (project_op){in,
                              norm(c, norm_weight),
                              2,
                              {layers->gate.weights, layers->up.weights},
                              .outs = {gates, hidden}});
    emit_epilogue(c, "vision gates",
                  (epilogue_op){hidden, 1, layers->up.weights.n_out, layers->up.bias,
                                .gates = gates, .gate_bias = layers->gate.bias,
                                .limit = c->config->ffn_limit});
    emit_affine(c, "vision network", out, &layers->down, hidden, accumulate);
}

/* Gives queries or keys their bias, their norm, and RoPE by the patch's row and column. */
static void emit_rotation(chunk *c, float *heads, const float *bias, const float *norm_weight) {
    const int32_t head_dims = c->config->head_dims;
    emit_epilogue(c, "vision rope",
                  (epilogue_op){heads, c->config->n_heads, head_dims, bias, norm(c, norm_weight),
                                .rotations = c->buffers->rotations + (size_t)c->first * head_dims});
}

static void emit_attention(chunk *c, const char *label, const int32_t *positions, int32_t length,
                           grouped_op grouped) {
    grouped.places = (row_places){positions, c->buffers->zeros, c->buffers->numbers, length};
    grouped.cache = c->buffers->cache;
    grouped.n_heads = grouped.n_groups = c->config->n_heads;
    grouped.head_dims = c->config->head_dims;
    grouped.scale = 1 / sqrtf((float)grouped.head_dims);
    forward_emit(&c->pass, NO_LAYER, label, (op){.kind = OP_GROUPED, .grouped = grouped});
}

static void store_keys_and_values(chunk c, const vision_block *block) {
    float *keys = c.buffers->work[0], *values = c.buffers->work[1];
    emit_project(&c, "vision keys and values",
                 (project_op){c.x,
                              norm(&c, block->attention_norm),
                              2,
                              {block->keys.weights, block->values.weights},
                              .outs = {keys, values}});
    emit_rotation(&c, keys, block->keys.bias, block->key_norm);
    emit_attention(
        &c, "vision attention rows", c.buffers->numbers + c.first, c.first + c.pass.n_rows,
        (grouped_op){.keys = {.in = keys}, .values = {values, .bias = block->values.bias}});
}

/* Every query stands at the image's last position, and so sees all of its patches. */
static void finish_block(chunk c, const vision_block *block) {
    float *queries = c.buffers->work[0], *attended = c.buffers->work[1];
    emit_project(
        &c, "vision queries",
        (project_op){
            c.x, norm(&c, block->attention_norm), 1, {block->queries.weights}, .outs = {queries}});
    emit_rotation(&c, queries, block->queries.bias, block->query_norm);
    emit_attention(&c, "vision attention", c.buffers->last_positions, c.n_patches,
                   (grouped_op){.queries = {.in = queries}, .out = attended});
    emit_affine(&c, "vision attention output", c.x, &block->output, attended, true);
    emit_network(&c, c.x, &block->network, c.x, block->ffn_norm, true);
}

/* A token's patches are consecutive rows, and so also one row of four times the width. */
static void merge_patches(chunk c, const vision_weights *weights) {
    float *const *work = c.buffers->work;
    const int32_t width = c.config->width;
    const normalize_op last = {c.x, NULL, norm(&c, weights->output_norm), width, work[0], width};
    forward_emit(&c.pass, NO_LAYER, "vision norm", (op){.kind = OP_NORMALIZE, .normalize = last});
    c.pass.n_rows /= TOKEN_PATCHES;
    emit_affine(&c, "patch merge", work[1], &weights->merge, work[0], false);
    emit_affine(&c, "merger", work[0], &weights->projection, work[1], false);
    emit_epilogue(&c, "merger",
                  (epilogue_op){work[0], 1, c.config->out_width,
                                .norm = {weights->merger_norm, MERGER_NORM_EPS},
                                .norm_bias = weights->merger_norm_bias, .gelu = true});
    emit_network(&c, work[0], &weights->network, work[0], NULL, false);
}

void forward_vision(const forward_pass *pass, const vision_activations *buffers, vision_step step) {
    const vision_weights *weights = &pass->network->weights->vision;
    chunk c = chunk_at(pass, buffers, step.n_patches, step.first);
    if (step.stage == VISION_PATCHES)
        emit_affine(&c, "patch embedding", c.x, &weights->patch, buffers->work[0], false);
    for (int32_t i = 0; step.stage == VISION_BLOCKS && i < c.config->n_blocks; i++) {
        for (int32_t first = 0; first < step.n_patches; first += buffers->chunk_rows)
            store_keys_and_values(chunk_at(pass, buffers, step.n_patches, first),
                                  &weights->blocks[i]);
        for (int32_t first = 0; first < step.n_patches; first += buffers->chunk_rows)
            finish_block(chunk_at(pass, buffers, step.n_patches, first), &weights->blocks[i]);
    }
    if (step.stage == VISION_MERGER)
        merge_patches(c, weights);
}
