/* MPI waits by spinning, and moves bytes only while it is called. So every call here returns at
 * once, and is made from `progress`: by a thread that wants a message, and between sleeps by a
 * background thread, which keeps transfers and heartbeats going while the rank computes. */
#include "cluster/link.h"

#include <limits.h>
#include <math.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/os/clock.h"
#include "base/os/process.h"
#include "base/os/signals.h"
#include "base/os/thread.h"
#include "base/sizes.h"
#include "cluster/launcher.h"

/* A wait spins for about as long as a GPU's pass. After that it sleeps, for a small share of the
 * time that it has waited so far. */
#define SPIN_SECONDS 0.002
#define SLEEP_SHARE 0.01
#define LONGEST_SLEEP_SECONDS 0.01
#define TRANSFER_SLEEP_SECONDS 0.0002
#define HEARTBEAT_SECONDS 0.1

/* When a rank has died, mpirun sends the others SIGCONT, and ends them a second or two later. That
 * is all the time there is to find out which one it was, and to tell the clients. */
#define SHUTDOWN_SECONDS 3.0
#define SHUTDOWN_TIMEOUT_SECONDS 0.5

enum { START_AND_END_SECONDS = 60 };

/* Allocating memory for a chunk's hidden states costs more than sending them, so large buffers are
 * reused. */
enum { N_SPARES = 3, LEAST_SPARE_BYTES = 1 << 17 };

typedef enum { TAG_MESSAGE, TAG_HEARTBEAT, TAG_FAILURE, TAG_END } tag;

typedef struct transfer {
    TAILQ_ENTRY(transfer) in_order;
    buffer bytes;
    MPI_Request request;
    int is_complete;
} transfer;

typedef TAILQ_HEAD(transfer_queue, transfer) transfer_queue;

typedef struct {
    transfer_queue inbox, outbox;
    double silence; /* Seconds without a heartbeat, counted only while this process ran. */
} peer;

struct rank_link {
    int rank, size, timeout;
    char (*hosts)[HOST_NAME_BYTES];
    os_thread *background;
    atomic_bool *was_continued;
    atomic_bool is_closing;

    os_mutex lock; /* It guards every MPI call, and the fields below. */
    peer *peers;
    double last_heartbeat, shutdown_ends_at, ended_at;
    buffer spares[N_SPARES];
    bool is_transferring, has_lost_rank, may_be_cut_off;
    gloam_status status;
    gloam_error why;
};

/* Ends the link, unless it has ended already: the first reason is the one to report. */
static void end_for(rank_link *self, gloam_status status, int rank, const char *reason) {
    if (self->status != GLOAM_OK)
        return;
    self->status = FAIL(&self->why, status, "rank %d on %s%s", rank, self->hosts[rank], reason);
    self->ended_at = clock_seconds();
}

static void lose(rank_link *self, int rank, const char *reason) {
    end_for(self, GLOAM_ERROR_IO, rank, reason);
    self->has_lost_rank = true;
}

static void check(rank_link *self, int rank, int code) {
    if (code != MPI_SUCCESS)
        lose(self, rank, " cannot be reached");
}

static buffer take_spare(rank_link *self, size_t bytes) {
    buffer found = {0};
    for (buffer *spare = self->spares; spare < self->spares + N_SPARES; spare++)
        if (!found.data && bytes >= LEAST_SPARE_BYTES && spare->capacity > bytes) {
            found = *spare;
            *spare = (buffer){0};
        }
    return found;
}

/* Keeps a buffer for reuse, if it is among the largest. */
static void keep_spare(rank_link *self, buffer used) {
    buffer_truncate(&used, 0);
    for (buffer *spare = self->spares; spare < self->spares + N_SPARES; spare++)
        if (!used.failed && used.capacity > MAX(spare->capacity, LEAST_SPARE_BYTES)) {
            const buffer smaller = *spare;
            *spare = used;
            used = smaller;
        }
    buffer_free(&used);
}

/* Appends a transfer of these bytes to a queue. If that fails, it ends the link and returns
 * NULL. */
static transfer *enqueue(rank_link *self, transfer_queue *queue, buffer bytes) {
    transfer *added = bytes.failed || bytes.length > INT_MAX ? NULL : calloc(1, sizeof *added);
    if (!added) {
        buffer_free(&bytes);
        lose(self, self->rank, " has no room for a message");
        return NULL;
    }
    added->bytes = bytes;
    TAILQ_INSERT_TAIL(queue, added, in_order);
    return added;
}

static buffer dequeue(transfer_queue *queue, transfer *taken) {
    const buffer bytes = taken->bytes;
    TAILQ_REMOVE(queue, taken, in_order);
    free(taken);
    return bytes;
}

static void begin_send(rank_link *self, int rank, tag kind, buffer bytes) {
    transfer *out = enqueue(self, &self->peers[rank].outbox, bytes);
    if (out)
        check(self, rank,
              MPI_Isend(bytes.data, (int)bytes.length, MPI_BYTE, rank, kind, MPI_COMM_WORLD,
                        &out->request));
}

