/* Divides a model's layers among the stages of a pipeline. */
#ifndef GLOAM_CLUSTER_PARTITION_H
#define GLOAM_CLUSTER_PARTITION_H

#include "model/model.h"

typedef struct {
    double held_bytes; /* Its weights, its cache, and whatever must go with it. */
    double read_bytes; /* What one token reads of it. */
    bool is_shared;    /* A cut before this layer must also send the indexer's selection. */
} layer_cost;

typedef struct {
    double bytes_per_s;
    double fast_bytes; /* How much memory has that bandwidth. */
    double all_bytes;  /* The same, plus the host's memory if the stage is a GPU. */
} stage_capacity;

/* Fills costs[n_layers] for a cache of `context` positions. 0 stands for a typical length. */
gloam_status partition_measure(layer_cost *costs, const gloam_model *, bool with_mtp,
                               int32_t context, gloam_error *);

/* Gives each stage one layer or more, in order, so that they take about equally long, and so that
 * all fits in fast memory if it can. The same inputs give the same ranges on any machine. */
gloam_status partition_choose(layer_range *ranges, const stage_capacity *, int32_t n_stages,
                              const layer_cost *, int32_t n_layers, gloam_error *);

#endif
