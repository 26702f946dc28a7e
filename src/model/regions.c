#include "model/regions.h"

#include "ops/formulas.h"

layer_regions model_regions(const model_config *config, int32_t layer, tensor_type cache_type,
                            tensor_type index_cache_type) {
    layer_regions regions = {0};
    regions.at[ATTENTION_REGION] = (region_shape){
        REGION_POSITIONS, cache_type, config->cache_width,
        .rotated = cache_type == TYPE_Q4_0 && (config->layers[layer].mixer == MIXER_GROUPED ||
                                               config->latent_rank % HADAMARD_SIZE == 0)};
    if (config->layers[layer].indexer == INDEXER_FULL)
        regions.at[INDEX_KEY_REGION] =
            (region_shape){REGION_POSITIONS, index_cache_type, .width = config->index_dims};
    return regions;
}
