#include "server/connections.h"

#include <math.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/os/clock.h"
#include "base/os/thread.h"

static const double SLOWEST_BYTES_PER_SECOND = 256 << 10, MAX_EXTRA_SECONDS = 128;
static const double CHECK_SECONDS = 0.5;
/* How long a request may take to arrive while others need room. */
static const double CROWDED_SECONDS = 1;

struct client_connection {
    connections *owner;
    os_socket socket;
    double start; /* When the request's time began. Infinity while it is being answered. */
    size_t body_bytes;
    bool is_reused, is_shut_down;
    LIST_ENTRY(client_connection) link;
};

struct connections {
    double seconds;
    os_thread *watchdog;
    os_mutex lock; /* It also guards every connection's fields. */
    os_condition closing;
    bool is_closing;
    int max_open, n_open; /* Those that are shut down do not count. */
    LIST_HEAD(, client_connection) open;
};

static double deadline_of(const client_connection *c) {
    return c->start + c->owner->seconds +
           fmin((double)c->body_bytes / SLOWEST_BYTES_PER_SECOND, MAX_EXTRA_SECONDS);
}

/* Call it with the lock held. */
static void shut_down(client_connection *c) {
    os_socket_shut_down(c->socket);
    c->owner->n_open -= !c->is_shut_down;
    c->is_shut_down = true;
}

/* Shuts down the slowest and the longest idle until the rest fit the limit. Hold the lock. */
static void make_room(connections *self) {
    while (self->n_open > self->max_open) {
        client_connection *slowest = NULL;
        for (client_connection *c = LIST_FIRST(&self->open); c; c = LIST_NEXT(c, link))
            if (!c->is_shut_down && (!slowest || deadline_of(c) < deadline_of(slowest)))
                slowest = c;
        if (!slowest || clock_seconds() < deadline_of(slowest) - self->seconds + CROWDED_SECONDS)
            return;
        shut_down(slowest);
    }
}

bool connections_have_room(connections *self) {
    os_lock(&self->lock);
    make_room(self);
    const bool has_room = self->n_open <= self->max_open;
    os_unlock(&self->lock);
    return has_room;
}

static void run_watchdog(void *argument) {
    connections *self = argument;
    os_lock(&self->lock);
    while (!self->is_closing) {
        const double now = clock_seconds();
        for (client_connection *c = LIST_FIRST(&self->open); c; c = LIST_NEXT(c, link))
            if (now > deadline_of(c))
                shut_down(c);
        make_room(self);
        os_wait_for(&self->closing, &self->lock, CHECK_SECONDS);
    }
    os_unlock(&self->lock);
}

gloam_status connections_create(connections **created, int max_open, double seconds,
                                gloam_error *error) {
    connections *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (connections){.seconds = seconds, .max_open = max_open};
    os_mutex_init(&self->lock);
    os_condition_init(&self->closing);
    const gloam_status status = os_thread_start(&self->watchdog, run_watchdog, self, error);
    if (status == GLOAM_OK)
        *created = self;
    else
        connections_free(self);
    return status;
}

void connections_free(connections *self) {
    if (!self)
        return;
    os_lock(&self->lock);
    self->is_closing = true;
    os_wake_all(&self->closing);
    os_unlock(&self->lock);
    os_thread_join(self->watchdog);
    os_condition_destroy(&self->closing);
    os_mutex_destroy(&self->lock);
    free(self);
}

client_connection *connection_add(connections *owner, os_socket socket) {
    client_connection *self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *self = (client_connection){.owner = owner, .socket = socket, .start = clock_seconds()};
    os_lock(&owner->lock);
    LIST_INSERT_HEAD(&owner->open, self, link);
    owner->n_open++;
    os_unlock(&owner->lock);
    return self;
}

void connection_remove(client_connection *self) {
    if (!self)
        return;
    os_lock(&self->owner->lock);
    LIST_REMOVE(self, link);
    self->owner->n_open -= !self->is_shut_down;
    os_unlock(&self->owner->lock);
    free(self);
}

static void set_start(client_connection *self, double start) {
    os_lock(&self->owner->lock);
    self->start = start;
    self->body_bytes = 0;
    os_unlock(&self->owner->lock);
}

/* The pause between two requests does not count against the second one's body. */
void connection_note_headers(client_connection *self) {
    if (self->is_reused)
        set_start(self, clock_seconds());
    self->is_reused = true;
}

void connection_note_body(client_connection *self, size_t n_more_bytes) {
    os_lock(&self->owner->lock);
    self->body_bytes += n_more_bytes;
    os_unlock(&self->owner->lock);
}

void connection_note_received(client_connection *self) {
    set_start(self, INFINITY);
}

void connection_note_answered(client_connection *self) {
    set_start(self, clock_seconds());
}

void connection_drain(client_connection *self) {
    os_socket_end_sending(self->socket);
    for (size_t n;
         clock_seconds() < deadline_of(self) && os_socket_discard(&n, self->socket, CHECK_SECONDS);)
        connection_note_body(self, n);
}
