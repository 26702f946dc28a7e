/* The embeddings of a prompt's images. They pass through the host, from where a pipeline can send
 * them to its first stage. */
#ifndef GLOAM_EXECUTOR_IMAGES_H
#define GLOAM_EXECUTOR_IMAGES_H

#include "executor/batch.h"
#include "executor/worker.h"

/* Runs the vision encoder, and waits for it. `embeddings` is [n_tokens, width]. */
gloam_status images_encode(float *embeddings, worker *, const image *, gloam_error *);

/* Lists in batch.embeddings those of the images' rows in its prefill pass. An image is encoded when
 * its first row is needed, so one that the prefix cache had costs nothing. */
gloam_status images_gather(worker *, batch *, gloam_error *);

#endif
