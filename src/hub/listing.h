/* Asks the hub's API what a repository holds. */
#ifndef GLOAM_HUB_LISTING_H
#define GLOAM_HUB_LISTING_H

#include "hub/http.h"
#include "hub/snapshot.h"

/* Fills the commit and the tree of a snapshot that has its name, from the head of `main`. */
gloam_status listing_fetch(snapshot *, const http_client *, gloam_error *);

#endif
