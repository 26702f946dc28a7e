#include "cli/arguments/help.h"

#include <string.h>

enum { HELP_COLUMN = 29 };

const char help_about_models[] = "MODEL is a GGUF file (any part of a split one), a Hugging Face "
                                 "folder, hf:OWNER/REPO[:QUANT],\n"
                                 "a short name such as glm-4.7-flash, or demo: a built-in toy "
                                 "that knows fairy tales and little\nelse.\n";

void help_print_overview(FILE *to, const command *commands) {
    fputs("gloam runs the GLM mixture-of-experts models.\n\n"
          "Usage: gloam COMMAND [MODEL] [FLAGS]\n\n",
          to);
    for (const command *c = commands; c->name; c++)
        fprintf(to, "  %-17s %s\n", c->name, c->summary);
    fprintf(to, "\n%s\n'gloam COMMAND --help' lists a command's flags. To start: gloam %s %s\n",
            help_about_models, commands[0].name, commands[0].example);
}

static void print_flag(FILE *to, const flag *f) {
    int column = fprintf(to, "  %s%s%s%s%s", f->alias ? f->alias : "", f->alias ? ", " : "    ",
                         f->name, f->value ? " " : "", f->value ? f->value : "");
    if (column > HELP_COLUMN - 2) {
        fputc('\n', to);
        column = 0;
    }
    fprintf(to, "%*s%s", HELP_COLUMN - column, "", f->help);
    if (f->fallback)
        fprintf(to, " (default: %s)", f->fallback);
    fputs(f->required ? " (required)\n" : "\n", to);
}

const char *help_model_operand(const command *c) {
    static const char *const operand[] = {
        [MODEL_NONE] = "", [MODEL_OPTIONAL] = " [MODEL]", [MODEL_REQUIRED] = " MODEL"};
    return operand[c->model];
}

void help_print_command(FILE *to, const command *c) {
    fprintf(to, "%s.\n\nUsage: gloam %s%s%s [FLAGS]%s\n\n", c->summary, c->name,
            help_model_operand(c), c->operands ? c->operands : "",
            c->bit == IN_LAUNCH ? " [-- THE AGENT'S ARGUMENTS]" : "");
    for (const flag *f = flags; f->name; f++)
        if (f->commands & c->bit)
            print_flag(to, f);
    if (c->model != MODEL_NONE)
        fprintf(to, "\n%s", help_about_models);
    fprintf(to, "\nExample: gloam %s %s\n", c->name, c->example);
}

static bool is_in_group(const command *c, const char *word) {
    const size_t length = strlen(word);
    return strncmp(c->name, word, length) == 0 && c->name[length] == ' ';
}

bool help_is_group(const command *commands, const char *word) {
    const command *c = commands;
    while (c->name && !is_in_group(c, word))
        c++;
    return c->name != NULL;
}

void help_print_group(FILE *to, const command *commands, const char *word) {
    const char *gap = "";
    for (const command *c = commands; c->name; c++)
        if (is_in_group(c, word)) {
            fputs(gap, to);
            help_print_command(to, c);
            gap = "\n";
        }
}
