/* Compares the operations that an engine runs with another evaluation of them on the host. */
#ifndef GLOAM_CHECK_WATCH_H
#define GLOAM_CHECK_WATCH_H

#include "check/check.h"
#include "engine/engine.h"

typedef enum {
    WATCH_REFERENCE, /* Compares every operation with the reference. */
    /* Compares attention over a selection with attend_masked, whose output the model then goes on
     * with. The segments must be of one sequence, and they run twice. */
    WATCH_MASKED
} watch_mode;

/* Runs the segments one after another, and reports each failure and each operation's worst error.
 */
gloam_status watch_steps(check_report *, engine *, watch_mode, const segment *, size_t n_segments,
                         gloam_error *);

/* Computes one row of a host operation that has a selection, as dense attention over every position
 * with a mask. The rows must be in the cache already. Returns false if memory ran out. */
bool attend_masked(const attend_op *, int32_t row);

#endif
