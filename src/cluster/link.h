/* Messages between the ranks of an MPI job, and heartbeats that detect a lost rank. Only link.c
 * knows MPI.
 *
 * A link ends when rank 0 closes it, when a rank reports a failure to rank 0, or when one falls
 * silent. A process that has not closed its link LINK_GRACE_SECONDS later is ended. */
#ifndef GLOAM_CLUSTER_LINK_H
#define GLOAM_CLUSTER_LINK_H

#include "base/buffer.h"

enum { LINK_GRACE_SECONDS = 5, HOST_NAME_BYTES = 64 };

typedef struct rank_link rank_link;

/* Starts MPI, which a process can do once. A rank that is silent for `timeout` seconds is lost. */
gloam_status link_open(rank_link **, int timeout, gloam_error *);

int link_rank(const rank_link *);
int link_size(const rank_link *);
const char *link_host(const rank_link *, int rank);

/* Takes ownership of the message, and does not wait. */
void link_send(rank_link *, int rank, buffer *message);

/* Waits for that rank's next message. It spins briefly, and then sleeps. */
gloam_status link_receive(rank_link *, int rank, buffer *message, gloam_error *);

/* The first returns an empty buffer, with spare memory for that many bytes if there is some. The
 * second takes any buffer back, so that its memory is used again. */
buffer link_borrow(rank_link *, size_t bytes);
void link_recycle(rank_link *, buffer *);

/* Returns why the link has ended, or GLOAM_OK. GLOAM_ERROR_CANCELLED means that rank 0 closed
 * it. */
gloam_status link_status(rank_link *, gloam_error *);

/* Ends the link with this rank's failure, which rank 0 shows under this rank's name. */
void link_report(rank_link *, const gloam_error *);

/* On rank 0 it ends the link, and on other ranks it waits for that. Fails if something else ended
 * it. */
gloam_status link_close(rank_link *, gloam_error *);

#endif
