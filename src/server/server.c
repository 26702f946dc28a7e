/* Listening, and taking in requests within the limits. */
#include "server/server.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <time.h>

#include "base/os/clock.h"
#include "base/os/memory.h"
#include "base/os/process.h"
#include "model/model.h"
#include "server/model_loop.h"
#include "server/routes.h"

enum {
    MAX_BODY_BYTES = 32 << 20,
    LARGE_BODY_BYTES = 64 << 10, /* A body takes ten times its size or more once it is parsed. */
    MAX_CONNECTIONS = 512,
    /* This many further connections are accepted only to be refused. */
    N_REFUSED_CONNECTIONS = 256,
    N_OTHER_DESCRIPTORS = 256,
    LAST_WORDS_SECONDS = 5 /* Slow clients get this long to read their answers at shutdown. */
};

static const failure too_large = {413, "request_too_large", "the request is larger than 32 MiB"};

static const failure no_room = {503, "server_is_overloaded",
                                "the server holds too many large requests"};

gloam_status server_create(server **created, const server_options *options, gloam_error *error) {
    if (sodium_init() < 0)
        return FAIL(error, GLOAM_ERROR_IO, "cannot start libsodium");
    json_object_seed(0); /* This must happen before threads can race for it. */
    server *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (server){.options = *options, .socket = OS_NO_SOCKET, .started = time(NULL)};
    os_mutex_init(&self->decoder_lock);
    const gloam_status status =
        os_socket_bind(&self->socket, options->guard.host, options->port, error);
    if (status == GLOAM_OK)
        *created = self;
    else
        server_free(self);
    return status;
}

void server_free(server *self) {
    if (!self)
        return;
    os_socket_close(self->socket);
    connections_free(self->connections);
    switcher_free(self->switcher);
    os_mutex_destroy(&self->decoder_lock);
    free(self);
}

static const char *header(const exchange *e, const char *name) {
    return MHD_lookup_connection_value(e->connection, MHD_HEADER_KIND, name);
}

static failure judge_headers(exchange *e, const char *method) {
    const credentials given = {header(e, "Host"), header(e, "Origin"), header(e, "Authorization"),
                               header(e, "X-Api-Key")};
    if (e->route && strcmp(method, "OPTIONS") == 0 &&
        guard_allows_origin(&e->server->options.guard, given.origin))
        e->route = &preflight_route;
    const failure why = guard_check(&e->scope, &e->server->options.guard, given,
                                    !e->route || !e->route->needs_no_key);
    if (why.http_status)
        return why;
    if (!connections_have_room(e->server->connections))
        return (failure){503, "server_is_overloaded", "the server has too many connections"};
    if (!e->route)
        return (failure){404, "not_found", "there is no such path"};
    if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, e->route->method) != 0)
        return (failure){405, "method_not_allowed", "this path does not take that method"};
    const char *encoding = header(e, MHD_HTTP_HEADER_CONTENT_ENCODING);
    if (encoding && strcasecmp(encoding, "identity") != 0)
        return (failure){415, NULL, "the request is compressed: send it without Content-Encoding"};
    return (failure){0};
}

static void take_body(exchange *e, const char *bytes, size_t size) {
    e->body_bytes += size;
    if (!e->refusal.http_status && e->body_bytes > MAX_BODY_BYTES)
        e->refusal = too_large;
    if (!e->refusal.http_status &&
        !body_charge_add(&e->charge, &e->server->body_bytes, bytes, size))
        e->refusal = no_room;
    if (!e->refusal.http_status) {
        buffer_append(&e->body, bytes, size);
    } else {
        buffer_free(&e->body);
        body_charge_release(&e->charge, &e->server->body_bytes);
    }
}

static void answer(exchange *e) {
    gloam_error error;
    const gloam_status status = e->refusal.http_status ? GLOAM_OK : e->route->answer(e, &error);
    if (e->refusal.http_status || status != GLOAM_OK)
        exchange_refuse(e, e->refusal.http_status ? e->refusal : failure_of(status, &error));
}

