#include "text/grammar/matcher.h"

#include <math.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "text/grammar/characters.h"
#include "text/grammar/derivative.h"

enum {
    STEPS_PER_TOKEN = 1 << 15,
    STEPS_PER_STATE = 128,
    STEPS_PER_PREPARED_MASK = 1 << 17,
    MAX_HEAD_DEPTH = 6,
    /* Past any of these, the tables are dropped between two tokens and built again as needed. */
    MAX_KEPT_STATES = 1 << 13,
    MAX_KEPT_TERMS = 1 << 17,
    MAX_KEPT_MEMOS = 1 << 19
};

/* A state is named by the offset of its end in the table, so a walk needs no multiplication. */
enum { UNKNOWN = 0, DEAD = -1, MIXED = -2 };

typedef struct {
    term rest;
    /* The state after any one plain character: DEAD if none is allowed, MIXED if they differ. */
    int32_t after_plain;
    int32_t next[UINT8_MAX + 1];
} state;

static state *state_at(const matcher *m, int32_t name) {
    return (state *)(void *)(m->states.data + name) - 1;
}

static int32_t state_of(matcher *m, term rest) {
    grammar *g = &m->grammar;
    if (rest == TERM_EMPTY) /* A constant has no node to hold its state. */
        rest = grammar_intern(g, (node_key){NODE_EITHER, TERM_EMPTY, TERM_NEVER, 0, 0});
    if (rest == TERM_NEVER || grammar_node(g, rest)->state)
        return rest == TERM_NEVER ? DEAD : grammar_node(g, rest)->state;
    state *added =
        grammar_spend(g, STEPS_PER_STATE) ? buffer_extend(&m->states, sizeof *added) : NULL;
    g->failed |= !added;
    if (!added)
        return DEAD;
    *added = (state){.rest = rest};
    return grammar_own_node(g, rest)->state = (int32_t)m->states.length;
}

/* Fills in the whole run of bytes that have the same derivative as this one. */
static int32_t add_transition(matcher *m, int32_t from, uint8_t byte) {
    grammar *g = &m->grammar;
    const term rest = state_at(m, from)->rest;
    if (byte >= FIRST_TAG) /* In an ordinary token, this is a byte that is not UTF-8. */
        return state_at(m, from)->next[byte] = DEAD;
    const int32_t to = state_of(m, grammar_derive(g, rest, byte));
    const int first = grammar_last_edge(g, rest, byte), end = grammar_next_edge(g, rest, byte);
    for (int i = first; i < MIN(end, FIRST_TAG); i++)
        state_at(m, from)->next[i] = to;
    return to;
}

/* What is left of `rest` after each text of `character`, if that is the same for all of them.
 * `after` starts as MAX_TERMS. */
static bool follow_all(term *after, grammar *g, term rest, term character) {
    bool is_same = true;
    for (int byte = 0; byte <= UINT8_MAX && is_same;) {
        const term tail = grammar_derive(g, character, (uint8_t)byte);
        const term next = tail == TERM_NEVER ? tail : grammar_derive(g, rest, (uint8_t)byte);
        if (tail >= 0 && next != TERM_NEVER)
            is_same = follow_all(after, g, next, tail);
        else if (tail != TERM_NEVER && *after == MAX_TERMS)
            *after = next;
        else if (tail != TERM_NEVER)
            is_same = *after == next;
        const int end = grammar_next_edge(g, character, byte);
        byte = tail == TERM_NEVER ? end : MIN(end, grammar_next_edge(g, rest, byte));
    }
    return is_same;
}

static int32_t after_plain(matcher *m, int32_t from) {
    if (state_at(m, from)->after_plain == UNKNOWN) {
        term after = MAX_TERMS;
        const bool is_same =
            follow_all(&after, &m->grammar, state_at(m, from)->rest, m->plain_character);
        const int32_t to = is_same && after != MAX_TERMS ? state_of(m, after) : MIXED;
        state_at(m, from)->after_plain = to;
    }
    return state_at(m, from)->after_plain;
}

