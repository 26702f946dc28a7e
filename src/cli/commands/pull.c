#include <stdio.h>

#include "cli/commands/commands.h"
#include "cli/models/locate.h"

gloam_status command_pull(const options *args, gloam_error *error) {
    located_model found = {0};
    const gloam_status status =
        locate_newest(&found, args->operands.items[0], &args->engine, error);
    if (status == GLOAM_OK)
        puts(buffer_text(&found.path));
    located_free(&found);
    return status;
}
