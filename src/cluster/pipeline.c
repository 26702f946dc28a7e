#include "cluster/pipeline.h"

#include <stdlib.h>
#include <string.h>

#include "executor/passes.h"

/* ---- Messages ---- */

typedef enum {
    MESSAGE_LOAD,
    MESSAGE_WAIT,  /* It returns to rank 0 once every stage has done all that came before. */
    MESSAGE_CACHE, /* The data of `from` follows. For CACHE_READ, each stage adds its bytes. */
    /* The list of its rows follows (executor/passes.h). For the first stage, so do its images'
     * embeddings. For the others, the stream does, and the indexer's selection if the next layer
     * is Shared. */
    MESSAGE_PASS
} message_kind;

typedef struct {
    message_kind kind;
    pass_kind pass;
    int32_t n_rows;
    cache_command command; /* Its pointers mean nothing to the receiver. */
} message_header;

static message_header header_of(const buffer *message) {
    return *(const message_header *)(const void *)message->data;
}

static const void *data_of(const buffer *message) {
    return message->data + sizeof(message_header);
}

/* A stage forwards a message that returns to rank 0 after carrying it out, and any other before. */
static bool returns(message_header header) {
    return header.kind == MESSAGE_WAIT || header.kind == MESSAGE_PASS ||
           (header.kind == MESSAGE_CACHE && header.command.action == CACHE_READ);
}

static void send_on(rank_link *link, buffer *message) {
    link_send(link, (link_rank(link) + 1) % link_size(link), message);
}

static gloam_status receive(rank_link *link, buffer *message, gloam_error *error) {
    return link_receive(link, (link_rank(link) + link_size(link) - 1) % link_size(link), message,
                        error);
}

/* Returns how many of a cache unit's bytes belong to earlier stages. Theirs come first. */
static size_t earlier_bytes(const stage_summary *stages, const worker *own,
                            const cache_command *command) {
    const bool is_divided = command->action == CACHE_WRITE || command->action == CACHE_READ;
    size_t bytes = 0;
    for (; is_divided && stages->plan.layers.first < own->plan.layers.first; stages++)
        bytes += cache_command_bytes(command, &stages->cache_sizes);
    return bytes;
}

/* ---- The activations between two stages ---- */

typedef struct {
    void *address;
    size_t bytes;
} activation_array;

enum { MAX_ARRAYS = 3 };

/* Lists the arrays that a pass carries across the cut before `layer`, and returns their number. */
static size_t list_arrays(activation_array arrays[MAX_ARRAYS], const worker *own, int32_t layer,
                          const buffer *message) {
    const message_header header = header_of(message);
    const model_config *config = &own->model->config;
    const selection *selected = &own->buffers.activations.selected;
    const size_t column = header.n_rows * sizeof(float);
    arrays[0] = (activation_array){config->n_streams > 1 ? own->buffers.activations.streams
                                                         : own->buffers.streams[header.pass],
                                   column * config->n_streams * config->width};
    arrays[1] = (activation_array){selected->positions, column * config->index_top_k};
    arrays[2] = (activation_array){selected->counts, column};
    const bool shares = config->layers[layer].indexer == INDEXER_SHARED &&
                        pass_length(data_of(message), header.n_rows) > config->index_top_k;
    return layer == 0 ? 0 : shares ? MAX_ARRAYS : 1;
}

static size_t bytes_before_arrays(const buffer *message) {
    return sizeof(message_header) + pass_row_bytes(header_of(message).n_rows);
}

static void take_activations(worker *own, const buffer *message) {
    activation_array arrays[MAX_ARRAYS];
    const size_t n_arrays = list_arrays(arrays, own, own->plan.layers.first, message);
    const char *next = message->data + bytes_before_arrays(message);
    for (size_t i = 0; i < n_arrays; next += arrays[i++].bytes)
        own->backend->write(own->backend, arrays[i].address, next, arrays[i].bytes);
}

