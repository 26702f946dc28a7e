#include <stdlib.h>

#include "base/os/process.h"
#include "cli/arguments/help.h"
#include "cli/arguments/parse.h"
#include "cli/commands/table.h"
#include "cli/ranks.h"
#include "cli/terminal/output.h"

enum { EXIT_USAGE = 2 };

static int finish(gloam_status status, gloam_error *error) {
    if (status == GLOAM_OK)
        status = output_flush(error);
    if (status == GLOAM_OK || status == OUTPUT_CLOSED)
        return EXIT_SUCCESS;
    fflush(stdout);
    fprintf(stderr, "gloam: %s\n", error->message);
    return EXIT_FAILURE;
}

static int refuse(const command *about, const gloam_error *error) {
    fprintf(stderr, "gloam: %s\nSee 'gloam %s%s--help'.\n", error->message,
            about ? about->name : "", about ? " " : "");
    return EXIT_USAGE;
}

static bool is(const char *argument, const char *word) {
    return strcmp(argument, word) == 0;
}

static bool is_help(const char *argument) {
    return argument && (is(argument, "help") || is(argument, "--help") || is(argument, "-h"));
}

int main(int argc, char **argv) {
    argv = os_start_program(argv);
    if (argc < 2) {
        help_print_overview(stderr, all_commands);
        return EXIT_USAGE;
    }
    gloam_error error;
    if (is(argv[1], "--version") || is(argv[1], "version")) {
        puts("gloam " GLOAM_VERSION);
        return finish(GLOAM_OK, &error);
    }
    bool wants_help = is_help(argv[1]);
    char **arguments = argv + 1 + wants_help;
    if (!*arguments) {
        help_print_overview(stdout, all_commands);
        return finish(GLOAM_OK, &error);
    }

    if ((wants_help ? !arguments[1] : is_help(arguments[1])) &&
        help_is_group(all_commands, *arguments)) {
        help_print_group(stdout, all_commands, *arguments);
        return finish(GLOAM_OK, &error);
    }

    const command *chosen;
    options args;
    if (parse_command(&chosen, all_commands, &arguments, &error) != GLOAM_OK)
        return refuse(NULL, &error);
    if (!wants_help && parse_options(&args, &wants_help, chosen, arguments, &error) != GLOAM_OK)
        return refuse(chosen, &error);
    if (wants_help) {
        help_print_command(stdout, chosen);
        return finish(GLOAM_OK, &error);
    }
    args.commands = all_commands;
    return finish(ranks_run(chosen, &args, &error), &error);
}
