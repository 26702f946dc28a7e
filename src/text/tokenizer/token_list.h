/* A growable list of token ids. */
#ifndef GLOAM_TEXT_TOKENIZER_TOKEN_LIST_H
#define GLOAM_TEXT_TOKENIZER_TOKEN_LIST_H

#include "base/error.h"

enum { NO_TOKEN = -1 };

/* Start from {0}. */
typedef gloam_tokens token_list;

gloam_status token_list_append(token_list *, const int32_t *ids, size_t count, gloam_error *);
void token_list_free(token_list *);

#endif
