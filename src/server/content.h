/* Reads the content of a message, in any API, as text and images for the model. */
#ifndef GLOAM_SERVER_CONTENT_H
#define GLOAM_SERVER_CONTENT_H

#include "server/translation.h"

extern const type_rule content_parts[];

/* Adds a string, or a list of parts, to the message that is being read. `content` may be NULL. */
gloam_status content_read(translation *, json_t *content, gloam_error *);
gloam_status content_read_part(translation *, json_t *part, gloam_error *);

/* Adds a tool's message with this content, and leaves the message that is being read as it is. */
gloam_status content_read_result(translation *, json_t *call_id, json_t *content, gloam_error *);

/* Adds the "text" of each of the parts to the message's reasoning. */
void content_read_reasoning(translation *, const json_t *parts);

/* Adds the text of an "encrypted_content" member, or tells the model that it cannot be read. */
gloam_status content_read_encrypted(translation *, json_t *holder, gloam_error *);

#endif
