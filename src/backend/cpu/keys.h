/* The operands of attention and of the indexer: room for terms, and blocks of cache rows. */
#ifndef GLOAM_BACKEND_CPU_KEYS_H
#define GLOAM_BACKEND_CPU_KEYS_H

#include "backend/cpu/cpu.h"

/* Room for several term_rows of one size. */
typedef struct {
    term_rows first;
    size_t stride; /* The floats from one key to the next. */
} term_room;

/* The terms are F32 if the cache is F32. */
term_room terms_plan(cpu_context *, size_t count, size_t most_rows, int32_t width,
                     const cache_rows *);
term_rows terms_at(const term_room *, size_t index, size_t n_rows);

/* The keys of one row of a pass: some columns of its sequence's cache rows. */
typedef struct {
    const cache_rows *cache;
    const row_places *places;
    int32_t row;
    const int32_t *positions; /* Each key's position. If NULL, key k is the cache's row k. */
    int32_t first_column, n_columns;
} key_source;

/* Lists the keys from `first` to `end`, at most KEY_BLOCK of them. */
void keys_find(key_list *, const key_source *, int32_t first, int32_t end);

/* Sets the rows of `parts`, which lie side by side in the source's columns, to the listed keys.
 * `spare` has room for those columns. */
void keys_load(term_rows *parts, size_t n_parts, const kernel_set *, const key_source *,
               const key_list *, float *spare);

#endif
