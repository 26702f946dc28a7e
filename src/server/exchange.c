#include "server/exchange.h"

#include <sodium.h>
#include <stdlib.h>
#include <time.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "engine/engine.h"
#include "server/translation.h"

#define KEEP_ALIVE_SECONDS 2.0
#define LOOK_SECONDS 0.05

/* The page loads and asks only this server, no other page may frame it, and the browser refuses to
 * read a string as HTML. */
#define CONTENT_POLICY                                                                             \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "                    \
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "            \
    "require-trusted-types-for 'script'; trusted-types 'none'"

enum {
    STREAM_BLOCK_BYTES = 16 << 10,
    MAX_MODEL_NAME_BYTES = 256 /* every event repeats it */
};

exchange *exchange_create(server *owner, struct MHD_Connection *connection, const route *path) {
    exchange *self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *self = (exchange){
        .server = owner, .connection = connection, .route = path, .start = clock_seconds()};
    self->response.protocol = path ? path->protocol : &chat_protocol;
    self->response.request = &self->request;
    request_init(&self->request);
    owner->n_exchanges++;
    return self;
}

/* The names of what the request was served without, or NULL. */
static const char *left_out_of(const exchange *self) {
    return json_string_value(json_object_get(self->response.body, "left_out"));
}

static void log_outcome(const exchange *self) {
    const runtime_request *request = &self->request;
    const char *path = self->route ? self->route->path : "an unknown path";
    if (left_out_of(self) && self->http_status == MHD_HTTP_OK)
        self->server->options.log("%s: left out: %s", path, left_out_of(self));
    if (request->is_submitted)
        self->server->options.log("%s: %d prompt tokens (%d cached), %d generated, %.2f s%s%s",
                                  path, request->n_prompt, request->n_cached, request->n_generated,
                                  clock_seconds() - self->start,
                                  request->status == GLOAM_OK ? "" : "; ", request->error.message);
    else if (self->http_status >= MHD_HTTP_BAD_REQUEST)
        self->server->options.log("%s: refused with %u", path, self->http_status);
}

