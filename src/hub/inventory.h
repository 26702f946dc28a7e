/* The models on this machine that gloam can run, whichever client downloaded them. */
#ifndef GLOAM_HUB_INVENTORY_H
#define GLOAM_HUB_INVENTORY_H

#include "hub/cache.h"

/* The quant in the name of what interrupted downloads have left of a repository. */
#define UNFINISHED_QUANT "unfinished"

typedef enum { STORED_GGUF, STORED_CHECKPOINT, STORED_CONVERSION, STORED_UNFINISHED } stored_kind;

typedef struct {
    stored_kind kind;
    hub_name name;   /* It is empty for a conversion. */
    cache_path path; /* A GGUF file or its first part, or a checkpoint's folder. */
    size_t bytes;    /* The size of all its revisions. */
    int64_t modified_ns;
} stored_model;

/* An array of stored_model. Start from {0}, and end with buffer_free. */
typedef buffer inventory;

static inline stored_model *inventory_models(const inventory *self) {
    return (stored_model *)(void *)self->data;
}

static inline size_t inventory_count(const inventory *self) {
    return self->length / sizeof(stored_model);
}

/* These append the models of the name's repository, or of the whole cache. */
void inventory_add_repository(inventory *, const char *cache, const hub_name *);
gloam_status inventory_add_cache(inventory *, const char *cache, gloam_error *);

/* The model that a name without a quant keeps standing for: the name's default quant, or else the
 * one that was downloaded first. NULL if the inventory has none of that repository. */
const stored_model *inventory_default(const inventory *, const hub_name *);

#endif
