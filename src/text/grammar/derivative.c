#include "text/grammar/derivative.h"

#include <stdlib.h>

#include "base/sizes.h"

enum { MAX_DEPTH = 768 }; /* The recursion has to fit the stack of any thread. */

int grammar_next_edge(const grammar *g, term t, int byte) {
    const uint64_t *edges = grammar_node(g, t)->edges;
    for (byte++; byte <= UINT8_MAX; byte = (byte | 63) + 1)
        if (edges[byte / 64] >> byte % 64)
            return byte + __builtin_ctzll(edges[byte / 64] >> byte % 64);
    return UINT8_MAX + 1;
}

int grammar_last_edge(const grammar *g, term t, int byte) {
    const uint64_t *edges = grammar_node(g, t)->edges;
    for (; byte > 0; byte = (byte & ~63) - 1)
        if (edges[byte / 64] << (63 - byte % 64))
            return byte - __builtin_clzll(edges[byte / 64] << (63 - byte % 64));
    return 0;
}

static memo_entry *find_memo(const grammar *g, uint32_t key) {
    for (size_t at = key * 0x9E3779B97F4A7C15ULL >> 32;; at++) {
        memo_entry *entry = &g->memo[at & (g->n_memo_slots - 1)];
        if (!entry->key || entry->key == key)
            return entry;
    }
}

static void remember(grammar *g, memo_entry added) {
    if (2 * g->n_memos >= g->n_memo_slots) {
        const size_t n_old = g->n_memo_slots, n_new = MAX(2 * n_old, 4096);
        memo_entry *old = g->memo, *grown = calloc(n_new, sizeof *grown);
        if (!grown)
            return;
        g->memo = grown;
        g->n_memo_slots = n_new;
        for (size_t i = 0; i < n_old; i++)
            if (old[i].key)
                *find_memo(g, old[i].key) = old[i];
        free(old);
    }
    *find_memo(g, added.key) = added;
    g->n_memos++;
    grammar_spend(g, 2);
}

/* An intersection or a difference, of which nothing may turn out to match. */
static term product(grammar *g, node_kind kind, term a, term b) {
    if (kind == NODE_BOTH && (a < 0 || b < 0))
        return grammar_node(g, a)->is_nullable && grammar_node(g, b)->is_nullable ? TERM_EMPTY
                                                                                  : TERM_NEVER;
    if (a == b)
        return kind == NODE_BOTH ? a : TERM_NEVER;
    if (a == TERM_NEVER || b == TERM_NEVER)
        return a;
    return grammar_intern(g, (node_key){kind, a, b, 0, 0});
}

static term derive_product(grammar *g, node_key key, uint8_t byte) {
    const term first = grammar_derive(g, key.first, byte);
    return first == TERM_NEVER ? first
                               : product(g, key.kind, first, grammar_derive(g, key.second, byte));
}

static bool is_known_to_match(const node *n) {
    return n->distance != UNBOUNDED && (n->is_nullable || n->is_marked ||
                                        (n->key.kind != NODE_BOTH && n->key.kind != NODE_WITHOUT));
}

typedef struct {
    term reached;
    int32_t parent, below; /* Indices of visits: where it came from, and the next on the stack. */
} visit;

static visit *visit_at(const buffer *visits, int32_t index) {
    return (visit *)(void *)visits->data + index;
}

/* Pushes the new derivatives of the visit on top, with the most promising one last. True if one of
 * them is known to match. */
static bool expand(grammar *g, buffer *visits, int32_t *top, int32_t search) {
    const int32_t parent = *top;
    const term from = visit_at(visits, parent)->reached;
    *top = visit_at(visits, parent)->below;
    for (int byte = 0; byte <= UINT8_MAX; byte = grammar_next_edge(g, from, byte)) {
        const term next = derive_product(g, grammar_node(g, from)->key, (uint8_t)byte);
        const node *n = grammar_node(g, next);
        if (is_known_to_match(n))
            return true;
        if (n->distance == UNBOUNDED || n->search == search)
            continue;
        grammar_own_node(g, next)->search = search;
        visit added = {next, parent, *top};
        visit *best = *top > parent ? visit_at(visits, *top) : NULL;
        if (best && best->parent == parent &&
            grammar_node(g, best->reached)->distance <= n->distance) {
            added.reached = best->reached;
            best->reached = next;
        }
        buffer_append(visits, &added, sizeof added);
        g->failed |= visits->failed;
        *top = (int32_t)(visits->length / sizeof added) - 1;
    }
    return false;
}

