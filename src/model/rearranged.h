/* Tensors that kernels cannot read as their file stores them (quant/stored.h). Opening a model only
 * reserves memory for their rows, which are filled when a back end first needs them. */
#ifndef GLOAM_MODEL_REARRANGED_H
#define GLOAM_MODEL_REARRANGED_H

#include "model/loader.h"

/* Gives the place where the tensor's rows will be. */
gloam_status rearranged_reserve(const void **rows, const loader *, const gguf_tensor *);
void rearranged_free(gloam_model *);

/* Whether the matrix lies in such a place. */
bool rearranged_holds(const gloam_model *, const matrix *);

/* Makes sure that the matrix can be read. It does nothing for one that lies elsewhere. */
gloam_status rearranged_fill(const gloam_model *, const matrix *, gloam_error *);

/* The tensor beside an NVFP4 one whose name ends in `suffix` instead of "weight", or NULL. */
const gguf_tensor *rearranged_companion(const gguf *, const gguf_tensor *, const char *suffix);

#endif
