#include "model/forward.h"

#include "base/sizes.h"

/* Which parts of a layer's attention a pass runs. */
typedef struct {
    bool stores;  /* puts its rows in the cache */
    bool attends; /* and goes on to the end of the layer */
    bool sparse;  /* attends to a selection, which a Full layer makes as it stores */
} attention_parts;

static void emit(forward_pass *pass, int32_t layer, const char *label, op operation) {
    operation.pass = pass->pass;
    operation.n_rows = pass->n_rows;
    operation.layer = layer;
    operation.label = label;
    if (pass->status == GLOAM_OK)
        pass->status = program_append(pass->program, pass->selector, &operation, pass->error);
}

static rms_norm norm(const network *net, const float *weight) {
    return (rms_norm){weight, net->config->rms_eps};
}

static rope rope_of(const network *net) {
    return (rope){net->weights->rope_frequencies, net->config->rope_dims};
}

static void product(project_op *project, float *out, matrix weights) {
    project->matrices[project->n_matrices] = weights;
    project->outs[project->n_matrices++] = out;
}

static void emit_project(forward_pass *pass, int32_t layer, const char *label, project_op project) {
    emit(pass, layer, label, (op){.kind = OP_PROJECT, .project = project});
}

/* Everything that attention and the indexer derive from x alone. */
static void attention_inputs(forward_pass *pass, int32_t layer, const float *x,
                             attention_parts parts) {
    const network *net = pass->network;
    const activations *buffers = &net->buffers;
    const attention_weights *attention = &net->weights->layers[layer].attention;
    const indexer_weights *indexer = &net->weights->layers[layer].indexer;
    const bool indexes = parts.stores && net->config->layers[layer].indexer == INDEXER_FULL;
    const bool selects = indexes && parts.sparse;

    project_op down = {.in = x, .norm = norm(net, attention->norm)};
    if (parts.attends)
        product(&down, buffers->query_latent, attention->query_down);
    if (parts.stores)
        product(&down, buffers->latent, attention->latent_down);
    if (indexes)
        product(&down, buffers->index_key, indexer->key);
    if (selects)
        product(&down, buffers->index_head_weights, indexer->head_weights);
    emit_project(pass, layer, "latents", down);

    project_op up = {.in = buffers->query_latent, .norm = norm(net, attention->query_norm)};
    product(&up, buffers->queries, attention->query_up);
    if (selects)
        product(&up, buffers->index_queries, indexer->query);
    if (parts.attends)
        emit_project(pass, layer, "queries", up);

    const index_op index = {.places = pass->places,
                            .rope = rope_of(net),
                            .cache = net->caches[layer].keys,
                            .keys = buffers->index_key,
                            .key_weight = indexer->key_weight,
                            .key_bias = indexer->key_bias,
                            .key_eps = INDEX_KEY_EPS,
                            .n_heads = net->config->n_index_heads,
                            .queries = selects ? buffers->index_queries : NULL,
                            .head_weights = buffers->index_head_weights,
                            .selected = buffers->selected};
    if (indexes)
        emit(pass, layer, selects ? "indexer" : "indexer keys",
             (op){.kind = OP_INDEX, .index = index});
}

/* Each kind appends what comes before its attention, and returns that operation. */

static op latent_attention(forward_pass *pass, int32_t layer, const float *x,
                           attention_parts parts) {
    const network *net = pass->network;
    const activations *buffers = &net->buffers;
    const attention_weights *attention = &net->weights->layers[layer].attention;
    attention_inputs(pass, layer, x, parts);

    const attend_op attend = {.places = pass->places,
                              .rope = rope_of(net),
                              .cache = net->caches[layer].latents,
                              .latents = parts.stores ? buffers->latent : NULL,
                              .latent_norm = norm(net, attention->latent_norm),
                              .queries = parts.attends ? buffers->queries : NULL,
                              .key_up = attention->key_up,
                              .value_up = attention->value_up,
                              .scale = net->config->attention_scale,
                              .selected = parts.sparse ? buffers->selected : (selection){0},
                              .out = buffers->attended};
    return (op){.kind = OP_ATTEND, .attend = attend};
}

