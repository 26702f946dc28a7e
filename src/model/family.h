/* The families of models: what an architecture implies beyond its keys and tensors. Only model/ and
 * convert/ include this. Other code reads the model_config that results. */
#ifndef GLOAM_MODEL_FAMILY_H
#define GLOAM_MODEL_FAMILY_H

#include "model/types.h"

/* Whether a file has a tensor. */
typedef enum {
    ABSENT,   /* It must not. Tables leave such rows out. */
    UNUSED,   /* It may. Conversion keeps the tensor, and the model does not read it. */
    OPTIONAL, /* It may. */
    EXPECTED, /* A checkpoint must. A GGUF file that does not still runs, with a warning. */
    REQUIRED
} presence;

/* Another name for a tensor, in GGUF or in a checkpoint, or for a setting of config.json. */
typedef struct {
    const char *usual, *own;
} name_alias;

typedef struct model_family {
    const char *architecture; /* general.architecture */
    const char *model_type;   /* in config.json; NULL if gloam never writes this architecture */
    mixer_kind mixer;
    bool has_indexer;
    /* Linear layers between the latent ones, hyper-connections, pooled keys, clamped networks, and
     * no RoPE. */
    bool is_hybrid;
    bool has_experts;        /* in a checkpoint; a GGUF file is judged by its tensors */
    bool sigmoid_routing;    /* with a bias, dense first layers and a shared expert; else softmax */
    bool has_mtp;            /* as published; a file may lack the block */
    bool has_vision;         /* as published, in a file of its own */
    bool has_multipliers;    /* constant factors on the embedding, scores, residuals and logits */
    bool rope_halves;        /* as in grouped_op */
    bool half_rope;          /* by default, RoPE turns only half of each head */
    bool glm_tokens;         /* the vocabulary has GLM's special tokens */
    float rope_base;         /* of a file that states none; 0 if it must */
    presence head;           /* the output matrix; without it, the embedding serves */
    presence head_norms;     /* of grouped attention's queries and keys */
    chat_format chat_format; /* unless the file's template is a known one */
    const name_alias *aliases;  /* ends with an empty entry; may be NULL */
    const name_alias *dialects; /* likewise: GGUF tensors and keys as other writers name them */
} model_family;

/* Each fails with the list of the names that it knows. */
gloam_status family_of_architecture(const model_family **, text_view name, gloam_error *);
gloam_status family_of_model_type(const model_family **, text_view name, gloam_error *);

/* The family's aliases for a name, in order, then the name itself, then its dialects' names, then
 * NULL. Index 0 is the one to write. */
const char *family_spelling(const model_family *, const char *name, size_t index);

/* The usual name of a tensor that some family's dialect calls `name`; else `name`. */
text_view family_usual_name(text_view name);

/* A configuration with only what the family implies. */
model_config family_config(const model_family *);

/* Gives each layer, and the place of an MTP block, its mixer and its feed-forward part. A hybrid's
 * linear layers must be marked first. */
void family_assign_layers(model_config *);

#endif
