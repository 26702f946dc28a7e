/* Drafts from the text itself: what followed the last time that it ended as it does now. */
#ifndef GLOAM_RUNTIME_LOOKUP_H
#define GLOAM_RUNTIME_LOOKUP_H

#include <stdbool.h>
#include <stdint.h>

enum { SHORTEST_MATCH = 3, LONGEST_MATCH = 24 };

/* Its entries are only hints, which are checked against the tokens. */
typedef struct {
    int32_t *ends; /* Maps a hash of SHORTEST_MATCH tokens to the position after them. */
    uint32_t mask;
    int32_t n_indexed;
    /* How far back the last match was. A copy in progress goes on matching there. */
    int32_t distance;
} lookup_table;

bool lookup_create(lookup_table *, int32_t context); /* Returns false if memory runs out. */
void lookup_free(lookup_table *);

/* Writes n_drafts guesses at what follows `tokens`, and returns how many tokens before them
 * matched, up to LONGEST_MATCH. Returns 0, and writes nothing, if too few did. */
int32_t lookup_draft(int32_t *drafts, int32_t n_drafts, lookup_table *, const int32_t *tokens,
                     int32_t n_tokens);

#endif
