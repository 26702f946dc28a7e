/* A model on a back end: its weights, a paged cache of sequences, and steps that extend them.
 * One thread uses an engine and its sequences at a time. Generating text is in generation.h. */
#ifndef GLOAM_ENGINE_ENGINE_H
#define GLOAM_ENGINE_ENGINE_H

#include "backend/selector.h"
#include "backend/split/split.h"
#include "model/model.h"
#include "ops/table.h"

typedef struct engine engine;
typedef struct sequence sequence;

enum { DRAFT_AUTO = -1, POOL_AUTO = -1, MAX_DRAFTS = 15 };

struct engine_options;

/* An engine's place in a pipeline (stage.h). Without a ring, it holds the whole model. */
typedef struct {
    struct ring *ring; /* it must outlive the engine */
    /* If it is set, engine_create leaves the work to it. It is to settle the fields below with the
     * other stages. */
    gloam_status (*plan)(engine **, const gloam_model *, const struct engine_options *,
                         gloam_error *);
    layer_range layers;
    int gpu;                                   /* as in backend_options */
    int32_t n_beside_on_host, n_beside_on_gpu; /* other stages, which take equal shares of memory */
} stage_options;

/* Zero, or NULL, is the default of every field. Strings are used only during engine_create. */
typedef struct engine_options {
    const char *backend; /* "auto", "ref", "cpu", "cuda" or "metal" */
    int n_threads;
    int32_t context;     /* positions of one sequence; 0: the model's, cut to what fits */
    int32_t n_sequences; /* that exist at once; 0: one */
    /* 0: every sequence can fill the context. Else they share a pool (pages.h) of this many
     * positions, a context at least; POOL_AUTO is what the memory can spare. */
    int32_t pool_tokens;
    int32_t chunk_rows;                        /* of a prefill pass; 0: what suits the back end */
    const char *cache_type, *index_cache_type; /* "Q8_0"; F32 on ref, else F16 */
    int32_t max_experts;
    float min_expert_weight;
    const char *const *kernels; /* "OP=VARIANT" */
    size_t n_kernels;
    int32_t draft;                /* 0: off; N MTP drafts a round; or DRAFT_AUTO */
    size_t vram_bytes, ram_bytes; /* caps on all that the process takes; 0: what is free */
    bool fixed_placement;         /* as in expert_split */
    int32_t n_absent_experts;     /* at least this many are kept off a GPU, though they would fit */
    /* Tries the kernels of a back end that is unproven. If it fails, the CPU is used instead. */
    gloam_status (*prove)(engine *planned, gloam_error *);
    stage_options stage;
    /* Called as bytes of weights are uploaded. Returning false cancels the load. */
    bool (*progress)(void *user, size_t done, size_t total);
    void *user;
} engine_options;

typedef struct {
    size_t limit;  /* what is free, or the cap */
    size_t margin; /* of that, left to the driver, the program itself or the system */
    bool capped;
} memory_budget;

/* What engine_create settled. Bytes are the back end's memory, so mapped weights count nothing. */
typedef struct {
    gloam_error
        passed_over;    /* why "auto" did not take the GPU; empty if it did, or was not asked */
    bool gpu_is_faulty; /* it was passed over because `prove` failed, whatever was asked */
    bool outgrew_gpu;   /* or because it has too little memory */
    int32_t context, n_sequences, chunk_rows;
    int32_t n_pages; /* of the cache */
    int32_t n_experts_used;
    tensor_type cache_type, index_cache_type;
    bool mtp; /* an MTP block is loaded, and drafts */
    memory_budget memory;
    size_t weight_bytes, cache_bytes, activation_bytes, scratch_bytes;
    size_t cache_bytes_per_token;
    int32_t n_routed_experts, n_resident_experts; /* of all layers; the CPU has the others */
    size_t split_bytes;                           /* for their way to the back end and back */

    /* The host's memory, which may be the back end's too. */
    memory_budget host;
    size_t host_bytes;               /* allocated there */
    size_t mapped_bytes, held_bytes; /* the weights' files, and how much of them at a time */
    bool locks_weights;              /* if the driver agrees */
} engine_plan;

/* Opens the back end, chooses the kernels and plans the memory, but uploads and allocates nothing
 * there. What does not fit is refused here. The model must outlive the engine. */
gloam_status engine_create(engine **, const struct gloam_model *, const engine_options *,
                           gloam_error *);

/* Carries out the plan. Sequences and steps need it. */
gloam_status engine_load(engine *, gloam_error *);

/* engine_create, then engine_load. */
gloam_status engine_open(engine **, const struct gloam_model *, const engine_options *,
                         gloam_error *);

/* Also ends its sequences. Accepts NULL. */
void engine_close(engine *);

const engine_plan *engine_plan_of(const engine *);
size_t plan_own_bytes(const engine_plan *); /* all that is allocated on the back end */
split_counts engine_split_counts(const engine *);
backend *engine_backend(const engine *);
const selector *engine_selector(const engine *);

