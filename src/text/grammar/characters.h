/* Sets of Unicode characters, and the terms that match one of them. */
#ifndef GLOAM_TEXT_GRAMMAR_CHARACTERS_H
#define GLOAM_TEXT_GRAMMAR_CHARACTERS_H

#include "text/grammar/grammar.h"

enum { LAST_CHARACTER = 0x10FFFF };

/* How characters are written: as UTF-8, or as inside a JSON string, with only the escapes that
 * JSON demands. Either way each has one spelling, so terms compare as their texts do. */
typedef enum { AS_UTF8, AS_JSON } spelling;

/* Starts as {0}. */
typedef struct {
    buffer ranges;
} character_set;

void characters_add(character_set *, uint32_t first, uint32_t last);
/* Takes over the second set. */
void characters_join(character_set *, character_set *added);
void characters_invert(character_set *);
/* Adds the other case of each ASCII letter. */
void characters_fold_case(character_set *);
/* Adds the characters of a Unicode property, such as "L" or "Han". False if it is unknown. */
bool characters_add_property(character_set *, grammar *, text_view name);

/* Takes over the set. */
term grammar_characters(grammar *, character_set *, spelling);
term grammar_character_range(grammar *, uint32_t first, uint32_t last, spelling);
term grammar_any_text(grammar *, spelling);
term grammar_spelled_text(grammar *, text_view, spelling);

#endif
