#include "text/grammar/grammar.h"

#include <stdlib.h>

#include "base/sizes.h"

const node *grammar_node(const grammar *g, term index) {
    static const node never = {.distance = UNBOUNDED, .lowest = UINT8_MAX},
                      empty = {.is_nullable = true, .lowest = UINT8_MAX};
    if (index < 0)
        return index == TERM_EMPTY ? &empty : &never;
    return (const node *)(const void *)g->nodes.data + index;
}

static int32_t add_distances(int64_t a, int64_t b) {
    return a == UNBOUNDED || b == UNBOUNDED ? UNBOUNDED : (int32_t)MIN(a + b, UNBOUNDED - 1);
}

static void add_edges(node *n, int first, int last) {
    for (int byte = first; byte <= MIN(last, UINT8_MAX); byte++)
        n->edges[byte / 64] |= 1ULL << byte % 64;
}

/* Works out from a node's parts what is known of it. */
static void summarize(const grammar *g, node *n) {
    const node_key key = n->key;
    const node *a = grammar_node(g, key.first), *b = grammar_node(g, key.second);
    const bool starts_with_second =
        key.kind != NODE_ANY_ORDER && (key.kind != NODE_THEN || a->is_nullable);
    for (size_t i = 0; i < COUNT_OF(n->edges); i++)
        n->edges[i] = a->edges[i] | (starts_with_second ? b->edges[i] : 0);
    const bool is_opaque =
        key.kind == NODE_MULTIPLE || key.kind == NODE_DISTINCT || key.kind == NODE_HOLE;
    n->lowest = is_opaque ? 0 : MIN(a->lowest, starts_with_second ? b->lowest : UINT8_MAX);
    n->highest = is_opaque ? UINT8_MAX : MAX(a->highest, starts_with_second ? b->highest : 0);
    n->has_rule = key.kind == NODE_RULE || a->has_rule || b->has_rule;
    n->has_hole = key.kind == NODE_HOLE || a->has_hole || b->has_hole;
    n->is_nullable = false;
    n->distance = 1;
    switch (key.kind) {
    case NODE_BYTES:
        n->lowest = (uint8_t)key.least;
        n->highest = (uint8_t)key.most;
        add_edges(n, key.least, key.least);
        add_edges(n, key.most + 1, key.most + 1);
        break;
    case NODE_THEN:
    case NODE_BOTH:
        n->is_nullable = a->is_nullable && b->is_nullable;
        n->distance = add_distances(a->distance, b->distance);
        break;
    case NODE_EITHER:
    case NODE_RULE:
        n->is_nullable = a->is_nullable || b->is_nullable;
        n->distance = MIN(a->distance, b->distance);
        break;
    case NODE_REPEAT:
        n->is_nullable = key.least == 0 || a->is_nullable;
        n->distance =
            key.least ? add_distances(a->distance, (int64_t)(key.least - 1) * a->distance) : 0;
        break;
    case NODE_WITHOUT:
        n->is_nullable = a->is_nullable && !b->is_nullable;
        n->distance = MAX(a->distance, !n->is_nullable);
        break;
    case NODE_MULTIPLE:
        add_edges(n, '-', '9' + 1);
        n->is_nullable = key.least == 0;
        n->distance = !n->is_nullable;
        break;
    case NODE_ANY_ORDER:
        n->is_nullable = a->is_nullable && key.least == 0;
        n->distance = MAX(a->distance, key.least);
        break;
    case NODE_DISTINCT:
        add_edges(n, 0, UINT8_MAX);
        n->is_nullable = a->is_nullable && key.least == 0;
        n->distance = add_distances(a->distance, key.least);
        break;
    case NODE_ITEM:
        n->is_nullable = !key.least && b->is_nullable;
        n->distance = add_distances(key.least ? a->distance : 0, b->distance);
        break;
    default: break;
    }
}

static int32_t *find_slot(const grammar *g, node_key key) {
    uint64_t hash = key.kind;
    const int32_t parts[] = {key.first, key.second, key.least, key.most};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        hash = (hash + (uint32_t)parts[i]) * 0x9E3779B97F4A7C15ULL;
    for (size_t at = hash >> 32;; at++) {
        int32_t *slot = &g->slots[at & (g->n_slots - 1)];
        if (!*slot || memcmp(&grammar_node(g, *slot - 1)->key, &key, sizeof key) == 0)
            return slot;
    }
}

static void rehash(grammar *g, size_t n_slots) {
    free(g->slots);
    g->slots = calloc(n_slots, sizeof *g->slots);
    g->n_slots = n_slots;
    g->failed |= !g->slots;
    for (term i = 0; i < grammar_size(g) && g->slots; i++)
        *find_slot(g, grammar_node(g, i)->key) = i + 1;
}

