/* A vocabulary arranged for finding all the tokens that a grammar allows.
 *
 * Most tokens are plain: a few whole characters that need no escape in JSON. Inside a string, a
 * grammar allows all of those up to some length, so they are kept apart, with a ready mask for each
 * length. Only the few others then have to be tried. */
#ifndef GLOAM_TEXT_TOKENIZER_TOKEN_TRIE_H
#define GLOAM_TEXT_TOKENIZER_TOKEN_TRIE_H

#include "text/view.h"

enum { MAX_PLAIN_CHARACTERS = 32, MAX_TRIE_DEPTH = 1024, N_PLAIN_RANGES = 5 };

extern const uint32_t plain_characters[N_PLAIN_RANGES][2]; /* The first and last of each range. */

/* Nodes are in depth-first order, so a walk only moves forwards. */
typedef struct {
    int32_t token;  /* The token that ends here, or else the vocabulary's size. */
    int32_t next;   /* The first node that is not below this one. */
    uint16_t depth; /* The number of bytes before this one. */
    uint8_t byte;
    uint8_t longest; /* The most characters of any plain token here or below, or UINT8_MAX. */
} trie_node;

typedef struct {
    buffer plain, others; /* Arrays of trie_node. */
    size_t longest;       /* The most bytes of any token. */
    size_t n_words;       /* A mask has a bit for each token, and one to spare. */
    /* [MAX_PLAIN_CHARACTERS + 1, n_words]: the plain tokens of at most so many characters. */
    uint64_t *plain_masks;
    uint64_t *members; /* The mask of all tokens in the trie. */
} token_trie;

/* Empty texts, and those over MAX_TRIE_DEPTH bytes, are left out. NULL without memory. */
token_trie *token_trie_build(const text_view *texts, int32_t n_tokens);
void token_trie_free(token_trie *); /* Accepts NULL. */

static inline bool mask_has(const uint64_t *mask, int32_t token) {
    return mask[token / 64] >> token % 64 & 1;
}

static inline void mask_add(uint64_t *mask, int32_t token) {
    mask[(uint32_t)token / 64] |= 1ULL << (uint32_t)token % 64;
}

#endif
