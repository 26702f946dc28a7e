/* Brings a request of any API into one form: an object with the fields that its tables honour, and
 *
 *   "messages", "tools"  as in a `conversation`, but an image has its part's "type" and its
 *                        "source" in place of an index
 *   "tool_choice"        "auto", "none" or "required"
 *   "allowed_tools"      the names of the tools that may be called, if not all
 *   "declared_tools"     by a tool's name in the prompt, its "type", "name" and "namespace" as the
 *                        client gave them
 *   "tool_grammars"      by the same name, the "syntax" and "definition" of a custom tool's input
 *   "left_out"           the names of what the request was served without, if there are any */
#ifndef GLOAM_SERVER_TRANSLATION_H
#define GLOAM_SERVER_TRANSLATION_H

#include "server/fields.h"

/* What has been read of a message. Starts as {0}. */
typedef struct {
    buffer text, reasoning;
    json_t *calls, *references, *images;
    bool is_tool_result;
} message_parts;

struct translation {
    const request_rules *rules;
    json_t *request;
    json_t *messages, *tools, *declared_tools; /* Members of the request. */
    buffer left_out;
    json_counts counts; /* It counts the body, and the JSON in its calls' arguments. */
    message_parts parts;
    const json_t *tool_namespace; /* The one whose tools are being read, or NULL. */
    const json_t *hosted_tool;    /* The type of a tool that was left out, or NULL. */
    bool shows_deferred_tools;
};

/* Parses a body, which must be a JSON object within the limits. Free it after a failure too. */
gloam_status body_parse(json_t **body, json_counts *, text_view text, gloam_error *);

/* Parses a body and translates it. Free the request after a failure too. */
gloam_status request_translate(json_t **request, const request_rules *, text_view text,
                               gloam_error *);

/* The rest is for each API's `translate`. */

/* Calls `read` for each item of a list, and names the item in an error. */
gloam_status translate_each(translation *, const char *name, const json_t *list,
                            gloam_status (*read)(translation *, json_t *, gloam_error *),
                            gloam_error *);

/* Treats a value as the table says of its "type", or of `fallback` if it has none. `what` is the
 * word for such values in an error. */
gloam_status translate_by_type(translation *, const type_rule *table, const char *what,
                               const char *fallback, json_t *value, gloam_error *);

/* Adds a call to the parts. `arguments` is an object, or its JSON in a string. */
gloam_status translation_add_call(translation *, json_t *id, json_t *name, json_t *arguments,
                                  gloam_error *);

/* Adds the name of a deferred tool to the parts, to be shown in that message. */
gloam_status translation_add_reference(translation *, json_t *name, gloam_error *);

/* Adds an image after the text so far. `source` is to be base64, or a data URL. */
gloam_status translation_add_image(translation *, json_t *type, json_t *source, gloam_error *);

/* Makes a message of the parts, and empties them. `call_id` is for a tool's result. */
gloam_status translation_end_message(translation *, const char *role, json_t *call_id,
                                     gloam_error *);

/* The role for a message's "role", of which "developer" is "system". */
gloam_status message_role(const char **role, const json_t *message, gloam_error *);

void message_parts_free(message_parts *);

#endif
