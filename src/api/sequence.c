/* A public sequence is a request that advances only while its caller asks for tokens. */
#include <stdlib.h>

#include "api/engine.h"

struct gloam_sequence {
    gloam_engine *owner;
    runtime_request answer;
    int32_t n_given; /* How many of the answer's tokens the caller has had. */
};

gloam_status gloam_sequence_open(gloam_sequence **opened, gloam_engine *owner, gloam_error *error) {
    *opened = NULL;
    if (owner->n_open_sequences == engine_plan_of(owner->inner)->n_sequences)
        return FAIL(error, GLOAM_ERROR_INPUT, "the engine was opened for %d sequences at once",
                    owner->n_open_sequences);
    *opened = malloc(sizeof **opened);
    if (!*opened)
        return FAIL_MEMORY(error);
    (*opened)->owner = owner;
    request_init(&(*opened)->answer);
    owner->n_open_sequences++;
    return GLOAM_OK;
}

/* Its pages go to the prefix cache, where the next prompt finds them. */
static void drop_answer(gloam_sequence *self) {
    runtime_cancel(self->owner->runtime, &self->answer);
    request_free(&self->answer);
    request_init(&self->answer);
}

void gloam_sequence_close(gloam_sequence *self) {
    if (!self)
        return;
    runtime_cancel(self->owner->runtime, &self->answer);
    request_free(&self->answer);
    self->owner->n_open_sequences--;
    free(self);
}

/* Runs until there is a token to give, or the end. After a failure there is no answer. */
static gloam_status await_token(gloam_sequence *self, gloam_error *error) {
    runtime_request *answer = &self->answer;
    gloam_status status = GLOAM_OK;
    answer->is_paused = false;
    while (status == GLOAM_OK && answer->n_generated == self->n_given && !answer->is_done)
        status = api_step(self->owner, error);
    answer->is_paused = true;
    if (answer->n_generated == self->n_given && answer->is_done && answer->status != GLOAM_OK)
        status = FAIL(error, answer->status, "%s", answer->error.message);
    if (status != GLOAM_OK)
        drop_answer(self);
    return status;
}

gloam_status gloam_sequence_start(gloam_sequence *self, const int32_t *prompt, size_t n_prompt,
                                  const gloam_sampling_options *options, gloam_error *error) {
    const gloam_model *model = self->owner->model;
    drop_answer(self);
    self->n_given = 0;
    self->answer.stays_active = true;
    TRY(api_begin_request(&self->answer, self->owner, prompt, n_prompt, options, error));
    TRY(request_set_up(&self->answer, model->tokenizer, model->chat_format,
                       &(request_options){.is_raw = true}, error));
    TRY(runtime_submit(self->owner->runtime, &self->answer, error));
    return await_token(self, error);
}

gloam_status gloam_sequence_next(int32_t *token, gloam_sequence *self, gloam_error *error) {
    const runtime_request *answer = &self->answer;
    *token = GLOAM_END;
    if (!answer->is_submitted)
        return FAIL(error, GLOAM_ERROR_INPUT, "no answer has been started on this sequence");
    TRY(await_token(self, error));
    const bool has_stop_token =
        answer->is_done && answer->status == GLOAM_OK && answer->finish == FINISH_STOP;
    if (self->n_given < answer->n_generated - has_stop_token)
        *token = answer->tokens.ids[answer->n_prompt + self->n_given++];
    else if (!has_stop_token)
        return FAIL(error, GLOAM_ERROR_CONTEXT, "the context of %d tokens is full",
                    engine_plan_of(self->owner->inner)->context);
    return GLOAM_OK;
}
