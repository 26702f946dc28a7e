/* Keeps a model's tokens within a grammar whose texts are tagged text (see tags.h).
 *
 * An ordinary token stands for its bytes and a tag's token for that tag. A stop token is allowed
 * where the text is whole, and no other added token is allowed at all. */
#ifndef GLOAM_TEXT_GRAMMAR_MATCHER_H
#define GLOAM_TEXT_GRAMMAR_MATCHER_H

#include "text/grammar/grammar.h"
#include "text/tokenizer/tags.h"
#include "text/tokenizer/token_trie.h"

enum { N_CACHED_MASKS = 32 };

/* Starts as {0}. Terms are added to `grammar`, and then matcher_start finishes it. */
typedef struct {
    grammar grammar;
    term rest; /* What is left to match. It may be set to any term made before the start. */

    const tokenizer *tokenizer;
    const token_trie *trie;
    tag_tokens tags;
    term plain_character;
    buffer states;   /* The rows of an automaton that is built as far as masks have needed it. */
    uint64_t *masks; /* [N_CACHED_MASKS, trie->n_words] */
    term masked[N_CACHED_MASKS];
    size_t n_masks;        /* How many have been computed. The oldest is replaced. */
    bool has_costly_masks; /* One could not be prepared, so no more are. */
} matcher;

gloam_status matcher_start(matcher *, const tokenizer *, gloam_error *);

bool matcher_allows(matcher *, int32_t token);

/* Moves past a token that is allowed. Each token earns a further allowance of work, and a grammar
 * that needs more than that fails, so that it cannot hold up other requests for long. */
gloam_status matcher_take(matcher *, int32_t token, gloam_error *);

/* A bit for each token that is allowed, which is good until the next call. It may also have tokens
 * that would repeat an item of a distinct list, or leave a pattern too little of a far maxLength,
 * so check the token that is drawn. */
const uint64_t *matcher_mask(matcher *);

/* Computes that mask ahead of time, unless it takes much work. This changes no later result. */
void matcher_prepare_mask(matcher *);

/* Sets the logits of the tokens that the mask lacks to -infinity. */
void matcher_mask_logits(float *logits, matcher *);

/* Whether the text is whole, and nothing more can follow. */
static inline bool matcher_is_spent(const matcher *m) {
    return m->rest == TERM_EMPTY;
}

void matcher_free(matcher *);

#endif
