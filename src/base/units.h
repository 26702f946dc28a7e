/* Sizes as users read them. */
#ifndef GLOAM_BASE_UNITS_H
#define GLOAM_BASE_UNITS_H

#include <stdbool.h>
#include <stdio.h>

typedef struct {
    char text[32];
} size_text;

/* For example "17.6 MB" or "1.20 GB". */
static inline size_text size_in_words(size_t bytes) {
    const bool is_large = bytes >= 1000000000;
    size_text size;
    snprintf(size.text, sizeof size.text, is_large ? "%.2f GB" : "%.1f MB",
             (double)bytes / (is_large ? 1e9 : 1e6));
    return size;
}

#endif
