/* A batch: segments of different sequences, in any mix of prefill and decode. It runs as two
 * passes, one over all of its decode rows and then one over all of its prefill rows. Where the plan
 * mixes passes, the two go through each layer together. */
#ifndef GLOAM_EXECUTOR_BATCH_H
#define GLOAM_EXECUTOR_BATCH_H

#include "cache/sequence.h"
#include "executor/plan.h"
#include "vision/image.h"

/* An output is the prediction of the token after its row. */
typedef enum { OUTPUT_NONE, OUTPUT_LAST, OUTPUT_ALL } segment_outputs;

/* With `short_head`, drafts come from this many of the first tokens, which are the frequent ones.
 */
enum { SHORT_HEAD_TOKENS = 32768 };

/* Is given the logits of the row at `position`, which last until it returns. */
typedef struct {
    void (*read)(void *user, int32_t position, const float *logits);
    void *user;
} logits_reader;

/* Tokens to append to a sequence. */
typedef struct {
    sequence *sequence;
    const int32_t *tokens; /* read when the batch starts */
    int32_t n_tokens;      /* at least one */
    pass_kind pass;
    segment_outputs outputs;
    sampling how;    /* all zero is greedy */
    int32_t *chosen; /* [outputs], or NULL; written when the batch finishes */
    float *logits;   /* [outputs, vocabulary], or NULL; likewise */
    /* With a reader, prefill outputs pass through the first row of `chosen` and `logits` one by
     * one, so a long segment needs no more memory than a short one. The last stays there. */
    logits_reader reader;
    image_list *images; /* Those of its sequence, with their positions; or NULL. For prefill. */

    /* The tokens after the first are drafts, and the sequence gains only those that the model
     * confirms. Each row that it gains is an output. For decode, and at most plan.max_drafts. */
    bool has_drafts;
    /* In a round, a decode segment has one token, and the MTP block adds the drafts. */
    const int32_t
        *forced_drafts; /* [n_drafts] to check in place of the drafts, in all segments or none */
    int32_t drafts[MAX_DRAFTS];    /* out */
    float confidences[MAX_DRAFTS]; /* out: the probability that the block gave each draft */
    int32_t n_accepted;            /* out */

    /* The rest is the engine's. */
    int32_t row, n_rows; /* in its pass */
    int32_t first;       /* position */
    uint32_t n_cancellations;
    bool is_cancelled; /* its sequence went back after the start, so it has no effect */
    bool met_nan;
} segment;

/* The rows of a finished segment that its sequence gains. */
static inline int32_t segment_n_kept(const segment *seg) {
    return seg->has_drafts ? 1 + seg->n_accepted : seg->n_rows;
}

typedef struct {
    segment *segments;
    size_t n_segments;
    /* Not 0 makes it a round. Both are set before the first segment is added. */
    int32_t n_drafts;
    bool short_head;

    int32_t n_rows[2];    /* by pass */
    bool is_first_run;    /* its decode program was new, so its time is not typical */
    double start_seconds; /* by the clock */
    buffer embeddings;    /* [rows of images, width], while it starts */
    const engine_plan *plan;
    int32_t *indices; /* by slot; an entry is right only if that segment is of that slot */
} batch;

/* Free it after a failure too. */
gloam_status batch_create(batch *, const engine_plan *, gloam_error *);
void batch_free(batch *);
void batch_clear(batch *);

/* How many more rows its pass of that kind can take. */
int32_t batch_room(const batch *, pass_kind);

/* Copies a segment for which there is room, of a sequence that has none in it yet. */
void batch_add(batch *, segment);

/* NULL if the sequence has no segment in it. */
segment *batch_find(const batch *, const sequence *);

#endif
