#include "model/regions.h"

#include <string.h>

#include "base/sizes.h"
#include "ops/formulas.h"
#include "ops/states.h"

/* Zeroes a ring, but for the rows of the n_kept positions before `position`. */
static void keep_last(char *ring, int32_t n_rows, size_t width, int32_t n_kept, int32_t position) {
    for (int32_t p = position; p < position + n_rows - n_kept; p++)
        memset(ring + p % n_rows * width * sizeof(float), 0, width * sizeof(float));
}

static void scrub_heads(char *state, const region_shape *shape, int32_t undo_rows,
                        int32_t position) {
    const size_t n = shape->part_width;
    const head_state at = head_state_of(shape->part_width, undo_rows);
    const int32_t n_heads = shape->width / head_state_of(shape->part_width, 0).size;
    for (int32_t head = 0; head < n_heads; head++, state += at.size * sizeof(float)) {
        float mark;
        memcpy(&mark, state + at.mark * sizeof(float), sizeof mark);
        memset(state + (at.mark + 1) * sizeof(float), 0, (at.recent - at.mark - 1) * sizeof(float));
        keep_last(state + at.recent * sizeof(float), at.n_recent, N_LINEAR_INPUTS * n,
                  MIN(position, CONV_TAPS - 1), position);
        keep_last(state + at.log * sizeof(float), undo_rows, N_LOG_PARTS * n,
                  steps_to_replay(mark, position, undo_rows), position);
    }
}

static void scrub_pool(char *state, const region_shape *shape, int32_t undo_rows,
                       int32_t position) {
    keep_last(state, pool_ring_rows(undo_rows), 2 * (size_t)shape->part_width, position % POOL_SIZE,
              position);
}

static region_shape heads_region(int32_t n_heads, int32_t head_dims) {
    const int32_t width = n_heads * head_state_of(head_dims, 0).size;
    return (region_shape){REGION_STATE,
                          TYPE_F32,
                          width,
                          .undo_width = n_heads * head_state_of(head_dims, 1).size - width,
                          .part_width = head_dims,
                          .scrub = scrub_heads};
}

static region_shape pool_region(int32_t key_width) {
    return (region_shape){REGION_STATE,
                          TYPE_F32,
                          pool_ring_rows(0) * 2 * key_width,
                          .undo_width = 2 * key_width,
                          .part_width = key_width,
                          .scrub = scrub_pool};
}

layer_regions model_regions(const model_config *config, int32_t layer, tensor_type cache_type,
                            tensor_type index_cache_type) {
    layer_regions regions = {0};
    if (config->layers[layer].mixer == MIXER_LINEAR) {
        regions.at[STATE_REGION] = heads_region(config->n_linear_heads, config->linear_dims);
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
        regions.at[STATE_REGION] = pool_region(keys->width);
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
