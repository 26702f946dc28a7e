/* Byte-pair merging: which pairs of tokens join, and in what order. */
#ifndef GLOAM_TEXT_TOKENIZER_MERGES_H
#define GLOAM_TEXT_TOKENIZER_MERGES_H

#include "base/error.h"

typedef struct {
    int32_t left, right, joined;
    uint32_t rank; /* Rank 1 applies first. A free slot has 0. */
} merge;

typedef struct {
    merge *slots;
    size_t mask;
} merge_table;

gloam_status merge_table_create(merge_table *, size_t n_merges, gloam_error *);
/* A pair that is already there keeps its rank. */
void merge_table_add(merge_table *, merge);
void merge_table_free(merge_table *);

/* Joins the adjacent pair of lowest rank, the leftmost among equals, until none is left. It works
 * in place on 1 to INT32_MAX tokens, in O(n log n). */
gloam_status merge_tokens(int32_t *ids, size_t *count, const merge_table *, gloam_error *);

#endif
