/* Compares the operations that an engine runs with another evaluation of them on the host. */
#ifndef GLOAM_CHECK_WATCH_H
#define GLOAM_CHECK_WATCH_H

#include "check/check.h"
#include "engine/engine.h"

typedef enum {
    WATCH_REFERENCE, /* every operation, against the reference back end */
    /* Attention over a selection, against attend_masked, whose output the model then goes on with.
     * The segments are of one sequence, and run twice. */
    WATCH_MASKED
} watch_mode;

/* Runs the segments one after another, and reports each failure and each operation's worst error.
 */
gloam_status watch_steps(check_report *, engine *, watch_mode, const segment *, size_t n_segments,
                         gloam_error *);

/* One row of a host operation with a selection, computed as dense attention over every position
 * with a mask. The rows are in the cache already. False if memory ran out. */
bool attend_masked(const attend_op *, int32_t row);

#endif
