/* One request for tokens, whatever its protocol. A connection's thread fills it and hands it to the
 * scheduler, which uses it until it is done; meanwhile the connection reads the results. */
#ifndef GLOAM_SERVER_JOB_H
#define GLOAM_SERVER_JOB_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "base/digest.h"
#include "engine/generation.h"
#include "server/prefixes.h"
#include "server/steering.h"

enum { MAX_TOP_LOGPROBS = 20, NO_LOGPROBS = -1 };

typedef struct {
    int32_t token;
    float logprob;
} scored_token;

/* Of the model's own distribution, before any temperature or steering. */
typedef struct {
    scored_token chosen, top[MAX_TOP_LOGPROBS];
} token_scores;

typedef enum { FINISH_STOP, FINISH_STOP_STRING, FINISH_LENGTH, FINISH_CALLS } finish_reason;

typedef struct job {
    int32_t n_prompt;
    int32_t max_tokens; /* negative: until the context is full */
    int32_t n_top_logprobs;
    bool ignores_stop_tokens;
    bool is_streamed; /* `changed` is signalled for every token, not only at the end */
    /* Requests share cached text only within a scope. It starts as a hash of the API key, and is
     * extended by any cache_salt. */
    digest scope;
    atomic_bool is_abandoned;

    /* The scheduler's. */
    token_list tokens; /* the prompt, then what was generated */
    prefix_chain chain;
    steering steering;
    float *logits;            /* [2, vocabulary]: as they came, and steered */
    generation_stats counted; /* of its present generation */
    TAILQ_ENTRY(job) in_queue;

    /* The results. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    transcript transcript;
    buffer scores; /* token_scores */
    int32_t n_cached, n_generated;
    int32_t n_proposed, n_accepted;       /* drafts */
    double first_token_at, last_token_at; /* times of clock_seconds */
    bool is_done;
    finish_reason finish;
    gloam_status status;
    gloam_error error;
} job;

void job_init(job *);
void job_free(job *);

/* Starts a generation of what is left to do, on an empty sequence. */
gloam_status job_start(job *, generation *, sequence *, gloam_error *);

/* Steers and records the tokens of the generation's last advance. */
gloam_status job_take(bool *is_over, job *, generation *, gloam_error *);

/* Marks it done, after which only its connection may touch it. */
void job_end(job *, gloam_status, const gloam_error *);

#endif
