/* Byte-level BPE. A tokenizer never changes once open, so threads may share it. */
#ifndef GLOAM_TEXT_TOKENIZER_TOKENIZER_H
#define GLOAM_TEXT_TOKENIZER_TOKENIZER_H

#include "base/error.h"
#include "format/gguf.h"
#include "text/tokenizer/token_list.h"
#include "text/tokenizer/token_trie.h"
#include "text/view.h"

typedef struct tokenizer tokenizer;

enum { MAX_TEXT_BYTES = 1 << 28 };

/* Copies what it needs: the file may be closed afterwards. */
gloam_status tokenizer_open(tokenizer **, const gguf *, gloam_error *);
void tokenizer_close(tokenizer *); /* Accepts NULL. */

int32_t tokenizer_size(const tokenizer *);
/* How many ids precede the trailing unused fillers, which should never be sampled. */
int32_t tokenizer_n_candidates(const tokenizer *);
/* The tokens that end the model's turn. */
const token_list *tokenizer_stops(const tokenizer *);
bool tokenizer_is_stop(const tokenizer *, int32_t id);
/* The id of a control or user-defined token, such as "</think>", or NO_TOKEN. */
int32_t tokenizer_find_added(const tokenizer *, const char *text);
/* The bytes of a token, which may end inside a character. A filler has none. */
text_view tokenizer_text(const tokenizer *, int32_t id);
/* The tokens other than the added ones. It is built at the first call; NULL without memory. */
const token_trie *tokenizer_trie(const tokenizer *);

/* Appends the tokens of any bytes, valid UTF-8 or not, and adds none of its own. Added tokens are
 * matched only within the `markup` spans, which are in order and apart. */
gloam_status tokenizer_encode_marked(token_list *, const tokenizer *, text_view,
                                     const text_span *markup, size_t n_markup, gloam_error *);
/* The same, with added tokens matched everywhere. */
gloam_status tokenizer_encode(token_list *, const tokenizer *, text_view, gloam_error *);

/* For a text that has no chat format. If the model expects a beginning-of-sequence token, as Llama
 * 3 does and no GLM, this puts it before a list that is not empty and does not start with it. */
gloam_status tokenizer_add_bos(token_list *, const tokenizer *, gloam_error *);

/* Fills an empty list with a text that will be read in separate windows of this many tokens. As in
 * llama.cpp, a model that expects that token finds it in place of each later window's first. */
gloam_status tokenizer_encode_windows(token_list *, const tokenizer *, text_view, size_t window,
                                      gloam_error *);

#endif
