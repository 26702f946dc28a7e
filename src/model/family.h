/* The families of models: what an architecture implies beyond its keys and tensors. Only model/ and
 * convert/ include this. Other code reads the model_config that results. */
#ifndef GLOAM_MODEL_FAMILY_H
#define GLOAM_MODEL_FAMILY_H

#include "model/types.h"

/* Says whether a file must have a tensor. */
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
    const char *model_type;   /* As in config.json. It is NULL if gloam never writes this family. */
    mixer_kind mixer;
    bool has_indexer;
    /* The model has linear layers between the latent ones, hyper-connections, pooled keys and
     * clamped feed-forward networks, and no RoPE. */
    bool is_hybrid;
    bool has_experts;     /* This is for checkpoints. A GGUF file is judged by its tensors. */
    bool sigmoid_routing; /* It also has a bias, dense first layers and a shared expert. */
    bool has_mtp;         /* The published model has the block, though a file may lack it. */
    bool has_vision;      /* The published model has an encoder, in a file of its own. */
    bool has_multipliers; /* Constants scale the embedding, scores, residuals and logits. */
    bool rope_halves;     /* See grouped_op. */
    bool half_rope;       /* By default, RoPE rotates only half of each head. */
    bool glm_tokens;      /* The vocabulary has GLM's special tokens. */
    float rope_base;      /* The default for a file that states none, or 0 if it must state one. */
    presence head;        /* The output matrix. Without it, the embedding is used. */
    presence head_norms;  /* The norms of grouped attention's queries and keys. */
    chat_format chat_format;   /* It applies unless the file's template is a known one. */
    const name_alias *aliases; /* The list ends with an empty entry, or is NULL. */
    /* Such a list, of other writers' names for GGUF tensors and keys. */
    const name_alias *dialects;
} model_family;

/* Each fails with the list of the names that it knows. */
gloam_status family_of_architecture(const model_family **, text_view name, gloam_error *);
gloam_status family_of_model_type(const model_family **, text_view name, gloam_error *);

/* Returns one spelling of a name: first the family's aliases, then the name itself, then its
 * dialects' names, and then NULL. Index 0 is the one to write. */
const char *family_spelling(const model_family *, const char *name, size_t index);

/* Translates a tensor's name from any family's dialect. Other names are returned unchanged. */
text_view family_usual_name(text_view name);

/* Returns a configuration with only what the family implies. */
model_config family_config(const model_family *);

/* Sets the mixer and the feed-forward kind of each layer, and of the MTP block. A hybrid's linear
 * layers must be marked first. */
void family_assign_layers(model_config *);

#endif
