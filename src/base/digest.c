#include "base/digest.h"

#include <sodium.h>

digest digest_extend(digest before, const void *bytes, size_t size) {
    crypto_generichash_state state;
    digest result;
    crypto_generichash_init(&state, NULL, 0, sizeof result.bytes);
    crypto_generichash_update(&state, before.bytes, sizeof before.bytes);
    crypto_generichash_update(&state, bytes, size);
    crypto_generichash_final(&state, result.bytes, sizeof result.bytes);
    return result;
}