static void begin_receive(rank_link *self, MPI_Message *message, const MPI_Status *envelope) {
    const int rank = envelope->MPI_SOURCE;
    int length;
    MPI_Get_count(envelope, MPI_BYTE, &length);
    self->peers[rank].silence = 0;
    if (envelope->MPI_TAG == TAG_MESSAGE) {
        buffer bytes = take_spare(self, (size_t)length);
        buffer_extend(&bytes, (size_t)length);
        transfer *in = enqueue(self, &self->peers[rank].inbox, bytes);
        if (in)
            check(self, rank, MPI_Imrecv(bytes.data, length, MPI_BYTE, message, &in->request));
        return;
    }
    char reason[sizeof(gloam_error) + 2] = ": ";
    check(self, rank,
          MPI_Mrecv(reason + 2, sizeof(gloam_error) - 1, MPI_BYTE, message, MPI_STATUS_IGNORE));
    if (envelope->MPI_TAG == TAG_FAILURE)
        end_for(self, GLOAM_ERROR_IO, rank, reason);
    if (envelope->MPI_TAG == TAG_END)
        end_for(self, GLOAM_ERROR_CANCELLED, rank, " has ended the job");
}

static void test_transfers(rank_link *self, int rank, transfer_queue *queue) {
    for (transfer *p = TAILQ_FIRST(queue), *next; p; p = next) {
        next = TAILQ_NEXT(p, in_order);
        if (!p->is_complete)
            check(self, rank, MPI_Test(&p->request, &p->is_complete, MPI_STATUS_IGNORE));
        self->is_transferring |= !p->is_complete;
        if (p->is_complete && queue == &self->peers[rank].outbox)
            keep_spare(self, dequeue(queue, p));
    }
}

static void send_failure(rank_link *self, const gloam_error *failure) {
    buffer text = {0};
    buffer_append_text(&text, failure->message);
    begin_send(self, 0, TAG_FAILURE, text);
}

static void give_up_on(rank_link *self, int rank, bool is_shutting_down) {
    char reason[96];
    snprintf(reason, sizeof reason, " has been silent for %.1f s: it is dead, frozen or cut off",
             self->peers[rank].silence);
    lose(self, rank, reason);
    if (self->rank > 0)
        send_failure(self, &self->why);
    else
        self->may_be_cut_off = !is_shutting_down && strcmp(self->hosts[rank], self->hosts[0]) != 0;
}

/* Each rank watches all others. Rank 0 times out a second sooner, so that it reports the loss. */
static void check_heartbeats(rank_link *self) {
    const double now = clock_seconds(),
                 passed = fmin(now - self->last_heartbeat, 2 * HEARTBEAT_SECONDS);
    if (passed < HEARTBEAT_SECONDS)
        return;
    self->last_heartbeat = now;
    if (atomic_exchange(self->was_continued, false))
        self->shutdown_ends_at = now + SHUTDOWN_SECONDS;
    const bool is_shutting_down = now < self->shutdown_ends_at;
    const double timeout =
        (is_shutting_down ? SHUTDOWN_TIMEOUT_SECONDS : self->timeout) + (self->rank > 0);
    for (int rank = 0; rank < self->size && self->status == GLOAM_OK; rank++) {
        if (rank == self->rank)
            continue;
        begin_send(self, rank, TAG_HEARTBEAT, (buffer){0});
        self->peers[rank].silence += passed;
        if (self->peers[rank].silence > timeout)
            give_up_on(self, rank, is_shutting_down);
    }
}

/* Call it with the lock held. */
static void progress(rank_link *self) {
    for (int has_come = 1; has_come;) {
        MPI_Message message;
        MPI_Status envelope;
        has_come = 0;
        check(self, self->rank,
              MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &has_come, &message,
                          &envelope));
        if (has_come)
            begin_receive(self, &message, &envelope);
    }
    self->is_transferring = false;
    for (int rank = 0; rank < self->size; rank++) {
        test_transfers(self, rank, &self->peers[rank].inbox);
        test_transfers(self, rank, &self->peers[rank].outbox);
    }
    check_heartbeats(self);
}

static void progress_in_background(void *argument) {
    rank_link *self = argument;
    while (!self->is_closing) {
        os_lock(&self->lock);
        progress(self);
        if (self->status != GLOAM_OK && clock_seconds() > self->ended_at + LINK_GRACE_SECONDS) {
            fprintf(stderr, "gloam: %s\n", self->why.message);
            if (self->may_be_cut_off)
                launcher_end();
            _Exit(EXIT_FAILURE);
        }
        const double seconds =
            self->is_transferring ? TRANSFER_SLEEP_SECONDS : LONGEST_SLEEP_SECONDS;
        os_unlock(&self->lock);
        clock_sleep(seconds);
    }
}

