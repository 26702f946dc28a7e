/* Running one operation outside a model. */
#ifndef GLOAM_CHECK_TRIAL_H
#define GLOAM_CHECK_TRIAL_H

#include "check/mirror.h"

/* Runs a mirror in a back end with this variant, and waits. */
gloam_status trial_run(const mirror *, const variant *, bool replayed, gloam_error *);

/* Opens `expected` with the reference's results for the host operation `start`. If all rows would
 * take more than `max_flops`, only those that row_is_sampled names with `row_stride` get theirs;
 * the cache gets every row. Threads may call it at once. */
gloam_status trial_reference(mirror *expected, int32_t *row_stride, const mirror *start,
                             double max_flops, gloam_error *);

#endif
