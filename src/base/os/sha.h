/* SHA-1 and SHA-256 from the system's library, which uses the processor's instructions for them. */
#ifndef GLOAM_BASE_OS_SHA_H
#define GLOAM_BASE_OS_SHA_H

#include "base/error.h"

/* Each is the size of its hash in bytes. */
typedef enum { OS_SHA1 = 20, OS_SHA256 = 32 } os_sha_kind;

typedef struct os_sha os_sha;

gloam_status os_sha_open(os_sha **, os_sha_kind, gloam_error *);
void os_sha_close(os_sha *); /* Accepts NULL. */

void os_sha_add(os_sha *, const void *bytes, size_t size);

/* Returns the size of the hash. Nothing can be added afterwards. */
size_t os_sha_finish(uint8_t hash[OS_SHA256], os_sha *);

#endif
