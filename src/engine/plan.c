/* From options to a plan: types, sizes, and where each buffer lies. */
#include <string.h>

#include "base/sizes.h"
#include "engine/state.h"
#include "ops/formulas.h"

enum {
    MAX_SEQUENCES = 1024,
    MAX_CHUNK_ROWS = 16384,

    BUFFER_ALIGNMENT = 256,
    N_LATENT_TYPES = 5
};

/* The indexer's keys may have any of these types, and latent rows the first N_LATENT_TYPES. */
static const tensor_type cache_types[] = {TYPE_F32,  TYPE_F16,  TYPE_BF16, TYPE_Q8_0,  TYPE_Q4_0,
                                          TYPE_Q4_1, TYPE_Q5_0, TYPE_Q5_1, TYPE_IQ4_NL};

static gloam_status choose_cache_type(tensor_type *type, const char *name, size_t n_allowed,
                                      int32_t width, gloam_error *error) {
    if (!name)
        return GLOAM_OK;
    size_t found = quant_type_named(type, name) ? 0 : n_allowed;
    while (found < n_allowed && cache_types[found] != *type)
        found++;
    if (found == n_allowed)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "\"%s\" is not a type for the %s; use F32, F16, BF16, Q8_0, %s", name,
                    n_allowed == N_LATENT_TYPES ? "cache" : "indexer's cache",
                    n_allowed == N_LATENT_TYPES ? "or Q4_0" : "Q5_1, Q5_0, Q4_1, Q4_0 or IQ4_NL");
    if (width % quant_format_of(*type)->block_weights != 0)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "this model's cache rows of %d values are not whole blocks of %s", width, name);
    return GLOAM_OK;
}

static gloam_status check_range(const char *what, double value, double lowest, double highest,
                                gloam_error *error) {
    if (value >= lowest && value <= highest)
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_INPUT, "%s must be from %.10g to %.10g, not %.10g", what, lowest,
                highest, value);
}

static gloam_status check_options(const engine_options *options, gloam_error *error) {
    TRY(check_range("the context", options->context, 0, MAX_MODEL_CONTEXT, error));
    TRY(check_range("the number of sequences", options->n_sequences, 0, MAX_SEQUENCES, error));
    TRY(check_range("the rows of a chunk", options->chunk_rows, 0, MAX_CHUNK_ROWS, error));
    TRY(check_range("the number of experts", options->max_experts, 0, MAX_EXPERTS, error));
    TRY(check_range("the least expert weight", options->min_expert_weight, 0, 1, error));
    if (options->draft == DRAFT_AUTO)
        return GLOAM_OK;
    return check_range("the number of drafts", options->draft, 0, MAX_DRAFTS, error);
}

typedef struct {
    char *base;
    size_t used;
} arena;

static void *take(arena *memory, size_t bytes) {
    void *address = memory->base + memory->used;
    memory->used += ROUND_UP(bytes, BUFFER_ALIGNMENT);
    return address;
}

static void lay_out_activations(engine *self, arena *memory) {
    const model_config *config = &self->model->config;
    const engine_plan *plan = &self->plan;
    activations *buffers = &self->network.buffers;
    /* One value for each row; floats and indices are of one size. */
    const size_t column = MAX(plan->chunk_rows, MAX_DECODE_ROWS) * sizeof(float);
    const size_t n_heads = config->n_heads, n_index_heads = config->n_index_heads;
    const size_t n_sequences = plan->n_sequences, draft_width = plan->mtp ? config->width : 0;

    buffers->x = take(memory, column * config->width);
    buffers->query_latent = take(memory, column * config->query_rank);
    buffers->latent = take(memory, column * (config->latent_rank + config->rope_dims));
    buffers->keys = take(memory, column * config->n_groups * config->value_dims);
    buffers->values = take(memory, column * config->n_groups * config->value_dims);
    buffers->queries = take(memory, column * n_heads * (config->nope_dims + config->rope_dims));
    buffers->attended = take(memory, column * n_heads * config->value_dims);
    buffers->index_key = take(memory, column * config->index_dims);
    buffers->index_queries = take(memory, column * n_index_heads * config->index_dims);
    buffers->index_head_weights = take(memory, column * n_index_heads);
    buffers->selected.positions = take(memory, column * config->index_top_k);
    buffers->selected.counts = take(memory, column);
    buffers->selected.top_k = config->index_top_k;
    buffers->routes.experts = take(memory, column * plan->n_experts_used);
    buffers->routes.weights = take(memory, column * plan->n_experts_used);
    buffers->routes.n_slots = plan->n_experts_used;
    buffers->logits = take(memory, MAX_DECODE_ROWS * sizeof(float) * config->n_vocabulary);
    buffers->spare = take(memory, column * draft_width);
    buffers->joined = take(memory, column * 2 * draft_width);
    buffers->draft_x = take(memory, column * draft_width);

    self->kept = take(memory, n_sequences * KEPT_ROWS * draft_width * sizeof(float));
    self->io = take(memory, sizeof *self->io);
    self->chunk_inputs = take(memory, 3 * column);
    self->page_tables = take(memory, n_sequences * self->pages_per_sequence * sizeof(int32_t));
}

