#include "model/regions.h"

#include "ops/formulas.h"
#include "ops/states.h"

/* Describes a state, given its width with no position to undo, and with one. */
static region_shape state_region(int32_t width, int32_t wider) {
    return (region_shape){REGION_STATE, TYPE_F32, width, .undo_width = wider - width};
}

layer_regions model_regions(const model_config *config, int32_t layer, tensor_type cache_type,
                            tensor_type index_cache_type) {
    layer_regions regions = {0};
    if (config->layers[layer].mixer == MIXER_LINEAR) {
        const int32_t n_heads = config->n_linear_heads, n = config->linear_dims;
        regions.at[STATE_REGION] =
            state_region(n_heads * head_state_of(n, 0).size, n_heads * head_state_of(n, 1).size);
        return regions;
    }
    regions.at[ATTENTION_REGION] = (region_shape){
        REGION_POSITIONS, cache_type, config->cache_width,
        .rotated = cache_type == TYPE_Q4_0 && (config->layers[layer].mixer == MIXER_GROUPED ||
                                               config->latent_rank % HADAMARD_SIZE == 0)};
    if (config->layers[layer].indexer != INDEXER_FULL)
        return regions;
    region_shape *keys = &regions.at[INDEX_KEY_REGION];
    *keys = (region_shape){REGION_POSITIONS, index_cache_type, .width = config->index_dims};
    if (config->pools_keys) {
        keys->kind = REGION_GROUPS;
        keys->group_size = POOL_SIZE;
        regions.at[STATE_REGION] =
            state_region(pool_ring_rows(0) * 2 * keys->width, pool_ring_rows(1) * 2 * keys->width);
    }
    return regions;
}

size_t model_state_bytes(const model_config *config, int32_t undo_rows) {
    size_t bytes = 0;
    for (int32_t layer = 0; layer < config->n_layers + config->has_mtp; layer++) {
        const region_shape state =
            model_regions(config, layer, TYPE_F16, TYPE_F16).at[STATE_REGION];
        bytes += (state.width + (size_t)undo_rows * state.undo_width) * sizeof(float);
    }
    return bytes;
}
