#include "model/forward.h"

#include "base/sizes.h"

/* Which parts of a layer's attention a pass runs. */
typedef struct {
    bool stores;  /* It puts its rows in the cache. */
    bool attends; /* It attends, and goes on to the end of the layer. */
    bool sparse;  /* It attends to a selection, which a Full layer makes as it stores. */
} attention_parts;

void forward_emit(forward_pass *pass, int32_t layer, const char *label, op operation) {
    operation.pass = pass->pass;
    operation.n_rows = pass->n_rows;
    operation.layer = layer;
    operation.label = label;
    if (*pass->status == GLOAM_OK)
        *pass->status = program_append(pass->program, pass->selector, &operation, pass->error);
}

static rms_norm norm(const network *net, const float *weight) {
    return (rms_norm){weight, net->config->rms_eps};
}

static rope rope_of(const network *net) {
    return (rope){net->weights->rope_frequencies, net->config->rope_dims};
}

static state_rows states_of(const network *net, int32_t layer) {
    const cache_rows *region = &net->regions[layer][STATE_REGION];
    return (state_rows){region->data, region->width, net->table_length, net->undo_rows};
}

static void product(project_op *project, float *out, matrix weights) {
    project->matrices[project->n_matrices] = weights;
    project->outs[project->n_matrices++] = out;
}

static void emit_project(forward_pass *pass, int32_t layer, const char *label, project_op project) {
    forward_emit(pass, layer, label, (op){.kind = OP_PROJECT, .project = project});
}

/* ---- Parts of a pass ---- */

/* Returns the buffers of attention and routing, advanced to that row. */
static activations rows_from(const forward_pass *pass, size_t row) {
    const model_config *config = pass->network->config;
    const size_t n_heads = config->n_heads, n_index_heads = config->n_index_heads;
    activations rows = pass->buffers;
    rows.x += row * config->width;
    rows.latent += row * (config->latent_rank + config->rope_dims);
    rows.keys += row * config->n_groups * config->value_dims;
    rows.values += row * config->n_groups * config->value_dims;
    rows.queries += row * n_heads * (config->nope_dims + config->rope_dims);
    rows.attended += row * n_heads * config->value_dims;
    rows.index_key += row * config->index_dims;
    rows.index_queries += row * n_index_heads * config->index_dims;
    rows.index_head_weights += row * n_index_heads;
    rows.index_gate += config->pools_keys ? row * config->index_dims : 0;
    const size_t n_channels = (size_t)config->n_linear_heads * config->linear_dims;
    for (size_t i = 0; i < N_LINEAR_INPUTS; i++)
        rows.linear.inputs[i] += row * n_channels;
    rows.linear.decays += row * n_channels;
    rows.linear.gates += row * n_channels;
    rows.linear.out += row * n_channels;
    rows.linear.betas += row * config->n_linear_heads;
    rows.selected.positions += row * rows.selected.top_k;
    rows.selected.counts += row;
    rows.routes.experts += row * rows.routes.n_slots;
    rows.routes.weights += row * rows.routes.n_slots;
    return rows;
}

bool forward_can_share_rows(const model_config *config) {
    const int32_t widths[] = {config->width,
                              config->n_groups ? 0 : config->latent_rank + config->rope_dims,
                              config->n_groups * config->value_dims,
                              config->n_heads * (config->nope_dims + config->rope_dims),
                              config->n_heads * config->value_dims,
                              config->n_linear_heads * config->linear_dims,
                              config->index_dims,
                              config->n_index_heads,
                              config->index_top_k};
    for (size_t i = 0; i < COUNT_OF(widths); i++)
        if (widths[i] * sizeof(float) % 16 != 0)
            return false;
    return true;
}

/* Returns the pass without the decode rows that a mixed pass starts with. */
static forward_pass own_rows(const forward_pass *pass) {
    const int32_t n_before = pass->decode ? pass->decode->n_rows : 0;
    forward_pass own = *pass;
    own.buffers = rows_from(pass, n_before);
    own.n_rows -= n_before;
    own.decode = NULL;
    return own;
}

