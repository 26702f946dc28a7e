/* A batch is a list of segments of different sequences, in any mix of prefill and decode. It runs
 * as two passes, one over all of its decode rows and then one over all of its prefill rows. If the
 * plan mixes passes, the two go through each layer together. */
#ifndef GLOAM_EXECUTOR_BATCH_H
#define GLOAM_EXECUTOR_BATCH_H

#include "cache/sequence.h"
#include "executor/plan.h"
#include "vision/image.h"

/* Says which of a segment's rows need a prediction of the token that follows them. */
typedef enum { OUTPUT_NONE, OUTPUT_LAST, OUTPUT_ALL } segment_outputs;

/* With `short_head`, drafts come only from this many tokens, the first and most frequent ones. */
enum { SHORT_HEAD_TOKENS = 32768 };

/* Receives the logits of the row at `position`. They are valid until `read` returns. */
typedef struct {
    void (*read)(void *user, int32_t position, const float *logits);
    void *user;
} logits_reader;

/* A segment is a run of tokens to append to one sequence. */
typedef struct {
    sequence *sequence;
    const int32_t *tokens; /* They are read when the batch starts. */
    int32_t n_tokens;      /* There is at least one. */
    pass_kind pass;
    segment_outputs outputs;
    sampling how;    /* All zero means greedy. */
    int32_t *chosen; /* [outputs], or NULL. It is written when the batch finishes. */
    float *logits;   /* [outputs, vocabulary], or NULL. So is this. */
    /* With a reader, prefill outputs pass through the first row of `chosen` and `logits` one by
     * one, so a long segment needs no more memory than a short one. The last stays there. */
    logits_reader reader;
    image_list *images; /* Those of its sequence, with their positions; or NULL. For prefill. */

    /* If set, the tokens after the first are drafts, and the sequence gains only those that the
     * model confirms. It is for decode segments, with at most plan.max_drafts drafts. */
    bool has_drafts;
    /* In a round, a decode segment has one token, and the MTP block adds the drafts. If these
     * n_drafts tokens are set, which must be in all segments or none, they are checked instead. */
    const int32_t *forced_drafts;
    int32_t drafts[MAX_DRAFTS];    /* These three are results. */
    float confidences[MAX_DRAFTS]; /* The probability that the block gave each draft. */
    int32_t n_accepted;

    /* The engine sets the fields below. */
    int32_t row, n_rows; /* Its rows within its pass. */
    int32_t first;       /* The position of its first row. */
    uint32_t n_cancellations;
    bool is_cancelled; /* Its sequence was truncated after the start, so it has no effect. */
    bool met_nan;
} segment;

/* Returns how many rows of a finished segment its sequence keeps. */
static inline int32_t segment_n_kept(const segment *seg) {
    return seg->has_drafts ? 1 + seg->n_accepted : seg->n_rows;
}

typedef struct {
    segment *segments;
    size_t n_segments;
    /* A batch with n_drafts above 0 is a round: the MTP block drafts, and the model checks the
     * drafts. Set both fields before adding the first segment. */
    int32_t n_drafts;
    bool short_head;

    int32_t n_rows[2];    /* Indexed by pass_kind. */
    bool is_first_run;    /* Its decode program was new, so its time is not typical. */
    double start_seconds; /* A time of clock_seconds. */
    buffer embeddings;    /* [rows of images, width], while it starts */
    const engine_plan *plan;
    int32_t *indices; /* Each slot's index in `segments`. It is stale if the slot has none. */
} batch;

/* Call batch_free after a failure too. */
gloam_status batch_create(batch *, const engine_plan *, gloam_error *);
void batch_free(batch *);
void batch_clear(batch *);

/* Returns how many more rows of that kind the batch can take. */
int32_t batch_room(const batch *, pass_kind);

/* Adds a copy of the segment. There must be room, and its sequence must not be in the batch yet. */
void batch_add(batch *, segment);

/* Returns the sequence's segment, or NULL if it has none in this batch. */
segment *batch_find(const batch *, const sequence *);

#endif