/* The operations of a pass over n_rows rows that reaches `length` positions, with their variants,
 * to list or to cost; it needs no engine_load. They last until the engine's next call. */
gloam_status engine_describe(const op **ops, size_t *n_ops, engine *, pass_kind, int32_t n_rows,
                             int32_t length, gloam_error *);

/* ---- Sequences ---- */

/* An empty one. Fails when n_sequences exist. */
gloam_status sequence_create(sequence **, engine *, gloam_error *);
void sequence_free(sequence *); /* accepts NULL */

/* The tokens whose rows are in the cache. */
int32_t sequence_length(const sequence *);
const int32_t *sequence_tokens(const sequence *);

/* Whether its part of the last step or round met a NaN or an infinity, and was left unfinished. */
bool sequence_met_nan(const sequence *);

/* How many of `tokens`, from the first, it already holds. */
int32_t sequence_common_prefix(const sequence *, const int32_t *tokens, int32_t n_tokens);

/* Keeps the first `length` tokens, which is at most what it has. */
void sequence_truncate(sequence *, int32_t length);

/* `to` becomes the first `length` tokens of `from`. They share pages until one of them writes. */
void sequence_fork(sequence *to, const sequence *from, int32_t length);

/* For benchmarks: replaces the contents with `length` random tokens and random cache rows. */
gloam_status sequence_fill(sequence *, int32_t length, uint64_t seed, gloam_error *);

/* ---- Steps ---- */

typedef enum { OUTPUT_NONE, OUTPUT_LAST, OUTPUT_ALL } span_outputs;

/* Tokens to append to a sequence. An output is the prediction of the token after its row. */
typedef struct {
    sequence *sequence;
    const int32_t *tokens;
    int32_t n_tokens; /* at least one */
    pass_kind pass;
    span_outputs outputs;
    sampling how;    /* all zero is greedy */
    int32_t *chosen; /* [outputs], or NULL */
    float *logits;   /* [outputs, vocabulary], or NULL */
    /* Tokens after those, which the next steps will prefill. A pipeline begins on them. */
    int32_t n_following;
} span;

/* Runs spans of different sequences and waits for them: the decode spans together, then each
 * prefill span chunk by chunk. Bad tokens and overflow are refused before anything changes; after
 * another failure each sequence holds a prefix of what was asked for. A sequence that meets a NaN
 * fails alone: the others are completed, and then GLOAM_ERROR_NUMERIC is returned. */
gloam_status engine_step(engine *, const span *, size_t n_spans, gloam_error *);

/* In a pipeline, lets the earlier stages start on decode spans while other steps are taken. The
 * engine_step with the same spans then has less to wait for. */
gloam_status engine_begin_step(engine *, const span *, size_t n_spans, gloam_error *);

/* One sequence's part in a round of MTP drafts. */
typedef struct {
    sequence *sequence; /* sequence_can_draft */
    int32_t token;      /* the next token, which the drafts follow */
    sampling how;
    const int32_t *given; /* [n_drafts] to use in place of the drafts, in all parts or in none */
    int32_t n_accepted;   /* out: drafts that the model confirmed */
    int32_t chosen[MAX_DRAFTS + 1]; /* out: those drafts, and the model's token after them */
    float confidences[MAX_DRAFTS];  /* out: the probability that the block gave each draft */
} draft_span;

/* Whether there is an MTP block, and a step has run since the sequence was filled or cut back. */
bool sequence_can_draft(const sequence *);

/* Drafts n_drafts tokens for each sequence, checks them, and appends `token` and the accepted
 * drafts. n_spans * (n_drafts + 1) is at most MAX_DECODE_ROWS. With `short_head`, drafts come from
 * the first SHORT_HEAD_TOKENS of the vocabulary, which are the frequent ones. */
enum { SHORT_HEAD_TOKENS = 32768 };
gloam_status engine_draft(engine *, draft_span *, size_t n_spans, int32_t n_drafts, bool short_head,
                          gloam_error *);

/* Is to engine_draft what engine_begin_step is to engine_step. */
gloam_status engine_begin_draft(engine *, const draft_span *, size_t n_spans, int32_t n_drafts,
                                bool short_head, gloam_error *);

/* ---- Watching ---- */

/* Any callback may be NULL. With `before` or `after`, passes run one operation at a time, and the
 * callbacks may read and write the back end's memory. `timed` is told each operation's time and
 * cost; it makes passes wait, and keeps them from being replayed. */
typedef struct {
    void (*before)(void *user, backend *, const op *);
    void (*after)(void *user, backend *, const op *);
    void (*timed)(void *user, const op *, double seconds, op_cost);
    void *user;
} observer;

/* NULL stops it. */
void engine_observe(engine *, const observer *);

/* The host's form of a matrix that an operation names. */
matrix engine_host_matrix(const engine *, const matrix *uploaded);

#endif
