#include "base/os/sha.h"

#include <stdlib.h>
#include <windows.h>

#include <bcrypt.h>

#include "base/sizes.h"

enum { MAX_PIECE_BYTES = 1 << 30 };

struct os_sha {
    os_sha_kind kind;
    BCRYPT_ALG_HANDLE algorithm;
    BCRYPT_HASH_HANDLE state;
};

gloam_status os_sha_open(os_sha **opened, os_sha_kind kind, gloam_error *error) {
    os_sha *sha = *opened = calloc(1, sizeof *sha);
    if (!sha)
        return FAIL_MEMORY(error);
    sha->kind = kind;
    const wchar_t *name = kind == OS_SHA1 ? BCRYPT_SHA1_ALGORITHM : BCRYPT_SHA256_ALGORITHM;
    if (BCryptOpenAlgorithmProvider(&sha->algorithm, name, NULL, 0) == 0 &&
        BCryptCreateHash(sha->algorithm, &sha->state, NULL, 0, NULL, 0, 0) == 0)
        return GLOAM_OK;
    os_sha_close(sha);
    *opened = NULL;
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "Windows cannot compute SHA hashes");
}

void os_sha_close(os_sha *sha) {
    if (sha && sha->state)
        BCryptDestroyHash(sha->state);
    if (sha && sha->algorithm)
        BCryptCloseAlgorithmProvider(sha->algorithm, 0);
    free(sha);
}

void os_sha_add(os_sha *sha, const void *bytes, size_t size) {
    for (size_t at = 0; at < size; at += MAX_PIECE_BYTES)
        BCryptHashData(sha->state, (UCHAR *)bytes + at, (ULONG)MIN(size - at, MAX_PIECE_BYTES), 0);
}

size_t os_sha_finish(uint8_t hash[OS_SHA256], os_sha *sha) {
    return BCryptFinishHash(sha->state, hash, sha->kind, 0) == 0 ? sha->kind : 0;
}
