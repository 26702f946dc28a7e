/* Whether gloam can run a model, judged by the little that arrives first. */
#ifndef GLOAM_HUB_ARCHITECTURE_H
#define GLOAM_HUB_ARCHITECTURE_H

#include "text/view.h"

/* Takes the first bytes of a GGUF file. It passes if they do not name an architecture. */
gloam_status hub_check_gguf_start(text_view start, gloam_error *);

/* Takes the path of a checkpoint's config.json. */
gloam_status hub_check_config(const char *path, gloam_error *);

#endif
