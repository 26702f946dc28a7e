/* From a translated body to a request: its sampling parameters, its constraints and its prompt. */
#ifndef GLOAM_SERVER_PARAMETERS_H
#define GLOAM_SERVER_PARAMETERS_H

#include "runtime/request.h"
#include "server/prompt.h"

/* What a request gets unless it says otherwise. */
typedef struct {
    const tokenizer *tokenizer;
    chat_format format;
    sampling how;
    bool has_seed; /* Otherwise each request gets a random one. */
    choice thinking, clear_thinking;
    reasoning_effort effort;
    int32_t reasoning_budget; /* Negative for none. */
} parameter_defaults;

/* Fills a conversation, whose settings hold the defaults. Free it after a failure too. */
gloam_status parameters_read_conversation(conversation *, json_t *body, gloam_error *);

/* A body has `n` choices for each of its prompts, of which only a completion can have several. */
size_t parameters_choices_per_prompt(const json_t *body);
gloam_status parameters_count_choices(size_t *n_choices, const json_t *body, gloam_error *);
const json_t *parameters_prompt_of(const json_t *body, size_t choice_index);

/* These fill a new request for one of the body's choices. It points into the body. */
gloam_status parameters_read_chat(runtime_request *, json_t *body, size_t choice_index,
                                  const parameter_defaults *, prompt_encoder *, gloam_error *);
gloam_status parameters_read_completion(runtime_request *, json_t *body, size_t choice_index,
                                        const parameter_defaults *, prompt_encoder *,
                                        gloam_error *);

#endif
