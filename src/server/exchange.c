#include "server/exchange.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "engine/engine.h"
#include "server/translation.h"
#include "server/wait.h"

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
    self->response.job = &self->job;
    job_init(&self->job);
    owner->n_exchanges++;
    return self;
}

/* The names of what the request was served without, or NULL. */
static const char *left_out_of(const exchange *self) {
    return json_string_value(json_object_get(self->response.request, "left_out"));
}

static void log_outcome(const exchange *self) {
    const job *work = &self->job;
    const char *path = self->route ? self->route->path : "an unknown path";
    if (left_out_of(self) && self->http_status == MHD_HTTP_OK)
        self->server->options.log("%s: left out: %s", path, left_out_of(self));
    if (self->is_submitted)
        self->server->options.log("%s: %d prompt tokens (%d cached), %d generated, %.2f s%s%s",
                                  path, work->n_prompt, work->n_cached, work->n_generated,
                                  clock_seconds() - self->start,
                                  work->status == GLOAM_OK ? "" : "; ", work->error.message);
    else if (self->http_status >= MHD_HTTP_BAD_REQUEST)
        self->server->options.log("%s: refused with %u", path, self->http_status);
}

void exchange_free(exchange *self) {
    job *work = &self->job;
    work->is_abandoned = true;
    pthread_mutex_lock(&work->lock);
    while (self->is_submitted && !work->is_done)
        pthread_cond_wait(&work->changed, &work->lock);
    pthread_mutex_unlock(&work->lock);
    log_outcome(self);
    job_free(work);
    json_decref(self->response.request);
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

gloam_status exchange_read_request(exchange *self, const request_rules *rules, gloam_error *error) {
    TRY(buffer_status(&self->body, error));
    TRY(request_translate(&self->response.request, rules, view_of_buffer(&self->body), error));
    buffer_free(&self->body);
    return GLOAM_OK;
}

gloam_status exchange_read_job(exchange *self, size_t n_extra_tokens, gloam_error *error) {
    const parameter_defaults *defaults = &self->server->options.defaults;
    self->encoder = (prompt_encoder){.tokenizer = defaults->tokenizer,
                                     self->server->turns,
                                     engine_plan_of(self->server->engine)->context,
                                     n_extra_tokens};
    return self->response.protocol->read(&self->job, self->response.request, defaults,
                                         &self->encoder, error);
}

/* Called once the job is done, and before the client has the end of the reply. */
static void remember_turn(const exchange *self) {
    const job *work = &self->job;
    if (work->status == GLOAM_OK && work->finish == FINISH_CALLS && !work->ignores_stop_tokens)
        prompt_remember_turn(&self->encoder, &work->tokens, &work->transcript);
}

/* libmicrohttpd notices a closed connection only when it writes to it. */
static bool client_has_left(exchange *self) {
    if (clock_seconds() < self->next_look)
        return false;
    self->next_look = clock_seconds() + LOOK_SECONDS;
    const int socket =
        MHD_get_connection_info(self->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    const ssize_t n = recv(socket, &(char){0}, 1, MSG_PEEK | MSG_DONTWAIT);
    return n == 0 || (n < 0 && errno != EAGAIN && errno != EINTR);
}

/* With the job's lock held. The scheduler hears of a lost rank only after its pass, which mpirun
 * does not wait for. */
static bool is_stranded(const exchange *self, gloam_error *why) {
    return !self->job.is_done && engine_is_broken(self->server->engine, why);
}

/* Waits until there are events to send. False if the client has left. */
static bool await_events(exchange *self) {
    response *r = &self->response;
    const double deadline = clock_seconds() + KEEP_ALIVE_SECONDS;
    while (r->events.length == 0 && !r->events.failed && !client_has_left(self)) {
        pthread_mutex_lock(&self->job.lock);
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
            wait_briefly(&self->job.changed, &self->job.lock, LOOK_SECONDS);
        pthread_mutex_unlock(&self->job.lock);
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
    job *work = &self->job;
    bool is_done = false, is_lost = false;
    /* Waiting for the model is not idling. */
    MHD_set_connection_option(self->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    while (!is_done && !is_lost && !client_has_left(self)) {
        pthread_mutex_lock(&work->lock);
        if (!work->is_done)
            wait_briefly(&work->changed, &work->lock, LOOK_SECONDS);
        is_done = work->is_done;
        is_lost = is_stranded(self, error);
        pthread_mutex_unlock(&work->lock);
    }
    MHD_set_connection_option(self->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)self->server->options.idle_seconds);
    if (is_lost)
        return GLOAM_ERROR_IO;
    if (is_done && work->status != GLOAM_OK)
        return FAIL(error, work->status, "%s", work->error.message);
    if (is_done) {
        remember_turn(self);
        exchange_send_json(self, MHD_HTTP_OK, self->response.protocol->whole(&self->response));
    }
    return GLOAM_OK;
}

static gloam_status submit(exchange *self, gloam_error *error) {
    job *work = &self->job;
    const int32_t context = engine_plan_of(self->server->engine)->context;
    TRY(exchange_read_job(self, 0, error));
    if (work->n_prompt > context)
        return FAIL(error, GLOAM_ERROR_CONTEXT, "prompt is too long: %d tokens > %d maximum",
                    work->n_prompt, context);
    TRY(scheduler_submit(self->server->scheduler, work, error));
    self->is_submitted = true;
    return GLOAM_OK;
}

gloam_status exchange_generate(exchange *self, gloam_error *error) {
    response *r = &self->response;
    TRY(exchange_read_request(self, r->protocol->rules, error));
    uint8_t id[sizeof r->id / 2];
    randombytes_buf(id, sizeof id);
    sodium_bin2hex(r->id, sizeof r->id, id, sizeof id);
    r->created = time(NULL);
    json_t *asked_for = json_object_get(r->request, "model");
    r->model = json_is_string(asked_for) && json_string_length(asked_for) <= MAX_MODEL_NAME_BYTES
                   ? json_incref(asked_for)
                   : json_copy(self->server->model_name);
    const gloam_status status = submit(self, error);
    if (status == GLOAM_ERROR_CONTEXT && self->job.is_streamed && r->protocol->streams_overflow)
        job_end(&self->job, status, error);
    else
        TRY(status);
    if (!self->job.is_streamed)
        return answer_whole(self, error);
    queue(self, MHD_HTTP_OK, "text/event-stream",
          MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_stream, self,
                                            NULL));
    return GLOAM_OK;
}
