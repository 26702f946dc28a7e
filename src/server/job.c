#include "server/job.h"

#include <stdlib.h>

#include "base/os/clock.h"
#include "base/sizes.h"

void job_init(job *self) {
    *self = (job){.max_tokens = -1,
                  .n_top_logprobs = NO_LOGPROBS,
                  .lock = PTHREAD_MUTEX_INITIALIZER,
                  .changed = PTHREAD_COND_INITIALIZER};
}

void job_free(job *self) {
    token_list_free(&self->tokens);
    prefix_chain_free(&self->chain);
    steering_free(&self->steering);
    free(self->logits);
    transcript_free(&self->transcript);
    buffer_free(&self->scores);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
}

static gloam_status ask_for_logits(job *self, generation *g, gloam_error *error) {
    const bool needed = self->n_top_logprobs != NO_LOGPROBS ||
                        steering_needs_logits(&self->steering, &self->transcript);
    if (needed && !self->logits)
        self->logits = calloc(tokenizer_size(self->steering.tokenizer), 2 * sizeof *self->logits);
    g->logits = needed ? self->logits : NULL;
    return needed && !self->logits ? FAIL_MEMORY(error) : GLOAM_OK;
}

gloam_status job_start(job *self, generation *g, sequence *text, gloam_error *error) {
    const token_list *stops = tokenizer_stops(self->steering.tokenizer);
    const generation_request request = {
        .prompt = self->tokens.ids,
        .n_prompt = (int32_t)self->tokens.count,
        .how = self->steering.how,
        .max_tokens = self->max_tokens < 0 ? -1 : self->max_tokens - self->n_generated,
        .stop_tokens = stops->ids,
        .n_stop_tokens = self->ignores_stop_tokens ? 0 : stops->count};
    TRY(generation_start(g, text, &request, error));
    self->counted = g->stats;
    return ask_for_logits(self, g, error);
}

static token_scores score(const float *logits, int32_t n_logits, int32_t chosen, int32_t n_top) {
    token_scores scores = {.chosen = {chosen, logits[chosen]}};
    const int32_t n_kept = MAX(n_top, 1);
    for (int32_t i = 0; i < n_kept; i++)
        scores.top[i].logprob = -INFINITY;
    for (int32_t token = 0; token < n_logits; token++) {
        int32_t place = n_kept;
        for (; place > 0 && logits[token] > scores.top[place - 1].logprob; place--)
            if (place < n_kept)
                scores.top[place] = scores.top[place - 1];
        if (place < n_kept)
            scores.top[place] = (scored_token){token, logits[token]};
    }
    double total = 0;
    for (int32_t token = 0; token < n_logits; token++)
        total += expf(logits[token] - scores.top[0].logprob);
    const float offset = scores.top[0].logprob + (float)log(total);
    scores.chosen.logprob -= offset;
    for (int32_t i = 0; i < n_kept; i++)
        scores.top[i].logprob -= offset;
    return scores;
}

static gloam_status take_token(job *self, generation *g, int32_t index, gloam_error *error) {
    const tokenizer *words = self->steering.tokenizer;
    const size_t n_logits = tokenizer_size(words);
    float *steered =
        g->logits ? memcpy(g->logits + n_logits, g->logits, n_logits * sizeof(float)) : NULL;
    int32_t token = g->tokens[index];
    TRY(steering_choose(&token, &self->steering, &self->transcript, steered,
                        (int32_t)self->tokens.count, error));
    if (token != g->tokens[index])
        generation_revise(g, index, token);
    TRY(token_list_append(&self->tokens, &token, 1, error));
    self->n_generated++;
    if (g->stop == STOP_TOKEN && index == g->n_tokens - 1)
        return GLOAM_OK;
    if (g->logits && self->n_top_logprobs != NO_LOGPROBS) {
        const token_scores scores =
            score(g->logits, tokenizer_n_candidates(words), token, self->n_top_logprobs);
        buffer_append(&self->scores, &scores, sizeof scores);
        TRY(buffer_status(&self->scores, error));
    }
    TRY(transcript_add_token(&self->transcript, token, error));
    /* Accepted drafts go no further than the end, or than where tokens need their logits. */
    if (self->transcript.ended || steering_needs_logits(&self->steering, &self->transcript))
        generation_revise(g, index, token);
    return GLOAM_OK;
}

static void update_figures(job *self, const generation *g) {
    self->n_proposed += g->stats.n_proposed - self->counted.n_proposed;
    self->n_accepted += g->stats.n_accepted - self->counted.n_accepted;
    self->counted = g->stats;
    self->last_token_at = clock_seconds();
    if (self->n_generated == 0)
        self->first_token_at = self->last_token_at;
}

static gloam_status take_tokens(bool *is_over, job *self, generation *g, gloam_error *error) {
    transcript *text = &self->transcript;
    update_figures(self, g);
    for (int32_t i = 0; i < g->n_tokens; i++)
        TRY(take_token(self, g, i, error));
    *is_over = text->ended || g->stop != STOP_NONE;
    if (!*is_over)
        return ask_for_logits(self, g, error);
    TRY(transcript_finish(text, g->stop == STOP_TOKEN, error));
    if (!text->ended && g->stop != STOP_TOKEN)
        self->finish = FINISH_LENGTH;
    else if (text->n_calls > 0)
        self->finish = FINISH_CALLS;
    else
        self->finish = text->stop ? FINISH_STOP_STRING : FINISH_STOP;
    return GLOAM_OK;
}

gloam_status job_take(bool *is_over, job *self, generation *g, gloam_error *error) {
    pthread_mutex_lock(&self->lock);
    const gloam_status status = take_tokens(is_over, self, g, error);
    pthread_mutex_unlock(&self->lock);
    if (self->is_streamed)
        pthread_cond_signal(&self->changed);
    return status;
}

void job_end(job *self, gloam_status status, const gloam_error *error) {
    pthread_mutex_lock(&self->lock);
    self->status = status;
    if (status != GLOAM_OK)
        self->error = *error;
    self->is_done = true;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
}
