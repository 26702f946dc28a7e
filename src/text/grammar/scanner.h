/* What the readers of regular expressions, GBNF and Lark have in common. */
#ifndef GLOAM_TEXT_GRAMMAR_SCANNER_H
#define GLOAM_TEXT_GRAMMAR_SCANNER_H

#include "text/grammar/characters.h"

/* After a failure the text is at its end, so that every loop stops, and only the first error is
 * kept. */
typedef struct {
    grammar *grammar;
    text_view text;
    size_t at;
    int depth;
    gloam_status status;
    gloam_error *error;
} scanner;

/* Says what is wrong, and quotes the text at the present place. Returns TERM_NEVER. */
term scanner_fail(scanner *, const char *format, ...) __attribute__((format(printf, 2, 3)));
gloam_status scanner_status(const scanner *);

/* The next byte, or -1 at the end, which a grammar that has failed is at too. */
int scanner_peek(const scanner *);
bool scanner_sees(const scanner *, const char *word);
bool scanner_takes(scanner *, const char *word);
void scanner_expect(scanner *, const char *word);
/* Takes the run of letters, digits and the given other bytes. */
text_view scanner_word(scanner *, const char *others);
uint32_t scanner_character(scanner *);

/* Takes what follows a backslash: n, r, t, f, v, a, 0, x41, u0041, u{41}, U00000041, or a sign. */
uint32_t scanner_escape(scanner *);

/* A decimal number, or -1 without one. */
int32_t scanner_count(scanner *);
/* Takes ?, *, +, {n}, {n,}, {,m} or {n,m}, if one comes next. */
bool scanner_quantifier(count_range *, scanner *);

/* Enters a group; the caller lowers `depth` again. */
void scanner_descend(scanner *);

#endif
