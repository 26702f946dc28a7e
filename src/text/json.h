/* JSON as Python reads and writes it, which is what the models were trained on. */
#ifndef GLOAM_TEXT_JSON_H
#define GLOAM_TEXT_JSON_H

#include <jansson.h>

#include "text/view.h"

/* Reads any JSON value. An integer past 64 bits, which jansson refuses, becomes a string that only
 * the python_json functions can tell from others. Half of a surrogate pair becomes U+FFFD. */
gloam_status python_json_read(json_t **value, text_view text, gloam_error *);
bool python_json_is_text(const json_t *value);
double python_json_number(const json_t *value); /* It is NaN for anything but a number. */

typedef struct {
    size_t n_values, n_containers; /* Containers are objects and lists. */
} json_counts;

/* Adds a text's values to the counts without parsing it, to bound the memory that parsing takes.
 * An empty container counts as holding one value. */
void json_count_values(json_counts *, text_view text);

/* Appends what json.dumps(value, ensure_ascii=False) gives. */
void python_json_write(buffer *out, json_t *value);

/* The same, but it may leave out the rest once `out` is longer than `max_length`. */
void python_json_write_until(buffer *out, json_t *value, size_t max_length);

/* Appends what stands between the quotes of that string. */
void python_json_escape(buffer *out, text_view text);

/* NULL for a member that is absent or null. */
json_t *member_of(const json_t *object, const char *key);

/* Leaves `on` as it is for such a member, and fails for any other that is no boolean. */
gloam_status read_switch(bool *on, const json_t *object, const char *key, gloam_error *);

/* These take over the value. If it is NULL, they report that memory has run out. */
gloam_status set_member(json_t *object, const char *key, json_t *taken, gloam_error *);
gloam_status append_item(json_t *array, json_t *taken, gloam_error *);

/* A string, or NULL without memory: of valid UTF-8, or with U+FFFD for what is not. */
json_t *json_of_view(text_view);
json_t *json_of_any_bytes(text_view);

/* The text of a string; of anything else, and of NULL, the empty text. */
text_view view_of_json(const json_t *string);

/* Whether the object's member is that string. */
bool member_is(const json_t *object, const char *key, const char *text);

#endif
