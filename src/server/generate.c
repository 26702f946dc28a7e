/* A body may ask for several choices. Each is a request of its own: a few run at once and share
 * their prompt through the prefix cache, and their output is sent one choice after another. */
#include "server/generate.h"

#include <sodium.h>
#include <time.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "engine/engine.h"

static const double KEEP_ALIVE_SECONDS = 2;
static const double POLL_SECONDS = 0.05; /* How often the client is checked. */

enum {
    STREAM_BLOCK_BYTES = 16 << 10,
    MAX_MODEL_NAME_BYTES = 256 /* Every event repeats it. */
};

gloam_status generate_read_request(exchange *self, size_t n_extra_tokens, gloam_error *error) {
    server *owner = self->server;
    const parameter_defaults *defaults = &owner->defaults;
    const size_t index = self->n_choices_opened++;
    open_choice *opened = exchange_choice(self, index);
    request_init(&opened->request);
    opened->request.scope = self->scope;
    opened->encoder = (prompt_encoder){.tokenizer = defaults->tokenizer,
                                       .turns = owner->turns,
                                       .context = engine_plan_of(owner->engine)->context,
                                       .n_extra_tokens = n_extra_tokens,
                                       .model = owner->model,
                                       .images = &self->images,
                                       .decoder_lock = &owner->decoder_lock};
    if (index == 0)
        self->response.request = &opened->request;
    return self->response.protocol->read(&opened->request, self->response.body, index, defaults,
                                         &opened->encoder, error);
}

/* Submits the choices from the present one on, as many as can run together. */
static gloam_status submit_choices(exchange *self, gloam_error *error) {
    const response *r = &self->response;
    const size_t n_at_once =
        MIN(engine_plan_of(self->server->engine)->n_sequences, MAX_OPEN_CHOICES);
    while (self->n_choices_opened < MIN(r->n_choices, r->choice_index + n_at_once)) {
        runtime_request *request = &exchange_choice(self, self->n_choices_opened)->request;
        TRY(generate_read_request(self, 0, error));
        TRY(runtime_submit(self->server->runtime, request, error));
    }
    return GLOAM_OK;
}

/* Frees the present choice, which is done, and goes on to the next. */
static gloam_status advance_choice(exchange *self, gloam_error *error) {
    response *r = &self->response;
    runtime_request *done = r->request;
    response_next_choice(r, &exchange_choice(self, r->choice_index + 1)->request);
    runtime_cancel(self->server->runtime, done);
    request_free(done);
    return submit_choices(self, error);
}

/* Called once the present choice is done, and before the client has the end of it. */
static void remember_turn(exchange *self) {
    const open_choice *done = exchange_choice(self, self->response.choice_index);
    const runtime_request *request = &done->request;
    if (request->status == GLOAM_OK && request->finish == FINISH_CALLS &&
        !request->ignores_stop_tokens)
        prompt_remember_turn(&done->encoder, &request->tokens, &request->transcript);
}

/* libmicrohttpd notices a closed connection only when it writes to it. */
static bool client_has_left(exchange *self) {
    if (clock_seconds() < self->next_poll)
        return false;
    self->next_poll = clock_seconds() + POLL_SECONDS;
    return exchange_client_has_left(self);
}

/* The runtime notices a lost rank only after its pass, and mpirun does not wait for that. So the
 * client is told from here. Call it with the request's lock. */
static gloam_status check_ranks(const exchange *self, gloam_error *error) {
    const bool is_lost =
        !self->response.request->is_done && engine_is_broken(self->server->engine, error);
    return is_lost ? GLOAM_ERROR_IO : GLOAM_OK;
}

/* Appends any new events, or else waits a little for some. */
static gloam_status poll_events(exchange *self, bool needs_keep_alive, gloam_error *error) {
    response *r = &self->response;
    os_lock(&r->request->lock);
    response_update(r);
    const bool is_done = r->request->is_done;
    const gloam_status status = check_ranks(self, error);
    if (r->events.length == 0 && needs_keep_alive)
        r->protocol->keep_alive(r);
    if (r->events.length == 0 && status == GLOAM_OK)
        runtime_wait(r->request, POLL_SECONDS);
    os_unlock(&r->request->lock);
    if (is_done)
        remember_turn(self);
    return is_done && !r->has_ended ? advance_choice(self, error) : status;
}

/* Waits until there are events to send. False if the client has left. */
static bool await_events(exchange *self) {
    response *r = &self->response;
    const double deadline = clock_seconds() + KEEP_ALIVE_SECONDS;
    while (r->events.length == 0 && !r->events.failed && !client_has_left(self)) {
        gloam_error error;
        const gloam_status status = poll_events(self, clock_seconds() > deadline, &error);
        if (status != GLOAM_OK) {
            r->protocol->fail(r, failure_of(status, &error));
            r->has_ended = true;
        }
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

/* Queues nothing if the client has left. */
static gloam_status answer_whole(exchange *self, gloam_error *error) {
    response *r = &self->response;
    while (!client_has_left(self)) {
        os_lock(&r->request->lock);
        runtime_wait(r->request, POLL_SECONDS);
        const bool is_done = r->request->is_done;
        const gloam_status status = check_ranks(self, error);
        os_unlock(&r->request->lock);
        TRY(status);
        if (!is_done)
            continue;
        if (r->request->status != GLOAM_OK)
            return FAIL(error, r->request->status, "%s", r->request->error.message);
        remember_turn(self);
        json_t *so_far = r->protocol->whole(r);
        if (response_is_last_choice(r) || !so_far) {
            exchange_send_json(self, MHD_HTTP_OK, so_far);
            break;
        }
        json_decref(so_far);
        TRY(advance_choice(self, error));
    }
    return GLOAM_OK;
}

static void name_response(response *r, const server *owner) {
    uint8_t id[sizeof r->id / 2];
    randombytes_buf(id, sizeof id);
    sodium_bin2hex(r->id, sizeof r->id, id, sizeof id);
    r->created = time(NULL);
    json_t *asked_for = json_object_get(r->body, "model");
    r->model = json_is_string(asked_for) && json_string_length(asked_for) <= MAX_MODEL_NAME_BYTES
                   ? json_incref(asked_for)
                   : json_copy(owner->model_name);
}

gloam_status generate_answer(exchange *self, gloam_error *error) {
    response *r = &self->response;
    TRY(exchange_read_body(self, r->protocol->rules, error));
    TRY(parameters_count_choices(&r->n_choices, r->body, error));
    name_response(r, self->server);
    gloam_status status = submit_choices(self, error);
    if (status == GLOAM_ERROR_CONTEXT && r->request->is_streamed && r->protocol->streams_overflow)
        request_end(r->request, status, error);
    else
        TRY(status);
    if (r->request->is_streamed) {
        exchange_queue(self, MHD_HTTP_OK, "text/event-stream",
                       MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES,
                                                         read_stream, self, NULL));
        return GLOAM_OK;
    }
    exchange_set_waiting(self, true);
    status = answer_whole(self, error);
    exchange_set_waiting(self, false);
    return status;
}