/* Until some row has more than top_k positions to choose from, the selection is all of them. */
static bool needs_selection(const forward_pass *pass, int32_t layer) {
    const model_config *config = pass->network->config;
    const int32_t length =
        MAX(pass->places.max_length, pass->decode ? pass->decode->places.max_length : 0);
    return config->layers[layer].indexer != INDEXER_NONE && length > config->index_top_k;
}

/* ---- Attention ---- */

/* A kind of attention. `project` appends what it derives from x alone, for all rows of a pass, and
 * `attend` the rest, for rows that can share an operation. */
typedef struct {
    void (*project)(forward_pass *, int32_t layer, const float *x, attention_parts);
    void (*attend)(forward_pass *, int32_t layer, attention_parts);
} attention_kind;

static const char *attention_label(attention_parts parts) {
    return parts.attends ? "attention" : "attention rows";
}

static bool runs_indexer(const network *net, int32_t layer, attention_parts parts) {
    return parts.stores && net->config->layers[layer].indexer == INDEXER_FULL;
}

static void latent_inputs(forward_pass *pass, int32_t layer, const float *x,
                          attention_parts parts) {
    const network *net = pass->network;
    const activations *buffers = &pass->buffers;
    const attention_weights *attention = &net->weights->layers[layer].attention;
    const indexer_weights *indexer = &net->weights->layers[layer].indexer;
    const bool indexes = runs_indexer(net, layer, parts), selects = indexes && parts.sparse;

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

    project_op gates = {.in = x, .norm = down.norm};
    product(&gates, buffers->index_gate, indexer->gate);
    if (indexes && net->config->pools_keys)
        emit_project(pass, layer, "pool gates", gates);

    project_op up = {.in = buffers->query_latent, .norm = norm(net, attention->query_norm)};
    product(&up, buffers->queries, attention->query_up);
    if (selects)
        product(&up, buffers->index_queries, indexer->query);
    if (parts.attends)
        emit_project(pass, layer, "queries", up);
}

static void latent_attention(forward_pass *pass, int32_t layer, attention_parts parts) {
    const network *net = pass->network;
    const activations *buffers = &pass->buffers;
    const attention_weights *attention = &net->weights->layers[layer].attention;
    const indexer_weights *indexer = &net->weights->layers[layer].indexer;
    const index_op index = {.places = pass->places,
                            .rope = rope_of(net),
                            .cache = net->regions[layer][INDEX_KEY_REGION],
                            .keys = buffers->index_key,
                            .key_weight = indexer->key_weight,
                            .key_bias = indexer->key_bias,
                            .key_eps = INDEX_KEY_EPS,
                            .n_heads = net->config->n_index_heads,
                            .queries = parts.sparse ? buffers->index_queries : NULL,
                            .head_weights = buffers->index_head_weights,
                            .selected = buffers->selected,
                            .gates = buffers->index_gate,
                            .gate_bias = indexer->gate_bias,
                            .state = states_of(net, layer)};
    if (runs_indexer(net, layer, parts))
        forward_emit(pass, layer, parts.sparse ? "indexer" : "indexer keys",
                     (op){.kind = OP_INDEX, .index = index});

    const attend_op attend = {.places = pass->places,
                              .rope = rope_of(net),
                              .cache = net->regions[layer][ATTENTION_REGION],
                              .latents = parts.stores ? buffers->latent : NULL,
                              .latent_norm = norm(net, attention->latent_norm),
                              .queries = parts.attends ? buffers->queries : NULL,
                              .key_up = attention->key_up,
                              .value_up = attention->value_up,
                              .scale = net->config->attention_scale,
                              .selected = parts.sparse
                                              ? buffers->selected
                                              : (selection){.top_k = buffers->selected.top_k},
                              .out = buffers->attended,
                              .n_shared = pass->n_shared};
    forward_emit(pass, layer, attention_label(parts), (op){.kind = OP_ATTEND, .attend = attend});
}

static void grouped_inputs(forward_pass *pass, int32_t layer, const float *x,
                           attention_parts parts) {
    const attention_weights *attention = &pass->network->weights->layers[layer].attention;
    project_op heads = {.in = x, .norm = norm(pass->network, attention->norm)};
    if (parts.attends)
        product(&heads, pass->buffers.queries, attention->queries.projection);
    product(&heads, pass->buffers.keys, attention->keys.projection);
    product(&heads, pass->buffers.values, attention->values.projection);
    emit_project(pass, layer, "attention inputs", heads);
}

