/* Unicode's Normalization Form C, which some tokenizers apply before they split a text. */
#ifndef GLOAM_TEXT_TOKENIZER_NORMALIZER_H
#define GLOAM_TEXT_TOKENIZER_NORMALIZER_H

#include "text/view.h"

/* Appends the text in NFC. Bytes that are not UTF-8 stay as they are, and nothing composes across
 * them. */
gloam_status normalizer_append_nfc(buffer *out, text_view, gloam_error *);

#endif
