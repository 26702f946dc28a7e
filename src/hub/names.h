/* How users name a model on the hub. */
#ifndef GLOAM_HUB_NAMES_H
#define GLOAM_HUB_NAMES_H

#include "text/view.h"

#define DEFAULT_QUANT "Q4_K_M"

enum { MAX_NAME_BYTES = 200 };

/* Both parts are safe in a path and in a URL. */
typedef struct {
    char repository[MAX_NAME_BYTES]; /* "owner/name" */
    char quant[MAX_NAME_BYTES];      /* Empty if the user named none. */
    bool is_quant_open; /* `quant` is only the default of a short name, and another may do. */
} hub_name;

/* Whether the text starts with "hf:", or is a short name. */
bool hub_is_name(const char *text);
const char *hub_short_name(size_t i); /* NULL past the last. */

/* Reads "hf:owner/repo[:quant]", the same without "hf:", or "SHORT[:quant]". */
gloam_status hub_parse_name(hub_name *, const char *text, gloam_error *);

/* Writes the name as hub_parse_name reads it, with a short name if there is one. */
void hub_format_name(char *text, size_t size, const hub_name *);

/* Returns false, and changes nothing, if the name could then not be read. */
bool hub_set_quant(hub_name *, text_view quant);

#endif
