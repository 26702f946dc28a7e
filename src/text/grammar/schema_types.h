/* The types that a JSON Schema allows. */
#ifndef GLOAM_TEXT_GRAMMAR_SCHEMA_TYPES_H
#define GLOAM_TEXT_GRAMMAR_SCHEMA_TYPES_H

#include "text/json.h"

enum {
    MAY_BE_NULL = 1 << 0,
    MAY_BE_BOOLEAN = 1 << 1,
    MAY_BE_INTEGER = 1 << 2,
    MAY_BE_NUMBER = 1 << 3, /* It has a fraction. A "number" is this or MAY_BE_INTEGER. */
    MAY_BE_STRING = 1 << 4,
    MAY_BE_ARRAY = 1 << 5,
    MAY_BE_OBJECT = 1 << 6,
    MAY_BE_SCALAR = MAY_BE_ARRAY - 1,
    MAY_BE_ANY = (1 << 7) - 1
};

/* What its "type" names; none without one. */
unsigned schema_stated_types(const json_t *schema);
unsigned schema_types_of_value(const json_t *value);

/* Where its "$ref" leads within the root, or NULL. */
json_t *schema_referred_to(const json_t *schema, const json_t *root);

#endif
