/* The pre-tokenizer: it cuts text into the pieces within which bytes are merged. */
#ifndef GLOAM_TEXT_TOKENIZER_SPLITTER_H
#define GLOAM_TEXT_TOKENIZER_SPLITTER_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "format/gguf.h"
#include "text/view.h"

typedef struct {
    pcre2_code *pattern;
    bool ignore_merges; /* A piece that is itself a token is not cut further. */
} splitter;

/* `name` is the value of tokenizer.ggml.pre. */
gloam_status splitter_open(splitter *, gguf_string name, gloam_error *);
void splitter_close(splitter *);

/* The splitting of one text. */
typedef struct {
    const splitter *splitter;
    char *text; /* A copy in which each invalid byte is a control character. */
    pcre2_match_data *match;
    pcre2_match_context *limits;
} splitting;

/* End it after a failure too. */
gloam_status splitting_begin(splitting *, const splitter *, text_view, gloam_error *);
/* The length of the first piece of `rest`, which is not empty and holds whole characters. */
gloam_status splitting_next(size_t *length, splitting *, text_span rest, gloam_error *);
void splitting_end(splitting *);

#endif