/* The term if some text matches it, and else TERM_NEVER. A depth-first search settles that for a
 * product, and for the products on its way. */
static term if_matchable(grammar *g, term start) {
    if (grammar_node(g, start)->distance == UNBOUNDED)
        return TERM_NEVER;
    if (is_known_to_match(grammar_node(g, start)))
        return start;
    const int32_t search = grammar_own_node(g, start)->search = ++g->n_searches;
    buffer visits = {0};
    buffer_append(&visits, &(visit){start, -1, -1}, sizeof(visit));
    g->failed |= visits.failed;
    int32_t found = -1;
    for (int32_t top = 0; top >= 0 && found < 0 && grammar_spend(g, 1);) {
        const int32_t index = top;
        found = expand(g, &visits, &top, search) ? index : -1;
    }
    for (int32_t i = found; i >= 0 && !g->failed; i = visit_at(&visits, i)->parent)
        grammar_own_node(g, visit_at(&visits, i)->reached)->is_marked = true;
    for (int32_t i = 0; found < 0 && !g->failed && (size_t)i < visits.length / sizeof(visit); i++)
        grammar_own_node(g, visit_at(&visits, i)->reached)->distance = UNBOUNDED;
    buffer_free(&visits);
    return found >= 0 ? start : TERM_NEVER;
}

term grammar_both(grammar *g, term a, term b) {
    return if_matchable(g, product(g, NODE_BOTH, a, b));
}

term grammar_without(grammar *g, term kept, term removed) {
    return if_matchable(g, product(g, NODE_WITHOUT, kept, removed));
}

term grammar_multiple(grammar *g, int32_t divisor) {
    return grammar_intern(g, (node_key){NODE_MULTIPLE, TERM_NEVER, TERM_NEVER, 0, divisor});
}

static term derive_multiple(grammar *g, node_key key, uint8_t byte) {
    if (byte >= '0' && byte <= '9')
        key.least = (10 * key.least + byte - '0') % key.most;
    else if (byte != '-' && byte != '.')
        return TERM_NEVER;
    return grammar_intern(g, key);
}

/* A sequence is turned to lean right, so that what is still to come is a shared tail, like the
 * stack of a pushdown automaton. */
static term derive_sequence(grammar *g, term t, uint8_t byte) {
    const size_t mark = grammar_mark(g);
    while (grammar_node(g, t)->key.kind == NODE_THEN && grammar_spend(g, 1)) {
        node_key key = grammar_node(g, t)->key;
        while (grammar_node(g, key.first)->key.kind == NODE_THEN && !g->failed) {
            const node_key head = grammar_node(g, key.first)->key;
            key.first = head.first;
            key.second = grammar_then(g, head.second, key.second);
        }
        const term after = grammar_then(g, grammar_derive(g, key.first, byte), key.second);
        grammar_push(g, grammar_node(g, after)->distance == UNBOUNDED ? TERM_NEVER : after);
        t = grammar_node(g, key.first)->is_nullable ? key.second : TERM_NEVER;
    }
    grammar_push(g, grammar_derive(g, t, byte));
    return grammar_pop_either(g, mark);
}

static term derive_union(grammar *g, term t, uint8_t byte) {
    const size_t mark = grammar_mark(g);
    for (; grammar_node(g, t)->key.kind == NODE_EITHER; t = grammar_node(g, t)->key.second)
        grammar_push(g, grammar_derive(g, grammar_node(g, t)->key.first, byte));
    grammar_push(g, grammar_derive(g, t, byte));
    return grammar_pop_either(g, mark);
}

/* The list without one of its cells. The cells before that one are copied. */
static term list_without(grammar *g, term list, term cell) {
    const size_t mark = grammar_mark(g);
    for (; list != cell; list = grammar_node(g, list)->key.second)
        grammar_push(g, list);
    term rest = grammar_node(g, cell)->key.second;
    for (size_t i = grammar_mark(g) / sizeof(term); i-- > mark / sizeof(term);) {
        const node_key key = grammar_node(g, ((const term *)(const void *)g->stack.data)[i])->key;
        rest = grammar_item(g, key.first, key.least, rest);
    }
    buffer_truncate(&g->stack, mark);
    return rest;
}

