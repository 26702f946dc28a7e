#include "text/tokenizer/merges.h"

#include <stdlib.h>

#include "base/random.h"

gloam_status merge_table_create(merge_table *table, size_t n_merges, gloam_error *error) {
    size_t n_slots = 2;
    while (n_slots <= n_merges + n_merges / 2)
        n_slots *= 2;
    *table = (merge_table){calloc(n_slots, sizeof *table->slots), n_slots - 1};
    return table->slots ? GLOAM_OK : FAIL_MEMORY(error);
}

/* The slot that holds the pair, or the free one that would. */
static merge *slot_of(const merge_table *table, int32_t left, int32_t right) {
    for (size_t at = random_at((uint64_t)left, (uint64_t)right);; at++) {
        merge *slot = &table->slots[at & table->mask];
        if (!slot->rank || (slot->left == left && slot->right == right))
            return slot;
    }
}

void merge_table_add(merge_table *table, merge added) {
    merge *slot = slot_of(table, added.left, added.right);
    if (!slot->rank)
        *slot = added;
}

void merge_table_free(merge_table *table) {
    free(table->slots);
}

enum { NONE = -1 };

typedef struct {
    int32_t previous, next;
} neighbours;

typedef struct {
    const merge_table *table;
    int32_t *ids; /* An entry becomes NONE once it is joined to its left neighbour. */
    neighbours *links;
    uint64_t *heap; /* Each is rank << 32 | the pair's left position, and may be out of date. */
    size_t n_heap;
} merging;

static const merge *merge_at(const merging *m, int32_t left) {
    if (left == NONE || m->ids[left] == NONE || m->links[left].next == NONE)
        return NULL;
    const merge *found = slot_of(m->table, m->ids[left], m->ids[m->links[left].next]);
    return found->rank ? found : NULL;
}

static void offer_pair(merging *m, int32_t left) {
    const merge *found = merge_at(m, left);
    if (!found)
        return;
    const uint64_t entry = (uint64_t)found->rank << 32 | (uint32_t)left;
    size_t at = m->n_heap++;
    for (; at > 0 && m->heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        m->heap[at] = m->heap[(at - 1) / 2];
    m->heap[at] = entry;
}

static uint64_t take_lowest(merging *m) {
    const uint64_t lowest = m->heap[0], last = m->heap[--m->n_heap];
    size_t at = 0;
    for (size_t child = 1; child < m->n_heap; child = 2 * at + 1) {
        child += child + 1 < m->n_heap && m->heap[child + 1] < m->heap[child];
        if (last <= m->heap[child])
            break;
        m->heap[at] = m->heap[child];
        at = child;
    }
    m->heap[at] = last;
    return lowest;
}

static void join(merging *m, int32_t left, int32_t joined) {
    const int32_t right = m->links[left].next, after = m->links[right].next;
    m->ids[left] = joined;
    m->ids[right] = NONE;
    m->links[left].next = after;
    if (after != NONE)
        m->links[after].previous = left;
    offer_pair(m, m->links[left].previous);
    offer_pair(m, left);
}

gloam_status merge_tokens(int32_t *ids, size_t *count, const merge_table *table,
                          gloam_error *error) {
    const int32_t n = (int32_t)*count;
    /* Each join takes one entry off the heap and puts at most two on. */
    merging m = {table, ids, calloc(*count, sizeof *m.links), calloc(*count, 2 * sizeof *m.heap),
                 0};
    if (!m.links || !m.heap) {
        free(m.links);
        free(m.heap);
        return FAIL_MEMORY(error);
    }
    for (int32_t i = 0; i < n; i++) {
        m.links[i] = (neighbours){i - 1, i + 1 < n ? i + 1 : NONE};
        offer_pair(&m, i);
    }
    while (m.n_heap > 0) {
        const uint64_t entry = take_lowest(&m);
        const int32_t left = (int32_t)(uint32_t)entry;
        const merge *found = merge_at(&m, left);
        if (found && found->rank == entry >> 32)
            join(&m, left, found->joined);
    }
    *count = 0;
    for (int32_t i = 0; i < n; i++)
        if (ids[i] != NONE)
            ids[(*count)++] = ids[i];
    free(m.links);
    free(m.heap);
    return GLOAM_OK;
}
