#include "base/os/sha.h"

#include <openssl/evp.h>

gloam_status os_sha_open(os_sha **opened, os_sha_kind kind, gloam_error *error) {
    *opened = NULL;
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    if (!context)
        return FAIL_MEMORY(error);
    if (!EVP_DigestInit_ex(context, kind == OS_SHA1 ? EVP_sha1() : EVP_sha256(), NULL)) {
        EVP_MD_CTX_free(context);
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "OpenSSL cannot compute SHA hashes");
    }
    *opened = (os_sha *)context;
    return GLOAM_OK;
}

void os_sha_close(os_sha *sha) {
    EVP_MD_CTX_free((EVP_MD_CTX *)sha);
}

void os_sha_add(os_sha *sha, const void *bytes, size_t size) {
    EVP_DigestUpdate((EVP_MD_CTX *)sha, bytes, size);
}

size_t os_sha_finish(uint8_t hash[OS_SHA256], os_sha *sha) {
    unsigned size = 0;
    EVP_DigestFinal_ex((EVP_MD_CTX *)sha, hash, &size);
    return size;
}
