/* The man page, in roff. */
#include <stdio.h>

#include "cli/arguments/help.h"
#include "cli/commands/commands.h"

static void print_escaped(const char *text) {
    for (; *text; text++)
        if (*text == '-')
            fputs("\\-", stdout);
        else if (*text == '\\')
            fputs("\\e", stdout);
        else
            putchar(*text);
}

static void print_between(const char *before, const char *text, const char *after) {
    fputs(before, stdout);
    print_escaped(text);
    fputs(after, stdout);
}

static void print_flag(const flag *f) {
    fputs(".TP\n", stdout);
    if (f->alias)
        print_between("\\fB", f->alias, "\\fR, ");
    print_between("\\fB", f->name, "\\fR");
    if (f->value)
        print_between(" \\fI", f->value, "\\fR");
    print_between("\n\\&", f->help, "");
    if (f->fallback)
        print_between(" (default: ", f->fallback, ")");
    puts(f->required ? " (required)" : "");
}

static void print_command(const command *c) {
    printf(".SS gloam %s%s%s [FLAGS]\n", c->name, help_model_operand(c),
           c->operands ? c->operands : "");
    print_between("", c->summary, ".\n");
    printf(".PP\nExample: gloam %s", c->name);
    print_between(*c->example ? " " : "", c->example, "\n");
    for (const flag *f = flags; f->name; f++)
        if (f->commands & c->bit)
            print_flag(f);
}

gloam_status command_manual(const options *args, gloam_error *error) {
    (void)error;
    puts(".TH GLOAM 1 \"\" \"gloam " GLOAM_VERSION "\"\n"
         ".nh\n.ad l\n"
         ".SH NAME\ngloam \\- run the GLM mixture-of-experts models\n"
         ".SH SYNOPSIS\n.B gloam\n.I COMMAND\n.RI [ MODEL \"] [\" FLAGS ]");
    print_between(".SH DESCRIPTION\n", help_about_models,
                  ".PP\nResults go to standard output, and everything else to standard error.\n");
    puts(".SH COMMANDS");
    for (const command *c = args->commands; c->name; c++)
        print_command(c);
    puts(".SH ENVIRONMENT\n"
         ".TP\n.BR HF_HOME \", \" HF_HUB_CACHE\nwhere models are downloaded (default: "
         "$XDG_CACHE_HOME/huggingface, and its folder hub)\n"
         ".TP\n.BR HF_TOKEN \", \" HF_TOKEN_PATH\nthe hub's access token, or its file (default: "
         "$HF_HOME/token)\n"
         ".TP\n.BR HF_ENDPOINT \", \" HF_HUB_OFFLINE\nthe hub's address, and 1 to use only the "
         "cache\n"
         ".TP\n.B XDG_CACHE_HOME\nthe folder of caches (default: ~/.cache)\n"
         ".TP\n.B NO_COLOR\nleaves reasoning undimmed\n"
         ".SH EXIT STATUS\n0 on success, 1 on bad input or failure, and 2 on bad usage.\n"
         ".SH SEE ALSO\nThe manual, in share/doc/gloam beside this page's folder.");
    return GLOAM_OK;
}