static cache_rows take_cache(arena *memory, size_t n_rows, tensor_type type, int32_t width) {
    const size_t row_bytes = quant_row_bytes(type, width);
    return (cache_rows){take(memory, n_rows * row_bytes), type, width, row_bytes, false};
}

static void lay_out_caches(engine *self, arena *memory) {
    const model_config *config = &self->model->config;
    engine_plan *plan = &self->plan;
    const size_t n_rows = (size_t)plan->n_pages * PAGE_ROWS;
    plan->cache_bytes_per_token = 0;
    const layer_range held = self->network.layers;
    for (int32_t layer = held.first; layer < held.end + plan->mtp; layer++) {
        layer_cache *cache = &self->network.caches[layer];
        cache->latents = take_cache(memory, n_rows, plan->cache_type, config->cache_width);
        cache->latents.rotated =
            plan->cache_type == TYPE_Q4_0 && (config->layers[layer].mixer == MIXER_GROUPED ||
                                              config->latent_rank % HADAMARD_SIZE == 0);
        if (config->layers[layer].indexer == INDEXER_FULL)
            cache->keys = take_cache(memory, n_rows, plan->index_cache_type, config->index_dims);
        plan->cache_bytes_per_token += cache->latents.row_bytes + cache->keys.row_bytes;
    }
}

void plan_lay_out(engine *self, void *activation_memory, void *cache_memory) {
    arena buffers = {activation_memory, 0}, caches = {cache_memory, 0};
    lay_out_activations(self, &buffers);
    lay_out_caches(self, &caches);
    self->plan.activation_bytes = buffers.used;
    self->plan.cache_bytes = caches.used;
}

gloam_status plan_for_context(engine *self, int32_t context, int32_t chunk_rows,
                              gloam_error *error) {
    self->plan.context = context;
    self->plan.chunk_rows = MIN(chunk_rows, context);
    self->pages_per_sequence = CEIL_DIV(context, PAGE_ROWS);
    self->plan.n_pages = self->pool_tokens
                             ? MAX(self->pages_per_sequence, CEIL_DIV(self->pool_tokens, PAGE_ROWS))
                             : self->plan.n_sequences * self->pages_per_sequence;
    plan_lay_out(self, self, self); /* placeholders: choosing a kernel follows no pointer */
    return passes_scratch_bytes(&self->plan.scratch_bytes, self, error);
}

static gloam_status choose_cache_types(engine *self, const engine_options *options,
                                       gloam_error *error) {
    const model_config *config = &self->model->config;
    engine_plan *plan = &self->plan;
    plan->cache_type = strcmp(self->backend->name, "ref") == 0 ? TYPE_F32 : TYPE_F16;
    plan->index_cache_type = plan->cache_type;
    TRY(choose_cache_type(&plan->cache_type, options->cache_type, N_LATENT_TYPES,
                          config->n_groups ? config->value_dims : config->cache_width, error));
    return choose_cache_type(&plan->index_cache_type, options->index_cache_type,
                             COUNT_OF(cache_types), config->index_dims, error);
}

gloam_status plan_make(engine *self, const engine_options *options, gloam_error *error) {
    const model_config *config = &self->model->config;
    engine_plan *plan = &self->plan;
    TRY(check_options(options, error));
    TRY(choose_cache_types(self, options, error));
    plan->n_sequences = MAX(options->n_sequences, 1);
    self->pool_tokens = options->pool_tokens;
    plan->n_experts_used = config->n_experts_used;
    if (options->max_experts > 0)
        plan->n_experts_used = MIN(plan->n_experts_used, options->max_experts);
    return placement_make(self, options, error);
}
