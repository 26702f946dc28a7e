/* A grammar over bytes, and a text that is kept within it as it grows. */
#ifndef GLOAM_TEXT_GRAMMAR_H
#define GLOAM_TEXT_GRAMMAR_H

#include "text/view.h"

/* A part of a grammar, by its index. */
typedef int32_t term;

enum {
    TERM_NEVER = -1, /* matches no text */
    TERM_EMPTY = -2, /* matches the empty one */
    UNBOUNDED = INT32_MAX,
    MAX_TERMS = 1 << 20,
    /* Ways to go on that are followed at once. Further ones are dropped, which narrows the choice
     * and never lets a wrong text through. */
    MAX_READINGS = 1024
};

/* Starts as {0}. Once it is too large, or memory has run out, grammar_begin fails. */
typedef struct {
    buffer terms;
    buffer frames;   /* stacks of what is left to match, which share their tails */
    buffer readings; /* frames whose term is a set of bytes */
    bool is_whole;   /* the text so far is a sentence */
} grammar;

term grammar_range(grammar *, uint8_t lowest, uint8_t highest);
term grammar_one_of(grammar *, const char *bytes);
term grammar_text(grammar *, text_view);
term grammar_then(grammar *, term first, term second);
term grammar_either(grammar *, term, term);
term grammar_repeat(grammar *, term item, int32_t least, int32_t most); /* of no empty item */

/* A term that can be used before it is defined. */
term grammar_declare(grammar *);
void grammar_define(grammar *, term declared, term meaning);

/* Starts an empty text that is to match `sentence`. */
gloam_status grammar_begin(grammar *, term sentence, gloam_error *);

/* Whether the text can go on with these bytes; grammar_take also appends them. */
bool grammar_allows(grammar *, text_view bytes);
bool grammar_take(grammar *, text_view bytes);

/* Whether nothing more can follow. */
bool grammar_is_spent(const grammar *);

void grammar_free(grammar *);

#endif
