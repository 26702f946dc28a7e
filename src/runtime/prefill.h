/* Chunked prefill: which prompts a batch reads, and how much of each. */
#ifndef GLOAM_RUNTIME_PREFILL_H
#define GLOAM_RUNTIME_PREFILL_H

#include "engine/engine.h"
#include "runtime/budget.h"
#include "runtime/slot.h"

typedef struct {
    const engine_plan *plan;
    prefix_cache *prefixes;
    bool is_on_host;
    int32_t usual_rows; /* The chunk that suits the back end. The plan's may be longer. */
    int32_t alignment;  /* A chunk that is cut for time or room ends at a multiple of this. */
    prefill_budget budget;
    bool favours_oldest; /* It alternates, for batches that can hold only one prompt. */
    size_t n_cached;     /* Prompt tokens that have been restored so far. */

    slot **prompts; /* [n_sequences]: the caller lists the slots with rows left, oldest first. */
    int32_t n_prompts;
    double restore_deadline;
} prefill_planner;

/* Close it after a failure too. */
gloam_status prefill_open(prefill_planner *, const model_config *, engine *, prefix_cache *,
                          gloam_error *);
void prefill_close(prefill_planner *);

/* Gives a slot what the prefix cache has of its prompt. It reads from the disk until the deadline.
 */
void prefill_restore(prefill_planner *, slot *, double deadline);

/* Does that for all listed prompts, in a short time. This comes first for each batch. */
void prefill_restore_all(prefill_planner *);

/* Sets the chunk_rows of the listed prompts, for a batch in which those slots decode. */
void prefill_choose(prefill_planner *, slot *const *decodes, int32_t n_decodes);

#endif