term grammar_intern(grammar *g, node_key key) {
    const term index = grammar_size(g);
    if (2 * (size_t)index >= g->n_slots)
        rehash(g, MAX(4 * g->n_slots, 1024));
    if (!grammar_spend(g, 1))
        return TERM_NEVER;
    int32_t *slot = find_slot(g, key);
    if (*slot)
        return *slot - 1;
    node made = {.key = key};
    summarize(g, &made);
    if (index < MAX_TERMS - 1)
        buffer_append(&g->nodes, &made, sizeof made);
    g->failed |= grammar_size(g) == index;
    *slot = g->failed ? 0 : index + 1;
    return g->failed ? TERM_NEVER : index;
}

term grammar_range(grammar *g, int lowest, int highest) {
    if (lowest > highest)
        return TERM_NEVER;
    return grammar_intern(g, (node_key){NODE_BYTES, TERM_NEVER, TERM_NEVER, lowest, highest});
}

term grammar_one_of(grammar *g, const char *bytes) {
    const size_t mark = grammar_mark(g);
    for (; *bytes; bytes++)
        grammar_push(g, grammar_range(g, (uint8_t)*bytes, (uint8_t)*bytes));
    return grammar_pop_either(g, mark);
}

term grammar_text(grammar *g, text_view text) {
    term rest = TERM_EMPTY;
    for (size_t i = text.length; i-- > 0 && rest != TERM_NEVER;) {
        const uint8_t byte = text.bytes[i];
        rest = grammar_then(g, grammar_range(g, byte, byte), rest);
    }
    return rest;
}

term grammar_word(grammar *g, const char *text) {
    return grammar_text(g, view_of(text));
}

term grammar_then(grammar *g, term first, term second) {
    if (first == TERM_NEVER || second == TERM_EMPTY)
        return first;
    if (second == TERM_NEVER || first == TERM_EMPTY)
        return second;
    return grammar_intern(g, (node_key){NODE_THEN, first, second, 0, 0});
}

term grammar_chain(grammar *g, const term *parts, size_t n_parts) {
    term rest = TERM_EMPTY;
    while (n_parts > 0)
        rest = grammar_then(g, parts[--n_parts], rest);
    return rest;
}

void grammar_push(grammar *g, term alternative) {
    if (alternative != TERM_NEVER)
        buffer_append(&g->stack, &alternative, sizeof alternative);
    g->failed |= g->stack.failed;
}

static term *stack_at(const grammar *g, size_t offset) {
    return (term *)(void *)(g->stack.data + offset);
}

static int compare_terms(const void *a, const void *b) {
    return *(const term *)a - *(const term *)b;
}

/* Unions are flat and sorted, which keeps the number of a regular term's derivatives finite. */
static term either_of_stack(grammar *g, size_t mark) {
    for (size_t at = mark; at < g->stack.length && grammar_spend(g, 1); at += sizeof(term)) {
        const node_key key = grammar_node(g, *stack_at(g, at))->key;
        if (key.kind == NODE_EITHER) {
            *stack_at(g, at) = key.first;
            grammar_push(g, key.second);
        }
    }
    term *terms = stack_at(g, mark);
    const size_t n_terms = g->failed ? 1 : (g->stack.length - mark) / sizeof(term);
    size_t n_sorted = 1; /* The derivatives of a long union are often made in order. */
    while (n_sorted < n_terms && terms[n_sorted - 1] <= terms[n_sorted])
        n_sorted++;
    if (n_sorted < n_terms)
        qsort(terms, n_terms, sizeof(term), compare_terms);
    term any = terms[0];
    for (size_t i = 1; i < n_terms; i++)
        if (terms[i] != terms[i - 1])
            any = grammar_intern(g, (node_key){NODE_EITHER, terms[i], any, 0, 0});
    return any;
}

term grammar_pop_either(grammar *g, size_t mark) {
    const size_t n_terms = (g->stack.length - mark) / sizeof(term);
    const term any = n_terms > 1 ? either_of_stack(g, mark)
                     : n_terms   ? *stack_at(g, mark)
                                 : TERM_NEVER;
    buffer_truncate(&g->stack, mark);
    return g->failed ? TERM_NEVER : any;
}

