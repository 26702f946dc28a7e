#include "base/os/socket.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

gloam_status os_socket_bind(os_socket *bound, const char *host, int port, gloam_error *error) {
    *bound = OS_NO_SOCKET;
    const struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found;
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    const int failure = getaddrinfo(host, service, &wanted, &found);
    if (failure != 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "cannot listen on %s: %s", host,
                    gai_strerror(failure));
    const int descriptor = socket(found->ai_family, SOCK_STREAM, 0);
    gloam_status status = GLOAM_OK;
    if (descriptor >= 0 && fcntl(descriptor, F_SETFD, FD_CLOEXEC) == 0 &&
        setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(descriptor, found->ai_addr, found->ai_addrlen) == 0) {
        *bound = descriptor;
    } else {
        status = FAIL(error, GLOAM_ERROR_IO, "cannot listen on %s, port %d: %s", host, port,
                      strerror(errno));
        os_socket_close(descriptor);
    }
    freeaddrinfo(found);
    return status;
}

gloam_status os_socket_listen(os_socket bound, gloam_error *error) {
    if (listen((int)bound, SOMAXCONN) != 0)
        return FAIL(error, GLOAM_ERROR_IO, "cannot listen: %s", strerror(errno));
    return GLOAM_OK;
}

void os_socket_close(os_socket open) {
    if (open != OS_NO_SOCKET)
        close((int)open);
}

os_address os_socket_address(os_socket bound) {
    struct sockaddr_storage raw = {0};
    socklen_t size = sizeof raw;
    os_address address = {0};
    getsockname((int)bound, (struct sockaddr *)&raw, &size);
    getnameinfo((struct sockaddr *)&raw, size, address.host, sizeof address.host, address.port,
                sizeof address.port, NI_NUMERICHOST | NI_NUMERICSERV);
    return address;
}

bool os_socket_peer_has_closed(os_socket connection) {
    const ssize_t n = recv((int)connection, &(char){0}, 1, MSG_PEEK | MSG_DONTWAIT);
    return n == 0 || (n < 0 && errno != EAGAIN && errno != EINTR);
}

void os_socket_shut_down(os_socket connection) {
    shutdown((int)connection, SHUT_RDWR);
}

void os_socket_end_sending(os_socket connection) {
    shutdown((int)connection, SHUT_WR);
}

bool os_socket_discard(size_t *n_bytes, os_socket connection, double seconds) {
    char input[64 << 10];
    poll(&(struct pollfd){(int)connection, POLLIN, 0}, 1, (int)(1000 * seconds));
    const ssize_t n = recv((int)connection, input, sizeof input, MSG_DONTWAIT);
    *n_bytes = n > 0 ? (size_t)n : 0;
    return n > 0 || (n < 0 && (errno == EAGAIN || errno == EINTR));
}

bool os_is_ip_address(const char *text, bool is_ipv6) {
    struct in6_addr address;
    return inet_pton(is_ipv6 ? AF_INET6 : AF_INET, text, &address) == 1;
}