void exchange_free(exchange *self) {
    runtime_request *request = &self->request;
    runtime_cancel(self->server->runtime, request);
    log_outcome(self);
    request_free(request);
    json_decref(self->response.body);
    json_decref(self->response.model);
    buffer_free(&self->response.events);
    buffer_free(&self->body);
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

static void queue(exchange *self, unsigned http_status, const char *content_type,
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
        queue(self, http_status, content_type,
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

gloam_status exchange_read_body(exchange *self, const request_rules *rules, gloam_error *error) {
    TRY(buffer_status(&self->body, error));
    TRY(request_translate(&self->response.body, rules, view_of_buffer(&self->body), error));
    buffer_free(&self->body);
    return GLOAM_OK;
}

gloam_status exchange_read_request(exchange *self, size_t n_extra_tokens, gloam_error *error) {
    const parameter_defaults *defaults = &self->server->options.defaults;
    self->encoder = (prompt_encoder){.tokenizer = defaults->tokenizer,
                                     self->server->turns,
                                     engine_plan_of(self->server->engine)->context,
                                     n_extra_tokens};
    return self->response.protocol->read(&self->request, self->response.body, defaults,
                                         &self->encoder, error);
}

/* Called once the request is done, and before the client has the end of the reply. */
static void remember_turn(const exchange *self) {
    const runtime_request *request = &self->request;
    if (request->status == GLOAM_OK && request->finish == FINISH_CALLS &&
        !request->ignores_stop_tokens)
        prompt_remember_turn(&self->encoder, &request->tokens, &request->transcript);
}

/* libmicrohttpd notices a closed connection only when it writes to it. */
static bool client_has_left(exchange *self) {
    if (clock_seconds() < self->next_look)
        return false;
    self->next_look = clock_seconds() + LOOK_SECONDS;
    return os_socket_peer_has_closed(
        MHD_get_connection_info(self->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
}

/* With the request's lock held. The runtime hears of a lost rank only after its pass, which mpirun
 * does not wait for. */
static bool is_stranded(const exchange *self, gloam_error *why) {
    return !self->request.is_done && engine_is_broken(self->server->engine, why);
}

/* Waits until there are events to send. False if the client has left. */
static bool await_events(exchange *self) {
    response *r = &self->response;
    const double deadline = clock_seconds() + KEEP_ALIVE_SECONDS;
    while (r->events.length == 0 && !r->events.failed && !client_has_left(self)) {
        os_lock(&self->request.lock);
        response_update(r);
        if (r->has_ended)
            remember_turn(self);
        gloam_error why;
        if (is_stranded(self, &why)) {
            r->protocol->fail(r, failure_of(GLOAM_ERROR_IO, &why));
            r->has_ended = true;
        }
        if (r->events.length == 0 && clock_seconds() > deadline)
            r->protocol->keep_alive(r);
        if (r->events.length == 0)
            runtime_wait(&self->request, LOOK_SECONDS);
        os_unlock(&self->request.lock);
    }
    return r->events.length > 0 && !r->events.failed;
}

static ssize_t read_stream(void *argument, uint64_t position, char *out, size_t room) {
    (void)position;
    exchange *self = argument;
    buffer *events = &self->response.events;
    if (self->n_flushed == events->length) {
        if (self->response.has_ended)
            return MHD_CONTENT_READER_END_OF_STREAM;
        buffer_truncate(events, 0);
        self->n_flushed = 0;
        if (!await_events(self))
            return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    const size_t n = MIN(room, events->length - self->n_flushed);
    memcpy(out, events->data + self->n_flushed, n);
    self->n_flushed += n;
    return (ssize_t)n;
}

static gloam_status answer_whole(exchange *self, gloam_error *error) {
    runtime_request *request = &self->request;
    bool is_done = false, is_lost = false;
    /* Waiting for the model is not idling. */
    MHD_set_connection_option(self->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    while (!is_done && !is_lost && !client_has_left(self)) {
        os_lock(&request->lock);
        runtime_wait(request, LOOK_SECONDS);
        is_done = request->is_done;
        is_lost = is_stranded(self, error);
        os_unlock(&request->lock);
    }
    MHD_set_connection_option(self->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)self->server->options.idle_seconds);
    if (is_lost)
        return GLOAM_ERROR_IO;
    if (is_done && request->status != GLOAM_OK)
        return FAIL(error, request->status, "%s", request->error.message);
    if (is_done) {
        remember_turn(self);
        exchange_send_json(self, MHD_HTTP_OK, self->response.protocol->whole(&self->response));
    }
    return GLOAM_OK;
}

gloam_status exchange_generate(exchange *self, gloam_error *error) {
    response *r = &self->response;
    TRY(exchange_read_body(self, r->protocol->rules, error));
    uint8_t id[sizeof r->id / 2];
    randombytes_buf(id, sizeof id);
    sodium_bin2hex(r->id, sizeof r->id, id, sizeof id);
    r->created = time(NULL);
    json_t *asked_for = json_object_get(r->body, "model");
    r->model = json_is_string(asked_for) && json_string_length(asked_for) <= MAX_MODEL_NAME_BYTES
                   ? json_incref(asked_for)
                   : json_copy(self->server->model_name);
    gloam_status status = exchange_read_request(self, 0, error);
    if (status == GLOAM_OK)
        status = runtime_submit(self->server->runtime, &self->request, error);
    if (status == GLOAM_ERROR_CONTEXT && self->request.is_streamed && r->protocol->streams_overflow)
        request_end(&self->request, status, error);
    else
        TRY(status);
    if (!self->request.is_streamed)
        return answer_whole(self, error);
    queue(self, MHD_HTTP_OK, "text/event-stream",
          MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_stream, self,
                                            NULL));
    return GLOAM_OK;
}
