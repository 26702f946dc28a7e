/* Finding a model's vision encoder among the files around it. */
#ifndef GLOAM_MODEL_VISION_SEARCH_H
#define GLOAM_MODEL_VISION_SEARCH_H

#include "model/types.h"

/* Appends where `convert` puts the encoder of the model at that path, which may be that of any of
 * its parts: "mmproj-" goes before the file's name. */
void vision_default_path(buffer *path, const char *model_path);

/* Attaches the model's encoder, if there is one. If it cannot be read, the model gets a warning,
 * and refuses images. */
void vision_search(gloam_model *, const char *model_path);

#endif
