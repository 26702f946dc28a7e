/* What include/extensions.h declares. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* gloam seeks only short texts, for which this is linear. */
void *memmem(const void *text, size_t text_length, const void *sought, size_t sought_length) {
    if (sought_length == 0)
        return (void *)text;
    if (text_length < sought_length)
        return NULL;
    const char *end = (const char *)text + (text_length - sought_length) + 1;
    for (const char *at = text; (at = memchr(at, *(const char *)sought, end - at)); at++)
        if (memcmp(at, sought, sought_length) == 0)
            return (void *)at;
    return NULL;
}

char *strcasestr(const char *text, const char *sought) {
    for (const size_t length = strlen(sought);; text++) {
        if (strncasecmp(text, sought, length) == 0)
            return (char *)text;
        if (!*text)
            return NULL;
    }
}

char *stpcpy(char *to, const char *from) {
    const size_t length = strlen(from);
    return (char *)memcpy(to, from, length + 1) + length;
}

int vasprintf(char **text, const char *format, va_list arguments) {
    va_list copy;
    va_copy(copy, arguments);
    const int length = vsnprintf(NULL, 0, format, copy);
    va_end(copy);
    *text = length < 0 ? NULL : malloc((size_t)length + 1);
    return *text ? vsnprintf(*text, (size_t)length + 1, format, arguments) : -1;
}
