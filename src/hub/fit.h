/* Chooses the best quantisation of a repository that a machine's memory can hold. */
#ifndef GLOAM_HUB_FIT_H
#define GLOAM_HUB_FIT_H

#include "hub/snapshot.h"

/* What a model may take. A GPU that shares the host's memory has all of it, and the host none. */
typedef struct {
    size_t gpu_bytes, host_bytes;
} free_memory;

/* Sets the quant in the name of a snapshot that has its tree, and appends the reason for it. Both
 * stay as they are if the tree has no quantised model. */
void fit_choose_quant(snapshot *, buffer *reason, free_memory);

#endif
