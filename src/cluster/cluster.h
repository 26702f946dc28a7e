/* The ranks of an MPI job agree on a plan, and become the stages of a pipeline (pipeline.h). */
#ifndef GLOAM_CLUSTER_CLUSTER_H
#define GLOAM_CLUSTER_CLUSTER_H

#include "cluster/link.h"
#include "executor/executor.h"

typedef struct {
    rank_link *link;
    /* There is one for each rank, or it is NULL to have them chosen. */
    const int32_t *layer_counts;
    /* Indexed by rank. Rank 0's comes again at the end, as the last stage. */
    stage_summary *stages;
} cluster;

void cluster_free(cluster *);

/* Every rank calls it with its settings, a line for each. Fails at the first line that differs. */
gloam_status cluster_compare(cluster *, const char *settings, gloam_error *);

/* Rank 0 opens its engine with the first of these, whose context is the cluster, while every other
 * rank calls the second. Together they compare the models, divide the layers, and plan each stage.
 * The context, the sequences and the drafts are those that rank 0 asks for. A follower
 * returns when the job ends, and leaves its worker to be closed, even after a failure. */
executor_opener cluster_open_executor;
gloam_status cluster_follow(worker **, cluster *, const gloam_model *, const engine_options *,
                            gloam_error *);

#endif
