/* Grammars that are written as named rules. */
#ifndef GLOAM_TEXT_GRAMMAR_RULES_H
#define GLOAM_TEXT_GRAMMAR_RULES_H

#include "text/grammar/characters.h"

/* llama.cpp's GBNF, from the rule "root". References to tokens are refused. */
gloam_status gbnf_compile(term *, grammar *, text_view source, gloam_error *);

/* Lark's EBNF, from the rule "start", with %ignore and %import common. There is no separate lexer:
 * a text matches if some way of cutting it into terminals does. */
gloam_status lark_compile(term *, grammar *, text_view source, spelling, gloam_error *);

#endif
