/* The inside of an engine, shared by the files of this folder and by no others. */
#ifndef GLOAM_ENGINE_STATE_H
#define GLOAM_ENGINE_STATE_H

#include "engine/engine.h"
#include "engine/lookup.h"
#include "engine/pages.h"
#include "engine/passes.h"
#include "engine/pipeline.h"
#include "engine/policy.h"
#include "model/forward.h"
#include "model/resident.h"
#include "ops/matrices.h"

/* Rows of the trunk's stream that a sequence can hold while their MTP slots wait to be filled. */
enum { KEPT_ROWS = MAX_DECODE_ROWS };

struct sequence {
    engine *engine; /* NULL while the place is free */
    int32_t length;
    int32_t *tokens; /* [context + 1] */
    int32_t *pages;  /* the host's copy of its page table */
    int32_t n_pages;
    int32_t table; /* where that table starts in the back end's */
    /* MTP slots below n_slots are filled. The stream at positions n_slots to length - 1 is kept in
     * the back end's memory, from row `first_kept` of engine.kept. */
    int32_t n_slots, first_kept;
    bool met_nan;
    lookup_table lookup;
    /* The drafts of a round that has been begun and not finished. */
    int32_t n_drafted, drafted[MAX_DRAFTS];
    float confidences[MAX_DRAFTS];
};

struct engine {
    const gloam_model *model;
    backend *backend;
    selector selector;
    engine_plan plan;
    int32_t draft, pool_tokens;
    upload_progress *progress;
    void *progress_user;
    resident_weights resident;
    expert_split split; /* it has no layers if all experts are in one place */
    pager *pager;       /* NULL if the host's memory holds all mapped weights */
    bool is_too_large;  /* the plan was refused, and a shorter context would not help */
    network network;

    /* The back end's memory. Until the load, what lies in it has placeholder addresses. */
    void *activation_memory, *cache_memory;
    step_io *io;
    int32_t *chunk_inputs; /* [3, n_rows]: tokens, positions and tables of a chunk */
    int32_t *page_tables;  /* [n_sequences, pages_per_sequence] */
    float *kept;           /* [n_sequences, KEPT_ROWS, width] */

    int32_t *staged_chunk; /* the host's side of chunk_inputs */
    sequence *sequences;   /* [n_sequences]; NULL until the load */
    int32_t pages_per_sequence;
    int32_t *page_users; /* by page */
    int32_t *free_pages;
    int32_t n_free_pages;

    program_store programs;
    observer observer;
    round_costs costs[MAX_DECODE_ROWS + 1]; /* by the number of sequences in a round */

    ring *ring; /* NULL unless it is a stage of a pipeline */
    flights flights;
    uint64_t n_rounds_begun;
    int32_t n_turns_yielded; /* to chunks, since a round was last finished */
};

/* plan.c */

/* Checks the options and fills the plan. */
gloam_status plan_make(engine *, const engine_options *, gloam_error *);

/* Gives every buffer and every layer's cache its address in two blocks of the plan's sizes. */
void plan_lay_out(engine *, void *activation_memory, void *cache_memory);

/* Sizes the cache, the activations and the scratch memory. */
gloam_status plan_for_context(engine *, int32_t context, int32_t chunk_rows, gloam_error *);

/* placement.c */

/* Settles the context and where the weights lie, or refuses what does not fit. */
gloam_status placement_make(engine *, const engine_options *, gloam_error *);

/* pages.c */

/* A page with one user, of any contents or with those of `from`. One must be free. */
int32_t engine_take_page(engine *);
int32_t engine_copy_page(engine *, int32_t from);

/* Of one position in the layers of earlier stages, which come first in a page's bytes. */
size_t engine_earlier_bytes(const engine *);

/* For this stage's layers alone. */
void page_copy(engine *, int32_t to, int32_t from);
gloam_status page_read(void *bytes, engine *, int32_t page, int32_t n_rows, gloam_error *);
void page_write(engine *, int32_t page, const void *bytes, int32_t n_rows);

/* fill.c */

/* Puts random rows in the sequence's pages, in this stage's layers. */
gloam_status pages_fill(const sequence *, uint64_t *random, gloam_error *);

/* sequence.c */

gloam_status sequences_create(engine *, gloam_error *);
void sequences_free(engine *);

/* Gives it pages of its own for positions `first` to `end` - 1, which are within the context. */
void sequence_own_pages(sequence *, int32_t first, int32_t end);

/* The stream that is kept for position n_slots, and those after it. */
float *sequence_kept(const sequence *);

/* Refuses what is no token of the model, or more tokens in all than the context. */
gloam_status engine_check_tokens(const engine *, int32_t n_held, const int32_t *tokens,
                                 int32_t n_tokens, gloam_error *);

/* step.c */

/* Describes one row that stands at `position` and predicts the token `ahead` of it. */
void row_inputs_set(row_inputs *, int32_t row, const sequence *, int32_t position, int32_t ahead,
                    const sampling *);

/* Writes chunk_inputs for n_rows positions from `first`; their tokens lie `ahead` of them. */
void chunk_inputs_write(const sequence *, int32_t first, int32_t n_rows, int32_t ahead);

/* Marks the sequence if one of these choices met a logit that is not finite. */
void chosen_check(sequence *, const int32_t *chosen, int32_t n_chosen);

/* GLOAM_ERROR_NUMERIC if the sequence is so marked. */
gloam_status sequence_status(const sequence *, gloam_error *);

/* draft.c */

/* Takes the stream of the n_rows positions that were just appended, for the MTP block's slots. */
gloam_status draft_keep(sequence *, const float *x, int32_t n_rows, gloam_error *);

#endif
