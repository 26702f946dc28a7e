/* Regular expressions, in the syntax that JavaScript, Python and Rust share. Anchors and lookaheads
 * are enforced. Lookbehinds, backreferences and word boundaries are refused. */
#ifndef GLOAM_TEXT_GRAMMAR_REGEX_H
#define GLOAM_TEXT_GRAMMAR_REGEX_H

#include "text/grammar/characters.h"

typedef struct {
    spelling spelling;
    bool searches; /* It may match anywhere in the text, as a schema's "pattern" does. */
    /* It is part of a longer text, so assertions and lazy repeats, which look past it, are refused.
     */
    bool is_terminal;
    bool ignores_case, dot_takes_all; /* The flags i and s. */
} regex_options;

/* The term has no rules. */
gloam_status regex_compile(term *, grammar *, text_view pattern, regex_options, gloam_error *);

#endif
