/* The disk space that a model takes in the cache, and how it is freed without harm to the cache's
 * other models and clients. A model's files are those of its paths in every revision. */
#ifndef GLOAM_HUB_STORAGE_H
#define GLOAM_HUB_STORAGE_H

#include "hub/snapshot.h"

size_t storage_model_bytes(const char *cache, const snapshot *);

/* The blobs that no revision links to, if gloam has downloaded from the snapshot's repository. */
size_t storage_unfinished_bytes(const char *cache, const snapshot *);

/* Removes the model's links, and each of its blobs that nothing else links to. A snapshot without
 * files stands for the unfinished blobs. It fails while any client downloads to the repository. */
gloam_status storage_remove(size_t *n_freed, const char *cache, const snapshot *, gloam_error *);

#endif
