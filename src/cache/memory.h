/* The regions of some layers in one back end's memory. */
#ifndef GLOAM_CACHE_MEMORY_H
#define GLOAM_CACHE_MEMORY_H

#include "backend/backend.h"
#include "cache/storage.h"
#include "model/regions.h"

/* Hands out consecutive parts of one allocation. */
typedef struct {
    char *base;
    size_t used;
} arena;

void *arena_take(arena *, size_t bytes);

typedef struct {
    cache_rows rows;
    cache_unit unit;
    int32_t n_unit_rows;
    bool is_mtp; /* Its rows also depend on the token after their position. */
    region_shape declared;
} region;

typedef struct {
    backend *backend;
    cache_shape shape;
    cache_sizes sizes;
    int32_t *page_tables; /* [slots, cache_table_length] */
    float *stream;        /* [slots, STREAM_ROWS, width], if the shape has it */
    size_t n_regions;
    region regions[(MAX_LAYERS + 1) * MAX_LAYER_REGIONS + 1];
} cache_memory;

/* Starts a layout with the page tables and the stream. Nothing here touches the arena's memory. */
void cache_memory_begin(cache_memory *, arena *, backend *, cache_shape, int32_t width);

/* Adds a region of the next layer, and returns where it lies. One without a width has no data. */
cache_rows cache_memory_add(cache_memory *, arena *, region_shape, bool is_mtp);

/* Points every entry of the page tables at a page, so that a kernel that reads ahead of a sequence
 * stays within the cache. */
gloam_status cache_memory_clear(const cache_memory *, gloam_error *);

gloam_status cache_memory_apply(const cache_memory *, cache_command, gloam_error *);

#endif
