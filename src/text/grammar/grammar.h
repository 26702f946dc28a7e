/* A context-free grammar over bytes, as a graph of terms.
 *
 * Equal terms are stored once, so a term's index also names a state of the automaton that
 * derivative.h builds from it. A grammar that passes a limit of size or work fails: from
 * then on every new term is TERM_NEVER, so one check of grammar_status serves many calls. */
#ifndef GLOAM_TEXT_GRAMMAR_GRAMMAR_H
#define GLOAM_TEXT_GRAMMAR_GRAMMAR_H

#include "text/view.h"

typedef int32_t term;

enum {
    TERM_NEVER = -1, /* Matches no text. */
    TERM_EMPTY = -2, /* Matches the empty text. */
    UNBOUNDED = INT32_MAX,
    MAX_TERMS = 1 << 19,
    MAX_GRAMMAR_STEPS = 1 << 22 /* A step takes about as long as making one term. */
};

typedef struct {
    int32_t least, most;
} count_range;

typedef enum {
    NODE_CONSTANT,
    NODE_BYTES,     /* One byte from `least` to `most`. */
    NODE_THEN,      /* `first`, then `second`. */
    NODE_EITHER,    /* A list through `second`, in descending order and without repeats. */
    NODE_REPEAT,    /* `first`, from `least` to `most` times. */
    NODE_RULE,      /* `first`, which may lead back here. */
    NODE_BOTH,      /* What matches `first` and `second`. */
    NODE_WITHOUT,   /* What matches `first` but not `second`. */
    NODE_MULTIPLE,  /* Digits that make a multiple of `most`, after a remainder of `least`. */
    NODE_ANY_ORDER, /* `least` to `most` items of the list `first`, with `second` between them. */
    NODE_ITEM,      /* A list of `most` items. Its `first` is required if `least` is 1. */
    NODE_DISTINCT,  /* The rest of an item, `first`, and `least` to `most` more, all different. */
    NODE_PAIR,      /* Holds two terms for the node above. */
    NODE_HOLE       /* The derivative of the rule `least`, while that is being worked out. */
} node_kind;

typedef struct {
    node_kind kind;
    term first, second;
    int32_t least, most;
} node_key;

typedef struct {
    node_key key;
    /* An estimate of how many bytes it takes to match, which is UNBOUNDED if nothing does. */
    int32_t distance;
    bool is_nullable; /* It matches the empty text. */
    bool has_rule, has_hole;
    bool is_marked; /* A rule whose derivative is open, or a product that is known to match. */
    uint8_t lowest, highest; /* No text of it starts with a byte outside this range. */
    int32_t search;          /* The last search for a match that came by. */
    int32_t state;           /* Its state in the matcher's table, or 0. */
    /* A bit for each byte whose derivative may differ from that of the byte below. */
    uint64_t edges[4];
} node;

typedef struct {
    uint32_t key; /* A term and a byte, or 0. */
    term derivative;
} memo_entry;

/* Starts as {0}. */
typedef struct {
    buffer nodes;
    int32_t *slots; /* A hash table of the nodes' indices plus one. */
    memo_entry *memo;
    size_t n_slots, n_memo_slots, n_memos;
    buffer stack;      /* Terms that are being collected. */
    buffer properties; /* The Unicode properties that have been looked up, for characters.c. */
    int32_t n_finished, n_searches, depth;
    int64_t n_steps, max_steps; /* The limit is MAX_GRAMMAR_STEPS unless a lower one is set here. */
    bool failed;
} grammar;

/* The pointer is good until the next term is made. */
const node *grammar_node(const grammar *, term);
static inline node *grammar_own_node(grammar *g, term index) { /* Not for the two constants. */
    return (node *)(void *)g->nodes.data + index;
}
static inline int32_t grammar_size(const grammar *g) {
    return (int32_t)(g->nodes.length / sizeof(node));
}

/* Counts work against the limit. False once the grammar has failed. */
static inline bool grammar_spend(grammar *g, int64_t n_steps) {
    g->n_steps += n_steps;
    g->failed |= g->n_steps > (g->max_steps ? g->max_steps : MAX_GRAMMAR_STEPS);
    return !g->failed;
}

term grammar_intern(grammar *, node_key);
term grammar_range(grammar *, int lowest, int highest);
term grammar_one_of(grammar *, const char *bytes);
term grammar_text(grammar *, text_view);
term grammar_word(grammar *, const char *text);
term grammar_then(grammar *, term first, term second);
term grammar_either(grammar *, term, term);
term grammar_optional(grammar *, term);
term grammar_repeat(grammar *, term item, int32_t least, int32_t most);

term grammar_chain(grammar *, const term *parts, size_t n_parts);
#define CHAIN(g, ...)                                                                              \
    grammar_chain(g, (const term[]){__VA_ARGS__},                                                  \
                  sizeof((const term[]){__VA_ARGS__}) / sizeof(term))

/* For many alternatives: note grammar_mark, push each, and pop their union. Such runs may nest. */
static inline size_t grammar_mark(const grammar *g) {
    return g->stack.length;
}
void grammar_push(grammar *, term);
term grammar_pop_either(grammar *, size_t mark);

/* Items in any order, each at most once, with a separator between them. A list starts as
 * TERM_EMPTY. No item may be nullable, and `most` must leave room for all the required ones. */
term grammar_item(grammar *, term item, bool is_required, term list);
term grammar_any_order(grammar *, term list, term separator, int32_t least, int32_t most);

/* A rule can be used before it is defined, and may be recursive in any way. */
term grammar_declare(grammar *);
void grammar_define(grammar *, term rule, term meaning);

/* Must come before a new term with a rule is matched, once all the rules so far are defined. */
gloam_status grammar_finish(grammar *, gloam_error *);
gloam_status grammar_status(const grammar *, gloam_error *);

/* Drops the terms made since grammar_finish, but for what `kept` needs, and gives its new index. */
term grammar_collect(grammar *, term kept);

void grammar_free(grammar *);

#endif
