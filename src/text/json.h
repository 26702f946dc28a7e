/* JSON as Python reads and writes it, which is what the models were trained on. */
#ifndef GLOAM_TEXT_JSON_H
#define GLOAM_TEXT_JSON_H

#include <jansson.h>

#include "text/view.h"

/* Any JSON value. An integer past 64 bits, which jansson refuses, becomes a string that only
 * python_json_write() and python_json_is_text() know from others. */
gloam_status python_json_read(json_t **value, text_view text, gloam_error *);
bool python_json_is_text(const json_t *value);

/* Appends what json.dumps(value, ensure_ascii=False) gives. */
void python_json_write(buffer *out, json_t *value);

/* The text of a string; of anything else, and of NULL, the empty text. */
text_view view_of_json(const json_t *string);

/* Whether the object's member is that string. */
bool member_is(const json_t *object, const char *key, const char *text);

#endif
