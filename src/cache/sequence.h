/* A sequence: tokens, and the pages and states that the model has computed from them. */
#ifndef GLOAM_CACHE_SEQUENCE_H
#define GLOAM_CACHE_SEQUENCE_H

#include "cache/cache.h"

/* Only this folder writes its fields, except where they say otherwise. */
typedef struct sequence {
    page_cache *cache; /* NULL while the sequence is free. */
    int32_t slot;
    int32_t n_vocabulary;
    int32_t *tokens;        /* [context + 1]. Those past started_length are scratch. */
    int32_t length;         /* The number of positions that the trunk has computed. */
    int32_t started_length; /* The length once all started batches have finished. */
    /* Positions whose MTP rows are computed too. The slot's stream holds the trunk's output for the
     * others. The drafter advances it. */
    int32_t settled_length;
    int32_t *pages; /* The host's copy of the sequence's page table. */
    int32_t n_pages;
    int32_t n_pages_written; /* The back end's table lacks the rest until the next batch. */
    /* The slot's states can be continued from any position of this range, which may be empty. */
    int32_t state_first, state_last;
    /* A started segment's result is dropped if this has changed since its start. */
    uint32_t n_cancellations;
    bool met_nan; /* The engine sets this when the sequence's logits hold a NaN. */
} sequence;

/* Makes a free sequence an empty one. It must stay in place for as long as batches name it. */
gloam_status sequence_open(sequence *, page_cache *, int32_t slot, int32_t n_vocabulary,
                           gloam_error *);
void sequence_free(sequence *); /* Accepts NULL. */

/* The tokens whose rows are in the cache. */
int32_t sequence_length(const sequence *);
const int32_t *sequence_tokens(const sequence *);

/* The positions, from the first, that are complete in its pages. */
int32_t sequence_settled_length(const sequence *);

/* Whether its last position is unsettled, as a round of MTP drafts needs. With an MTP block, that
 * is so after any batch, but not after going back. */
bool sequence_can_draft(const sequence *);

/* Whether it has rows in a batch that is started and not finished. */
bool sequence_is_started(const sequence *);

/* Whether its part of its last batch met a NaN or an infinity, and was taken back. */
bool sequence_met_nan(const sequence *);

/* Refuses what is no token of the model or of an image, or more tokens after n_held than the
 * context has room for. `tokens` may be NULL. */
gloam_status sequence_check_tokens(const sequence *, int32_t n_held, const int32_t *tokens,
                                   int32_t n_tokens, gloam_error *);

/* ---- Going back ---- */

/* Goes back to `length`, which is at most its own, and returns the length that it could reach. That
 * is less only if the model has states: they go back through the last decode segment, or else to a
 * checkpoint. Its rows in started batches are cancelled. */
int32_t sequence_truncate(sequence *, int32_t length);

/* The length that sequence_truncate would reach, if no rows are started. */
int32_t sequence_reach(const sequence *, int32_t length);

/* Cancels its started rows after a failure, which may have left its states half written. */
void sequence_abort(sequence *);

/* Makes its present length one that can be reached again. It does nothing if the model has no
 * states, or if rows are started. */
void sequence_checkpoint(sequence *);

/* The same with a secondary checkpoint. Of those after position `start`, the last n_most stay. */
void sequence_checkpoint_secondary(sequence *, int32_t start, int32_t n_most);

/* Marks as used the checkpoints of its pages that end the lengths from `first` to `last`. */
void sequence_touch_checkpoints(sequence *, int32_t first, int32_t last);

/* ---- Pages of the prefix cache ---- */

/* Its page of that index, held until cache_release_page. */
int32_t sequence_hold_page(const sequence *, int32_t index);

/* Offers the checkpoint of its page of that index, if it has that page, to a held page with n_rows
 * of the same text. */
void sequence_share_checkpoint(const sequence *, int32_t index, int32_t page, int32_t n_rows);

/* Lets go of its pages from that index on, and leaves its states as sequence_put_page does. */
void sequence_drop_pages(sequence *, int32_t index);

/* Ends it with the first n_tokens positions of a held page, which stood at that index in the same
 * text. The pages before that must be settled. States do not follow, so after the last page,
 * truncate it to its length: that finds the position from which it can go on. */
void sequence_put_page(sequence *, int32_t index, int32_t page, const int32_t *tokens,
                       int32_t n_tokens);

/* For benchmarks: replaces the contents with `length` random tokens and random cache rows. */
gloam_status sequence_fill(sequence *, int32_t length, uint64_t seed, gloam_error *);

/* ---- For the engine ---- */

/* Gives it pages of its own for positions `first` to `end` - 1, which are within the context, and
 * brings the back end's page table up to date. */
void sequence_own_pages(sequence *, int32_t first, int32_t end);

/* The most free pages that it takes to grow to that length, with the copies of shared pages. */
int32_t sequence_n_pages_to_grow(const sequence *, int32_t length);

/* How many of its pages, from the first, no later batch writes to. */
int32_t sequence_n_final_pages(const sequence *);

/* Makes room for a segment of n_rows after those that are started. The first n_tokens are known. */
void sequence_start_rows(sequence *, const int32_t *tokens, int32_t n_tokens, int32_t n_rows,
                         pass_kind);

/* The oldest n_rows started rows have been computed. */
void sequence_finish_rows(sequence *, int32_t n_rows);

#endif
