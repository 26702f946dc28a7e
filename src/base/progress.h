/* How a long task reports its progress. */
#ifndef GLOAM_BASE_PROGRESS_H
#define GLOAM_BASE_PROGRESS_H

#include "base/error.h"

typedef struct {
    /* It is called often, on the caller's thread. Returning false cancels the task. */
    bool (*advance)(void *user, size_t done, size_t total);
    void *user;
} progress;

static inline gloam_status progress_report(progress to, size_t done, size_t total,
                                           gloam_error *error) {
    if (to.advance && !to.advance(to.user, done, total))
        return FAIL(error, GLOAM_ERROR_CANCELLED, "interrupted");
    return GLOAM_OK;
}

#endif
