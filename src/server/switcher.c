#include "server/switcher.h"

#include <stdlib.h>
#include <string.h>

#include "base/os/thread.h"

struct switcher {
    os_mutex lock; /* It guards the fields below, and the tickets' states. */
    os_condition changed;
    TAILQ_HEAD(, model_ticket) waiting;
    const char *open_id; /* The model that admits requests, or NULL. */
    size_t n_admitted;
    bool has_stopped;
};

gloam_status switcher_create(switcher **created, gloam_error *error) {
    switcher *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (switcher){.waiting = TAILQ_HEAD_INITIALIZER(self->waiting)};
    os_mutex_init(&self->lock);
    os_condition_init(&self->changed);
    *created = self;
    return GLOAM_OK;
}

void switcher_free(switcher *self) {
    if (!self)
        return;
    os_condition_destroy(&self->changed);
    os_mutex_destroy(&self->lock);
    free(self);
}

static bool wants(const model_ticket *ticket, const char *id) {
    return id && strcmp(buffer_text(&ticket->id), id) == 0;
}

static void resolve(switcher *self, model_ticket *ticket, ticket_state state) {
    TAILQ_REMOVE(&self->waiting, ticket, link);
    ticket->state = state;
    self->n_admitted += state == TICKET_ADMITTED;
    os_wake_all(&self->changed);
}

/* Resolves the tickets at the head of the queue that need no other model. */
static void advance(switcher *self) {
    for (model_ticket *first; (first = TAILQ_FIRST(&self->waiting));) {
        if (!self->has_stopped && !wants(first, self->open_id))
            return;
        if (self->has_stopped)
            first->status =
                FAIL(&first->error, GLOAM_ERROR_CANCELLED, "the server is shutting down");
        resolve(self, first, self->has_stopped ? TICKET_REFUSED : TICKET_ADMITTED);
    }
}

ticket_state switcher_await(switcher *self, model_ticket *ticket, double seconds) {
    os_lock(&self->lock);
    if (ticket->state == TICKET_UNUSED) {
        ticket->state = TICKET_WAITING;
        TAILQ_INSERT_TAIL(&self->waiting, ticket, link);
        os_wake_all(&self->changed);
        advance(self);
    }
    if (ticket->state == TICKET_WAITING)
        os_wait_for(&self->changed, &self->lock, seconds);
    const ticket_state state = ticket->state;
    os_unlock(&self->lock);
    return state;
}

bool switcher_take_loaded(switcher *self, model_ticket *ticket) {
    os_lock(&self->lock);
    const bool is_open = self->open_id != NULL;
    if (is_open) {
        buffer_append_text(&ticket->id, self->open_id);
        ticket->state = TICKET_ADMITTED;
        self->n_admitted++;
    }
    os_unlock(&self->lock);
    return is_open;
}

void switcher_leave(switcher *self, model_ticket *ticket) {
    os_lock(&self->lock);
    self->n_admitted -= ticket->state == TICKET_ADMITTED;
    if (ticket->state == TICKET_WAITING)
        resolve(self, ticket, TICKET_UNUSED);
    advance(self);
    os_unlock(&self->lock);
    buffer_free(&ticket->id);
    ticket->state = TICKET_UNUSED;
}

bool switcher_next(buffer *id, switcher *self, double seconds) {
    os_lock(&self->lock);
    if (TAILQ_EMPTY(&self->waiting))
        os_wait_for(&self->changed, &self->lock, seconds);
    const model_ticket *first = TAILQ_FIRST(&self->waiting);
    if (first)
        buffer_append_text(id, buffer_text(&first->id));
    os_unlock(&self->lock);
    return first != NULL;
}

/* All who have waited for a model share its loading, wherever they stand in the queue. */
static void end_loading(switcher *self, const char *id, const gloam_error *failure) {
    os_lock(&self->lock);
    self->open_id = failure ? NULL : id;
    for (model_ticket *ticket = TAILQ_FIRST(&self->waiting), *next; ticket; ticket = next) {
        next = TAILQ_NEXT(ticket, link);
        if (!wants(ticket, id))
            continue;
        if (failure)
            ticket->status = FAIL(&ticket->error, GLOAM_ERROR_IO, "%s", failure->message);
        resolve(self, ticket, failure ? TICKET_REFUSED : TICKET_ADMITTED);
    }
    os_unlock(&self->lock);
}

void switcher_open(switcher *self, const char *id) {
    end_loading(self, id, NULL);
}

void switcher_refuse(switcher *self, const char *id, const gloam_error *why) {
    end_loading(self, id, why);
}

bool switcher_try_close(switcher *self, bool is_stale) {
    os_lock(&self->lock);
    if (self->n_admitted == 0 && (is_stale || !TAILQ_EMPTY(&self->waiting)))
        self->open_id = NULL;
    const bool is_closed = !self->open_id;
    os_unlock(&self->lock);
    return is_closed;
}

void switcher_stop(switcher *self) {
    os_lock(&self->lock);
    self->has_stopped = true;
    advance(self);
    os_unlock(&self->lock);
}
