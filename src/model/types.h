/* What an open model consists of: its configuration, its layers' kinds and its weights. */
#ifndef GLOAM_MODEL_TYPES_H
#define GLOAM_MODEL_TYPES_H

#include "base/error.h"
#include "format/gguf.h"
#include "ops/ops.h"
#include "text/chat/chat.h"
#include "text/tokenizer/tokenizer.h"

enum {
    NO_LAYER = -1,
    MAX_LAYERS = 512,
    MAX_DIMENSION = 1 << 20, /* The limit for any axis of a tensor. */
    MAX_MODEL_CONTEXT = 1 << 24,
    MAX_MODEL_WARNINGS = 8
};

#define INDEX_KEY_EPS 1e-6F /* The indexer's LayerNorm uses it. No file states it. */

typedef enum {
    INDEXER_NONE,  /* Attention is dense. */
    INDEXER_FULL,  /* The layer selects positions with its own indexer and key cache. */
    INDEXER_SHARED /* The layer uses the selection of the nearest Full layer below. */
} indexer_role;

/* A layer's mixer is the part through which positions see each other. */
typedef enum {
    MIXER_LATENT,  /* Multi-head latent attention, which is sparse with an indexer role. */
    MIXER_GROUPED, /* Grouped-query attention. */
    MIXER_LINEAR   /* Linear attention, with a state in place of a cache. */
} mixer_kind;

typedef enum { FFN_DENSE, FFN_EXPERTS } ffn_kind;

typedef struct {
    mixer_kind mixer;
    indexer_role indexer;
    ffn_kind ffn;
    bool has_streams; /* Hyper-connections surround its two parts. */
} layer_kind;

/* Layers `first` to `end` - 1 of the trunk. */
typedef struct {
    int32_t first, end;
} layer_range;

/* A patch's values are padded to this many, for the kernels' sake. */
enum { PATCH_INPUTS = 608 };

/* It is all zero unless a vision encoder is attached. */
typedef struct {
    int32_t n_blocks, width, n_heads, head_dims;
    int32_t ffn_width, merger_width; /* The widths of the blocks' networks, and of the last one. */
    int32_t out_width;               /* It is the text model's. */
    bool has_biases;                 /* Whether the blocks have biases. */
    float eps, ffn_limit;
    int32_t placeholder; /* The MTP block reads this token in place of an image's embeddings. */
    image_processor processor;
} vision_config;

typedef struct {
    const struct model_family *family; /* Only model/ and convert/ may look into it. */
    const char *architecture;          /* As the file spells it, such as "deepseek2". */
    int32_t n_layers;                  /* The trunk's, without the MTP block. */
    int32_t n_dense_layers;            /* These come first, and have no routed experts. */
    layer_kind layers[MAX_LAYERS + 1]; /* The MTP block follows the trunk. */
    bool has_mtp;                      /* Layer n_layers is the MTP block. */
    bool trained_with_mtp;             /* Another file may have the block if this one lacks it. */
    int32_t width, n_vocabulary;
    int32_t context; /* The length that it was trained for. */
    float rms_eps, rope_base;
    float embedding_scale, attention_scale;
    float logit_scale; /* It is already applied to the weights of the last norm. */

    int32_t n_heads;
    int32_t query_rank, latent_rank; /* Both are 0 in grouped attention. */
    int32_t n_groups;    /* The heads of keys and values. It is 0 in latent attention. */
    int32_t cache_width; /* The values that a position takes in one layer's attention cache. */
    int32_t nope_dims, rope_dims, value_dims; /* A head's unrotated, rotated and value parts. */
    bool rope_halves, has_head_norms;         /* See grouped_op. */

    int32_t n_linear_heads, linear_dims; /* Both are 0 without linear attention. */
    float decay_bound;                   /* See linear_op. */

    int32_t n_streams; /* The residual streams between layers: 1 or N_STREAMS. */
    int32_t n_sinkhorn_iterations;
    float stream_eps;

    /* Widths of the feed-forward networks; 0 for one that the model lacks. */
    int32_t dense_width, expert_width, shared_width;
    int32_t n_experts, n_experts_used;
    float expert_scale;
    float ffn_limit; /* See ffn.limit. */
    bool normalize_experts, softmax_routing;

    int32_t n_index_heads, index_dims, index_top_k; /* All are 0 without an indexer. */
    bool pools_keys;                                /* See index_op. */
    bool mtp_shares_selection; /* A round's later drafts reuse its first selection. */

    vision_config vision;

    sampling suggested; /* The file's settings, or else the defaults. The seed is 0. */
} model_config;

