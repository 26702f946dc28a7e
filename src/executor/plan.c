#include "executor/plan.h"

#include <string.h>

#include "cache/cache.h"
#include "model/forward.h"

enum {
    MAX_SEQUENCES = 1024,
    MAX_CHUNK_ROWS = 16384,
    MAX_CHECKPOINTS = 1 << 16,
    /* Even one sequence uses this many, when it decodes a known text or has its prompt scored. */
    LEAST_DECODE_ROWS = 32,
    N_LATENT_TYPES = 5,
    /* Each draft that can be taken back adds a twentieth to a state of linear attention. */
    MOST_DRAFTS_WITH_STATES = 7,
    LEAST_STATES = 4,
    MOST_EDITABLE_TOKENS = 1 << 18 /* By default, however small the states are. */
};

/* By default the sequences' states take at most this much, and so do the checkpoints. */
static const size_t STATE_BUDGET_BYTES = (size_t)4 << 30;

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
    if (options->n_sequences != SEQUENCES_AUTO)
        TRY(check_range("the number of sequences", options->n_sequences, 0, MAX_SEQUENCES, error));
    TRY(check_range("the number of checkpoints", options->n_checkpoints, 0, MAX_CHECKPOINTS,
                    error));
    TRY(check_range("the rows of a chunk", options->chunk_rows, 0, MAX_CHUNK_ROWS, error));
    TRY(check_range("the number of experts", options->max_experts, 0, MAX_EXPERTS, error));
    TRY(check_range("the least expert weight", options->min_expert_weight, 0, 1, error));
    if (options->draft == DRAFT_AUTO)
        return GLOAM_OK;
    return check_range("the number of drafts", options->draft, 0, MAX_DRAFTS, error);
}

static gloam_status choose_cache_types(engine_plan *plan, const model_config *config,
                                       const backend *device, const engine_options *options,
                                       gloam_error *error) {
    plan->cache_type = strcmp(device->name, "ref") == 0 ? TYPE_F32 : TYPE_F16;
    plan->index_cache_type = plan->cache_type;
    TRY(choose_cache_type(&plan->cache_type, options->cache_type, N_LATENT_TYPES,
                          config->n_groups ? config->value_dims : config->cache_width, error));
    return choose_cache_type(&plan->index_cache_type, options->index_cache_type,
                             COUNT_OF(cache_types), config->index_dims, error);
}

/* Returns as many sequences as a decode pass holds, if the memory is large enough for their
 * buffers. The stages of a pipeline must agree, so they take the minimum. */
static int32_t usual_sequences(backend *device, const engine_options *options) {
    enum { LEAST_SEQUENCES = 32, BYTES_PER_SEQUENCE = 256 << 20 };
    if (options->stage.n_stages > 1)
        return LEAST_SEQUENCES;
    const size_t cap = device->host_memory ? options->ram_bytes : options->vram_bytes;
    const size_t bytes = MIN(device->free_bytes(device), cap ? cap : SIZE_MAX);
    return (int32_t)MAX(MIN(bytes / BYTES_PER_SEQUENCE, (size_t)device->decode_rows),
                        LEAST_SEQUENCES);
}

gloam_status plan_begin(engine_plan *plan, const model_config *config, backend *device,
                        const engine_options *options, gloam_error *error) {
    TRY(check_options(options, error));
    plan->n_stages = MAX(options->stage.n_stages, 1);
    plan->layers = plan->n_stages > 1 ? options->stage.layers : (layer_range){0, config->n_layers};
    /* The block takes room from experts, so a fixed placement holds it with or without drafts. */
    plan->mtp = config->has_mtp && plan->layers.end == config->n_layers &&
                (options->draft != 0 || (options->fixed_placement && device->start_split));
    if (config->vision.n_blocks > 0 && plan->layers.end == config->n_layers)
        plan->vision_chunk_rows = ROUND_UP(device->prefill_rows, TOKEN_PATCHES);
    plan->chooses_drafts = options->draft == DRAFT_AUTO;
    plan->max_drafts = !plan->chooses_drafts        ? options->draft
                       : config->n_linear_heads > 0 ? MOST_DRAFTS_WITH_STATES
                                                    : MAX_DRAFTS;
    const size_t state_bytes = MAX(model_state_bytes(config, plan->max_drafts + 1), 1);
    const int32_t most_states =
        (int32_t)MIN(MAX(STATE_BUDGET_BYTES / state_bytes, LEAST_STATES), MAX_CHECKPOINTS);
    plan->n_sequences = options->n_sequences == SEQUENCES_AUTO
                            ? MIN(usual_sequences(device, options), most_states)
                            : MAX(options->n_sequences, 1);
    const int32_t n_editable =
        MIN(options->context ? options->context : config->context, MOST_EDITABLE_TOKENS);
    const int32_t n_useful = PRIMARY_CHECKPOINTS * plan->n_sequences + n_editable / EDIT_INTERVAL +
                             2 * LEAST_ANSWER_CHECKPOINTS;
    plan->n_checkpoints =
        options->n_checkpoints ? options->n_checkpoints : MIN(n_useful, most_states);
    const int32_t n_usable = plan->n_sequences * (plan->max_drafts + 1);
    plan->decode_rows = MIN(device->decode_rows, MAX(n_usable, LEAST_DECODE_ROWS));
    plan->shares_chunks = forward_can_share_rows(config);
    plan->mixes_passes = device->mixes_passes && plan->shares_chunks && plan->n_stages == 1;
    plan->n_experts_used = config->n_experts_used;
    if (options->max_experts > 0)
        plan->n_experts_used = MIN(plan->n_experts_used, options->max_experts);
    return choose_cache_types(plan, config, device, options, error);
}

cache_shape plan_cache_shape(const engine_plan *plan) {
    return (cache_shape){.context = plan->context,
                         .n_sequences = plan->n_sequences,
                         .n_pages = plan->n_pages,
                         .n_checkpoints = plan->n_checkpoints,
                         .undo_rows = plan->max_drafts + 1,
                         .has_stream = plan->mtp,
                         .has_null_slot = plan->n_stages > 1};
}

int32_t plan_most_patches(const engine_plan *plan, const model_config *config) {
    return TOKEN_PATCHES * MIN(config->vision.processor.max_tokens, plan->context);
}

size_t plan_own_bytes(const engine_plan *plan) {
    return plan->weight_bytes + plan->cache_bytes + plan->activation_bytes + plan->scratch_bytes +
           plan->split_bytes;
}
