#include "api/options.h"

#include <string.h>

#include "base/sizes.h"

enum { MAX_OPTIONS_BYTES = 4096 };

gloam_status options_read(void *ours, size_t size, const void *given, gloam_error *error) {
    memset(ours, 0, size);
    if (!given)
        return GLOAM_OK;
    const size_t given_size = *(const size_t *)given;
    if (given_size < sizeof given_size || given_size > MAX_OPTIONS_BYTES)
        return FAIL(error, GLOAM_ERROR_INPUT, "set the options' size field to their sizeof");
    for (size_t i = size; i < given_size; i++)
        if (((const char *)given)[i])
            return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                        "an option is set that gloam " GLOAM_VERSION " does not have");
    memcpy(ours, given, MIN(size, given_size));
    return GLOAM_OK;
}
