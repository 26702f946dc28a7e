#include "executor/buffers.h"

/* Each array starts on a 16-byte boundary. */
static void *take_array(char **next, int32_t n_rows, size_t entry_bytes) {
    void *array = *next;
    *next += ROUND_UP((size_t)n_rows, 4) * entry_bytes;
    return array;
}

static row_inputs take_row_inputs(char **next, int32_t n_rows) {
    row_inputs rows;
    rows.positions = take_array(next, n_rows, sizeof *rows.positions);
    rows.tables = take_array(next, n_rows, sizeof *rows.tables);
    rows.predicted = take_array(next, n_rows, sizeof *rows.predicted);
    rows.token_sources = take_array(next, n_rows, sizeof *rows.token_sources);
    rows.stream_sources = take_array(next, n_rows, sizeof *rows.stream_sources);
    rows.how = take_array(next, n_rows, sizeof *rows.how);
    return rows;
}

pass_io pass_io_at(void *block, int32_t n_rows) {
    pass_io io = {.end = block};
    io.confidences = take_array(&io.end, n_rows, sizeof *io.confidences);
    io.chosen = take_array(&io.end, n_rows, sizeof *io.chosen);
    io.tokens = take_array(&io.end, n_rows, sizeof *io.tokens);
    io.trunk = take_row_inputs(&io.end, n_rows);
    io.drafts = take_row_inputs(&io.end, n_rows);
    io.checked = take_row_inputs(&io.end, n_rows);
    io.ignored = take_array(&io.end, n_rows, sizeof *io.ignored);
    return io;
}

size_t pass_io_bytes(int32_t n_rows) {
    const size_t row_input_bytes = 5 * sizeof(int32_t) + sizeof(sampling);
    return ROUND_UP((size_t)n_rows, 4) * (4 * sizeof(int32_t) + 3 * row_input_bytes);
}

/* `column` is the bytes of one value for each row. */
static linear_activations take_linear(arena *memory, const model_config *config, size_t column) {
    const size_t all_heads = column * config->n_linear_heads * config->linear_dims;
    linear_activations linear;
    for (size_t i = 0; i < N_LINEAR_INPUTS; i++)
        linear.inputs[i] = arena_take(memory, all_heads);
    linear.decays = arena_take(memory, all_heads);
    linear.gates = arena_take(memory, all_heads);
    linear.out = arena_take(memory, all_heads);
    linear.decay_latent = arena_take(memory, column * config->linear_dims);
    linear.gate_latent = arena_take(memory, column * config->linear_dims);
    linear.betas = arena_take(memory, column * config->n_linear_heads);
    return linear;
}

static vision_activations take_vision(arena *memory, const engine_plan *plan,
                                      const model_config *model) {
    const vision_config *config = &model->vision;
    if (plan->vision_chunk_rows == 0)
        return (vision_activations){0};
    const int32_t n_patches = plan_most_patches(plan, model);
    vision_activations vision = {.chunk_rows = MIN(plan->vision_chunk_rows, n_patches)};
    const size_t column = n_patches * sizeof(float),
                 chunk_column = vision.chunk_rows * sizeof(float);
    vision.x = arena_take(memory, column * config->width);
    vision.rotations = arena_take(memory, column * config->head_dims);
    cache_rows *cache = &vision.cache;
    cache->type = plan->cache_type == TYPE_F32 ? TYPE_F32 : TYPE_F16;
    cache->width = 2 * config->width;
    cache->row_bytes = quant_row_bytes(cache->type, cache->width);
    cache->data = arena_take(memory, ROUND_UP((size_t)n_patches, PAGE_ROWS) * cache->row_bytes);
    vision.numbers = arena_take(memory, column);
    vision.zeros = arena_take(memory, chunk_column);
    vision.last_positions = arena_take(memory, chunk_column);
    for (size_t i = 0; i < COUNT_OF(vision.work); i++)
        vision.work[i] = arena_take(memory, chunk_column * vision_work_width(config));
    return vision;
}

