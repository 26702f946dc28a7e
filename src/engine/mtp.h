/* Keeps the MTP block's cache rows up to date.
 *
 * The block's row at position t needs the trunk's hidden state (its residual stream) at t, and the
 * token at t + 1. A position is settled once it has that row. A slot keeps the hidden states of its
 * last positions, and settles them together when a round needs them or the room runs out. So a step
 * without drafts costs little more than a copy. */
#ifndef GLOAM_ENGINE_MTP_H
#define GLOAM_ENGINE_MTP_H

#include "executor/batch.h"
#include "executor/worker.h"

/* Saves the hidden states of the n_rows positions that were just appended. */
gloam_status mtp_keep_stream(worker *, sequence *, const float *stream, int32_t n_rows,
                             gloam_error *);

/* Settles all but the last position of the batch's decode segments, if they are about to draft from
 * that one or to run out of room. */
gloam_status mtp_begin_batch(worker *, const batch *, gloam_error *);

/* Saves the hidden state of a round's last accepted row. The round has settled the others. */
void mtp_end_round(worker *, sequence *, const float *stream, int32_t n_accepted);

/* Settles every position. `next` is the token that follows them. */
gloam_status mtp_settle(worker *, sequence *, int32_t next, gloam_error *);

#endif
