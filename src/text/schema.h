/* The grammar of the texts that satisfy a JSON Schema. */
#ifndef GLOAM_TEXT_SCHEMA_H
#define GLOAM_TEXT_SCHEMA_H

#include "text/grammar.h"
#include "text/schema_types.h"

/* Adds a term to the grammar. Its sentences satisfy the
 * schema, and have their properties in its order. What cannot be enforced is refused. */
gloam_status schema_compile(term *, grammar *, json_t *schema, gloam_error *);

#endif
