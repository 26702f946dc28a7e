/* The types of a call's arguments. The model writes 123 for the number and for the string alike, so
 * only the tool's schema can tell. */
#ifndef GLOAM_TEXT_CHAT_ARGUMENTS_H
#define GLOAM_TEXT_CHAT_ARGUMENTS_H

#include "text/grammar/schema_types.h"

text_view tool_name(const json_t *tool);

/* The tool of that name, and its schema; NULL if there is none. */
const json_t *tool_named(const json_t *tools, text_view name);
const json_t *tool_parameters(const json_t *tools, text_view name);

/* Whether the schema lists the key among its properties, in any of its alternatives. */
bool argument_is_named(const json_t *parameters, text_view key);

/* A set of MAY_BE_ bits, which is empty if the schema has no such argument. `values`, if not NULL,
 * has the text of the call's arguments so far, or of all of them if `is_complete`. They rule out
 * those of the schema's alternatives that they do not fit. */
unsigned argument_types(const json_t *parameters, text_view key, const json_t *values,
                        bool is_complete);

/* Whether later arguments could decide between a string and another of these types. */
bool argument_depends_on_others(const json_t *parameters, unsigned types);

/* Whether the value spells JSON of one of the types, other than a string. */
bool argument_is_of_types(text_view value, unsigned types);

/* Appends the value as JSON: what it spells if that is of one of the types, or else a string. */
void argument_write(buffer *out, text_view value, unsigned types);

#endif
