/* The keys of a GGUF file that is about to be written. Start from {0}. */
#ifndef GLOAM_CONVERT_METADATA_H
#define GLOAM_CONVERT_METADATA_H

#include "format/gguf.h"
#include "text/view.h"

/* As with a buffer, one check at the end serves any number of additions. */
typedef struct {
    buffer values; /* An array of gguf_value. Each owns its key, which its data follows. */
    bool failed;
} metadata;

/* Each copies what it is given. */
void metadata_add(metadata *, gguf_value value);
void metadata_add_number(metadata *, const char *key, gguf_type, const void *number);
void metadata_add_count(metadata *, const char *key, uint32_t count);
void metadata_add_text(metadata *, const char *key, text_view text);

/* `elements` are as the file stores them. It is left empty. */
void metadata_add_array(metadata *, const char *key, gguf_type, size_t count, buffer *elements);

/* Appends an element for an array of strings. */
void metadata_spell(buffer *elements, text_view text);

const gguf_value *metadata_values(const metadata *);
size_t metadata_count(const metadata *);
gloam_status metadata_status(const metadata *, gloam_error *);
void metadata_free(metadata *);

#endif
