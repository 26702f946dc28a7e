/* A tokenizer's tokens and merges, as bytes. */
#ifndef GLOAM_TEXT_TOKENIZER_VOCABULARY_H
#define GLOAM_TEXT_TOKENIZER_VOCABULARY_H

#include "format/gguf.h"
#include "text/tokenizer/merges.h"
#include "text/tokenizer/token_list.h"
#include "text/view.h"

typedef struct {
    int32_t size, n_candidates;
    buffer bytes;   /* The bytes of every token, one after another. */
    size_t *starts; /* [size + 1] offsets into `bytes`. */

    int32_t *normal; /* A hash table of the normal tokens, by their bytes. */
    size_t normal_mask;
    int32_t of_byte[256]; /* It is NO_TOKEN for bytes that training never saw, as in SmolLM. */
    merge_table merges;

    token_list added; /* The control and user-defined tokens. */
} vocabulary;

/* Fills a zeroed vocabulary, which must be freed after a failure too. */
gloam_status vocabulary_read(vocabulary *, const gguf *, gloam_error *);
void vocabulary_free(vocabulary *);

text_view vocabulary_text(const vocabulary *, int32_t id);
int32_t vocabulary_find_normal(const vocabulary *, text_view); /* It may return NO_TOKEN. */

#endif
