/* The table of a model's tensors. Loading, upload, the memory plan, conversion and quantising all
 * read it, so a new tensor is one row in tensors.c and one field in types.h. */
#ifndef GLOAM_MODEL_TENSORS_H
#define GLOAM_MODEL_TENSORS_H

#include "model/family.h"

enum { MAX_TABLE_ROWS = 72 };

/* A tensor's role decides which type a quantisation mix gives it. */
typedef enum {
    ROLE_MATRIX,
    ROLE_EMBEDDING,
    ROLE_HEAD,
    ROLE_VALUES,           /* It makes attention's values. */
    ROLE_ATTENTION_OUTPUT, /* It merges attention's heads. */
    ROLE_DOWN,             /* It is the last matrix of a feed-forward network. */
    ROLE_GATE,   /* It is a small matrix of linear attention, whose errors a state keeps. */
    ROLE_EXACT,  /* It stays F32, since its rounding would flip choices. */
    ROLE_FLOATS, /* It stays F32 too, and its field is a `const float *`. */
    ROLE_COUNT
} tensor_role;

const char *tensor_role_name(tensor_role); /* "attention output" */

/* Some files keep several tensors in one. Each plane of that one has `n_rows` rows, and this
 * tensor's start at `first_row`. */
typedef struct {
    const char *name, *checkpoint_name; /* Either may be NULL. */
    int64_t first_row, n_rows;
    bool is_transposed; /* The fused tensor's rows are this one's columns. */
} fused_tensor;

typedef struct {
    presence presence;
    const char *name;            /* Its name in GGUF, after a layer's "blk.N.". */
    const char *checkpoint_name; /* It follows "model.layers.N.", or is NULL. A * is the plane. */
    int64_t shape[3];            /* Columns, rows and planes. Those that it lacks are 0. */
    tensor_role role;
    size_t field; /* Its offset in the table's struct of weights. */
    fused_tensor fused;
    bool is_rotated;     /* It makes the heads of grouped attention that RoPE rotates. */
    bool is_negated_exp; /* GGUF stores -exp of the checkpoint's values. */
} tensor_spec;

typedef struct {
    size_t count;
    tensor_spec rows[MAX_TABLE_ROWS];
} tensor_table;

/* These list the fields of model_weights, of one layer_weights, and of mtp_weights. */
tensor_table model_tensors(const model_config *);
tensor_table layer_tensors(const model_config *, int32_t layer);
tensor_table mtp_tensors(const model_config *);

/* The fields of vision_weights and of a vision_block. In a checkpoint, their names follow
 * VISION_ROOT and a block's "blocks.N.". In an mmproj file, a block's follow "v.blk.N.". The two
 * convolution kernels have no names there, since they are not stored as the matrices that run. */
tensor_table vision_tensors(const vision_config *);
tensor_table vision_block_tensors(const vision_config *);

#define VISION_ROOT "model.visual."
#define CHECKPOINT_PATCH_KERNEL "patch_embed.proj.weight"
#define CHECKPOINT_MERGE_KERNEL "downsample.weight"
#define MMPROJ_PATCH_KERNEL "v.patch_embd.weight"
#define MMPROJ_MERGE_KERNEL "mm.patch_merger.weight"

static inline void *tensor_field(const tensor_spec *spec, void *weights) {
    return (char *)weights + spec->field;
}

static inline int64_t tensor_rows(const tensor_spec *spec) {
    return spec->shape[1] ? spec->shape[1] : 1;
}

static inline int64_t tensor_planes(const tensor_spec *spec) {
    return spec->shape[2] ? spec->shape[2] : 1;
}

/* Splits a GGUF name such as "blk.7.attn_q.weight". Returns NO_LAYER if it has no such start. */
int32_t tensor_layer_of(text_view *rest, text_view name);

/* Looks up a GGUF name in every family. A tensor that no table has is ROLE_MATRIX. */
tensor_role tensor_role_of(text_view name);

#endif
