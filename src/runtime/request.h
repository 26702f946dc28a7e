/* One request for tokens. Its caller fills in the settings, submits it to a runtime, and reads its
 * output as events. */
#ifndef GLOAM_RUNTIME_REQUEST_H
#define GLOAM_RUNTIME_REQUEST_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "base/os/thread.h"
#include "cache/prefixes.h"
#include "runtime/constraints.h"
#include "runtime/drafter.h"
#include "runtime/logprobs.h"

enum { MAX_STOP_BYTES = 1024 };

typedef enum {
    FINISH_STOP, /* A stop token ended it. */
    FINISH_STOP_STRING,
    FINISH_CALLS,
    FINISH_LENGTH, /* It reached max_tokens. */
    FINISH_CONTEXT
} finish_reason;

typedef struct runtime_request {
    /* The settings. The transcript and the constraints are started too, as by request_set_up. */
    token_list tokens; /* The prompt, to which the runtime appends what it generates. */
    int32_t n_prompt;
    image_list images;  /* Those of the prompt, as image_list_place lists them. */
    int32_t max_tokens; /* Negative for no limit but the context. */
    int32_t n_top_logprobs;
    /* `scores` then has every token: the prompt's, of which the first has only its id, and those
     * that are generated, a stop token too. */
    bool scores_prompt;
    bool ignores_stop_tokens;
    bool is_streamed; /* runtime_wait returns for every token, and not only at the end. */
    digest scope;     /* Requests share cached text only if this is the same. */
    constraints constraints;
    /* These two are for a caller that drives the runtime, and may be changed between its calls. */
    bool is_paused;    /* It generates nothing for now. */
    bool stays_active; /* When it is done, it keeps its sequence until it is cancelled. */

    /* The output. If another thread runs the runtime, hold the lock to read it. */
    os_mutex lock;
    transcript transcript;
    buffer scores;    /* An array of token_scores. */
    int32_t n_cached; /* Prompt tokens that were reused. */
    int32_t n_read;   /* Prompt tokens that have been reused or computed so far. */
    int32_t n_generated;
    int32_t n_rounds, n_proposed, n_accepted;         /* Decode steps, and their drafts. */
    double started_at, first_token_at, last_token_at; /* Times of clock_seconds. */
    bool is_done;
    finish_reason finish;
    gloam_status status;
    gloam_error error;

    /* How far request_next_event has got. */
    size_t n_blocks_closed, n_bytes_given;
    bool block_is_open, has_given_end;

    /* The rest is the runtime's. */
    os_condition changed;
    bool is_submitted;
    atomic_bool is_cancelled;
    prefix_chain chain;
    json_t *stops;                                         /* The stop strings of request_set_up. */
    token_list primary_checkpoints, secondary_checkpoints; /* Positions: see checkpoints.h. */
    int32_t last_message;                                  /* The position where it starts, or 0. */
    int32_t n_answer_checkpoints;                          /* The most that its answer keeps. */
    float *logits;     /* [1 + MAX_DRAFTS + 1, vocabulary]: a spare row, then a batch's. */
    bool wants_logits; /* The next batch is to write them. */
    draft_history drafts;
    TAILQ_ENTRY(runtime_request) link;
} runtime_request;

void request_init(runtime_request *);
void request_free(runtime_request *); /* Cancel it first, if it was submitted. */

/* The constraints that a front end without JSON of its own can ask for. Each may be left zero. */
typedef struct {
    const char *const *stops;
    size_t n_stops;
    const char *json_schema, *grammar; /* Texts; the grammar is GBNF. */
    bool is_raw;                       /* The prompt is no chat's, so all of the output is text. */
} request_options;

/* Starts the transcript and the constraints of a request that has its prompt. */
gloam_status request_set_up(runtime_request *, const tokenizer *, chat_format,
                            const request_options *, gloam_error *);

/* The output is a series of blocks: reasoning, text and tool calls. Each opens, grows and closes
 * before the next. */
typedef enum { EVENT_OPEN, EVENT_TEXT, EVENT_CLOSE, EVENT_END } event_kind;

typedef struct {
    event_kind kind;
    size_t block;   /* Its index in the transcript. */
    text_view text; /* What EVENT_TEXT adds. It lasts while the output is locked and unchanged. */
} request_event;

/* False if there is no event yet, or no more. It does not wait. */
bool request_next_event(request_event *, runtime_request *);

/* Ends a request. One that was never submitted may be failed in this way. */
void request_end(runtime_request *, gloam_status, const gloam_error *);

/* ---- For the scheduler ---- */

/* Prepares a request that is about to get a sequence, for the first time or after a preemption. */
gloam_status request_start(runtime_request *, gloam_error *);

/* Where its next segment is to write its logits, or NULL if it needs none. */
float *request_logits(const runtime_request *);

/* Returns the reader that scores the prompt, or one without a function if nothing does. */
logits_reader request_prompt_reader(runtime_request *);

/* How many of its tokens may come from the prefix cache. That holds no logits, so it gives neither
 * the last token nor one whose successor is yet to be scored. */
int32_t request_n_reusable(const runtime_request *);

/* What one batch has computed for a request. */
typedef struct {
    const int32_t *tokens; /* The model's choices: one for each accepted draft, and one more. */
    int32_t n_tokens;      /* It is 0 for a chunk that does not end the prompt. */
    int32_t n_proposed;    /* The drafts that were checked. */
    bool is_decode;
    int32_t length;  /* The positions that the sequence holds now. */
    int32_t context; /* The most that it can hold. */
} step_output;

typedef struct {
    int32_t n_generated; /* The tokens that were appended. */
    bool is_over;
    double seconds; /* How long it took. */
    gloam_status status;
    gloam_error error;
} step_result;

/* Applies the constraints to the tokens, and appends them up to the first that is replaced or that
 * ends the request. It touches no sequence, so another thread may run it. */
step_result request_take_output(runtime_request *, const step_output *);

#endif
