/* The JSON numbers and the contents of strings that the keywords of one schema allow. The terms
 * have no rules, so those of several schemas can be intersected. */
#ifndef GLOAM_TEXT_GRAMMAR_SCHEMA_SCALARS_H
#define GLOAM_TEXT_GRAMMAR_SCHEMA_SCALARS_H

#include <jansson.h>

#include "text/grammar/characters.h"

typedef enum {
    NUMBERS_WHOLE,
    NUMBERS_SHORTEST, /* Decimals with one spelling each: no exponent, and no zero at the end. */
    NUMBERS_DECIMAL,  /* No exponent, and few enough digits that a double tells them apart. */
    NUMBERS_ANY
} number_form;

term schema_numbers(grammar *, number_form);

/* Narrows numbers without exponents by the bounds, multipleOf and an integer's format. */
gloam_status schema_narrow_numbers(term *numbers, grammar *, const json_t *schema, gloam_error *);
bool schema_constrains_numbers(const json_t *schema);

/* Narrows texts by pattern and format. Lengths are the caller's, who knows those of all schemas. */
gloam_status schema_narrow_texts(term *texts, grammar *, const json_t *schema, spelling,
                                 gloam_error *);

#endif