/* Replaces the activations in the message by this stage's. */
static gloam_status give_activations(buffer *message, worker *own, rank_link *link,
                                     gloam_error *error) {
    activation_array arrays[MAX_ARRAYS];
    const size_t n_arrays = list_arrays(arrays, own, own->plan.layers.end, message);
    size_t bytes = bytes_before_arrays(message);
    for (size_t i = 0; i < n_arrays; i++)
        bytes += arrays[i].bytes;
    buffer received = *message;
    *message = link_borrow(link, bytes);
    buffer_append(message, received.data, bytes_before_arrays(&received));
    link_recycle(link, &received);
    for (size_t i = 0; i < n_arrays; i++) {
        void *room = buffer_extend(message, arrays[i].bytes);
        if (!room)
            return FAIL_MEMORY(error);
        TRY(own->backend->read(own->backend, room, arrays[i].address, arrays[i].bytes, error));
    }
    return GLOAM_OK;
}

/* ---- Following ---- */

static gloam_status apply_own_part(worker *own, const stage_summary *stages, buffer *message,
                                   gloam_error *error) {
    cache_command command = header_of(message).command;
    if (command.action != CACHE_READ) {
        command.from = (const char *)data_of(message) + earlier_bytes(stages, own, &command);
        return worker_apply(own, command, error);
    }
    command.to = buffer_extend(message, cache_command_bytes(&command, &own->buffers.cache.sizes));
    return command.to ? worker_apply(own, command, error) : FAIL_MEMORY(error);
}

static gloam_status carry_out(worker *own, rank_link *link, const stage_summary *stages,
                              buffer *message, gloam_error *error) {
    const message_header header = header_of(message);
    switch (header.kind) {
    case MESSAGE_LOAD: return worker_load(own, error);
    case MESSAGE_WAIT: return own->backend->finish(own->backend, error);
    case MESSAGE_CACHE: return apply_own_part(own, stages, message, error);
    case MESSAGE_PASS:
        take_activations(own, message);
        TRY(pass_start_rows(own, header.pass, data_of(message), header.n_rows,
                            message->data + bytes_before_arrays(message), error));
        TRY(give_activations(message, own, link, error));
        return model_check_files(own->model, error);
    }
    return FAIL(error, GLOAM_ERROR_IO, "message %d is unknown", (int)header.kind);
}

static gloam_status follow_message(worker *own, rank_link *link, const stage_summary *stages,
                                   buffer *message, gloam_error *error) {
    TRY(receive(link, message, error));
    const bool is_returned = returns(header_of(message));
    if (!is_returned && link_rank(link) + 1 < link_size(link)) {
        buffer copy = {0};
        buffer_append(&copy, message->data, message->length);
        send_on(link, &copy);
    }
    TRY(carry_out(own, link, stages, message, error));
    if (is_returned)
        send_on(link, message);
    return GLOAM_OK;
}

gloam_status pipeline_follow(worker *own, rank_link *link, const stage_summary *stages,
                             gloam_error *error) {
    gloam_status status = GLOAM_OK;
    while (status == GLOAM_OK) {
        buffer message = {0};
        status = follow_message(own, link, stages, &message, error);
        buffer_free(&message);
    }
    return status;
}

/* ---- Leading ---- */

typedef struct {
    executor base;
    rank_link *link;
    int32_t n_away; /* Passes that are still with the other stages. */
    /* Passes that have returned before their batch is finished, the oldest first. */
    int32_t n_returned;
    buffer returned[]; /* There are two for each stage. */
} pipeline;

static void send_message(pipeline *self, message_header header, const void *data, size_t bytes) {
    buffer message = {0};
    buffer_append(&message, &header, sizeof header);
    buffer_append(&message, data, bytes);
    send_on(self->link, &message);
}

static gloam_status receive_pass(pipeline *self, gloam_error *error) {
    TRY(receive(self->link, &self->returned[self->n_returned], error));
    self->n_away--;
    self->n_returned++;
    return GLOAM_OK;
}

/* Sends a message that returns, and waits for its data. Those sent before it return first. */
static gloam_status ask(void *data, pipeline *self, message_header header, gloam_error *error) {
    buffer reply;
    send_message(self, header, NULL, 0);
    while (self->n_away > 0)
        TRY(receive_pass(self, error));
    TRY(receive(self->link, &reply, error));
    if (data)
        memcpy(data, data_of(&reply), reply.length - sizeof header);
    link_recycle(self->link, &reply);
    return GLOAM_OK;
}

static gloam_status wait_for_stages(pipeline *self, gloam_error *error) {
    return ask(NULL, self, (message_header){.kind = MESSAGE_WAIT}, error);
}

