/* A function that fails returns a status, and says what went wrong in the caller's gloam_error,
 * which may be NULL. */
#ifndef GLOAM_BASE_ERROR_H
#define GLOAM_BASE_ERROR_H

#include "gloam.h"

void error_format(gloam_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Puts "<context>: " before the message that `error` already holds. */
void error_prefix(gloam_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* return FAIL(error, GLOAM_ERROR_INPUT, "%s is not a GGUF file", path); */
#define FAIL(error, status, ...) (error_format(error, __VA_ARGS__), (status))
#define FAIL_MEMORY(error) FAIL(error, GLOAM_ERROR_MEMORY, "out of memory")

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        const gloam_status tried = (call);                                                         \
        if (tried != GLOAM_OK)                                                                     \
            return tried;                                                                          \
    } while (0)

#endif
