/* The forward pass. Each function appends operations to a program, and computes nothing. */
#ifndef GLOAM_MODEL_FORWARD_H
#define GLOAM_MODEL_FORWARD_H

#include "backend/program.h"
#include "model/regions.h"

/* The activations of a layer with linear attention. */
typedef struct {
    float *inputs[N_LINEAR_INPUTS], *decays, *gates, *out; /* [n_linear_heads, linear_dims] */
    float *decay_latent, *gate_latent;                     /* [linear_dims] */
    float *betas;                                          /* [n_linear_heads] */
} linear_activations;

/* The buffers that pass between operations. Each has a row for each row of the largest pass. */
typedef struct {
    float *x; /* [width], the trunk's residual stream */
    /* With hyper-connections the residual is `streams`, and x is each sublayer's mix of them. */
    float *streams;       /* [N_STREAMS, width] */
    float *mixing;        /* [N_MIXING] */
    float *query_latent;  /* [query_rank] */
    float *latent;        /* [latent_rank + rope_dims] */
    float *keys, *values; /* [n_groups, value_dims] */
    float *queries;       /* [n_heads, nope_dims + rope_dims] */
    float *attended;      /* [n_heads, value_dims] */
    float *index_key, *index_queries, *index_head_weights, *index_gate;
    linear_activations linear; /* It may overlap the buffers of the other kinds of attention. */
    selection selected;
    routing routes;
    float *logits;  /* [n_vocabulary], only for as many rows as a decode pass has */
    float *spare;   /* [width] */
    float *joined;  /* [2 * width], the input of the MTP block's projection */
    float *draft_x; /* [width], the MTP block's residual stream */
} activations;

/* A model that is ready to run. Everything here points into one back end's memory. */
typedef struct {
    const model_config *config;
    const model_weights *weights;
    layer_range layers; /* It holds all of them, unless it is a stage of a pipeline. */
    cache_rows regions[MAX_LAYERS + 1][MAX_LAYER_REGIONS];
    /* Row r of a pass has the row places.tables[r] / table_length of each state region. */
    int32_t table_length;
    int32_t undo_rows;    /* See regions.h. */
    int32_t n_candidates; /* How many tokens may be sampled. */
    float min_expert_share;
} network;

/* Consecutive positions of one sequence, which end at `length`. */
typedef struct {
    int32_t n_rows, length;
    int32_t n_shared; /* See attend_op. */
} prefill_segment;

/* Products and experts see only a pass's rows. Attention also sees its segments. */
typedef struct forward_pass {
    const network *network;
    activations buffers;
    const selector *selector;
    program *program;
    pass_kind pass;
    int32_t n_rows;
    row_places places;
    const prefill_segment *segments; /* If there are none, all rows attend in one operation. */
    int32_t n_segments;
    int32_t n_shared; /* The segment that is being emitted has this many. */
    /* Nobody reads the trunk's result for this many first rows, so its last layer may only store
     * them. It needs `segments`. */
    int32_t n_unread_rows;
    const struct forward_pass *decode; /* In a mixed pass, the decode rows that come first. */
    gloam_status *status; /* After a failure nothing more is appended, so one check will do. */
    gloam_error *error;
} forward_pass;

/* Appends an operation over the pass's rows. */
void forward_emit(forward_pass *, int32_t layer, const char *label, op);

/* Returns whether every row of the activations is aligned as an operation's first row must be. If
 * not, a pass cannot have several segments, or be mixed. */
bool forward_can_share_rows(const model_config *);

/* x[r] = the embedding of tokens[sources ? sources[r] : r], where `sources` is a permutation. */
void forward_embed(forward_pass *, const int32_t *tokens, const int32_t *sources);

/* Appends the network's layers, over x. With hyper-connections, the first layer starts the streams
 * from x, a later stage is sent them, and x ends as their mean. */
void forward_trunk(forward_pass *);

/* Does the same for two passes at once, on a back end that mixes them. The x of `prefill` follows
 * that of `decode`, and the buffers have room for both. */
void forward_mixed_trunk(const forward_pass *decode, const forward_pass *prefill);

/* Rows of a residual stream, of the trunk or of the MTP block, before their last norm. */
typedef struct {
    const float *x;
    bool of_draft;
} stream_rows;

/* Computes the logits of the vocabulary's first n_logits tokens, and samples from them. `sample`
 * supplies `how`, `positions` and the outputs. The pass must be a decode pass. */
void forward_head(forward_pass *, stream_rows, int32_t n_logits, sample_op sample);

typedef enum {
    DRAFT_STORE, /* It only stores the block's cache rows. */
    DRAFT_FIRST, /* It makes the first draft of a round. */
    DRAFT_LATER
} draft_step;

/* At position t the MTP block joins the token at t + 1 with the stream at t. Either may be
 * gathered. */
typedef struct {
    const int32_t *tokens, *token_sources;
    stream_rows stream;
    const int32_t *stream_sources;
} draft_inputs;

/* Appends the MTP block, over draft_x. */
void forward_draft(forward_pass *, draft_inputs, draft_step);

#endif