/* Returns the room that one row's selection needs. With pools, that includes the unfinished one. */
static inline int32_t config_selection_width(const model_config *config) {
    return config->index_top_k + (config->pools_keys ? POOL_SIZE : 0);
}

/* The tables of tensors.c give each field's shape. Blocks are aligned as in blocks.h. Vectors and
 * routers are finite and aligned to 16. What a layer does not use is zeroed. */

/* The queries, keys or values of grouped attention. */
typedef struct {
    matrix projection;
    const float *bias, *norm; /* Either may be NULL. */
} grouped_weights;

typedef struct {
    const float *norm;
    grouped_weights queries, keys, values; /* Latent attention has the fields below instead. */
    matrix query_down, query_up, latent_down;
    const float *query_norm, *latent_norm;
    matrix key_up, value_up; /* Each has a plane for each head. */
    matrix output;
} attention_weights;

typedef struct {
    matrix query, key, head_weights;
    const float *key_weight, *key_bias;
    matrix gate; /* This and the next exist only if keys are pooled. */
    const float *gate_bias;
} indexer_weights;

/* Linear attention's norm and output matrix are those of attention_weights. */
typedef struct {
    matrix projections[N_LINEAR_INPUTS];
    const float *taps[N_LINEAR_INPUTS];
    matrix decay_down, decay_up, gate_down, gate_up, beta;
    const float *decay_bias, *head_norm;
    const float *rates; /* exp(A_log), however the file stores it */
} linear_weights;

/* The hyper-connection before a sublayer, as in streams_op. */
typedef struct {
    const float *weights, *bias, *scales;
} stream_weights;

typedef struct {
    attention_weights attention;
    indexer_weights indexer; /* Only Full layers have one. */
    linear_weights linear;
    stream_weights attention_streams, ffn_streams;
    const float *ffn_norm;
    const float *router, *router_bias; /* The bias may be NULL. */
    ffn routed;                        /* It has a plane for each expert. */
    ffn shared;                        /* The shared expert, if any, or a dense layer's network. */
} layer_weights;

/* The MTP block's weights besides its layer. It shares the trunk's embedding and output
 * matrices. */
typedef struct {
    const float *embedding_norm, *hidden_norm;
    matrix projection; /* [embedding ; hidden] -> width */
    const float *output_norm;
} mtp_weights;

typedef struct {
    matrix weights;
    const float *bias; /* May be NULL. */
} affine;

typedef struct {
    affine gate, up, down;
} vision_ffn;

typedef struct {
    const float *attention_norm, *query_norm, *key_norm, *ffn_norm;
    affine queries, keys, values, output;
    vision_ffn network;
} vision_block;

typedef struct {
    affine patch;         /* Projects a patch's PATCH_INPUTS values. */
    vision_block *blocks; /* [n_blocks] */
    const float *output_norm;
    affine merge; /* Projects a token's patches, laid one after another. */
    affine projection;
    const float *merger_norm, *merger_norm_bias;
    vision_ffn network;
} vision_weights;

typedef struct {
    matrix embedding; /* It has a row for each token, so n_in is the width. */
    const float *output_norm;
    matrix output;                 /* If the two are tied, it has the same data as `embedding`. */
    const float *rope_frequencies; /* [rope_dims / 2], for attention and indexer alike */
    layer_weights *layers;         /* [n_layers + has_mtp] */
    mtp_weights mtp;
    vision_weights vision;
} model_weights;

typedef struct gloam_model gloam_model;

struct gloam_model {
    char name[128]; /* general.name, or else the architecture. */
    model_config config;
    model_weights weights;
    tokenizer *tokenizer;
    chat_format chat_format;

    /* Oddities of the files that do not stop them from running. The caller prints them. */
    char warnings[MAX_MODEL_WARNINGS][256];
    int n_warnings;

    char *path; /* As it was given to model_open. It is empty for a model in memory. */
    gguf *file;
    gguf *draft_file, *vision_file; /* Either may be NULL. */
    struct model_copy *copies;      /* Weights that could not be used where they are mapped. */
    struct rearranged *rearranged;  /* Weights that are copied only when they are loaded. */
};

#endif
