/* Decides which of a catalog's models is loaded. There is one at a time, since an engine plans for
 * all the memory that is free. A model is unloaded only when no request uses it, and requests that
 * come after one for another model wait behind that one, so that none waits for ever. */
#ifndef GLOAM_SERVER_SWITCHER_H
#define GLOAM_SERVER_SWITCHER_H

#include <sys/queue.h>

#include "base/buffer.h"

typedef struct switcher switcher;

typedef enum { TICKET_UNUSED, TICKET_WAITING, TICKET_ADMITTED, TICKET_REFUSED } ticket_state;

/* A request's place in the queue, and then its hold on the model. Start from {0}. */
typedef struct model_ticket {
    buffer id;
    ticket_state state;
    gloam_status status; /* With `error`, why it was refused. */
    gloam_error error;
    TAILQ_ENTRY(model_ticket) link;
} model_ticket;

gloam_status switcher_create(switcher **, gloam_error *);
void switcher_free(switcher *); /* Accepts NULL. */

/* ---- For the threads of requests ---- */

/* Queues a ticket that has its id, unless it is queued, and waits up to that long for its turn. */
ticket_state switcher_await(switcher *, model_ticket *, double seconds);

/* Admits an empty ticket to the model that is loaded, without waiting. False if there is none. */
bool switcher_take_loaded(switcher *, model_ticket *);

/* Ends a ticket in any state, and leaves it empty. */
void switcher_leave(switcher *, model_ticket *);

/* ---- For the engine's thread ---- */

/* Waits up to that long for a request, and appends the id that it wants. False if none came. */
bool switcher_next(buffer *id, switcher *, double seconds);

/* These end the loading of `id`. Its requests are then admitted, or refused. */
void switcher_open(switcher *, const char *id);
void switcher_refuse(switcher *, const char *id, const gloam_error *why);

/* Whether the model is to be unloaded now: it is idle, and stale or in another's way. If so, no
 * request is admitted to it any more. */
bool switcher_try_close(switcher *, bool is_stale);

/* Refuses all requests that wait, and all that come. */
void switcher_stop(switcher *);

#endif
