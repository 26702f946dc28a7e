/* The grammar of the texts that satisfy a JSON Schema.
 *
 * Every text of the grammar satisfies the schema. The converse need not hold: layout and digits are
 * bounded, and an object has only the properties that its schema asks for. A keyword that cannot be
 * enforced is refused by its name. */
#ifndef GLOAM_TEXT_GRAMMAR_SCHEMA_H
#define GLOAM_TEXT_GRAMMAR_SCHEMA_H

#include "text/grammar/schema_containers.h"

/* A JSON value, with properties in the schema's order. NULL stands for any object. */
gloam_status schema_compile(term *, grammar *, const json_t *schema, gloam_error *);

/* A tool's arguments in any order: between tags, or without tags as a JSON object. */
gloam_status schema_compile_arguments(term *, grammar *, const json_t *parameters,
                                      const argument_tags *, gloam_error *);

#endif