/* A failure to send is reported by the next message that returns. */
static gloam_status apply(cache_storage *storage, cache_command command, gloam_error *error) {
    pipeline *self = (pipeline *)storage;
    worker *own = self->base.worker;
    const message_header header = {MESSAGE_CACHE, .command = command};
    const size_t n_earlier = earlier_bytes(self->base.stages, own, &command);
    if (command.action == CACHE_READ) {
        TRY(ask(command.to, self, header, error));
        command.to = (char *)command.to + n_earlier;
    } else if (command.action == CACHE_WRITE) {
        send_message(self, header, command.from, n_earlier);
        command.from = (const char *)command.from + n_earlier;
    } else {
        send_message(self, header, command.from, cache_command_bytes(&command, &storage->sizes));
    }
    TRY(worker_apply(own, command, error));
    return command.action == CACHE_FILL ? wait_for_stages(self, error) : GLOAM_OK;
}

static gloam_status load(executor *base, gloam_error *error) {
    pipeline *self = (pipeline *)base;
    send_message(self, (message_header){.kind = MESSAGE_LOAD}, NULL, 0);
    TRY(worker_load(base->worker, error));
    return wait_for_stages(self, error);
}

/* To the earlier stages, the check of a round's drafts is a plain decode pass. */
static gloam_status start(executor *base, batch *current, gloam_error *error) {
    pipeline *self = (pipeline *)base;
    if (current->n_drafts > 0)
        TRY(pass_draft(base->worker, current, error));
    for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
        const int32_t n_rows = current->n_rows[pass];
        if (n_rows == 0)
            continue;
        const message_header header = {MESSAGE_PASS, pass, .n_rows = n_rows};
        buffer message = {0};
        buffer_append(&message, &header, sizeof header);
        buffer_append(&message, pass_list_rows(base->worker, current, pass),
                      pass_row_bytes(n_rows));
        if (pass == PASS_PREFILL)
            buffer_append(&message, current->embeddings.data, current->embeddings.length);
        send_on(self->link, &message);
        self->n_away++;
    }
    return GLOAM_OK;
}

/* Puts the activations of the oldest pass in the worker's buffers. */
static gloam_status take_pass(pipeline *self, gloam_error *error) {
    if (self->n_returned == 0)
        TRY(receive_pass(self, error));
    take_activations(self->base.worker, &self->returned[0]);
    link_recycle(self->link, &self->returned[0]);
    memmove(self->returned, self->returned + 1, --self->n_returned * sizeof *self->returned);
    return GLOAM_OK;
}

static gloam_status finish(executor *base, batch *current, gloam_error *error) {
    gloam_status status = GLOAM_OK;
    for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++) {
        if (current->n_rows[pass] == 0)
            continue;
        /* This happens after a failure too, to stay in step. */
        TRY(take_pass((pipeline *)base, error));
        if (status == GLOAM_OK)
            status = pass_start(base->worker, current, pass, error);
    }
    return status == GLOAM_OK ? pass_finish(base->worker, current, error) : status;
}

static gloam_status link_health(executor *base, gloam_error *error) {
    return link_status(((pipeline *)base)->link, error);
}

static void close_pipeline(executor *base) {
    pipeline *self = (pipeline *)base;
    if (self->n_away > 0)
        wait_for_stages(self, NULL);
    for (int32_t i = 0; i < self->n_returned; i++)
        buffer_free(&self->returned[i]);
    worker_close(base->worker);
    free(self);
}

gloam_status pipeline_open(executor **opened, worker *own, rank_link *link,
                           const stage_summary *stages, gloam_error *error) {
    const size_t n_stages = link_size(link);
    pipeline *self = calloc(1, sizeof *self + 2 * n_stages * sizeof *self->returned);
    if (!self) {
        worker_close(own);
        return FAIL_MEMORY(error);
    }
    self->link = link;
    self->base = (executor){.storage.apply = apply,
                            .worker = own,
                            .stages = stages,
                            .load = load,
                            .start = start,
                            .finish = finish,
                            .status = link_health,
                            .close = close_pipeline};
    cache_sizes *sizes = &self->base.storage.sizes;
    for (const stage_summary *stage = stages; stage < stages + n_stages; stage++) {
        for (int32_t n = 0; n <= PAGE_ROWS; n++)
            sizes->page[n] += stage->cache_sizes.page[n];
        sizes->state += stage->cache_sizes.state;
    }
    *opened = &self->base;
    return GLOAM_OK;
}
