/* Where a request saves checkpoints, if its model has states (cache/cache.h).
 *
 * Primary ones lie where a later prompt is likely to part from this one: at the ends of the first
 * message, of the last but one, of the last image, of the prompt and of the answer. Secondary ones
 * lie at intervals between them, so that an edit of the last message, or an answer that comes back
 * slightly changed, recomputes at most 512 tokens. */
#ifndef GLOAM_RUNTIME_CHECKPOINTS_H
#define GLOAM_RUNTIME_CHECKPOINTS_H

#include "runtime/request.h"

/* Chooses the prompt's checkpoints, so that the cache can hold those of its last message at once.
 */
gloam_status checkpoints_choose(runtime_request *, const page_cache *, gloam_error *);

/* Marks as used those that the sequence was restored with and that this prompt would have made, at
 * the end of its first message and within its last. */
void checkpoints_keep_restored(const runtime_request *, sequence *);

/* The first position after `position` at which the prompt has a checkpoint. */
int32_t checkpoints_next(const runtime_request *, int32_t position);

/* These save one if it is due, after a chunk, or after a decode step that started at `first`. */
void checkpoints_save_in_prompt(const runtime_request *, sequence *);
void checkpoints_save_in_answer(const runtime_request *, sequence *, int32_t first);

#endif
