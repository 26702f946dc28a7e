#include "server/exchange.h"

#include <stdlib.h>

#include "base/os/clock.h"
#include "server/translation.h"

/* The chat page may load and fetch only from this server, no other page may frame it, and the
 * browser refuses to read a string as HTML. */
#define CONTENT_POLICY                                                                             \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "              \
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "            \
    "require-trusted-types-for 'script'; trusted-types 'none'"

static const double POLL_SECONDS = 0.1; /* How often a waiting client is checked. */

exchange *exchange_create(server *owner, struct MHD_Connection *connection, const route *path) {
    exchange *self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *self = (exchange){
        .server = owner, .connection = connection, .route = path, .start = clock_seconds()};
    self->response.protocol = path ? path->protocol : &chat_protocol;
    owner->n_exchanges++;
    return self;
}

/* The names of what the request was served without, or NULL. */
static const char *left_out_of(const exchange *self) {
    return json_string_value(json_object_get(self->response.body, "left_out"));
}

static void log_outcome(const exchange *self) {
    const response *r = &self->response;
    const char *path = self->route ? self->route->path : "an unknown path";
    if (left_out_of(self) && self->http_status == MHD_HTTP_OK)
        self->server->options.log("%s: left out: %s", path, left_out_of(self));
    if (r->request && r->request->is_submitted) {
        const token_usage used = response_usage(r);
        self->server->options.log(
            "%s: %d prompt tokens (%d cached), %d generated, %.2f s%s%s", path, used.n_prompt,
            used.n_cached, used.n_generated, clock_seconds() - self->start,
            r->request->status == GLOAM_OK ? "" : "; ", r->request->error.message);
    } else if (self->http_status >= MHD_HTTP_BAD_REQUEST) {
        self->server->options.log("%s: refused with %u", path, self->http_status);
    }
}

void exchange_free(exchange *self) {
    const size_t first = self->response.choice_index;
    /* All are marked first, so that they stop after the same pass. */
    for (size_t i = first; i < self->n_choices_opened; i++)
        exchange_choice(self, i)->request.is_cancelled = true;
    for (size_t i = first; i < self->n_choices_opened; i++)
        runtime_cancel(self->server->runtime, &exchange_choice(self, i)->request);
    log_outcome(self);
    for (size_t i = first; i < self->n_choices_opened; i++)
        request_free(&exchange_choice(self, i)->request);
    image_list_free(&self->images);
    json_decref(self->response.choices);
    json_decref(self->response.body);
    json_decref(self->response.model);
    buffer_free(&self->response.events);
    buffer_free(&self->body);
    if (self->server->switcher)
        switcher_leave(self->server->switcher, &self->ticket);
    self->server->n_exchanges--;
    free(self);
}

static void allow_origin(const exchange *self, struct MHD_Response *answer) {
    const char *origin = MHD_lookup_connection_value(self->connection, MHD_HEADER_KIND, "Origin");
    if (!guard_allows_origin(&self->server->options.guard, origin))
        return;
    MHD_add_response_header(answer, "Access-Control-Allow-Origin", origin);
    MHD_add_response_header(answer, "Access-Control-Expose-Headers", "*");
    MHD_add_response_header(answer, "Vary", "Origin");
    if (!self->route || strcmp(self->route->method, "OPTIONS") != 0)
        return;
    const char *headers = MHD_lookup_connection_value(self->connection, MHD_HEADER_KIND,
                                                      "Access-Control-Request-Headers");
    if (headers)
        MHD_add_response_header(answer, "Access-Control-Allow-Headers", headers);
    MHD_add_response_header(answer, "Access-Control-Allow-Methods", "GET, POST");
    MHD_add_response_header(answer, "Access-Control-Allow-Private-Network", "true");
    MHD_add_response_header(answer, "Access-Control-Max-Age", "600");
}

