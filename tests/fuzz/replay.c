/* In place of libFuzzer: gives a target the files that it is named, once each. */
#include <stdio.h>

#include "fuzz/support.h"

int main(int n_arguments, char **arguments) {
    REQUIRE(n_arguments > 1);
    for (int i = 1; i < n_arguments; i++) {
        mapped_file input;
        fprintf(stderr, "%s\n", arguments[i]);
        REQUIRE_OK(os_map_file(&input, arguments[i], NULL));
        LLVMFuzzerTestOneInput(input.bytes ? input.bytes : (const uint8_t *)"", input.size);
        os_unmap_file(&input);
    }
    return 0;
}
