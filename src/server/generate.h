/* Runs an exchange's requests in the runtime, and sends their output whole or as a stream. */
#ifndef GLOAM_SERVER_GENERATE_H
#define GLOAM_SERVER_GENERATE_H

#include "server/exchange.h"

/* Reads the request for the body's next choice, without submitting it. The first one becomes the
 * response's. `n_extra_tokens` is as in a prompt_encoder. */
gloam_status generate_read_request(exchange *, size_t n_extra_tokens, gloam_error *);

/* The handler of every route that generates text. */
gloam_status generate_answer(exchange *, gloam_error *);

#endif
