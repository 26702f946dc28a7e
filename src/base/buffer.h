/* A growable run of bytes. Start from {0}. */
#ifndef GLOAM_BASE_BUFFER_H
#define GLOAM_BASE_BUFFER_H

#include "base/error.h"

/* Once memory has run out, `failed` is set and appends do nothing, so one check at the end serves
 * any number of them. */
typedef struct {
    char *data; /* It is NULL until the first append. From then on, a NUL follows the last byte. */
    size_t length, capacity;
    bool failed;
} buffer;

void buffer_append(buffer *out, const void *bytes, size_t length);
void buffer_append_text(buffer *out, const char *text);
void buffer_format(buffer *out, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Adds `length` bytes for the caller to fill. NULL if memory has run out. */
void *buffer_extend(buffer *out, size_t length);

/* Keeps at most the first `length` bytes. */
void buffer_truncate(buffer *out, size_t length);

/* Returns the contents as a C string, which is never NULL. */
const char *buffer_text(const buffer *from);

/* Fails with GLOAM_ERROR_MEMORY if any append was lost. */
gloam_status buffer_status(const buffer *from, gloam_error *error);

/* Leaves the buffer empty and ready for use. */
void buffer_free(buffer *out);

#endif