static head_inputs project_heads(project_op *project, const network *net, float *out,
                                 const grouped_weights *weights) {
    product(project, out, weights->projection);
    return (head_inputs){out, weights->bias, norm(net, weights->norm)};
}

static op grouped_attention(forward_pass *pass, int32_t layer, const float *x,
                            attention_parts parts) {
    const network *net = pass->network;
    const activations *buffers = &net->buffers;
    const attention_weights *attention = &net->weights->layers[layer].attention;
    grouped_op grouped = {.places = pass->places,
                          .rope = rope_of(net),
                          .rope_halves = net->config->rope_halves,
                          .cache = net->caches[layer].latents,
                          .n_heads = net->config->n_heads,
                          .n_groups = net->config->n_groups,
                          .head_dims = net->config->value_dims,
                          .scale = net->config->attention_scale,
                          .out = buffers->attended};
    project_op heads = {.in = x, .norm = norm(net, attention->norm)};
    if (parts.attends)
        grouped.queries = project_heads(&heads, net, buffers->queries, &attention->queries);
    grouped.keys = project_heads(&heads, net, buffers->keys, &attention->keys);
    grouped.values = project_heads(&heads, net, buffers->values, &attention->values);
    emit_project(pass, layer, "attention inputs", heads);
    return (op){.kind = OP_GROUPED, .grouped = grouped};
}

/* x += attention(rms(x)) */
static void add_attention(forward_pass *pass, int32_t layer, float *x, attention_parts parts) {
    const network *net = pass->network;
    const op attention = net->config->layers[layer].mixer == MIXER_GROUPED
                             ? grouped_attention(pass, layer, x, parts)
                             : latent_attention(pass, layer, x, parts);
    emit(pass, layer, parts.attends ? "attention" : "attention rows", attention);

    project_op output = {.in = net->buffers.attended, .accumulate = true};
    product(&output, x, net->weights->layers[layer].attention.output);
    if (parts.attends)
        emit_project(pass, layer, "attention output", output);
}

/* x += ffn(rms(x)), or the mixture of experts. */
static void add_feed_forward(forward_pass *pass, int32_t layer, float *x) {
    const network *net = pass->network;
    const model_config *config = net->config;
    const layer_weights *weights = &net->weights->layers[layer];
    const route_op route = {.in = x,
                            .norm = norm(net, weights->ffn_norm),
                            .width = config->width,
                            .n_experts = config->n_experts,
                            .router = weights->router,
                            .bias = weights->router_bias,
                            .normalize = config->normalize_experts,
                            .scale = config->expert_scale,
                            .min_share = net->min_expert_share,
                            .routes = net->buffers.routes,
                            .softmax = config->softmax_routing};
    if (weights->router)
        emit(pass, layer, "router", (op){.kind = OP_ROUTE, .route = route});

    const experts_op experts = {.x = x,
                                .norm = route.norm,
                                .width = config->width,
                                .routes = weights->router ? route.routes : (routing){0},
                                .routed = weights->routed,
                                .shared = weights->shared};
    emit(pass, layer, weights->router ? "experts" : "dense network",
         (op){.kind = OP_EXPERTS, .experts = experts});
}

/* Until some row has more than top_k positions to choose from, the selection is all of them. */
static bool needs_selection(const forward_pass *pass, int32_t layer) {
    const model_config *config = pass->network->config;
    return config->layers[layer].indexer != INDEXER_NONE &&
           pass->places.max_length > config->index_top_k;
}

void forward_trunk(forward_pass *pass) {
    float *x = pass->network->buffers.x;
    const layer_range held = pass->network->layers;
    for (int32_t layer = held.first; layer < held.end; layer++) {
        const attention_parts parts = {true, true, needs_selection(pass, layer)};
        add_attention(pass, layer, x, parts);
        add_feed_forward(pass, layer, x);
    }
}

