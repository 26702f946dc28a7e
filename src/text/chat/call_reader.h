/* Reads one tool call from tagged text, as the text arrives. The result is the call that the model
 * meant or no call at all, and does not depend on how the text was cut into pieces. */
#ifndef GLOAM_TEXT_CHAT_CALL_READER_H
#define GLOAM_TEXT_CHAT_CALL_READER_H

#include <jansson.h>

#include "text/tokenizer/tags.h"

#define CALL_LAYOUT " \t\r\n" /* What may stand between tags. */

/* Whether more output may follow, and if not, why. */
typedef enum { OUTPUT_GOES_ON, OUTPUT_CUT_OFF, OUTPUT_TURN_ENDED } output_state;

typedef enum {
    CALL_PENDING, /* The text so far does not tell. */
    CALL_WHOLE,
    CALL_ABSENT, /* The opening tag was only mentioned. */
    CALL_GARBLED /* It is a call, but what it means is in doubt. */
} call_status;

typedef enum { CALL_IN_NAME, CALL_IN_KEY, CALL_IN_VALUE } call_place;

/* Starts as {.tools}. Offsets count from the end of the opening tag. */
typedef struct {
    const json_t *tools;
    int n_lookaheads; /* Values that were searched to the end of the reply, in earlier calls too. */

    buffer name;
    buffer arguments; /* JSON that only grows. It is a complete object once the call is whole. */
    size_t n_read;

    call_place place;
    const json_t *parameters; /* The tool's schema. */
    json_t *values;           /* The text of each argument so far, by its key. */
    size_t n_written;         /* How many of those are in `arguments`. */
    bool has_lines;           /* Newlines follow the tags, as in GLM-4.5. */

    struct {
        text_span key;
        unsigned types;
        size_t start, first_tag, last_tag; /* The tags' offsets are 0 until there is one. */
        size_t n_streamed, n_quoted;       /* Bytes in `arguments`; quoted arguments still open. */
        bool is_streamed, lacks_opening_tag;
    } value;

    struct {
        int depth;
        bool in_string, is_closed;
    } json;
} call_reader;

/* Whether a call to a tool of this name can be read. */
bool call_can_name(text_view);

/* Each of these takes all of the tagged text after the opening tag, again whenever it has grown. */

/* GLM's calls: name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call> */
call_status call_read_tags(call_reader *, text_view, output_state);
/* The calls of Qwen3 and ChatML: {"name": "name", "arguments": {"key": "value"}}</tool_call> */
call_status call_read_json(call_reader *, text_view, output_state);

/* Frees what the reader holds, and leaves it ready for the next call. */
void call_reader_reset(call_reader *);

#endif
