/* Where the time of a run goes: operations, summed over layers and passes by label and kernel. */
#ifndef GLOAM_CLI_COMMANDS_PROFILE_H
#define GLOAM_CLI_COMMANDS_PROFILE_H

#include <jansson.h>

#include "base/buffer.h"
#include "engine/engine.h"

/* Starts as {.peak = ...}. */
typedef struct {
    peak_rates peak;
    buffer entries;
} profile;

observer profile_observer(profile *);

/* Figures are per step, of which the run had `n_steps`. */
void profile_print(const profile *, int32_t n_steps);
json_t *profile_json(const profile *, int32_t n_steps);

void profile_free(profile *);

#endif