/* NULL if there was no memory for it. */
static client_connection *connection_of(struct MHD_Connection *link) {
    return MHD_get_connection_info(link, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

/* Called for the headers, for each piece of the body, and once more. A refusal waits for the body's
 * end, so that the connection can be used again, unless the body is known to be too large. */
static enum MHD_Result on_request(void *self, struct MHD_Connection *link, const char *path,
                                  const char *method, const char *version, const char *piece,
                                  size_t *piece_bytes, void **state) {
    (void)version;
    client_connection *client = connection_of(link);
    exchange *e = *state;
    if (!e) {
        e = *state = client ? exchange_create(self, link, route_at(path)) : NULL;
        if (!e)
            return MHD_NO;
        connection_note_headers(client);
        const char *length = header(e, MHD_HTTP_HEADER_CONTENT_LENGTH);
        e->refusal = judge_headers(e, method);
        e->is_unread = length && strtoull(length, NULL, 10) > MAX_BODY_BYTES;
        if (!e->is_unread)
            return MHD_YES;
        e->refusal = e->refusal.http_status ? e->refusal : too_large;
    } else if (*piece_bytes > 0) {
        connection_note_body(client, *piece_bytes);
        take_body(e, piece, *piece_bytes);
        *piece_bytes = 0;
        return MHD_YES;
    }
    connection_note_received(client);
    e->path = path;
    answer(e);
    return e->http_status ? MHD_YES : MHD_NO;
}

static void on_request_end(void *argument, struct MHD_Connection *link, void **state,
                           enum MHD_RequestTerminationCode why) {
    (void)why;
    server *self = argument;
    exchange *e = *state;
    if (!e)
        return;
    const bool was_large = e->body_bytes >= LARGE_BODY_BYTES, is_unread = e->is_unread;
    body_charge charge = e->charge;
    exchange_free(e);
    *state = NULL;
    body_charge_release(&charge, &self->body_bytes);
    if (was_large)
        os_trim_heaps();
    connection_note_answered(connection_of(link));
    if (is_unread)
        connection_drain(connection_of(link));
}

static void on_connection(void *argument, struct MHD_Connection *link, void **state,
                          enum MHD_ConnectionNotificationCode change) {
    server *self = argument;
    if (change == MHD_CONNECTION_NOTIFY_STARTED) {
        self->n_connections++;
        *state = connection_add(
            self->connections,
            MHD_get_connection_info(link, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
    } else {
        self->n_connections--;
        connection_remove(*state);
    }
}

static void announce(const server *self) {
    const os_address address = os_socket_address(self->socket);
    const char *host = address.host;
    if (self->options.guard.n_keys == 0 && strncmp(host, "127.", 4) != 0 &&
        strcmp(host, "::1") != 0)
        self->options.log("warning: without --api-key, anyone who reaches this address can use it");
    self->options.log(strchr(host, ':') ? "listening on http://[%s]:%s"
                                        : "listening on http://%s:%s",
                      host, address.port);
}

static gloam_status serve(server *self, const atomic_bool *stop, gloam_error *error) {
    os_allow_open_files(MAX_CONNECTIONS + N_REFUSED_CONNECTIONS + N_OTHER_DESCRIPTORS);
    os_let_heaps_shrink();
    os_trim_heaps();
    TRY(connections_create(&self->connections, MAX_CONNECTIONS, self->options.idle_seconds, error));
    TRY(os_socket_listen(self->socket, error));
    if (self->options.on_ready)
        TRY(self->options.on_ready(self->options.user, os_socket_address(self->socket), error));
    // clang-format off
    struct MHD_Daemon *daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC,
        0, NULL, NULL, on_request, self,
        MHD_OPTION_LISTEN_SOCKET, (MHD_socket)self->socket,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)(MAX_CONNECTIONS + N_REFUSED_CONNECTIONS),
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)self->options.idle_seconds,
        MHD_OPTION_THREAD_STACK_SIZE, (size_t)8 << 20, /* JSON is read and written by recursion. */
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, self,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, self,
        MHD_OPTION_END);
    // clang-format on
    if (!daemon)
        return FAIL(error, GLOAM_ERROR_IO, "cannot start the HTTP server: %s", strerror(errno));
    announce(self);
    self->socket = OS_NO_SOCKET;
    server_run_model_loop(self, stop);
    const double deadline = clock_seconds() + LAST_WORDS_SECONDS;
    while (self->n_exchanges > 0 && clock_seconds() < deadline)
        clock_sleep(0.01);
    MHD_stop_daemon(daemon);
    return GLOAM_OK;
}

gloam_status server_run(server *self, const loaded_model *loaded, const atomic_bool *stop,
                        gloam_error *error) {
    const char *name = self->options.alias ? self->options.alias : loaded->model->name;
    gloam_status status = server_attach_model(self, loaded, name, error);
    if (status == GLOAM_OK)
        status = serve(self, stop, error);
    server_detach_model(self);
    return status;
}

gloam_status server_run_catalog(server *self, const model_catalog *catalog, const atomic_bool *stop,
                                gloam_error *error) {
    self->catalog = catalog;
    TRY(switcher_create(&self->switcher, error));
    const gloam_status status = serve(self, stop, error);
    server_detach_model(self);
    return status;
}
