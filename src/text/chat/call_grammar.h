/* The grammar of a tool call, in the model's own format. */
#ifndef GLOAM_TEXT_CHAT_CALL_GRAMMAR_H
#define GLOAM_TEXT_CHAT_CALL_GRAMMAR_H

#include "text/chat/transcript.h"
#include "text/grammar/grammar.h"

typedef struct {
    const json_t *allowed_tools; /* An array of names, or NULL for all of the tools. */
    /* {name: {"syntax": "lark" or "regex", "definition": text}} binds a tool's argument "input". */
    const json_t *tool_grammars;
    /* Whether tools that are not "strict" are held to their schemas too. Nothing was promised for
     * those, so one whose schema cannot be enforced is not refused, and takes any arguments. */
    bool binds_all;
} call_options;

/* Whether the tools, or these options, ask more of a call than the format does. */
bool call_grammar_is_needed(const json_t *tools, const call_options *);

/* What follows the opening tag in a call to one of the transcript's tools. It is TERM_NEVER if none
 * may be called. */
gloam_status call_grammar_compile(term *, grammar *, const transcript *, const call_options *,
                                  gloam_error *);

/* A tag in tagged text: its byte if it has a token, and else its spelling. */
term grammar_tag(grammar *, const tag_tokens *, tag);

#endif