static term derive_any_order(grammar *g, node_key key, uint8_t byte) {
    const size_t mark = grammar_mark(g);
    for (term cell = key.first; cell >= 0 && !g->failed; cell = grammar_node(g, cell)->key.second) {
        const term item = grammar_derive(g, grammar_node(g, cell)->key.first, byte);
        if (item == TERM_NEVER)
            continue;
        const term others = list_without(g, key.first, cell);
        const term more = grammar_then(
            g, key.second,
            grammar_any_order(g, others, key.second, MAX(key.least - 1, 1), key.most - 1));
        const bool may_end = key.least <= 1 && grammar_node(g, others)->is_nullable;
        grammar_push(g, grammar_then(g, item, may_end ? grammar_optional(g, more) : more));
    }
    return grammar_pop_either(g, mark);
}

typedef struct {
    term text, earlier; /* The present item so far, and the union of those before it. */
    term item, separator;
} distinct_items;

static term pair(grammar *g, term first, term second) {
    return grammar_intern(g, (node_key){NODE_PAIR, first, second, 0, 0});
}

static term distinct(grammar *g, term rest, distinct_items all, int32_t least, int32_t most) {
    if (rest == TERM_NEVER)
        return rest;
    const term held = pair(g, pair(g, all.text, all.earlier), pair(g, all.item, all.separator));
    return grammar_intern(g, (node_key){NODE_DISTINCT, rest, held, least, most});
}

static distinct_items items_of(const grammar *g, node_key key) {
    const node_key held = grammar_node(g, key.second)->key;
    const node_key texts = grammar_node(g, held.first)->key,
                   parts = grammar_node(g, held.second)->key;
    return (distinct_items){texts.first, texts.second, parts.first, parts.second};
}

static term next_distinct(grammar *g, distinct_items all, int32_t least, int32_t most) {
    if (most <= 0)
        return TERM_NEVER;
    return distinct(g, grammar_without(g, all.item, all.earlier), all, MAX(least - 1, 0),
                    most - (most != UNBOUNDED));
}

/* How many texts a term has, counted up to a limit. One with long texts is taken to have enough. */
static int32_t count_texts(grammar *g, term t, int32_t limit, int depth) {
    int32_t count = depth == MAX_DEPTH / 4 ? limit : grammar_node(g, t)->is_nullable;
    for (int byte = 0; byte <= UINT8_MAX && count < limit && t >= 0 && !g->failed; byte++)
        count += count_texts(g, grammar_derive(g, t, (uint8_t)byte), limit - count, depth + 1);
    return count;
}

term grammar_distinct(grammar *g, term item, term separator, int32_t least, int32_t most) {
    if (least > most || count_texts(g, item, least, 0) < least)
        return TERM_NEVER;
    return next_distinct(g, (distinct_items){TERM_EMPTY, TERM_NEVER, item, separator}, least, most);
}

term grammar_allow_repeats(grammar *g, term t) {
    const node_key key = grammar_node(g, t)->key, rest = grammar_node(g, key.first)->key;
    const distinct_items all = items_of(g, key);
    const term next = grammar_then(g, all.separator, all.item);
    return grammar_then(g, rest.kind == NODE_WITHOUT ? rest.first : key.first,
                        grammar_repeat(g, next, key.least, key.most));
}

static term derive_distinct(grammar *g, node_key key, uint8_t byte) {
    distinct_items all = items_of(g, key), longer = all;
    longer.text = grammar_then(g, all.text, grammar_range(g, byte, byte));
    const term same = distinct(g, grammar_derive(g, key.first, byte), longer, key.least, key.most);
    const term separator = grammar_derive(g, all.separator, byte);
    if (separator == TERM_NEVER || !grammar_node(g, key.first)->is_nullable)
        return same;
    all.earlier = grammar_either(g, all.text, all.earlier);
    all.text = TERM_EMPTY;
    return grammar_either(g, same,
                          grammar_then(g, separator, next_distinct(g, all, key.least, key.most)));
}

/* The alternatives of a term that start with a hole, less that hole, and its other alternatives. */
typedef struct {
    term after_hole, others;
} split_term;

static split_term split_at_hole(grammar *g, term t, term hole) {
    const node_key key = grammar_node(g, t)->key;
    if (t == hole)
        return (split_term){TERM_EMPTY, TERM_NEVER};
    g->failed |= g->depth >= MAX_DEPTH;
    if (!grammar_node(g, t)->has_hole || key.kind == NODE_HOLE || !grammar_spend(g, 1))
        return (split_term){TERM_NEVER, t};
    g->depth++;
    const split_term a = split_at_hole(g, key.first, hole);
    const split_term b =
        key.kind == NODE_EITHER ? split_at_hole(g, key.second, hole) : (split_term){0};
    g->depth--;
    if (key.kind == NODE_EITHER)
        return (split_term){grammar_either(g, a.after_hole, b.after_hole),
                            grammar_either(g, a.others, b.others)};
    return (split_term){grammar_then(g, a.after_hole, key.second),
                        grammar_then(g, a.others, key.second)};
}

