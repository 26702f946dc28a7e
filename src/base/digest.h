/* Cryptographic hashes (BLAKE2b) that can be chained. A chain starts from {0}. */
#ifndef GLOAM_BASE_DIGEST_H
#define GLOAM_BASE_DIGEST_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    uint8_t bytes[32];
} digest;

/* Returns the hash of `before` followed by the bytes. */
digest digest_extend(digest before, const void *bytes, size_t size);

static inline digest digest_extend_text(digest before, const char *text) {
    return digest_extend(before, text, strlen(text));
}

static inline bool digest_equals(digest a, digest b) {
    return memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0;
}

/* Turns a hash into an index for a table whose size is a power of two. */
static inline size_t digest_index(digest of, size_t table_size) {
    size_t bits;
    memcpy(&bits, of.bytes, sizeof bits);
    return bits & (table_size - 1);
}

#endif
