/* One request for tokens. Its caller fills in the settings, submits it to a runtime, and reads its
 * output as events. */
#ifndef GLOAM_RUNTIME_REQUEST_H
#define GLOAM_RUNTIME_REQUEST_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "base/os/thread.h"
#include "cache/prefixes.h"
#include "runtime/constraints.h"
#include "runtime/generation.h"
#include "runtime/logprobs.h"

enum { MAX_STOP_BYTES = 1024 };

typedef enum {
    FINISH_STOP, /* by a stop token */
    FINISH_STOP_STRING,
    FINISH_CALLS,
    FINISH_LENGTH, /* by max_tokens */
    FINISH_CONTEXT
} finish_reason;

typedef struct runtime_request {
    /* The settings. The transcript and the constraints are started too, as by request_set_up. */
    token_list tokens; /* The prompt, to which the runtime appends what it generates. */
    int32_t n_prompt;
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
    buffer scores;    /* token_scores */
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
    json_t *stops;            /* Those of request_set_up. */
    token_list checkpoints;   /* Positions: the ends of the prompt's messages. */
    float *logits;            /* [1 + MAX_DRAFTS + 1, vocabulary]: a spare row, then a batch's. */
    generation_stats counted; /* What the figures above include of its present generation. */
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

/* Starts a generation of what is left to do, on an empty sequence. */
gloam_status request_start(runtime_request *, generation *, sequence *, gloam_error *);

/* How many of its tokens may come from the prefix cache. That holds no logits, so it gives neither
 * the last token nor one whose successor is yet to be scored. */
int32_t request_n_reusable(const runtime_request *);

/* Applies the constraints to the tokens of the generation's last batch, and records them. */
gloam_status request_take_tokens(bool *is_over, runtime_request *, generation *, gloam_error *);

#endif
