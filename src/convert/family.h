/* The steps from a checkpoint to a source. */
#ifndef GLOAM_CONVERT_FAMILY_H
#define GLOAM_CONVERT_FAMILY_H

#include "convert/checkpoint.h"

/* What sets the architectures apart. */
enum {
    IS_GLM = 1 << 0, /* GLM's router, shared expert, MTP block and special tokens */
    HAS_EXPERTS = 1 << 1,
    HAS_LATENTS = 1 << 2, /* else attention is grouped */
    HAS_INDEXER = 1 << 3,
    PAIRS_ROPE = 1 << 4 /* GGUF's RoPE turns neighbours, and the checkpoint's turns halves */
};

typedef struct {
    const char *model_type, *architecture; /* in config.json, and in GGUF */
    unsigned traits;
    const char *ffn_norm; /* GGUF's name for it */
} checkpoint_family;

/* What config.json says of the shapes. A size is from 1 to MAX_DIMENSION, or 0 if it is unused. */
typedef struct {
    const checkpoint_family *family;
    size_t n_layers, n_dense_layers, width, n_vocabulary, dense_width;
    size_t n_heads, n_groups, head_dims;
    size_t query_rank, latent_rank, nope_dims, rope_dims, value_dims;
    size_t n_experts, expert_width, n_shared_experts;
    size_t n_index_heads, index_dims;
    bool has_mtp; /* in the checkpoint */
    bool is_tied;
} model_shapes;

/* Reads config.json, and adds the model's keys. With MTP_DROP they leave out the MTP block. */
gloam_status family_read_config(model_shapes *, model_source *, mtp_choice, gloam_error *);

/* Adds the tokenizer's keys and the chat template. */
gloam_status family_read_tokenizer(model_source *, const model_shapes *, gloam_error *);

/* Whether a layer of the trunk has an indexer of its own. family_read_config has checked it. */
bool family_is_full_layer(const json_t *config, size_t layer);

#endif
