/* The steps of model_open. */
#ifndef GLOAM_MODEL_LOADER_H
#define GLOAM_MODEL_LOADER_H

#include "model/tensors.h"

/* Where a step looks for keys and tensors, and where it reports. */
typedef struct {
    gloam_model *model;
    const gguf *file;
    int32_t layer; /* Tensor names get the prefix "blk.<layer>.", unless this is NO_LAYER. */
    gloam_error *error;
    bool *is_key_read;  /* [file->n_values], or NULL. loader_key sets its entries. */
    const char *prefix; /* With NO_LAYER, names follow this, unless it is NULL. */
} loader;

typedef struct {
    char text[128];
} full_name;

loader loader_at(const loader *from, int32_t layer);
void loader_warn(const loader *, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Finds a tensor under any of the family's names for it. Returns NULL if it is absent, or if `name`
 * is NULL. */
const gguf_tensor *loader_find(const loader *, const char *name);
gloam_status loader_require(const gguf_tensor **tensor, const loader *, const char *name);

/* Returns "<architecture>.<name>" as the file spells it. The functions below read that key. */
full_name loader_key(const loader *, const char *name);
gloam_status loader_require_key(const loader *, const char *name);
/* These leave the output as it is if the key is absent. */
gloam_status loader_integer(int32_t *integer, const loader *, const char *name, int32_t min,
                            int32_t max);
gloam_status loader_real(float *real, const loader *, const char *name, float min, float max);

/* Warns of the architecture's keys that no step has read, unless they are among `harmless`, a list
 * that ends with NULL. */
void loader_warn_of_unread_keys(const loader *, const char *const *harmless);

/* Reads dimension `axis` of a tensor. If `key` is given and the file has it, it must agree. */
gloam_status loader_measure(int32_t *size, const loader *, const char *name, int axis,
                            const char *key);

/* Call these in order. Each fills in its part of the model. */
gloam_status config_read(const loader *);
gloam_status weights_bind_trunk(const loader *);
gloam_status weights_bind_mtp(const loader *); /* It does nothing if there is no such block. */

/* The part of config_read that gives layers their indexer roles, once the layers and the context
 * are known. */
gloam_status indexer_roles_read(const loader *);

/* The part of config_read that is particular to a hybrid, once its layers are counted. */
gloam_status hybrid_read(const loader *);

/* Turns the `n_linear_heads` decay rates of a layer, as its file stores them, into exp(A_log). */
gloam_status hybrid_decay_rates(float *rates, const loader *, const float *stored);

/* Zeroed memory that lives as long as the model, or NULL. */
void *weights_keep(const loader *, size_t bytes);

/* Points the table's fields in `weights` at their tensors. */
gloam_status weights_bind_table(void *weights, const loader *, tensor_table);

/* Sets the flags, by index in the file, of the tensors that the table names. */
void weights_mark_known(bool *is_known, const loader *, tensor_table);

void weights_free(gloam_model *);

#endif