/* A left-recursive rule meets its own derivative: D = D a | b. By Arden's rule that is b a*. */
static term derive_rule(grammar *g, term rule, uint8_t byte) {
    const node_key hole = {NODE_HOLE, TERM_NEVER, TERM_NEVER, rule, 0};
    if (grammar_node(g, rule)->is_marked)
        return grammar_intern(g, hole);
    grammar_own_node(g, rule)->is_marked = true;
    const term derivative = grammar_derive(g, grammar_node(g, rule)->key.first, byte);
    grammar_own_node(g, rule)->is_marked = false;
    if (!grammar_node(g, derivative)->has_hole)
        return derivative;
    const split_term parts = split_at_hole(g, derivative, grammar_intern(g, hole));
    return grammar_then(g, parts.others, grammar_repeat(g, parts.after_hole, 0, UNBOUNDED));
}

static term derive_anew(grammar *g, term t, uint8_t byte) {
    const node_key key = grammar_node(g, t)->key;
    switch (key.kind) {
    case NODE_THEN: return derive_sequence(g, t, byte);
    case NODE_EITHER: return derive_union(g, t, byte);
    case NODE_RULE: return derive_rule(g, t, byte);
    case NODE_BOTH:
    case NODE_WITHOUT: return if_matchable(g, derive_product(g, key, byte));
    case NODE_MULTIPLE: return derive_multiple(g, key, byte);
    case NODE_DISTINCT: return derive_distinct(g, key, byte);
    case NODE_ANY_ORDER: return derive_any_order(g, key, byte);
    default: break;
    }
    const term item = grammar_derive(g, key.first, byte);
    if (item == TERM_NEVER)
        return item;
    const int32_t most = key.most == UNBOUNDED ? UNBOUNDED : key.most - 1;
    return grammar_then(g, item, grammar_repeat(g, key.first, MAX(key.least - 1, 0), most));
}

term grammar_derive(grammar *g, term t, uint8_t byte) {
    const node *n = grammar_node(g, t);
    g->failed |= g->depth >= MAX_DEPTH;
    if (t < 0 || n->distance == UNBOUNDED || !grammar_spend(g, 1) || byte < n->lowest ||
        byte > n->highest)
        return TERM_NEVER;
    if (n->key.kind == NODE_BYTES)
        return TERM_EMPTY;
    /* A sequence that starts with a byte is derived more quickly than it is looked up. */
    const node_key *head = &grammar_node(g, n->key.first)->key;
    if (n->key.kind == NODE_THEN && head->kind == NODE_BYTES)
        return n->key.second;
    if (n->key.kind == NODE_THEN && head->kind == NODE_THEN &&
        grammar_node(g, head->first)->key.kind == NODE_BYTES)
        return grammar_then(g, head->second, n->key.second);
    const uint32_t key = (uint32_t)(t + 1) << 8 | (uint32_t)grammar_last_edge(g, t, byte);
    const memo_entry *known = g->memo ? find_memo(g, key) : NULL;
    if (known && known->key)
        return known->derivative;
    g->depth++;
    const term derivative = derive_anew(g, t, byte);
    g->depth--;
    if (!grammar_node(g, derivative)->has_hole)
        remember(g, (memo_entry){key, derivative});
    return derivative;
}

term grammar_derive_text(grammar *g, term t, text_view text) {
    for (size_t i = 0; i < text.length && t != TERM_NEVER; i++)
        t = grammar_derive(g, t, (uint8_t)text.bytes[i]);
    return t;
}

bool grammar_matches(grammar *g, term t, text_view text) {
    return grammar_node(g, grammar_derive_text(g, t, text))->is_nullable;
}

gloam_status grammar_check(grammar *g, term t, gloam_error *error) {
    TRY(grammar_finish(g, error));
    for (int byte = 0; byte <= UINT8_MAX; byte = grammar_next_edge(g, t, byte))
        grammar_derive(g, t, (uint8_t)byte);
    TRY(grammar_status(g, error));
    if (grammar_node(g, t)->distance == UNBOUNDED)
        return FAIL(error, GLOAM_ERROR_INPUT, "nothing matches it");
    return GLOAM_OK;
}