static void emit_embed(forward_pass *pass, int32_t layer, float *out, const int32_t *tokens) {
    const network *net = pass->network;
    const embed_op embed = {net->weights->embedding, tokens, out, net->config->embedding_scale};
    emit(pass, layer, "embedding", (op){.kind = OP_EMBED, .embed = embed});
}

static void emit_normalize(forward_pass *pass, int32_t layer, float *out, int32_t out_stride,
                           const float *in, const int32_t *sources, const float *weight) {
    const network *net = pass->network;
    const normalize_op rows = {in, sources, norm(net, weight), net->config->width, out, out_stride};
    emit(pass, layer, weight ? "norm" : "gather", (op){.kind = OP_NORMALIZE, .normalize = rows});
}

void forward_embed(forward_pass *pass, const int32_t *tokens, const int32_t *sources) {
    const activations *buffers = &pass->network->buffers;
    emit_embed(pass, NO_LAYER, sources ? buffers->spare : buffers->x, tokens);
    if (sources)
        emit_normalize(pass, NO_LAYER, buffers->x, pass->network->config->width, buffers->spare,
                       sources, NULL);
}

static const float *last_norm(const network *net, stream_rows stream) {
    return stream.of_draft ? net->weights->mtp.output_norm : net->weights->output_norm;
}

void forward_head(forward_pass *pass, stream_rows stream, int32_t n_logits, sample_op sample) {
    const network *net = pass->network;
    const int32_t layer = stream.of_draft ? net->config->n_layers : NO_LAYER;
    matrix output = net->weights->output;
    output.n_out = n_logits;
    project_op head = {.in = stream.x, .norm = norm(net, last_norm(net, stream))};
    product(&head, net->buffers.logits, output);
    emit_project(pass, layer, stream.of_draft ? "draft head" : "head", head);

    sample.logits = net->buffers.logits;
    sample.stride = n_logits;
    sample.n_candidates = MIN(net->n_candidates, n_logits);
    emit(pass, layer, "sampling", (op){.kind = OP_SAMPLE, .sample = sample});
}

/* draft_x = projection [rms(embedding) ; rms(the stream after its own last norm)] */
static void join_draft_inputs(forward_pass *pass, draft_inputs inputs) {
    const network *net = pass->network;
    const activations *buffers = &net->buffers;
    const mtp_weights *mtp = &net->weights->mtp;
    const int32_t layer = net->config->n_layers, width = net->config->width;
    emit_embed(pass, layer, buffers->spare, inputs.tokens);
    emit_normalize(pass, layer, buffers->joined, 2 * width, buffers->spare, inputs.token_sources,
                   mtp->embedding_norm);
    emit_normalize(pass, layer, buffers->spare, width, inputs.stream.x, inputs.stream_sources,
                   last_norm(net, inputs.stream));
    emit_normalize(pass, layer, buffers->joined + width, 2 * width, buffers->spare, NULL,
                   mtp->hidden_norm);
    project_op join = {.in = buffers->joined};
    product(&join, buffers->draft_x, mtp->projection);
    emit_project(pass, layer, "draft input", join);
}

void forward_draft(forward_pass *pass, draft_inputs inputs, draft_step step) {
    const network *net = pass->network;
    const int32_t layer = net->config->n_layers;
    /* A shared selection is made even while it holds everything: it is what keeps later drafts
     * from attending to their own slots, which are not stored. */
    const bool shares = net->config->mtp_shares_selection;
    const attention_parts parts = {.stores = !(shares && step == DRAFT_LATER),
                                   .attends = step != DRAFT_STORE,
                                   .sparse = step != DRAFT_STORE &&
                                             (shares || needs_selection(pass, layer))};
    join_draft_inputs(pass, inputs);
    add_attention(pass, layer, net->buffers.draft_x, parts);
    if (parts.attends)
        add_feed_forward(pass, layer, net->buffers.draft_x);
}
