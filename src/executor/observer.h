/* Callbacks that see each operation of every pass. */
#ifndef GLOAM_EXECUTOR_OBSERVER_H
#define GLOAM_EXECUTOR_OBSERVER_H

#include "backend/backend.h"
#include "ops/table.h"

/* Any callback may be NULL. With `before` or `after`, passes run one operation at a time, and the
 * callbacks may read and write the back end's memory. `timed` is told each operation's time and
 * cost; it makes passes wait, and keeps them from being replayed. */
typedef struct {
    void (*before)(void *user, backend *, const op *);
    void (*after)(void *user, backend *, const op *);
    void (*timed)(void *user, const op *, double seconds, op_cost);
    void *user;
} observer;

#endif