static void lay_out_activations(worker_buffers *self, const engine_plan *plan, arena *memory) {
    const model_config *config = self->network.config;
    activations *buffers = &self->activations;
    const int32_t n_both = plan->decode_rows + plan->chunk_rows;
    const int32_t n_rows = plan->mixes_passes ? n_both : MAX(plan->chunk_rows, plan->decode_rows);
    /* A column holds one value for each row. Floats and indices have the same size. */
    const size_t column = n_rows * sizeof(float), decode_column = plan->decode_rows * sizeof(float);
    const size_t n_heads = config->n_heads, n_index_heads = config->n_index_heads;
    const size_t draft_width = plan->mtp ? config->width : 0;

    /* A layer has one kind of attention, so the kinds share their memory. So does the vision
     * encoder, which runs between passes. */
    arena for_linear = *memory, for_vision = *memory;
    self->vision = take_vision(&for_vision, plan, config);
    buffers->linear = take_linear(&for_linear, config, column);
    buffers->query_latent = arena_take(memory, column * config->query_rank);
    buffers->latent = arena_take(memory, column * (config->latent_rank + config->rope_dims));
    buffers->keys = arena_take(memory, column * config->n_groups * config->value_dims);
    buffers->values = arena_take(memory, column * config->n_groups * config->value_dims);
    buffers->queries =
        arena_take(memory, column * n_heads * (config->nope_dims + config->rope_dims));
    buffers->attended = arena_take(memory, column * n_heads * config->value_dims);
    buffers->index_key = arena_take(memory, column * config->index_dims);
    buffers->index_queries = arena_take(memory, column * n_index_heads * config->index_dims);
    buffers->index_head_weights = arena_take(memory, column * n_index_heads);
    buffers->index_gate = arena_take(memory, config->pools_keys ? column * config->index_dims : 0);
    memory->used = MAX(memory->used, MAX(for_linear.used, for_vision.used));

    const bool has_streams = config->n_streams > 1;
    buffers->streams = arena_take(memory, has_streams ? column * N_STREAMS * config->width : 0);
    buffers->mixing = arena_take(memory, has_streams ? column * N_MIXING : 0);
    buffers->selected.positions = arena_take(memory, column * config_selection_width(config));
    buffers->selected.counts = arena_take(memory, column);
    buffers->selected.top_k = config_selection_width(config);
    buffers->routes.experts = arena_take(memory, column * plan->n_experts_used);
    buffers->routes.weights = arena_take(memory, column * plan->n_experts_used);
    buffers->routes.n_slots = plan->n_experts_used;
    buffers->logits = arena_take(memory, decode_column * config->n_vocabulary);
    buffers->spare = arena_take(memory, column * draft_width);
    buffers->joined = arena_take(memory, column * 2 * draft_width);
    buffers->draft_x = arena_take(memory, column * draft_width);

    self->streams[PASS_DECODE] = arena_take(memory, n_both * sizeof(float) * config->width);
    self->streams[PASS_PREFILL] =
        self->streams[PASS_DECODE] + (size_t)plan->decode_rows * config->width;
    self->head_rows = arena_take(memory, decode_column * config->width);
    self->io[PASS_DECODE] = arena_take(memory, pass_io_bytes(plan->decode_rows));
    self->io[PASS_PREFILL] = arena_take(memory, pass_io_bytes(n_rows));
}

static arena next_cache_block(worker_buffers *self, void *const *blocks) {
    const int32_t index = self->n_cache_blocks++;
    return (arena){blocks ? blocks[index] : (void *)self, 0};
}

static void lay_out_cache(worker_buffers *self, const engine_plan *plan, backend *device,
                          void *const *blocks) {
    network *net = &self->network;
    const cache_shape shape = plan_cache_shape(plan);
    self->n_cache_blocks = 0;
    arena memory = next_cache_block(self, blocks);
    cache_memory_begin(&self->cache, &memory, device, shape, net->config->width);
    self->cache_block_bytes[0] = memory.used;
    for (int32_t layer = plan->layers.first; layer < plan->layers.end + plan->mtp; layer++) {
        const layer_regions declared =
            self->declare_regions(net->config, layer, plan->cache_type, plan->index_cache_type);
        if (device->max_buffer_bytes)
            memory = next_cache_block(self, blocks);
        for (size_t i = 0; i < MAX_LAYER_REGIONS; i++)
            net->regions[layer][i] =
                cache_memory_add(&self->cache, &memory, declared.at[i], layer == plan->layers.end);
        self->cache_block_bytes[self->n_cache_blocks - 1] = memory.used;
    }
    net->table_length = cache_table_length(&shape);
    net->undo_rows = shape.undo_rows;
}

void buffers_lay_out(worker_buffers *self, engine_plan *plan, backend *device,
                     void *activation_block, void *const *cache_blocks) {
    arena for_activations = {activation_block, 0};
    lay_out_activations(self, plan, &for_activations);
    lay_out_cache(self, plan, device, cache_blocks);
    plan->activation_bytes = for_activations.used;
    plan->cache_bytes = 0;
    for (int32_t i = 0; i < self->n_cache_blocks; i++)
        plan->cache_bytes += self->cache_block_bytes[i];
    plan->cache_bytes_per_token = CEIL_DIV(self->cache.sizes.page[PAGE_ROWS], PAGE_ROWS);
}
