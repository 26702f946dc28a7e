#include "text/tokenizer/token_trie.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "text/utf8.h"

enum { NOT_PLAIN = UINT8_MAX };

/* Controls and line ends are left out, so that a regular expression's dot takes all of these. */
const uint32_t plain_characters[N_PLAIN_RANGES][2] = {
    {' ', '!'}, {'#', '['}, {']', '~'}, {0xA0, 0x2027}, {0x202A, 0x10FFFF}};

typedef struct {
    text_view text;
    int32_t token;
    uint8_t n_characters; /* Or NOT_PLAIN. */
} entry;

static uint8_t count_plain_characters(text_view text) {
    uint8_t count = 0;
    for (; text.length > 0; count++) {
        const utf8_character next = utf8_read(text.bytes, text.length);
        bool is_plain = false;
        for (int i = 0; i < N_PLAIN_RANGES; i++)
            is_plain |= next.code_point >= plain_characters[i][0] &&
                        next.code_point <= plain_characters[i][1];
        if (next.state != UTF8_VALID || !is_plain || count == MAX_PLAIN_CHARACTERS)
            return NOT_PLAIN;
        text = view_from(text, next.length);
    }
    return count;
}

static int compare_entries(const void *left, const void *right) {
    const text_view a = ((const entry *)left)->text, b = ((const entry *)right)->text;
    const int order = memcmp(a.bytes, b.bytes, MIN(a.length, b.length));
    return order ? order : (int)a.length - (int)b.length;
}

/* A trie that is being built from texts in their order. */
typedef struct {
    buffer *nodes;
    text_view last;
    int32_t path[MAX_TRIE_DEPTH]; /* The nodes of the last text. */
} builder;

static trie_node *node_on_path(const builder *b, size_t depth) {
    return (trie_node *)(void *)b->nodes->data + b->path[depth];
}

static void close_nodes(const builder *b, size_t depth) {
    for (; depth < b->last.length && !b->nodes->failed; depth++)
        node_on_path(b, depth)->next = (int32_t)(b->nodes->length / sizeof(trie_node));
}

/* Every entry gets a last node of its own, even if another token has the same text. */
static void add_entry(builder *b, const entry *added, int32_t no_token) {
    const text_view text = added->text;
    size_t depth = 0;
    while (depth < MIN(b->last.length, text.length - 1) &&
           b->last.bytes[depth] == text.bytes[depth])
        depth++;
    close_nodes(b, depth);
    for (; depth < text.length; depth++) {
        const trie_node made = {.token = depth + 1 == text.length ? added->token : no_token,
                                .depth = (uint16_t)depth,
                                .byte = (uint8_t)text.bytes[depth]};
        b->path[depth] = (int32_t)(b->nodes->length / sizeof made);
        buffer_append(b->nodes, &made, sizeof made);
    }
    for (depth = 0; depth < text.length && !b->nodes->failed; depth++)
        node_on_path(b, depth)->longest = MAX(node_on_path(b, depth)->longest, added->n_characters);
    b->last = text;
}

static void fill(token_trie *trie, entry *entries, const text_view *texts, int32_t n_tokens) {
    size_t n_entries = 0;
    for (int32_t token = 0; token < n_tokens; token++)
        if (texts[token].length > 0 && texts[token].length <= MAX_TRIE_DEPTH)
            entries[n_entries++] =
                (entry){texts[token], token, count_plain_characters(texts[token])};
    qsort(entries, n_entries, sizeof *entries, compare_entries);
    builder plain = {.nodes = &trie->plain}, others = {.nodes = &trie->others};
    for (const entry *e = entries; e < entries + n_entries; e++) {
        add_entry(e->n_characters == NOT_PLAIN ? &others : &plain, e, n_tokens);
        mask_add(trie->members, e->token);
        trie->longest = MAX(trie->longest, e->text.length);
        if (e->n_characters != NOT_PLAIN)
            mask_add(trie->plain_masks + e->n_characters * trie->n_words, e->token);
    }
    close_nodes(&plain, 0);
    close_nodes(&others, 0);
    for (size_t i = 0; i < MAX_PLAIN_CHARACTERS * trie->n_words; i++)
        trie->plain_masks[i + trie->n_words] |= trie->plain_masks[i];
}

token_trie *token_trie_build(const text_view *texts, int32_t n_tokens) {
    token_trie *trie = calloc(1, sizeof *trie);
    if (!trie)
        return NULL;
    trie->n_words = (size_t)n_tokens / 64 + 1;
    trie->plain_masks = calloc((MAX_PLAIN_CHARACTERS + 1) * trie->n_words, sizeof(uint64_t));
    trie->members = calloc(trie->n_words, sizeof(uint64_t));
    entry *entries = calloc((size_t)n_tokens + 1, sizeof *entries);
    const bool has_room = entries && trie->plain_masks && trie->members;
    if (has_room)
        fill(trie, entries, texts, n_tokens);
    free(entries);
    if (has_room && !trie->plain.failed && !trie->others.failed)
        return trie;
    token_trie_free(trie);
    return NULL;
}

void token_trie_free(token_trie *trie) {
    if (!trie)
        return;
    buffer_free(&trie->plain);
    buffer_free(&trie->others);
    free(trie->plain_masks);
    free(trie->members);
    free(trie);
}
