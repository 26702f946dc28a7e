/* Deadlines for receiving requests. libmicrohttpd only closes a connection that is idle, so a
 * client that sends a byte now and then could hold its place for ever. A thread of this module's
 * own shuts down the connections whose request is overdue. All functions are for any thread. */
#ifndef GLOAM_SERVER_CONNECTIONS_H
#define GLOAM_SERVER_CONNECTIONS_H

#include "base/os/socket.h"

typedef struct connections connections;
typedef struct client_connection client_connection;

/* A request has `seconds` to arrive, and more for each byte of a large body. */
gloam_status connections_create(connections **, int max_open, double seconds, gloam_error *);
void connections_free(connections *); /* Accepts NULL. */

/* Whether no more than max_open are open. Beyond that, a connection that has been idle or slow for
 * a second gives way to the others. One that is being answered never does. */
bool connections_have_room(connections *);

/* Starts the time for its first request. NULL without memory. Remove it before the socket closes.
 */
client_connection *connection_add(connections *, os_socket);
void connection_remove(client_connection *); /* Accepts NULL. */

/* These mark the stages of each request on a connection. */
void connection_note_headers(client_connection *);
void connection_note_body(client_connection *, size_t n_more_bytes);
void connection_note_received(client_connection *); /* No deadline holds while it is answered. */
void connection_note_answered(client_connection *);

/* Discards what the client still sends, until it closes or is overdue. Closing a socket that has
 * unread bytes resets it, and the client would lose an answer that it has not read yet. */
void connection_drain(client_connection *);

#endif
