/* A slot is one of the engine's sequences, and the request that runs on it. */
#ifndef GLOAM_RUNTIME_SLOT_H
#define GLOAM_RUNTIME_SLOT_H

#include "runtime/sampler.h"

typedef struct {
    sequence *sequence;
    runtime_request *request;
    sampler *sampler;               /* NULL until the request needs logits. */
    int32_t chosen[MAX_DRAFTS + 1]; /* Its segment writes the model's tokens here. */
    int32_t chunk_rows;             /* The prefill that it has been given for each new batch. */
    double prefill_work;            /* What it has computed of its prompt, as in budget.h. */
    bool is_decoding;  /* The sequence holds all of the request's tokens but the newest. */
    bool is_due;       /* It is yet to decode in this cycle, which may take several batches. */
    bool is_restored;  /* It has all that the prefix cache had for it when it was last asked. */
    bool is_sampling;  /* Its sampler has the request, so it is in no batch. */
    bool is_slow;      /* Its sampler took too long for the last token, and is not waited for. */
    bool needs_waking; /* Its caller is yet to be woken. */
    bool is_over;      /* Its request has ended, but stays active. */
} slot;

/* The rows of its prompt that no batch has started yet. */
static inline int32_t slot_n_rows_left(const slot *self) {
    return (int32_t)self->request->tokens.count - self->sequence->started_length;
}

#endif
