/* How many drafts a round should have, and from where: what promises the most tokens a second. */
#ifndef GLOAM_RUNTIME_POLICY_H
#define GLOAM_RUNTIME_POLICY_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { SOURCE_LOOKUP, SOURCE_MTP, SOURCE_COUNT } draft_source;

/* No drafts at all is {SOURCE_LOOKUP, 0}. */
typedef struct {
    draft_source source;
    int32_t n_drafts; /* The drafts of each sequence that has any. */
} round_choice;

/* What one sequence can bring to a round. */
typedef struct {
    int32_t n_most[SOURCE_COUNT]; /* The most drafts that each source can give. */
    float chance[SOURCE_COUNT];   /* The chance that a draft is right if those before it were. */
    /* The rounds since the last MTP drafts, or 0 if it is too soon for a trial. */
    int32_t n_waited;
} draft_proposal;

enum { N_COST_BUCKETS = 32 };

/* Measured times of rounds. Starts as {0}. */
typedef struct {
    int32_t n_sequences, length; /* The batch that the costs were measured with. */
    int32_t max_rows;            /* The most rows of a round. */
    /* By the source and the bucket of all sequences' drafts, a round's time over the guess at its
     * cost. 0: not measured. Bucket 0 is of rounds without drafts. */
    double scales[SOURCE_COUNT][N_COST_BUCKETS];
    int32_t n_since_plain; /* The rounds since one without drafts was timed. */
} round_costs;

/* Forgets the times if they were measured on another batch, or at a very different length. */
void costs_adapt(round_costs *, int32_t n_sequences, int32_t max_rows, int32_t length);
void costs_record(round_costs *, draft_source, int32_t n_all_drafts, double seconds);

/* `proposals` has one for each of the costs' sequences. */
round_choice policy_choose(const round_costs *, const draft_proposal *proposals);

/* How a kind of draft has fared of late. Starts as {0}. */
typedef struct {
    float n_right, n_judged; /* Older drafts count for less. */
    int32_t n_idle;          /* The rounds in which this source was passed over. */
    int32_t n_failures;      /* The rounds in a row whose first draft was wrong. */
    /* The MTP block's confidence in its last round, and its recent mean. */
    float confidence, usual_confidence;
} acceptance_stats;

void record_round(acceptance_stats *, int32_t n_drafts, int32_t n_accepted);

/* Takes the probabilities that the MTP block gave a round's drafts, of which there are some. */
void record_confidence(acceptance_stats *, const float *confidences, int32_t n_drafts);

/* Offers up to n_most drafts of the MTP block, or of a match that is long or not. */
void propose_mtp(draft_proposal *, const acceptance_stats *, int32_t n_most);
void propose_lookup(draft_proposal *, const acceptance_stats *, int32_t n_most, bool long_match);

#endif
