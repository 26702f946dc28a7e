/* A thread that takes the tokens of one request that needs logits. Penalties, log-probabilities and
 * grammars can take milliseconds for a token, and an ambiguous grammar seconds. So such requests
 * work side by side, and the engine's thread need not wait for a slow one. */
#ifndef GLOAM_RUNTIME_SAMPLER_H
#define GLOAM_RUNTIME_SAMPLER_H

#include "runtime/request.h"

typedef struct sampler sampler;

/* With `prepares_masks`, it computes the grammar's next mask as soon as it has taken a token, which
 * is while the device runs the next batch. */
gloam_status sampler_open(sampler **, runtime_request *, bool prepares_masks, gloam_error *);

/* Waits for what it is doing. Accepts NULL. */
void sampler_close(sampler *);

/* Starts request_take_output. The request's tokens and output are the sampler's until the result
 * has been collected. */
void sampler_submit(sampler *, const step_output *);

/* False if there is no result by the deadline, a time of clock_seconds. */
bool sampler_collect(step_result *, sampler *, double deadline);

#endif
