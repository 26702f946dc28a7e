#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

void error_format(gloam_error *error, const char *format, ...) {
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    /* Messages quote files and requests, whose control characters must not reach a terminal. */
    for (char *c = error->message; *c; c++)
        if (((unsigned char)*c < ' ' && *c != '\n') || *c == 0x7F)
            *c = '?';
}

void error_prefix(gloam_error *error, const char *format, ...) {
    if (!error)
        return;
    const gloam_error cause = *error;
    gloam_error context;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context.message, sizeof context.message, format, arguments);
    va_end(arguments);
    error_format(error, "%s: %s", context.message, cause.message);
}
