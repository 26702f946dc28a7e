#include "text/grammar.h"

#include "base/sizes.h"

typedef enum { NODE_BYTES, NODE_THEN, NODE_EITHER, NODE_REPEAT } node_kind;

typedef struct {
    node_kind kind;
    term first, second;
    int32_t least, most;
    uint8_t bytes[32]; /* a bit for each */
} node;

/* The limits end a search that goes in circles. */
enum { NO_FRAME = -1, MAX_DEPTH = 256, MAX_STEPS = 16 * MAX_READINGS };

typedef struct {
    term term;
    int32_t n_done; /* repetitions */
    int32_t below;
} frame;

static node *node_at(const grammar *g, term index) {
    return (node *)(void *)g->terms.data + index;
}

static term add(grammar *g, node added) {
    const size_t index = g->terms.length / sizeof added;
    g->terms.failed |= index == MAX_TERMS;
    buffer_append(&g->terms, &added, sizeof added);
    return g->terms.failed ? TERM_NEVER : (term)index;
}

static void add_byte(node *set, uint8_t byte) {
    set->bytes[byte / 8] |= 1 << byte % 8;
}

term grammar_range(grammar *g, uint8_t lowest, uint8_t highest) {
    node set = {.kind = NODE_BYTES};
    for (int byte = lowest; byte <= highest; byte++)
        add_byte(&set, byte);
    return lowest <= highest ? add(g, set) : TERM_NEVER;
}

term grammar_one_of(grammar *g, const char *bytes) {
    node set = {.kind = NODE_BYTES};
    while (*bytes)
        add_byte(&set, *bytes++);
    return add(g, set);
}

term grammar_text(grammar *g, text_view text) {
    term rest = TERM_EMPTY;
    for (size_t i = text.length; i-- > 0 && rest != TERM_NEVER;)
        rest = grammar_then(g, grammar_range(g, text.bytes[i], text.bytes[i]), rest);
    return rest;
}

term grammar_then(grammar *g, term first, term second) {
    if (first == TERM_NEVER || second == TERM_EMPTY)
        return first;
    if (second == TERM_NEVER || first == TERM_EMPTY)
        return second;
    return add(g, (node){.kind = NODE_THEN, .first = first, .second = second});
}

term grammar_either(grammar *g, term first, term second) {
    if (first == TERM_NEVER || second == TERM_NEVER)
        return first == TERM_NEVER ? second : first;
    return add(g, (node){.kind = NODE_EITHER, .first = first, .second = second});
}

term grammar_repeat(grammar *g, term item, int32_t least, int32_t most) {
    if (item == TERM_NEVER || least > most)
        return least == 0 && most >= 0 ? TERM_EMPTY : TERM_NEVER;
    return add(g, (node){.kind = NODE_REPEAT, .first = item, .least = least, .most = most});
}

term grammar_declare(grammar *g) {
    return add(g, (node){.kind = NODE_EITHER, .first = TERM_NEVER, .second = TERM_NEVER});
}

void grammar_define(grammar *g, term declared, term meaning) {
    if (declared != TERM_NEVER)
        node_at(g, declared)->second = meaning;
}

typedef struct {
    int32_t frames[MAX_READINGS];
    size_t count;
    bool is_whole;
    int32_t depth, n_steps; /* of the search */
} reading_set;

static frame frame_at(const grammar *g, int32_t index) {
    return ((const frame *)(const void *)g->frames.data)[index];
}

static int32_t push(grammar *g, frame top) {
    buffer_append(&g->frames, &top, sizeof top);
    return g->frames.failed ? NO_FRAME : (int32_t)(g->frames.length / sizeof top) - 1;
}

/* Adds each way in which the stack `top` can take a byte. */
static void expand(grammar *g, reading_set *found, frame top) {
    found->depth++;
    while (top.term != TERM_NEVER && found->count < MAX_READINGS && found->depth < MAX_DEPTH &&
           found->n_steps++ < MAX_STEPS && !g->frames.failed) {
        if (top.term == TERM_EMPTY && top.below == NO_FRAME) {
            found->is_whole = true;
            break;
        }
        if (top.term == TERM_EMPTY) {
            top = frame_at(g, top.below);
            continue;
        }
        const node *n = node_at(g, top.term);
        switch (n->kind) {
        case NODE_BYTES:
            found->frames[found->count++] = push(g, top);
            top.term = TERM_NEVER;
            break;
        case NODE_THEN:
            top = (frame){n->first, 0, push(g, (frame){n->second, 0, top.below})};
            break;
        case NODE_EITHER:
            expand(g, found, (frame){n->first, 0, top.below});
            top = (frame){n->second, 0, top.below};
            break;
        case NODE_REPEAT:
            if (top.n_done < n->most)
                expand(g, found,
                       (frame){n->first, 0, push(g, (frame){top.term, top.n_done + 1, top.below})});
            top.term = top.n_done >= n->least ? TERM_EMPTY : TERM_NEVER;
            break;
        }
    }
    found->depth--;
}

static void keep(grammar *g, const reading_set *found) {
    buffer_truncate(&g->readings, 0);
    buffer_append(&g->readings, found->frames, found->count * sizeof *found->frames);
    g->is_whole = found->is_whole;
}

gloam_status grammar_begin(grammar *g, term sentence, gloam_error *error) {
    if (g->terms.failed)
        return FAIL(error, GLOAM_ERROR_INPUT, "it is too large");
    reading_set found = {.count = 0};
    expand(g, &found, (frame){sentence, 0, NO_FRAME});
    keep(g, &found);
    TRY(buffer_status(&g->frames, error));
    return found.count > 0 ? GLOAM_OK : FAIL(error, GLOAM_ERROR_INPUT, "nothing matches it");
}

static bool follow(grammar *g, text_view text, bool keeps) {
    reading_set sets[2], *found = NULL;
    const int32_t *readings = (const int32_t *)(const void *)g->readings.data;
    size_t n_readings = g->readings.length / sizeof *readings;
    const size_t n_frame_bytes = g->frames.length;
    bool fits = text.length > 0 && !g->frames.failed;
    for (size_t i = 0; i < text.length && fits; i++) {
        const uint8_t byte = text.bytes[i];
        found = &sets[i % 2];
        found->count = found->depth = found->n_steps = 0;
        found->is_whole = false;
        for (size_t r = 0; r < n_readings; r++) {
            const frame top = frame_at(g, readings[r]);
            if (node_at(g, top.term)->bytes[byte / 8] >> byte % 8 & 1)
                expand(g, found, (frame){TERM_EMPTY, 0, top.below});
        }
        readings = found->frames;
        n_readings = found->count;
        fits = (n_readings > 0 || found->is_whole) && !g->frames.failed;
    }
    if (fits && keeps)
        keep(g, found);
    else
        buffer_truncate(&g->frames, n_frame_bytes);
    return fits;
}

bool grammar_allows(grammar *g, text_view bytes) {
    return follow(g, bytes, false);
}

bool grammar_take(grammar *g, text_view bytes) {
    return follow(g, bytes, true);
}

bool grammar_is_spent(const grammar *g) {
    return g->readings.length == 0;
}

void grammar_free(grammar *g) {
    buffer_free(&g->terms);
    buffer_free(&g->frames);
    buffer_free(&g->readings);
}
