/* The few calls on TCP sockets that an HTTP library leaves to its caller. */
#ifndef GLOAM_BASE_OS_SOCKET_H
#define GLOAM_BASE_OS_SOCKET_H

#include "base/error.h"

typedef intptr_t os_socket;
enum { OS_NO_SOCKET = -1 };

/* Takes the address, so that a clash is found early. Clients can connect after os_socket_listen. */
gloam_status os_socket_bind(os_socket *, const char *host, int port, gloam_error *);
gloam_status os_socket_listen(os_socket, gloam_error *);
void os_socket_close(os_socket); /* Accepts OS_NO_SOCKET. */

typedef struct {
    char host[64], port[8]; /* Both in digits. */
} os_address;

os_address os_socket_address(os_socket);

/* Whether the other end has closed the connection. It neither waits nor consumes a byte. */
bool os_socket_peer_has_closed(os_socket);

/* Ends a connection, and wakes any thread that waits on it. Its owner must still close it. */
void os_socket_shut_down(os_socket);

/* Tells the other end that nothing more will be sent. */
void os_socket_end_sending(os_socket);

/* Waits up to `seconds` for input, and throws it away. Returns false once the input has ended. */
bool os_socket_discard(size_t *n_bytes, os_socket, double seconds);

/* Whether the text is an IPv4 address, or an IPv6 address without brackets. */
bool os_is_ip_address(const char *text, bool is_ipv6);

#endif
