/* Downloads the files of a snapshot into the cache, and verifies them. */
#ifndef GLOAM_HUB_DOWNLOAD_H
#define GLOAM_HUB_DOWNLOAD_H

#include "hub/http.h"
#include "hub/snapshot.h"

/* A model that gloam cannot run is refused from config.json, or from the start of a GGUF file
 * unless `any_architecture` is set. */
gloam_status download_snapshot(const snapshot *, const char *cache, const http_client *,
                               bool any_architecture, gloam_error *);

/* Hashes the small files of a snapshot that is in the cache, and fails if one is damaged. */
gloam_status download_verify(const snapshot *, const char *cache, gloam_error *);

#endif
