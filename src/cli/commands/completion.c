/* Completions for bash, zsh and fish. A flag's value completes to its choices, or else to files. */
#include <stdio.h>

#include "cli/commands/commands.h"
#include "cli/models/demo.h"
#include "hub/names.h"

/* A command of two words is completed as its first, followed by its second. */
static int first_word(const command *c) {
    return (int)strcspn(c->name, " ");
}

/* What may follow a command's first word, besides flags and files. */
static void print_operands(const command *c) {
    fputs(c->name + first_word(c), stdout);
    if (c->model != MODEL_NONE)
        fputs(" " DEMO_MODEL, stdout);
    for (size_t i = 0;
         (c->model != MODEL_NONE || (c->bit & (IN_PULL | IN_REMOVE))) && hub_short_name(i); i++)
        printf(" %s", hub_short_name(i));
    if (c->bit == IN_COMPLETION)
        fputs(" bash zsh fish", stdout);
}

static void print_choices(const flag *f) {
    for (const char *letter = f->value; f->kind == FLAG_CHOICE && *letter; letter++)
        putchar(*letter == '|' ? ' ' : *letter);
}

static void print_value_case(const command *c, const flag *f) {
    printf("    '%.*s %s'", first_word(c), c->name, f->name);
    if (f->alias)
        printf(" | '%.*s %s'", first_word(c), c->name, f->alias);
    fputs(") offers='", stdout);
    print_choices(f);
    puts("' ;;");
}

/* Lines for bash or zsh that set $offers from $command and $previous. */
static void print_offers(const command *commands) {
    for (const command *c = commands; c->name; c++) {
        printf("    [[ -z $command ]] && offers+=' %.*s'\n", first_word(c), c->name);
        printf("    [[ $command == %.*s ]] && offers+=' --help", first_word(c), c->name);
        print_operands(c);
        for (const flag *f = flags; f->name; f++)
            if (f->commands & c->bit)
                printf(" %s", f->name);
        puts("'");
    }
    puts("    case \"$command $previous\" in");
    for (const command *c = commands; c->name; c++)
        for (const flag *f = flags; f->name; f++)
            if ((f->commands & c->bit) && f->value)
                print_value_case(c, f);
    puts("    esac");
}

static void print_bash(const command *commands) {
    puts("_gloam() {\n"
         "    local command='' previous=$3 offers='' offer\n"
         "    ((COMP_CWORD > 1)) && command=${COMP_WORDS[1]}");
    print_offers(commands);
    puts(
        "    COMPREPLY=()\n"
        "    for offer in $offers; do\n"
        "        [[ $offer == \"$2\"* && ($2 || $offer != -*) ]] && COMPREPLY+=(\"$offer\")\n"
        "    done\n"
        "    [[ $command && $offers == *--help* && $2 != -* ]] || return 0\n"
        "    compopt -o filenames 2>/dev/null\n"
        "    while IFS= read -r offer; do COMPREPLY+=(\"$offer\"); done < <(compgen -f -- \"$2\")\n"
        "}\n"
        "complete -o default -F _gloam gloam");
}

static void print_zsh(const command *commands) {
    puts("#compdef gloam\n"
         "    local command='' previous=${words[CURRENT - 1]} offers=''\n"
         "    ((CURRENT > 2)) && command=${words[2]}");
    print_offers(commands);
    puts("    [[ $PREFIX == -* ]] || { [[ $command && (! $offers || $offers == *--help*) ]] && "
         "_files }\n"
         "    local -a all=(${=offers})\n"
         "    [[ $PREFIX == -* ]] || all=(${all:#-*})\n"
         "    compadd -a all");
}

static void print_description(const char *text) {
    fputs(" -d '", stdout);
    for (; *text; text++)
        printf("%s%c", *text == '\'' || *text == '\\' ? "\\" : "", *text);
    puts("'");
}

static void begin_fish_rule(const command *c) {
    printf("complete -c gloam -n '__fish_seen_subcommand_from %.*s'", first_word(c), c->name);
}

static void print_fish(const command *commands) {
    for (const command *c = commands; c->name; c++) {
        printf("complete -c gloam -n __fish_use_subcommand -f -a %.*s", first_word(c), c->name);
        print_description(c->summary);
        begin_fish_rule(c);
        fputs(" -a '", stdout);
        print_operands(c);
        puts("'");
        for (const flag *f = flags; f->name; f++) {
            if (!(f->commands & c->bit))
                continue;
            begin_fish_rule(c);
            printf(" -l %s", f->name + 2);
            if (f->alias)
                printf(" -o %s", f->alias + 1);
            if (f->value) {
                fputs(f->kind == FLAG_TEXT ? " -r -a '" : " -x -a '", stdout);
                print_choices(f);
                putchar('\'');
            }
            print_description(f->help);
        }
    }
}

gloam_status command_completion(const options *args, gloam_error *error) {
    const char *shell = args->operands.items[0];
    if (strcmp(shell, "bash") == 0)
        print_bash(args->commands);
    else if (strcmp(shell, "zsh") == 0)
        print_zsh(args->commands);
    else if (strcmp(shell, "fish") == 0)
        print_fish(args->commands);
    else
        return FAIL(error, GLOAM_ERROR_INPUT, "SHELL is bash, zsh or fish, not '%s'", shell);
    return GLOAM_OK;
}
