/* Public requests and their events. */
#include <stdlib.h>

#include "api/engine.h"
#include "api/options.h"

struct gloam_request {
    gloam_engine *owner;
    runtime_request inner;
    void *user;
    bool is_listed;
    TAILQ_ENTRY(gloam_request) link;
};

static gloam_status submit(gloam_request *self, const int32_t *prompt, size_t n_prompt,
                           const gloam_request_options *options, gloam_error *error) {
    const gloam_model *model = self->owner->model;
    runtime_request *inner = &self->inner;
    gloam_request_options wanted;
    TRY(options_read(&wanted, sizeof wanted, options, error));
    if (wanted.max_tokens < 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "max_tokens must be 0 or more");
    self->user = wanted.user;
    inner->max_tokens = wanted.max_tokens > 0 ? wanted.max_tokens : -1;
    if (wanted.cache_salt)
        inner->scope = digest_extend_text(inner->scope, wanted.cache_salt);
    TRY(api_begin_request(inner, self->owner, prompt, n_prompt, wanted.sampling, error));
    const request_options rules = {wanted.stop_strings, wanted.n_stop_strings, wanted.json_schema,
                                   wanted.grammar, .is_raw = false};
    TRY(request_set_up(inner, model->tokenizer, model->chat_format, &rules, error));
    return runtime_submit(self->owner->runtime, inner, error);
}

gloam_status gloam_request_submit(gloam_request **submitted, gloam_engine *owner,
                                  const int32_t *prompt, size_t n_prompt,
                                  const gloam_request_options *options, gloam_error *error) {
    *submitted = NULL;
    gloam_request *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (gloam_request){.owner = owner};
    request_init(&self->inner);
    const gloam_status status = submit(self, prompt, n_prompt, options, error);
    if (status != GLOAM_OK) {
        gloam_request_close(self);
        return status;
    }
    TAILQ_INSERT_TAIL(&owner->requests, self, link);
    self->is_listed = true;
    *submitted = self;
    return GLOAM_OK;
}

static void unlist(gloam_request *self) {
    if (self->is_listed)
        TAILQ_REMOVE(&self->owner->requests, self, link);
    self->is_listed = false;
}

void gloam_request_close(gloam_request *self) {
    if (!self)
        return;
    unlist(self);
    runtime_cancel(self->owner->runtime, &self->inner);
    request_free(&self->inner);
    free(self);
}

static gloam_finish finish_of(const runtime_request *inner) {
    static const gloam_finish reasons[] = {[FINISH_STOP] = GLOAM_FINISH_STOP,
                                           [FINISH_STOP_STRING] = GLOAM_FINISH_STOP_STRING,
                                           [FINISH_CALLS] = GLOAM_FINISH_STOP,
                                           [FINISH_LENGTH] = GLOAM_FINISH_LENGTH,
                                           [FINISH_CONTEXT] = GLOAM_FINISH_CONTEXT};
    return inner->status == GLOAM_OK ? reasons[inner->finish] : GLOAM_FINISH_ERROR;
}

/* False if the request has no event for now. */
static bool take_event(gloam_event *event, gloam_request *self) {
    runtime_request *inner = &self->inner;
    request_event next;
    do {
        if (!request_next_event(&next, inner))
            return false;
    } while (next.kind != EVENT_TEXT && next.kind != EVENT_END);
    *event = (gloam_event){.kind = GLOAM_EVENT_END,
                           .request = self,
                           .user = self->user,
                           .text = next.text.bytes,
                           .length = next.text.length,
                           .tokens = inner->tokens.ids + inner->n_prompt,
                           .n_tokens = (size_t)inner->n_generated,
                           .n_cached = (size_t)inner->n_cached};
    if (next.kind == EVENT_TEXT) {
        const bool is_reasoning = inner->transcript.blocks[next.block].kind == BLOCK_REASONING;
        event->kind = is_reasoning ? GLOAM_EVENT_REASONING : GLOAM_EVENT_TEXT;
        return true;
    }
    event->finish = finish_of(inner);
    event->status = inner->status;
    event->text = inner->error.message;
    event->length = strlen(event->text);
    unlist(self);
    return true;
}

/* Requests take turns: each one that is asked goes to the end of the list. */
static bool find_event(gloam_engine *self) {
    const gloam_request *first = TAILQ_FIRST(&self->requests);
    do {
        gloam_request *asked = TAILQ_FIRST(&self->requests);
        TAILQ_REMOVE(&self->requests, asked, link);
        TAILQ_INSERT_TAIL(&self->requests, asked, link);
        if (take_event(&self->event, asked))
            return true;
    } while (TAILQ_FIRST(&self->requests) != first);
    return false;
}

gloam_status gloam_engine_next_event(const gloam_event **event, gloam_engine *self,
                                     gloam_error *error) {
    *event = NULL;
    if (TAILQ_EMPTY(&self->requests))
        return GLOAM_OK;
    while (!find_event(self))
        TRY(api_step(self, error));
    *event = &self->event;
    return GLOAM_OK;
}
