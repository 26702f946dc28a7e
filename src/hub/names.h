/* How users name a model on the hub. */
#ifndef GLOAM_HUB_NAMES_H
#define GLOAM_HUB_NAMES_H

#include "base/error.h"

enum { MAX_NAME_BYTES = 200 };

/* Both parts are safe in a path and in a URL. */
typedef struct {
    char repository[MAX_NAME_BYTES]; /* "owner/name" */
    char quant[MAX_NAME_BYTES];      /* Empty if the user named none. */
} hub_name;

/* Whether the text starts with "hf:", or is a short name. */
bool hub_is_name(const char *text);
const char *hub_short_name(size_t i); /* NULL past the last. */

/* Reads "hf:owner/repo[:quant]", the same without "hf:", or "SHORT[:quant]". */
gloam_status hub_parse_name(hub_name *, const char *text, gloam_error *);

#endif
