/* Arithmetic on counts and sizes. */
#ifndef GLOAM_BASE_SIZES_H
#define GLOAM_BASE_SIZES_H

#include <stdbool.h>
#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* These are for sizes that come from outside. They return false on overflow. */
static inline bool size_multiply(size_t *product, size_t a, size_t b) {
    *product = a * b;
    return a == 0 || *product / a == b;
}

static inline bool size_add(size_t *sum, size_t a, size_t b) {
    *sum = a + b;
    return *sum >= a;
}

#endif
