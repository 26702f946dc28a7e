#include "base/os/socket.h"

#include <winsock2.h>
#include <ws2tcpip.h>

#include "base/os/thread.h"
#include "base/os/windows/system.h"

static void start_winsock(void) {
    WSAStartup(MAKEWORD(2, 2), &(WSADATA){0});
}

/* SO_REUSEADDR would let two servers take one port here, and a restart does not need it. */
gloam_status os_socket_bind(os_socket *bound, const char *host, int port, gloam_error *error) {
    static os_once_flag once;
    os_once(&once, start_winsock);
    *bound = OS_NO_SOCKET;
    const struct addrinfo wanted = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    char service[16], name[300];
    snprintf(service, sizeof service, "%d", port);
    if (getaddrinfo(host, service, &wanted, &found) != 0) {
        fail_with_last_error(error, "listen on", host);
        return GLOAM_ERROR_INPUT;
    }
    snprintf(name, sizeof name, "%s, port %d", host, port);
    const SOCKET listener = WSASocketW(found->ai_family, SOCK_STREAM, 0, NULL, 0,
                                       WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT);
    gloam_status status = GLOAM_OK;
    if (listener != INVALID_SOCKET && bind(listener, found->ai_addr, (int)found->ai_addrlen) == 0) {
        *bound = (os_socket)listener;
    } else {
        status = fail_with_last_error(error, "listen on", name);
        os_socket_close((os_socket)listener);
    }
    freeaddrinfo(found);
    return status;
}

gloam_status os_socket_listen(os_socket bound, gloam_error *error) {
    return listen((SOCKET)bound, SOMAXCONN) == 0
               ? GLOAM_OK
               : fail_with_last_error(error, "listen on", "the port");
}

void os_socket_close(os_socket open) {
    if (open != OS_NO_SOCKET)
        closesocket((SOCKET)open);
}

os_address os_socket_address(os_socket bound) {
    struct sockaddr_storage raw = {0};
    int size = sizeof raw;
    os_address address = {0};
    getsockname((SOCKET)bound, (struct sockaddr *)&raw, &size);
    getnameinfo((struct sockaddr *)&raw, size, address.host, sizeof address.host, address.port,
                sizeof address.port, NI_NUMERICHOST | NI_NUMERICSERV);
    return address;
}

/* Whether recv would return at once, with input, its end or an error. */
static bool await_input(os_socket connection, double seconds) {
    WSAPOLLFD input = {(SOCKET)connection, POLLRDNORM, 0};
    return WSAPoll(&input, 1, (int)(1000 * seconds)) != 0;
}

static bool has_ended(int n_received) {
    return n_received == 0 || (n_received < 0 && WSAGetLastError() != WSAEWOULDBLOCK);
}

bool os_socket_peer_has_closed(os_socket connection) {
    return await_input(connection, 0) &&
           has_ended(recv((SOCKET)connection, &(char){0}, 1, MSG_PEEK));
}

/* Shutting a socket down does not wake those who wait on it here, but cancelling their wait does.
 */
void os_socket_shut_down(os_socket connection) {
    shutdown((SOCKET)connection, SD_BOTH);
    CancelIoEx((HANDLE)connection, NULL);
}

void os_socket_end_sending(os_socket connection) {
    shutdown((SOCKET)connection, SD_SEND);
}

bool os_socket_discard(size_t *n_bytes, os_socket connection, double seconds) {
    *n_bytes = 0;
    if (!await_input(connection, seconds))
        return true;
    char input[64 << 10];
    const int n = recv((SOCKET)connection, input, sizeof input, 0);
    *n_bytes = n > 0 ? (size_t)n : 0;
    return !has_ended(n);
}

bool os_is_ip_address(const char *text, bool is_ipv6) {
    struct in6_addr address;
    return inet_pton(is_ipv6 ? AF_INET6 : AF_INET, text, &address) == 1;
}
