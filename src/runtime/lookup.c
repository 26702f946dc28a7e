#include "runtime/lookup.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/sizes.h"

enum { MAX_ENTRIES = 1 << 18 };

bool lookup_create(lookup_table *table, int32_t context) {
    int32_t n_entries = 1;
    while (n_entries < MIN(4 * context, MAX_ENTRIES))
        n_entries *= 2;
    *table = (lookup_table){.ends = calloc(n_entries, sizeof *table->ends), .mask = n_entries - 1};
    return table->ends != NULL;
}

void lookup_free(lookup_table *table) {
    free(table->ends);
}

static int32_t *entry_before(const lookup_table *table, const int32_t *tokens, int32_t end) {
    uint64_t hash = 0;
    for (int32_t i = end - SHORTEST_MATCH; i < end; i++)
        hash = random_at(hash, (uint64_t)tokens[i]);
    return &table->ends[hash & table->mask];
}

/* How many of the last tokens equal those `distance` before them. */
static int32_t match_length(const int32_t *tokens, int32_t n_tokens, int32_t distance) {
    int32_t n = 0;
    while (distance > 0 && n < MIN(LONGEST_MATCH, n_tokens - distance) &&
           tokens[n_tokens - 1 - n] == tokens[n_tokens - 1 - n - distance])
        n++;
    return n;
}

int32_t lookup_draft(int32_t *drafts, int32_t n_drafts, lookup_table *table, const int32_t *tokens,
                     int32_t n_tokens) {
    if (n_tokens <= SHORTEST_MATCH)
        return 0;
    for (int32_t end = MAX(table->n_indexed, SHORTEST_MATCH); end < n_tokens; end++)
        *entry_before(table, tokens, end) = end;
    table->n_indexed = n_tokens;

    const int32_t nearest = n_tokens - *entry_before(table, tokens, n_tokens);
    if (match_length(tokens, n_tokens, nearest) > match_length(tokens, n_tokens, table->distance))
        table->distance = nearest;
    const int32_t n_matched = match_length(tokens, n_tokens, table->distance);
    if (n_matched < SHORTEST_MATCH)
        return 0;
    /* An image's ids are negative, and cannot be drafts, so any token stands in for them. */
    for (int32_t i = 0; i < n_drafts; i++)
        drafts[i] = MAX(tokens[n_tokens - table->distance + i % table->distance], 0);
    return n_matched;
}
