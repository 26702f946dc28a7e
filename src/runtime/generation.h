/* Generating tokens for one sequence or many, with drafts when the engine has them. The tokens are
 * the same with any drafting, and decoding gives the same ones in any batch. */
#ifndef GLOAM_RUNTIME_GENERATION_H
#define GLOAM_RUNTIME_GENERATION_H

#include "engine/engine.h"
#include "runtime/drafter.h"

/* A model with states saves a checkpoint at every multiple of this in a prompt. */
enum { CHECKPOINT_INTERVAL = 8192 };

typedef struct {
    const int32_t *prompt; /* all of the text so far; it must last until it has been read */
    int32_t n_prompt;
    sampling how;
    int32_t max_tokens;         /* negative: until the context is full */
    const int32_t *stop_tokens; /* they must outlive the generation */
    size_t n_stop_tokens;
    /* Further positions of the prompt, such as the ends of messages, at which a model with states
     * saves a checkpoint. There is always one before the prompt's last token. */
    const int32_t *checkpoints;
    size_t n_checkpoints;
    logits_reader prompt_reader; /* for each row of the prompt that is computed; needs `logits` */
} generation_request;

typedef enum { STOP_NONE, STOP_TOKEN, STOP_LIMIT, STOP_CONTEXT, STOP_NAN } stop_reason;

typedef struct {
    int32_t n_reused;               /* prompt tokens that the sequence already held */
    int32_t n_generated;            /* the first comes from the prefill, the others from rounds */
    int32_t n_rounds;               /* passes of the model after the prefill */
    int32_t n_proposed, n_accepted; /* drafts */
} generation_stats;

/* Plain data that owns nothing. The caller writes only `logits`, `is_paused` and `max_chunk_rows`,
 * and may move or drop it between calls. */
typedef struct {
    sequence *sequence;
    generation_request request;
    /* From the last generation_collect: the new tokens, where a stop token is included, last; and
     * how many tokens of the prompt were computed. */
    int32_t tokens[MAX_DRAFTS + 1];
    int32_t n_tokens, n_prefilled;
    stop_reason stop;
    generation_stats stats;
    /* [MAX_DRAFTS + 1, vocabulary], or NULL: a row for each of `tokens`. */
    float *logits;
    bool is_paused;         /* it joins no new batch */
    int32_t max_chunk_rows; /* of each chunk of its prompt; 0: the plan's */

    int32_t next;        /* the newest token, which is not in the sequence yet */
    int32_t n_unchanged; /* of the sequence's tokens, since the drafter last saw them */
    bool has_had_turn;   /* when not all that decode fit one batch */
    draft_history drafts;
} generation;

/* Cuts the sequence back to what it shares with the prompt. Computes nothing. */
gloam_status generation_start(generation *, sequence *, const generation_request *, gloam_error *);

/* Whether it is still reading the prompt; sequence_length says how far it is. */
bool generation_in_prompt(const generation *);

/* The calls below take all generations of the engine that may have a started batch, on different
 * sequences. Stopped ones are left alone. GLOAM_ERROR_NUMERIC means that some have just stopped
 * with STOP_NAN, and that the others advanced as usual. After any other failure, they must all be
 * started again. */

/* Starts batches until the executor is full, and does not wait. A batch has a round of those that
 * decode, and the next chunks of as many prompts as fit, in the order given. */
gloam_status generation_submit(engine *, drafter *, generation *const *, size_t n_all,
                               gloam_error *);

/* Waits for the oldest started batch, if there is one, and hands out its tokens. */
gloam_status generation_collect(engine *, drafter *, generation *const *, size_t n_all,
                                gloam_error *);

/* generation_submit, then generation_collect. */
gloam_status generation_advance(engine *, drafter *, generation *const *, size_t n_all,
                                gloam_error *);

/* The most pages that a generation_advance can take. */
int32_t generation_n_pages_needed(const engine *, generation *const *, size_t n_all);

/* Puts `token` in place of tokens[index], and takes back those after it. */
void generation_revise(generation *, int32_t index, int32_t token);

#endif