void exchange_queue(exchange *self, unsigned http_status, const char *content_type,
                    struct MHD_Response *answer) {
    if (!answer)
        return;
    MHD_add_response_header(answer, MHD_HTTP_HEADER_CONTENT_TYPE, content_type);
    MHD_add_response_header(answer, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    MHD_add_response_header(answer, "Content-Security-Policy", CONTENT_POLICY);
    MHD_add_response_header(answer, "X-Content-Type-Options", "nosniff");
    allow_origin(self, answer);
    if (left_out_of(self))
        MHD_add_response_header(answer, "X-Gloam-Left-Out", left_out_of(self));
    if (http_status == MHD_HTTP_SERVICE_UNAVAILABLE) {
        MHD_add_response_header(answer, MHD_HTTP_HEADER_RETRY_AFTER, "1");
        MHD_add_response_header(answer, MHD_HTTP_HEADER_CONNECTION, "close");
    }
    if (http_status == MHD_HTTP_METHOD_NOT_ALLOWED)
        MHD_add_response_header(answer, MHD_HTTP_HEADER_ALLOW, self->route->method);
    if (MHD_queue_response(self->connection, http_status, answer) == MHD_YES)
        self->http_status = http_status;
    MHD_destroy_response(answer);
}

void exchange_send(exchange *self, unsigned http_status, const char *content_type,
                   const buffer *text) {
    if (!text->failed)
        exchange_queue(
            self, http_status, content_type,
            MHD_create_response_from_buffer(text->length, text->data, MHD_RESPMEM_MUST_COPY));
}

void exchange_send_json(exchange *self, unsigned http_status, json_t *value) {
    buffer text = {.failed = !value};
    if (value)
        python_json_write(&text, value);
    exchange_send(self, http_status, "application/json", &text);
    buffer_free(&text);
    json_decref(value);
}

void exchange_refuse(exchange *self, failure why) {
    exchange_send_json(self, why.http_status, self->response.protocol->refusal(why));
}

bool exchange_client_has_left(const exchange *self) {
    return os_socket_peer_has_closed(
        MHD_get_connection_info(self->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
}

void exchange_set_waiting(exchange *self, bool is_waiting) {
    MHD_set_connection_option(self->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                              is_waiting ? 0U : (unsigned)self->server->options.idle_seconds);
}

bool exchange_hold_loaded(exchange *self) {
    return !self->server->catalog || switcher_take_loaded(self->server->switcher, &self->ticket);
}

gloam_status exchange_find_model(buffer *id, exchange *self, const char *name, gloam_error *error) {
    const gloam_status status = self->server->catalog->find(id, name, error);
    if (status == GLOAM_ERROR_INPUT && name)
        self->refusal = (failure){404, "model_not_found", error->message};
    return status;
}

/* The id of the loaded model needs no search of the disk. */
static gloam_status fill_ticket(exchange *self, const char *name, gloam_error *error) {
    model_ticket *ticket = &self->ticket;
    const bool is_loaded =
        name && exchange_hold_loaded(self) && strcmp(buffer_text(&ticket->id), name) == 0;
    switcher_leave(self->server->switcher, ticket);
    if (is_loaded)
        buffer_append_text(&ticket->id, name);
    else
        TRY(exchange_find_model(&ticket->id, self, name, error));
    return buffer_status(&ticket->id, error);
}

gloam_status exchange_hold_model(exchange *self, const char *name, gloam_error *error) {
    if (!self->server->catalog)
        return GLOAM_OK;
    TRY(fill_ticket(self, name && *name ? name : NULL, error));
    exchange_set_waiting(self, true);
    ticket_state state;
    do
        state = switcher_await(self->server->switcher, &self->ticket, POLL_SECONDS);
    while (state == TICKET_WAITING && !exchange_client_has_left(self));
    exchange_set_waiting(self, false);
    if (state == TICKET_REFUSED)
        return FAIL(error, self->ticket.status, "%s", self->ticket.error.message);
    return state == TICKET_ADMITTED ? GLOAM_OK
                                    : FAIL(error, GLOAM_ERROR_CANCELLED, "the client has left");
}

gloam_status exchange_read_body(exchange *self, const request_rules *rules, gloam_error *error) {
    TRY(buffer_status(&self->body, error));
    TRY(request_translate(&self->response.body, rules, view_of_buffer(&self->body), error));
    buffer_free(&self->body);
    return exchange_hold_model(
        self, json_string_value(json_object_get(self->response.body, "model")), error);
}
