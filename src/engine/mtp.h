/* Keeping the MTP block's cache rows up to date.
 *
 * The block's row at position t needs the trunk's stream at t and the token at t + 1. A sequence's
 * slot keeps the stream of its last positions, and their rows are computed together when a round
 * needs them or the room runs out. So a step without drafts pays for little more than a copy. */
#ifndef GLOAM_ENGINE_MTP_H
#define GLOAM_ENGINE_MTP_H

#include "cache/sequence.h"
#include "executor/worker.h"

/* Takes the stream of the n_rows positions that were just appended. */
gloam_status mtp_keep_stream(worker *, sequence *, const float *stream, int32_t n_rows,
                             gloam_error *);

/* Leaves only the last position unsettled, since a round starts with that one. */
gloam_status mtp_begin_round(worker *, sequence *, gloam_error *);

/* After a round whose rows have that stream. It has settled all but the last row that it added. */
void mtp_end_round(worker *, sequence *, const float *stream, int32_t n_accepted);

/* Settles every position. `next` is the token that follows them. */
gloam_status mtp_settle(worker *, sequence *, int32_t next, gloam_error *);

#endif