static head_inputs heads_of(const network *net, const float *in, const grouped_weights *weights) {
    return (head_inputs){in, weights->bias, norm(net, weights->norm)};
}

static void grouped_attention(forward_pass *pass, int32_t layer, attention_parts parts) {
    const network *net = pass->network;
    const activations *buffers = &pass->buffers;
    const attention_weights *attention = &net->weights->layers[layer].attention;
    grouped_op grouped = {.places = pass->places,
                          .rope = rope_of(net),
                          .rope_halves = net->config->rope_halves,
                          .cache = net->regions[layer][ATTENTION_REGION],
                          .n_heads = net->config->n_heads,
                          .n_groups = net->config->n_groups,
                          .head_dims = net->config->value_dims,
                          .keys = heads_of(net, buffers->keys, &attention->keys),
                          .values = heads_of(net, buffers->values, &attention->values),
                          .scale = net->config->attention_scale,
                          .out = buffers->attended};
    if (parts.attends)
        grouped.queries = heads_of(net, buffers->queries, &attention->queries);
    forward_emit(pass, layer, attention_label(parts), (op){.kind = OP_GROUPED, .grouped = grouped});
}

static void linear_inputs(forward_pass *pass, int32_t layer, const float *x,
                          attention_parts parts) {
    (void)parts;
    const layer_weights *weights = &pass->network->weights->layers[layer];
    const linear_weights *linear = &weights->linear;
    const linear_activations *buffers = &pass->buffers.linear;
    project_op heads = {.in = x, .norm = norm(pass->network, weights->attention.norm)};
    project_op down = heads;
    for (size_t i = 0; i < N_LINEAR_INPUTS; i++)
        product(&heads, buffers->inputs[i], linear->projections[i]);
    emit_project(pass, layer, "attention inputs", heads);

    product(&down, buffers->decay_latent, linear->decay_down);
    product(&down, buffers->gate_latent, linear->gate_down);
    product(&down, buffers->betas, linear->beta);
    emit_project(pass, layer, "gate latents", down);
    project_op decays = {.in = buffers->decay_latent}, gates = {.in = buffers->gate_latent};
    product(&decays, buffers->decays, linear->decay_up);
    emit_project(pass, layer, "decays", decays);
    product(&gates, buffers->gates, linear->gate_up);
    emit_project(pass, layer, "output gates", gates);
}

static void linear_attention(forward_pass *pass, int32_t layer, attention_parts parts) {
    (void)parts;
    const network *net = pass->network;
    const linear_weights *weights = &net->weights->layers[layer].linear;
    const linear_activations *buffers = &pass->buffers.linear;
    linear_op linear = {.places = pass->places,
                        .state = states_of(net, layer),
                        .n_heads = net->config->n_linear_heads,
                        .head_dims = net->config->linear_dims,
                        .decays = buffers->decays,
                        .gates = buffers->gates,
                        .betas = buffers->betas,
                        .decay_bias = weights->decay_bias,
                        .rates = weights->rates,
                        .decay_bound = net->config->decay_bound,
                        .norm = norm(net, weights->head_norm),
                        .out = buffers->out};
    for (size_t i = 0; i < N_LINEAR_INPUTS; i++) {
        linear.inputs[i] = buffers->inputs[i];
        linear.taps[i] = weights->taps[i];
    }
    forward_emit(pass, layer, "linear attention", (op){.kind = OP_LINEAR, .linear = linear});
}

static const attention_kind attention_kinds[] = {
    [MIXER_LINEAR] = {linear_inputs, linear_attention},
    [MIXER_LATENT] = {latent_inputs, latent_attention},
    [MIXER_GROUPED] = {grouped_inputs, grouped_attention}};

/* Each part of a pass selects positions only if it would do so alone. */
static void attend_part(forward_pass part, const attention_kind *kind, int32_t layer,
                        attention_parts parts) {
    parts.sparse = needs_selection(&part, layer);
    kind->attend(&part, layer, parts);
}

