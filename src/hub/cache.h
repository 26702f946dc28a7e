/* The cache of Hugging Face's own clients. A repository's folder holds blobs/HASH, links to those
 * as snapshots/COMMIT/PATH, and the newest commit in refs/main. gloam adds gloam/COMMIT.json, the
 * commit's tree, which tells without the network what a name stands for. */
#ifndef GLOAM_HUB_CACHE_H
#define GLOAM_HUB_CACHE_H

#include "base/os/file.h"
#include "hub/snapshot.h"

/* A path that is too long for it stays too long for the system, which then refuses it. */
typedef struct {
    char text[OS_MAX_PATH + 1];
} cache_path;

/* A folder of the snapshot's repository. An empty `folder` gives the repository's own. */
cache_path hub_cache_folder(const char *cache, const snapshot *, const char *folder);

/* The files below a folder, as a tree like the hub's. NULL if memory has run out. */
json_t *hub_cache_list_files(const char *folder);

cache_path hub_cache_blob(const char *cache, const snapshot *, const char *hash,
                          const char *suffix);

/* Where a file of the snapshot is read from. An empty `file` gives the snapshot's folder. */
cache_path hub_cache_file(const char *cache, const snapshot *, const char *file);

/* Links a file of the snapshot to its blob. */
gloam_status hub_cache_link(const char *cache, const snapshot *, const hub_file *, gloam_error *);

/* Saves the snapshot's tree, and makes it the newest. */
gloam_status hub_cache_record(const char *cache, const snapshot *, gloam_error *);

/* Fills a snapshot that has its name from the newest commit of which the cache has the whole model,
 * whichever client downloaded it. Returns false if there is none. */
bool hub_cache_find(snapshot *, const char *cache);

#endif