/* Adds the allowed tokens of a trie. Those of at most `n_plain` plain characters are skipped. */
static void walk(uint64_t *mask, matcher *m, const buffer *trie, int32_t start, int n_plain) {
    const trie_node *nodes = (const trie_node *)(const void *)trie->data;
    const size_t n_nodes = trie->length / sizeof *nodes;
    int32_t path[MAX_TRIE_DEPTH + 1];
    path[0] = start;
    const char *table = m->states.data;
    for (size_t i = 0; i < n_nodes;) {
        const trie_node n = nodes[i];
        int32_t to = n.longest > n_plain
                         ? ((const state *)(const void *)(table + path[n.depth]))[-1].next[n.byte]
                         : DEAD;
        if (to == UNKNOWN) {
            to = add_transition(m, path[n.depth], n.byte);
            table = m->states.data;
        }
        if (to == DEAD) {
            i = (size_t)n.next;
            continue;
        }
        path[n.depth + 1] = to;
        mask_add(mask, n.token);
        i++;
    }
}

/* A term that many others can share their mask with. Near its start, a repetition has no bound that
 * is further off than the longest token, and a list of distinct items may repeat one. */
static term generalize(matcher *m, term rest, int depth) {
    grammar *g = &m->grammar;
    const node_key key = grammar_node(g, rest)->key;
    const int32_t horizon = (int32_t)m->trie->longest;
    switch (depth++ < MAX_HEAD_DEPTH ? key.kind : NODE_CONSTANT) {
    case NODE_THEN:
        return grammar_then(g, generalize(m, key.first, depth), generalize(m, key.second, depth));
    case NODE_BOTH:
        return grammar_both(g, generalize(m, key.first, depth), generalize(m, key.second, depth));
    case NODE_EITHER:
        return grammar_either(g, generalize(m, key.first, depth), generalize(m, key.second, depth));
    case NODE_DISTINCT: return generalize(m, grammar_allow_repeats(g, rest), depth);
    case NODE_REPEAT:
        return key.most > horizon
                   ? grammar_repeat(g, key.first, MIN(key.least, horizon + 1), UNBOUNDED)
                   : rest;
    default: return rest;
    }
}

static void compute_mask(uint64_t *mask, matcher *m, term rest) {
    const token_trie *trie = m->trie;
    const int32_t start = state_of(m, rest);
    int n_plain = 0;
    int32_t after = start;
    while (after > 0 && n_plain < MAX_PLAIN_CHARACTERS) {
        after = after_plain(m, after);
        n_plain += after > 0;
    }
    memcpy(mask, trie->plain_masks + n_plain * trie->n_words, trie->n_words * sizeof *mask);
    if (after == MIXED)
        walk(mask, m, &trie->plain, start, n_plain);
    if (start != DEAD)
        walk(mask, m, &trie->others, start, 0);
    const token_list *stops = tokenizer_stops(m->tokenizer);
    for (size_t i = 0; i < stops->count; i++)
        if (matcher_allows(m, stops->ids[i]))
            mask_add(mask, stops->ids[i]);
    for (int i = 0; i < N_TAGS; i++)
        if (m->tags.ids[i] != NO_TOKEN && matcher_allows(m, m->tags.ids[i]))
            mask_add(mask, m->tags.ids[i]);
}

const uint64_t *matcher_mask(matcher *m) {
    const term rest = generalize(m, m->rest, 0);
    for (size_t i = 0; i < MIN(m->n_masks, N_CACHED_MASKS); i++)
        if (m->masked[i] == rest)
            return m->masks + i * m->trie->n_words;
    const size_t oldest = m->n_masks++ % N_CACHED_MASKS;
    m->masked[oldest] = rest;
    compute_mask(m->masks + oldest * m->trie->n_words, m, rest);
    return m->masks + oldest * m->trie->n_words;
}

/* Drops the automaton, the masks and the terms that are no longer needed. */
static void collect(matcher *m) {
    m->rest = grammar_collect(&m->grammar, m->rest);
    buffer_truncate(&m->states, 0);
    m->n_masks = 0;
}

