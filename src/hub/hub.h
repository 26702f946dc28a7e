/* Finds a model in the Hugging Face cache, and downloads what the cache lacks. */
#ifndef GLOAM_HUB_HUB_H
#define GLOAM_HUB_HUB_H

#include "base/progress.h"
#include "hub/fit.h"
#include "hub/settings.h"

typedef struct {
    bool wants_newest;     /* Ask the hub even if the cache has the model. */
    bool any_architecture; /* Also download a GGUF model that gloam cannot run. */
    /* If it is set, an open quant that is not in the cache is chosen to fit what it reports. */
    gloam_status (*measure)(free_memory *, const void *machine, gloam_error *);
    const void *machine;
    progress progress;
    void (*log)(const char *message); /* For sizes, retries and the use of a cached copy. */
} hub_options;

/* Appends the path of the model's GGUF file, its first part, or its checkpoint's folder. The model
 * appears there only once all of it has arrived and been verified. */
gloam_status hub_locate(buffer *path, const hub_name *, const hub_settings *, const hub_options *,
                        gloam_error *);

#endif
