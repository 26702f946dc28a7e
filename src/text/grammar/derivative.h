/* Brzozowski's derivatives: the term that is left to match after one byte. A derivative is
 * TERM_NEVER unless some text completes it, so what a grammar lets through is never a dead end. */
#ifndef GLOAM_TEXT_GRAMMAR_DERIVATIVE_H
#define GLOAM_TEXT_GRAMMAR_DERIVATIVE_H

#include "text/grammar/grammar.h"

term grammar_derive(grammar *, term, uint8_t byte);
term grammar_derive_text(grammar *, term, text_view);
bool grammar_matches(grammar *, term, text_view);

/* Finishes the grammar. Fails unless some text matches the term, and its first byte can be worked
 * out within the limits. */
gloam_status grammar_check(grammar *, term, gloam_error *);

/* The first byte above this one whose derivative may differ, or 256. */
int grammar_next_edge(const grammar *, term, int byte);
/* The lowest byte that is sure to have the same derivative as this one. */
int grammar_last_edge(const grammar *, term, int byte);

/* Intersection and difference, of terms without rules. They are TERM_NEVER if nothing matches. */
term grammar_both(grammar *, term, term);
term grammar_without(grammar *, term kept, term removed);

/* From `least` > 0 to `most` texts of an item without rules, all different, with a separator
 * between them. Every text so far is remembered, so each has a derivative of its own. */
term grammar_distinct(grammar *, term item, term separator, int32_t least, int32_t most);

/* For such a term or its derivative: the same list, in which items may repeat. */
term grammar_allow_repeats(grammar *, term distinct);

/* Digits that make a multiple of the divisor, if any "-" and "." among them are left out. */
term grammar_multiple(grammar *, int32_t divisor);

#endif
