/* From the body of an API request to the conversation that it holds. */
#ifndef GLOAM_TEXT_REQUEST_H
#define GLOAM_TEXT_REQUEST_H

#include "text/chat.h"

/* A body of /v1/chat/completions, into a zeroed conversation that must be freed after a failure
 * too. Fields that do not shape the prompt are not looked at. */
gloam_status request_read_chat(conversation *, const json_t *body, gloam_error *);

/* Applies an API's word for effort, from "none" to "max". False if it is not one. */
bool request_apply_effort(conversation *, text_view word);

#endif
