/* The ranks of an MPI job as the stages of a pipeline, each a worker with a range of the layers.
 *
 * Rank 0 is the last stage and leads: it has the head, the MTP block and the sequences. Ranks 1, 2,
 * ... are the first, second, ... stage, and follow its messages. Those go round a ring, from each
 * rank to the next. */
#ifndef GLOAM_CLUSTER_PIPELINE_H
#define GLOAM_CLUSTER_PIPELINE_H

#include "cluster/link.h"
#include "executor/executor.h"

/* Makes rank 0's executor, which takes the worker, even on failure. The link and the summaries, in
 * the order of the layers, must outlive it. */
gloam_status pipeline_open(executor **, worker *, rank_link *, const stage_summary *,
                           gloam_error *);

/* On another rank, carries out rank 0's messages, the load first, until one or the link fails. */
gloam_status pipeline_follow(worker *, rank_link *, const stage_summary *, gloam_error *);

#endif
