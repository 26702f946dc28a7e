#include "cluster/partition.h"

#include <math.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "model/device_weights.h"
#include "model/regions.h"
#include "ops/matrices.h"

enum { USEFUL_CONTEXT = 32768 };

/* Roughly how much slower a stage is: for not fitting at all, for each byte that is in the host's
 * memory in place of a GPU's, and for each that is on the disk. */
#define SPILL_FACTOR 2.0
#define HOST_FACTOR 20.0
#define DISK_FACTOR 200.0

/* A cut before a Full layer is worth this much imbalance. */
#define SHARED_CUT_FACTOR 1.1

static double bytes_if_present(const matrix *weights) {
    return weights->data ? (double)matrix_bytes(weights) : 0;
}

static gloam_status weigh(double *bytes, const gloam_model *model, int32_t layer, bool with_mtp,
                          gloam_error *error) {
    device_weights listed;
    const gloam_status status =
        device_weights_create(&listed, model, (layer_range){layer, layer + 1}, with_mtp, error);
    *bytes = status == GLOAM_OK ? (double)device_weights_host_bytes(&listed) : 0;
    device_weights_free(&listed, NULL);
    return status;
}

/* The bytes that a token reads of a layer. The head and the embedding do not count, since the head
 * runs once for a whole prompt and the embedding is only looked up. Nor does the vision
 * encoder, whose file is about its size. */
static double read_bytes(const gloam_model *model, int32_t layer, double listed_bytes) {
    const model_config *config = &model->config;
    const ffn *routed = &model->weights.layers[layer].routed;
    const double all_routed = bytes_if_present(&routed->gate) + bytes_if_present(&routed->up) +
                              bytes_if_present(&routed->down);
    const bool has_vision = model->vision_file && layer == config->n_layers - 1;
    return listed_bytes - all_routed - (has_vision ? (double)model->vision_file->bytes : 0) +
           all_routed * config->n_experts_used / MAX(config->n_experts, 1) -
           (layer == 0 ? bytes_if_present(&model->weights.embedding) : 0) -
           (layer == config->n_layers - 1 ? bytes_if_present(&model->weights.output) : 0);
}

/* Returns the size of one sequence's cache in a layer, with the default types. */
static double cache_bytes(const model_config *config, int32_t layer, double n_positions) {
    const layer_regions regions = model_regions(config, layer, TYPE_F16, TYPE_F16);
    double bytes = 0;
    for (const region_shape *part = regions.at; part < regions.at + MAX_LAYER_REGIONS; part++) {
        const double n_rows =
            part->kind == REGION_STATE ? 1 : n_positions / MAX(part->group_size, 1);
        bytes += n_rows * (double)quant_row_bytes(part->type, part->width);
    }
    return bytes;
}

gloam_status partition_measure(layer_cost *costs, const gloam_model *model, bool with_mtp,
                               int32_t context, gloam_error *error) {
    const model_config *config = &model->config;
    const double n_positions = context ? context : MIN(config->context, USEFUL_CONTEXT);
    for (int32_t layer = 0; layer < config->n_layers; layer++) {
        double bytes;
        TRY(weigh(&bytes, model, layer, false, error));
        const double read = read_bytes(model, layer, bytes);
        if (with_mtp && layer == config->n_layers - 1)
            TRY(weigh(&bytes, model, layer, true, error));
        costs[layer] = (layer_cost){bytes + cache_bytes(config, layer, n_positions), read,
                                    config->layers[layer].indexer == INDEXER_SHARED};
    }
    return GLOAM_OK;
}

/* A stage's cost is a high power of its time, so that in a sum the slowest stage decides and the
 * others break ties. */
static double cost_of(const stage_capacity *stage, layer_cost sum) {
    const double on_host = fmax(1 - stage->fast_bytes / sum.held_bytes, 0);
    const double on_disk = fmax(1 - stage->all_bytes / sum.held_bytes, 0);
    const double slowness =
        on_host > 0 ? SPILL_FACTOR + HOST_FACTOR * on_host + DISK_FACTOR * on_disk : 1;
    const double seconds =
        sum.read_bytes / stage->bytes_per_s * slowness * (sum.is_shared ? SHARED_CUT_FACTOR : 1);
    const double fourth = seconds * seconds * seconds * seconds;
    return fourth * fourth;
}

/* The cheapest way found for the first stages to hold the layers up to a given one. */
typedef struct {
    double cost;
    int32_t first; /* The first layer of the last of those stages. */
} partial;

gloam_status partition_choose(layer_range *ranges, const stage_capacity *stages, int32_t n_stages,
                              const layer_cost *layers, int32_t n_layers, gloam_error *error) {
    partial(*best)[MAX_LAYERS + 1] = calloc(n_stages + 1, sizeof *best);
    if (!best)
        return FAIL_MEMORY(error);
    for (int32_t end = 1; end <= n_layers; end++)
        best[0][end].cost = INFINITY;
    for (int32_t n = 1; n <= n_stages; n++)
        for (int32_t end = n; end <= n_layers; end++) {
            layer_cost sum = {0};
            best[n][end] = (partial){INFINITY, n - 1};
            for (int32_t first = end - 1; first >= n - 1; first--) {
                sum.held_bytes += layers[first].held_bytes;
                sum.read_bytes += layers[first].read_bytes;
                sum.is_shared = layers[first].is_shared;
                const double cost = best[n - 1][first].cost + cost_of(&stages[n - 1], sum);
                if (cost < best[n][end].cost)
                    best[n][end] = (partial){cost, first};
            }
        }
    for (int32_t n = n_stages, end = n_layers; n > 0; end = ranges[--n].first)
        ranges[n - 1] = (layer_range){best[n][end].first, end};
    free(best);
    return GLOAM_OK;
}