/* MPI's start and end wait for every rank, and nothing watches them then. */
static void limit_wait(unsigned seconds) {
    os_set_watchdog(seconds, "gloam: MPI has waited a minute for a rank that does not answer\n");
}

static gloam_status start(rank_link *self, gloam_error *error) {
    int threads;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threads);
    if (threads < MPI_THREAD_SERIALIZED)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "this MPI library does not allow threads");
    MPI_Comm_rank(MPI_COMM_WORLD, &self->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &self->size);
    self->hosts = calloc(self->size, sizeof *self->hosts);
    self->peers = calloc(self->size, sizeof *self->peers);
    if (!self->hosts || !self->peers)
        return FAIL_MEMORY(error);
    for (int rank = 0; rank < self->size; rank++) {
        TAILQ_INIT(&self->peers[rank].inbox);
        TAILQ_INIT(&self->peers[rank].outbox);
    }
    os_host_name(self->hosts[self->rank], HOST_NAME_BYTES);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, self->hosts, HOST_NAME_BYTES, MPI_BYTE,
                  MPI_COMM_WORLD);
    launcher_mute_warnings();
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    self->was_continued = os_catch_continue();
    return os_thread_start(&self->background, progress_in_background, self, error);
}

static void release(rank_link *self) {
    for (size_t i = 0; i < N_SPARES; i++)
        buffer_free(&self->spares[i]);
    free(self->hosts);
    free(self->peers);
    os_mutex_destroy(&self->lock);
    free(self);
}

gloam_status link_open(rank_link **opened, int timeout, gloam_error *error) {
    rank_link *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (rank_link){.timeout = timeout};
    os_mutex_init(&self->lock);
    limit_wait(START_AND_END_SECONDS);
    const gloam_status status = start(self, error);
    limit_wait(0);
    if (status == GLOAM_OK)
        *opened = self;
    else
        release(self);
    return status;
}

int link_rank(const rank_link *self) {
    return self->rank;
}

int link_size(const rank_link *self) {
    return self->size;
}

const char *link_host(const rank_link *self, int rank) {
    return self->hosts[rank];
}

void link_send(rank_link *self, int rank, buffer *message) {
    os_lock(&self->lock);
    if (self->status == GLOAM_OK)
        begin_send(self, rank, TAG_MESSAGE, *message);
    else
        buffer_free(message);
    progress(self);
    os_unlock(&self->lock);
    *message = (buffer){0};
}

buffer link_borrow(rank_link *self, size_t bytes) {
    os_lock(&self->lock);
    const buffer spare = take_spare(self, bytes);
    os_unlock(&self->lock);
    return spare;
}

void link_recycle(rank_link *self, buffer *used) {
    os_lock(&self->lock);
    keep_spare(self, *used);
    os_unlock(&self->lock);
    *used = (buffer){0};
}

gloam_status link_status(rank_link *self, gloam_error *error) {
    os_lock(&self->lock);
    const gloam_status status = self->status;
    os_unlock(&self->lock);
    return status == GLOAM_OK ? status : FAIL(error, status, "%s", self->why.message);
}

gloam_status link_receive(rank_link *self, int rank, buffer *message, gloam_error *error) {
    transfer_queue *inbox = &self->peers[rank].inbox;
    for (const double start = clock_seconds();;) {
        os_lock(&self->lock);
        progress(self);
        transfer *first = TAILQ_FIRST(inbox);
        const bool has_come = first && first->is_complete, is_busy = self->is_transferring;
        if (has_come)
            *message = dequeue(inbox, first);
        os_unlock(&self->lock);
        if (has_come)
            return GLOAM_OK;
        TRY(link_status(self, error));
        const double waited = clock_seconds() - start;
        if (is_busy || waited < SPIN_SECONDS)
            os_yield();
        else
            clock_sleep(fmin(SLEEP_SHARE * waited, LONGEST_SLEEP_SECONDS));
    }
}

void link_report(rank_link *self, const gloam_error *failure) {
    os_lock(&self->lock);
    send_failure(self, failure);
    os_unlock(&self->lock);
}

static void end_mpi(void) {
    limit_wait(START_AND_END_SECONDS);
    MPI_Finalize();
}

gloam_status link_close(rank_link *self, gloam_error *error) {
    while (self->rank > 0 && link_status(self, NULL) == GLOAM_OK)
        clock_sleep(LONGEST_SLEEP_SECONDS);
    self->is_closing = true;
    os_thread_join(self->background);
    for (int rank = 1; self->rank == 0 && rank < self->size; rank++)
        begin_send(self, rank, TAG_END, (buffer){0});
    const gloam_status status = link_status(self, error);
    progress(self);
    /* Ending MPI waits for the other ranks, so it comes after this rank's last messages. Until
     * then, MPI owns the transfers that are still on their way. */
    if (!self->has_lost_rank)
        atexit(end_mpi);
    if (self->may_be_cut_off)
        atexit(launcher_end);
    release(self);
    return status == GLOAM_ERROR_CANCELLED ? GLOAM_OK : status;
}