static void attend_segments(const forward_pass *pass, const attention_kind *kind, int32_t layer,
                            attention_parts parts) {
    if (pass->decode)
        attend_part(*pass->decode, kind, layer, parts);
    forward_pass part = own_rows(pass);
    for (int32_t i = 0; i < pass->n_segments; i++) {
        part.n_rows = pass->segments[i].n_rows;
        part.places.max_length = pass->segments[i].length;
        part.n_shared = pass->segments[i].n_shared;
        attend_part(part, kind, layer, parts);
        part.buffers = rows_from(&part, part.n_rows);
        part.places.positions += part.n_rows;
        part.places.tables += part.n_rows;
    }
}

/* x += attention(rms(x)) */
static void add_attention(forward_pass *pass, int32_t layer, float *x, attention_parts parts) {
    const network *net = pass->network;
    const attention_kind *kind = &attention_kinds[net->config->layers[layer].mixer];
    kind->project(pass, layer, x, parts);
    if (pass->n_segments > 0)
        attend_segments(pass, kind, layer, parts);
    else
        kind->attend(pass, layer, parts);

    const bool is_linear = net->config->layers[layer].mixer == MIXER_LINEAR;
    project_op output = {.in = is_linear ? pass->buffers.linear.out : pass->buffers.attended,
                         .accumulate = true};
    product(&output, x, net->weights->layers[layer].attention.output);
    if (parts.attends)
        emit_project(pass, layer, "attention output", output);
}

/* ---- The rest of the network ---- */

static void emit_route(forward_pass pass, int32_t layer, const float *x) {
    const network *net = pass.network;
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
                            .routes = pass.buffers.routes,
                            .softmax = config->softmax_routing};
    forward_emit(&pass, layer, "router", (op){.kind = OP_ROUTE, .route = route});
}

/* x += ffn(rms(x)), or the mixture of experts. */
static void add_feed_forward(forward_pass *pass, int32_t layer, float *x) {
    const network *net = pass->network;
    const layer_weights *weights = &net->weights->layers[layer];
    const size_t width = net->config->width;
    if (weights->router && pass->decode)
        emit_route(*pass->decode, layer, x);
    if (weights->router)
        emit_route(own_rows(pass), layer, x + (pass->decode ? pass->decode->n_rows * width : 0));

    const experts_op experts = {.x = x,
                                .norm = norm(net, weights->ffn_norm),
                                .width = net->config->width,
                                .routes = weights->router ? pass->buffers.routes : (routing){0},
                                .routed = weights->routed,
                                .shared = weights->shared};
    forward_emit(pass, layer, weights->router ? "experts" : "dense network",
                 (op){.kind = OP_EXPERTS, .experts = experts});
}

/* Between two sublayers. Without the next one's weights, x becomes the mean of the streams. */
static void mix_streams(forward_pass *pass, int32_t layer, streams_step step, stream_weights next) {
    const model_config *config = pass->network->config;
    const streams_op streams = {.step = step,
                                .width = config->width,
                                .streams = pass->buffers.streams,
                                .x = pass->buffers.x,
                                .mixing = pass->buffers.mixing,
                                .weights = next.weights,
                                .bias = next.bias,
                                .scales = next.scales,
                                .rms_eps = config->rms_eps,
                                .eps = config->stream_eps,
                                .n_iterations = config->n_sinkhorn_iterations};
    if (config->layers[layer].has_streams)
        forward_emit(pass, layer, "streams", (op){.kind = OP_STREAMS, .streams = streams});
}

/* Runs a layer for the pass's last `n_rows`, which are of one segment. The others only store. */
static void add_layer_for_last_rows(forward_pass *pass, int32_t layer, int32_t n_rows) {
    add_attention(pass, layer, pass->buffers.x, (attention_parts){.stores = true});
    const int32_t first = pass->n_rows - n_rows;
    forward_pass last = *pass;
    last.buffers = rows_from(pass, first);
    last.n_rows = n_rows;
    last.places.positions += first;
    last.places.tables += first;
    last.places.max_length = pass->segments[pass->n_segments - 1].length;
    last.n_segments = 0;
    if (n_rows == 0)
        return;
    add_attention(&last, layer, last.buffers.x,
                  (attention_parts){true, true, needs_selection(&last, layer)});
    add_feed_forward(&last, layer, last.buffers.x);
}