/* The mask may never be needed, so it has an allowance of its own. What was derived after that ran
 * out is wrong, and is dropped. */
void matcher_prepare_mask(matcher *m) {
    grammar *g = &m->grammar;
    if (g->failed || m->has_costly_masks)
        return;
    const int64_t n_steps = g->n_steps;
    g->n_steps = MAX_GRAMMAR_STEPS - STEPS_PER_PREPARED_MASK;
    matcher_mask(m);
    g->n_steps = n_steps;
    m->has_costly_masks = g->failed;
    g->failed = false;
    if (m->has_costly_masks)
        collect(m);
}

void matcher_mask_logits(float *logits, matcher *m) {
    const uint64_t *mask = matcher_mask(m);
    const int32_t n_logits = tokenizer_n_candidates(m->tokenizer);
    for (int32_t first = 0; first < n_logits; first += 64) {
        const uint64_t allowed = mask[first / 64];
        const int32_t n = MIN(n_logits - first, 64);
        if (allowed == 0 && n == 64) {
            for (int i = 0; i < 64; i++)
                logits[first + i] = -INFINITY;
            continue;
        }
        for (uint64_t barred = ~allowed & UINT64_MAX >> (64 - n); barred; barred &= barred - 1)
            logits[first + __builtin_ctzll(barred)] = -INFINITY;
    }
}

static term rest_after(matcher *m, int32_t token) {
    if (tokenizer_is_stop(m->tokenizer, token))
        return grammar_node(&m->grammar, m->rest)->is_nullable ? m->rest : TERM_NEVER;
    const tag which = tag_of_token(&m->tags, token);
    if (which)
        return grammar_derive(&m->grammar, m->rest, which);
    const text_view text = tokenizer_text(m->tokenizer, token);
    if (!mask_has(m->trie->members, token) || tagged_find(text, 0) < text.length)
        return TERM_NEVER;
    return grammar_derive_text(&m->grammar, m->rest, text);
}

bool matcher_allows(matcher *m, int32_t token) {
    return rest_after(m, token) != TERM_NEVER;
}

static bool can_go_on(grammar *g, term rest) {
    for (int byte = 0; byte <= UINT8_MAX; byte = grammar_next_edge(g, rest, byte))
        if (grammar_derive(g, rest, (uint8_t)byte) != TERM_NEVER)
            return true;
    return false;
}

gloam_status matcher_take(matcher *m, int32_t token, gloam_error *error) {
    grammar *g = &m->grammar;
    m->rest = rest_after(m, token);
    if (grammar_node(g, m->rest)->is_nullable && !can_go_on(g, m->rest))
        m->rest = TERM_EMPTY;
    g->n_steps = MAX(g->n_steps - STEPS_PER_TOKEN, 0);
    if (m->states.length > MAX_KEPT_STATES * sizeof(state) || g->n_memos > MAX_KEPT_MEMOS ||
        grammar_size(g) - g->n_finished > MAX_KEPT_TERMS) {
        grammar_spend(g, grammar_size(g));
        collect(m);
    }
    return grammar_status(g, error);
}

gloam_status matcher_start(matcher *m, const tokenizer *vocab, gloam_error *error) {
    character_set plain = {0};
    for (int i = 0; i < N_PLAIN_RANGES; i++)
        characters_add(&plain, plain_characters[i][0], plain_characters[i][1]);
    m->plain_character = grammar_characters(&m->grammar, &plain, AS_UTF8);
    TRY(grammar_finish(&m->grammar, error));
    m->grammar.n_steps = 0;
    m->tokenizer = vocab;
    m->tags = tag_tokens_of(vocab);
    m->trie = tokenizer_trie(vocab);
    m->masks = m->trie ? malloc(N_CACHED_MASKS * m->trie->n_words * sizeof *m->masks) : NULL;
    return m->masks ? GLOAM_OK : FAIL_MEMORY(error);
}

void matcher_free(matcher *m) {
    grammar_free(&m->grammar);
    buffer_free(&m->states);
    free(m->masks);
}
