/* GLM-5.3-Flash's vision encoder, which has a file of its own: llama.cpp's mmproj, or ds4's. */
#ifndef GLOAM_MODEL_VISION_H
#define GLOAM_MODEL_VISION_H

#include "model/types.h"

#define MMPROJ_PROJECTOR "glm5v"

/* Adds an encoder to a model that no engine or other thread uses yet. */
gloam_status vision_attach(gloam_model *, const char *path, gloam_error *);

/* Whether a model's file is of a family that has an encoder. */
bool vision_is_expected(const gguf *);

/* Whether a file says that it is such an encoder. */
bool vision_is_encoder(const gguf *);

/* Fails, naming the model, unless it has an encoder. */
gloam_status vision_require(const gloam_model *, gloam_error *);

#endif
