/* What every stage of a pipeline does, and how those before the last follow its orders. */
#include "engine/stage.h"

#include <stdio.h>

#include "base/sizes.h"
#include "engine/orders.h"
#include "engine/state.h"

stage_summary engine_summary(const engine *self) {
    stage_summary summary = {self->network.layers, self->plan,
                             .host_memory = self->backend->host_memory};
    snprintf(summary.backend, sizeof summary.backend, "%s", self->backend->name);
    snprintf(summary.device, sizeof summary.device, "%s", self->backend->device);
    return summary;
}

const ring *engine_ring(const engine *self) {
    return self->ring;
}

int32_t engine_n_stages(const engine *self) {
    return self->ring ? self->ring->n_stages : 1;
}

bool engine_is_broken(const engine *self, gloam_error *why) {
    return self->ring && self->ring->status(self->ring, why) != GLOAM_OK;
}

gloam_status engine_narrow(engine *self, int32_t context, int32_t chunk_rows, int32_t n_pages,
                           gloam_error *error) {
    self->pool_tokens = self->pool_tokens ? n_pages * PAGE_ROWS : 0;
    TRY(plan_for_context(self, context, chunk_rows, error));
    if (self->backend->host_memory)
        self->plan.host_bytes = plan_own_bytes(&self->plan);
    return GLOAM_OK;
}

/* ---- The stream between two stages ---- */

typedef struct {
    void *address;
    size_t bytes;
} region;

enum { N_STREAM_REGIONS = 3 };

/* What a pass carries across the cut before `layer`; returns how many regions that is. */
static size_t list_stream(region regions[N_STREAM_REGIONS], const engine *self, int32_t layer,
                          order pass) {
    const model_config *config = &self->model->config;
    const activations *buffers = &self->network.buffers;
    const size_t column = pass.count * sizeof(float);
    regions[0] = (region){buffers->x, column * config->width};
    regions[1] = (region){buffers->selected.positions, column * config->index_top_k};
    regions[2] = (region){buffers->selected.counts, column};
    const bool shares =
        config->layers[layer].indexer == INDEXER_SHARED && pass.length > config->index_top_k;
    return layer == 0 ? 0 : shares ? N_STREAM_REGIONS : 1;
}

void stage_take_stream(engine *self, const buffer *message) {
    const order pass = order_of(message);
    region regions[N_STREAM_REGIONS];
    const size_t n_regions = list_stream(regions, self, self->network.layers.first, pass);
    const char *next = message->data + sizeof pass + order_input_bytes(pass);
    for (size_t i = 0; i < n_regions; next += regions[i++].bytes)
        self->backend->write(self->backend, regions[i].address, next, regions[i].bytes);
}

static gloam_status give_stream(buffer *message, engine *self, gloam_error *error) {
    const order pass = order_of(message);
    region regions[N_STREAM_REGIONS];
    const size_t n_regions = list_stream(regions, self, self->network.layers.end, pass);
    size_t bytes = sizeof pass + order_input_bytes(pass);
    for (size_t i = 0; i < n_regions; i++)
        bytes += regions[i].bytes;
    buffer received = *message;
    *message = self->ring->borrow(self->ring, bytes);
    buffer_append(message, received.data, sizeof pass + order_input_bytes(pass));
    self->ring->recycle(self->ring, &received);
    for (size_t i = 0; i < n_regions; i++) {
        void *room = buffer_extend(message, regions[i].bytes);
        if (!room)
            return FAIL_MEMORY(error);
        TRY(self->backend->read(self->backend, room, regions[i].address, regions[i].bytes, error));
    }
    return GLOAM_OK;
}

/* ---- Following ---- */

static gloam_status run_pass(engine *self, buffer *message, gloam_error *error) {
    const order pass = order_of(message);
    const bool decodes = pass.kind == ORDER_DECODE;
    const job work = {decodes ? JOB_DECODE : JOB_CHUNK, pass.count, .length = pass.length};
    self->backend->write(self->backend, decodes ? self->io->tokens : self->chunk_inputs,
                         message->data + sizeof pass, order_input_bytes(pass));
    stage_take_stream(self, message);
    TRY(passes_run(self, work, 0, error));
    TRY(give_stream(message, self, error));
    return model_check_files(self->model, error);
}

static gloam_status obey(engine *self, buffer *message, gloam_error *error) {
    const order given = order_of(message);
    char *data = message->data + sizeof given;
    switch (given.kind) {
    case ORDER_LOAD: return engine_load(self, error);
    case ORDER_TABLE:
        self->backend->write(self->backend, self->page_tables + given.at, data,
                             given.count * sizeof(int32_t));
        return GLOAM_OK;
    case ORDER_COPY_PAGE: page_copy(self, given.at, given.source); return GLOAM_OK;
    case ORDER_WRITE_PAGE:
        page_write(self, given.at, data + given.count * engine_earlier_bytes(self), given.count);
        return GLOAM_OK;
    case ORDER_FILL: {
        const sequence text = {self, .pages = (int32_t *)(void *)data, .n_pages = given.count};
        return pages_fill(&text, &(uint64_t){given.seed}, error);
    }
    case ORDER_WAIT: return self->backend->finish(self->backend, error);
    case ORDER_READ_PAGE:
        data = buffer_extend(message, given.count * self->plan.cache_bytes_per_token);
        return data ? page_read(data, self, given.at, given.count, error) : FAIL_MEMORY(error);
    case ORDER_DECODE:
    case ORDER_CHUNK: return run_pass(self, message, error);
    }
    return FAIL(error, GLOAM_ERROR_IO, "order %d is unknown", (int)given.kind);
}

static gloam_status follow_order(engine *self, buffer *message, gloam_error *error) {
    ring *others = self->ring;
    TRY(others->receive(others, message, error));
    const bool returns = order_of(message).kind >= ORDER_WAIT;
    const bool leader_is_next =
        self->network.layers.end == others->stages[others->n_stages - 1].layers.first;
    if (!returns && !leader_is_next) {
        buffer copy = {0};
        buffer_append(&copy, message->data, message->length);
        others->send(others, &copy);
    }
    TRY(obey(self, message, error));
    if (returns)
        others->send(others, message);
    return GLOAM_OK;
}

gloam_status engine_follow(engine *self, gloam_error *error) {
    gloam_status status = GLOAM_OK;
    while (status == GLOAM_OK) {
        buffer message = {0};
        status = follow_order(self, &message, error);
        buffer_free(&message);
    }
    return status;
}
