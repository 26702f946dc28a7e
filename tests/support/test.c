#include "support/test.h"

#include <string.h>

#include "base/os/process.h"

void assert_ok(gloam_status status, const gloam_error *error) {
    if (status != GLOAM_OK)
        fail_msg("unexpected error: %s", error->message);
}

void assert_fails_with(gloam_status status, const gloam_error *error, const char *words) {
    if (status == GLOAM_OK)
        fail_msg("expected an error about \"%s\"", words);
    if (!strstr(error->message, words))
        fail_msg("expected \"%s\" in: %s", words, error->message);
}

bool needs_real_gpu(void) {
    return !os_environment("VK_DRIVER_FILES");
}

bool is_gpu(const char *backend_name) {
    return strcmp(backend_name, "cuda") == 0 || strcmp(backend_name, "metal") == 0 ||
           strcmp(backend_name, "vulkan") == 0;
}
