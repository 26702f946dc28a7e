/* The models that `gloam serve` offers when it is given none. Each call looks at the disk afresh. A
 * request can name only these, or the demo, so it can neither start a download nor open a path. */
#ifndef GLOAM_CLI_MODELS_CATALOG_H
#define GLOAM_CLI_MODELS_CATALOG_H

#include "text/json.h"

/* These two are a model_catalog's `list` and `find`. */
gloam_status catalog_list(json_t *ids, gloam_error *);
gloam_status catalog_find(buffer *id, const char *name, gloam_error *);

/* Appends what load_model opens for that id. */
gloam_status catalog_gguf(buffer *path, const char *id, gloam_error *);

#endif