term grammar_either(grammar *g, term first, term second) {
    /* A new term goes at the head of the list, so a long union grows in constant time. */
    if (first > second && second != TERM_NEVER && first != TERM_NEVER &&
        grammar_node(g, first)->key.kind != NODE_EITHER)
        return grammar_intern(g, (node_key){NODE_EITHER, first, second, 0, 0});
    const size_t mark = grammar_mark(g);
    grammar_push(g, first);
    grammar_push(g, second);
    return grammar_pop_either(g, mark);
}

term grammar_optional(grammar *g, term item) {
    return grammar_either(g, item, TERM_EMPTY);
}

term grammar_repeat(grammar *g, term item, int32_t least, int32_t most) {
    if (least > most || (item == TERM_NEVER && least > 0))
        return TERM_NEVER;
    if (item < 0 || most == 0)
        return TERM_EMPTY;
    if (least == 1 && most == 1)
        return item;
    return grammar_intern(g, (node_key){NODE_REPEAT, item, TERM_NEVER, least, most});
}

term grammar_item(grammar *g, term item, bool is_required, term list) {
    if (item == TERM_NEVER || list == TERM_NEVER)
        return is_required ? TERM_NEVER : list;
    const int32_t length = grammar_node(g, list)->key.most + 1;
    return grammar_intern(g, (node_key){NODE_ITEM, item, list, is_required, length});
}

term grammar_any_order(grammar *g, term list, term separator, int32_t least, int32_t most) {
    most = MIN(most, grammar_node(g, list)->key.most);
    if (list == TERM_NEVER || least > most)
        return TERM_NEVER;
    if (most == 0)
        return TERM_EMPTY;
    return grammar_intern(g, (node_key){NODE_ANY_ORDER, list, separator, least, most});
}

term grammar_declare(grammar *g) {
    return grammar_intern(g, (node_key){NODE_RULE, TERM_NEVER, TERM_NEVER, grammar_size(g), 0});
}

void grammar_define(grammar *g, term rule, term meaning) {
    if (rule != TERM_NEVER)
        grammar_own_node(g, rule)->key.first = meaning;
}

/* What is known of a rule reaches the terms that use it in a few passes. */
gloam_status grammar_finish(grammar *g, gloam_error *error) {
    const term first = g->n_finished;
    g->n_finished = grammar_size(g);
    for (bool has_changed = true; has_changed && grammar_spend(g, (g->n_finished - first) / 4);) {
        has_changed = false;
        for (term i = first; i < g->n_finished; i++) {
            node *n = grammar_own_node(g, i);
            if (!n->has_rule)
                continue;
            node after = *n;
            summarize(g, &after);
            has_changed |= after.is_nullable != n->is_nullable || after.lowest != n->lowest ||
                           after.highest != n->highest ||
                           (after.distance == UNBOUNDED) != (n->distance == UNBOUNDED) ||
                           memcmp(after.edges, n->edges, sizeof n->edges) != 0;
            *n = after;
        }
    }
    return grammar_status(g, error);
}

gloam_status grammar_status(const grammar *g, gloam_error *error) {
    return g->failed ? FAIL(error, GLOAM_ERROR_INPUT, "it is too large or too ambiguous to enforce")
                     : GLOAM_OK;
}

/* A term's parts come before it, so one pass down marks them and one pass up moves them. */
term grammar_collect(grammar *g, term kept) {
    const term first = g->n_finished, end = grammar_size(g);
    term *moved = calloc((size_t)end + 1, sizeof *moved);
    g->failed |= !moved;
    if (!moved)
        return TERM_NEVER;
    for (term i = kept; i >= first; i--) {
        const node_key key = grammar_node(g, i)->key;
        moved[i] |= i == kept;
        moved[MAX(key.first, 0)] |= moved[i];
        moved[MAX(key.second, 0)] |= moved[i];
    }
    term n_kept = 0;
    for (term i = 0; i < end; i++) {
        if (i >= first && !moved[i])
            continue;
        node *n = grammar_own_node(g, n_kept);
        *n = *grammar_node(g, i);
        n->state = 0;
        n->key.first = n->key.first < first ? n->key.first : moved[n->key.first];
        n->key.second = n->key.second < first ? n->key.second : moved[n->key.second];
        moved[i] = n_kept++;
    }
    kept = kept < first ? kept : moved[kept];
    free(moved);
    buffer_truncate(&g->nodes, (size_t)n_kept * sizeof(node));
    rehash(g, g->n_slots);
    if (g->memo)
        memset(g->memo, 0, g->n_memo_slots * sizeof *g->memo);
    g->n_memos = 0;
    return kept;
}

void grammar_free(grammar *g) {
    buffer_free(&g->nodes);
    buffer_free(&g->stack);
    buffer_free(&g->properties);
    free(g->slots);
    free(g->memo);
}
