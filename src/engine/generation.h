/* Generating tokens for one sequence or many, with drafts when the engine has them. The tokens are
 * the same with any drafting and in any company. */
#ifndef GLOAM_ENGINE_GENERATION_H
#define GLOAM_ENGINE_GENERATION_H

#include "engine/engine.h"
#include "engine/policy.h"

typedef struct {
    const int32_t *prompt; /* all of the text so far; it must last until it has been read */
    int32_t n_prompt;
    sampling how;
    int32_t max_tokens;         /* negative: until the context is full */
    const int32_t *stop_tokens; /* they must outlive the generation */
    size_t n_stop_tokens;
} generation_request;

typedef enum { STOP_NONE, STOP_TOKEN, STOP_LIMIT, STOP_CONTEXT, STOP_NAN } stop_reason;

typedef struct {
    int32_t n_reused;               /* prompt tokens that the sequence already held */
    int32_t n_generated;            /* the first comes from the prefill, the others from rounds */
    int32_t n_rounds;               /* passes of the model after the prefill */
    int32_t n_proposed, n_accepted; /* drafts */
    double prefill_seconds, decode_seconds;
} generation_stats;

/* Plain data that owns nothing. The caller writes only `logits`, and may drop it at any time. */
typedef struct {
    sequence *sequence;
    generation_request request;
    int32_t tokens[MAX_DRAFTS + 1]; /* made by the last call; a stop token is included, last */
    int32_t n_tokens;
    stop_reason stop;
    generation_stats stats;
    /* [vocabulary], or NULL. While it is set, tokens come one at a time, and leave their logits. */
    float *logits;
    int32_t next; /* the newest token, which is not in the sequence yet */
    struct begun_round {
        uint64_t number; /* 0: it is in none */
        round_choice choice;
        double start;
    } begun; /* in a pipeline, the round that the earlier stages are working on */
    draft_record mtp_record, lookup_records[2]; /* the second is of long matches */
} generation;

/* Cuts the sequence back to what it shares with the prompt. Computes nothing. */
gloam_status generation_start(generation *, sequence *, const generation_request *, gloam_error *);

/* Whether it is still reading the prompt; sequence_length says how far it is. */
bool generation_in_prompt(const generation *);

/* How many more tokens of the prompt have pages after it next reads a chunk. */
int32_t generation_n_reading(const generation *);

/* Gives each generation that is past its prompt one token or more, then reads one chunk of the
 * first prompt that is unfinished. Stopped generations are left alone. All are of this engine, on
 * different sequences. GLOAM_ERROR_NUMERIC means that some stopped with STOP_NAN, and that the
 * others advanced as usual. After any other failure, they must all be started again.
 *
 * In a pipeline they go through the stages in groups, and a call gives tokens to one at most. */
gloam_status generation_advance(engine *, generation *const *, size_t n_generations, gloam_error *);

/* Puts `token` in place of tokens[index], and takes back those after it. */
void generation_revise(generation *, int32_t index, int32_t token);

#endif
