/* The tags with which a model marks its reasoning and its tool calls.
 *
 * A tag is not the text that spells it: where the vocabulary has a token for it, only that token is
 * the tag. To keep the two apart, "tagged text" is UTF-8 in which each tag is one byte that UTF-8
 * never uses. The readers of calls and the grammars both work on it. */
#ifndef GLOAM_TEXT_TOKENIZER_TAGS_H
#define GLOAM_TEXT_TOKENIZER_TAGS_H

#include "text/tokenizer/tokenizer.h"

typedef enum {
    NO_TAG = 0,
    TAG_THINK = 0xF8,
    TAG_THINK_END,
    TAG_CALL,
    TAG_CALL_END,
    TAG_KEY,
    TAG_KEY_END,
    TAG_VALUE,
    TAG_VALUE_END
} tag;

enum { FIRST_TAG = TAG_THINK, N_TAGS = 8 };

static inline tag tag_of_byte(char byte) {
    return (uint8_t)byte >= FIRST_TAG ? (tag)(uint8_t)byte : NO_TAG;
}

const char *tag_spelling(tag); /* "<think>" */

/* The token of each tag, or NO_TOKEN for one that the model has to spell. */
typedef struct {
    int32_t ids[N_TAGS];
} tag_tokens;

tag_tokens tag_tokens_of(const tokenizer *); /* Without a tokenizer, every tag is spelled. */
tag tag_of_token(const tag_tokens *, int32_t token);

static inline int32_t tag_token(const tag_tokens *tokens, tag which) {
    return tokens->ids[which - FIRST_TAG];
}

/* The offset of the first tag at or after `start`, or the text's length. */
size_t tagged_find(text_view tagged, size_t start);

/* Appends tagged text as plain text, with its tags spelled out. */
void tagged_spell(buffer *out, text_view tagged);

#endif