/* The last rows are stored twice, which only a layer without a state or streams allows. */
static bool can_skip_rows(const forward_pass *pass, int32_t layer) {
    const model_config *config = pass->network->config;
    return pass->n_unread_rows > 0 && layer == config->n_layers - 1 &&
           pass->n_rows - pass->n_unread_rows <= pass->segments[pass->n_segments - 1].n_rows &&
           config->layers[layer].mixer != MIXER_LINEAR && !config->layers[layer].has_streams &&
           !config->pools_keys && forward_can_share_rows(config);
}

void forward_trunk(forward_pass *pass) {
    const layer_range held = pass->network->layers;
    const streams_step first_step = held.first == 0 ? STREAMS_START : STREAMS_KEEP;
    for (int32_t layer = held.first; layer < held.end; layer++) {
        if (can_skip_rows(pass, layer)) {
            add_layer_for_last_rows(pass, layer, pass->n_rows - pass->n_unread_rows);
            return;
        }
        const attention_parts parts = {true, true, needs_selection(pass, layer)};
        const layer_weights *weights = &pass->network->weights->layers[layer];
        mix_streams(pass, layer, layer == held.first ? first_step : STREAMS_UPDATE,
                    weights->attention_streams);
        add_attention(pass, layer, pass->buffers.x, parts);
        mix_streams(pass, layer, STREAMS_UPDATE, weights->ffn_streams);
        add_feed_forward(pass, layer, pass->buffers.x);
    }
    mix_streams(pass, held.end - 1, STREAMS_UPDATE, (stream_weights){0});
}

void forward_mixed_trunk(const forward_pass *decode, const forward_pass *prefill) {
    const prefill_segment whole = {prefill->n_rows, prefill->places.max_length, 0};
    forward_pass both = *prefill;
    both.buffers = decode->buffers;
    both.n_rows += decode->n_rows;
    both.decode = decode;
    if (both.n_segments == 0) {
        both.segments = &whole;
        both.n_segments = 1;
    }
    forward_trunk(&both);
}

static void emit_embed(forward_pass *pass, int32_t layer, float *out, const int32_t *tokens) {
    const network *net = pass->network;
    const embed_op embed = {net->weights->embedding, tokens, out, net->config->embedding_scale};
    forward_emit(pass, layer, "embedding", (op){.kind = OP_EMBED, .embed = embed});
}

static void emit_normalize(forward_pass *pass, int32_t layer, float *out, int32_t out_stride,
                           const float *in, const int32_t *sources, const float *weight) {
    const network *net = pass->network;
    const normalize_op rows = {in, sources, norm(net, weight), net->config->width, out, out_stride};
    forward_emit(pass, layer, weight ? "norm" : "gather",
                 (op){.kind = OP_NORMALIZE, .normalize = rows});
}

void forward_embed(forward_pass *pass, const int32_t *tokens, const int32_t *sources) {
    const activations *buffers = &pass->buffers;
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
    product(&head, pass->buffers.logits, output);
    emit_project(pass, layer, stream.of_draft ? "draft head" : "head", head);

    sample.logits = pass->buffers.logits;
    sample.stride = n_logits;
    sample.n_candidates = MIN(net->n_candidates, n_logits);
    forward_emit(pass, layer, "sampling", (op){.kind = OP_SAMPLE, .sample = sample});
}

/* draft_x = projection [rms(embedding) ; rms(the stream after its own last norm)] */
static void join_draft_inputs(forward_pass *pass, draft_inputs inputs) {
    const network *net = pass->network;
    const activations *buffers = &pass->buffers;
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
     * from attending to their own positions, which are not stored. */
    const bool shares = net->config->mtp_shares_selection;
    const attention_parts parts = {.stores = !(shares && step == DRAFT_LATER),
                                   .attends = step != DRAFT_STORE,
                                   .sparse = step != DRAFT_STORE &&
                                             (shares || needs_selection(pass, layer))};
    join_draft_inputs(pass, inputs);
    add_attention(pass, layer, pass->buffers.draft_x, parts);
    if (parts.attends)
        add_feed_forward(pass, layer, pass->buffers.draft_x);
}
