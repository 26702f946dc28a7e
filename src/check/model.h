/* Checks of a model as an engine runs it. Disagreements are counted and reported, and are not
 * errors. The engine is loaded, and has room for one more sequence. */
#ifndef GLOAM_CHECK_MODEL_H
#define GLOAM_CHECK_MODEL_H

#include "check/check.h"
#include "engine/engine.h"
#include "model/model.h"

enum { CHECK_MODEL_POSITIONS = 99 };

/* Compares every operation of a prefill and of a few decode steps with the reference, on the same
 * inputs and cache. It uses CHECK_MODEL_POSITIONS, or the context if that is less. */
gloam_status check_model(check_report *, engine *, const gloam_model *, gloam_error *);

/* Prefills `depth` random tokens, and compares one decode step with the reference. Then it decodes
 * n_tokens greedily twice and, for a sparse model, once more under masked attention. */
gloam_status check_depth(check_report *, engine *, const gloam_model *, int32_t depth,
                         int32_t n_tokens, gloam_error *);

#endif
