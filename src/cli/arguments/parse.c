#include "cli/arguments/parse.h"

#include <stdio.h>

#include "base/sizes.h"
#include "cli/arguments/help.h"
#include "cli/arguments/llama_flags.h"
#include "cli/arguments/suggest.h"
#include "cli/arguments/value.h"
#include "cli/models/demo.h"

/* The number of arguments that spell the command's name, or 0 if they do not. */
static size_t words_matching(const char *name, char **arguments) {
    const size_t first = strcspn(name, " ");
    if (!view_equals((text_view){name, first}, view_of(arguments[0])))
        return 0;
    if (!name[first])
        return 1;
    return arguments[1] && strcmp(name + first + 1, arguments[1]) == 0 ? 2 : 0;
}

static gloam_status fail_command(const command *commands, char **arguments, gloam_error *error) {
    const char *word = arguments[0];
    char both[100];
    suggestion s = {.typed = view_of(word)};
    if (help_is_group(commands, word) && arguments[1] && arguments[1][0] != '-') {
        snprintf(both, sizeof both, "%s %s", word, arguments[1]);
        s.typed = view_of(both);
    }
    for (const command *c = commands; c->name; c++)
        suggestion_consider(&s, c->name);
    suggestion_consider(&s, "help|version|--help|--version");
    if (help_is_group(commands, word) && !s.nearest.length)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "%s needs a second word; 'gloam %s --help' lists them", word, word);
    if (!s.nearest.length && (strpbrk(word, "-./:") || strcmp(word, DEMO_MODEL) == 0))
        return FAIL(error, GLOAM_ERROR_INPUT, "a command comes first, as in 'gloam run %.100s'",
                    word[0] == '-' ? DEMO_MODEL : word);
    return suggestion_fail(&s, "command", error);
}

gloam_status parse_command(const command **found, const command *commands, char ***arguments,
                           gloam_error *error) {
    for (const command *c = commands; c->name; c++) {
        const size_t n_words = words_matching(c->name, *arguments);
        if (n_words > 0) {
            *found = c;
            *arguments += n_words;
            return GLOAM_OK;
        }
    }
    return fail_command(commands, *arguments, error);
}

/* The first flag of that name in any of the set of commands, or NULL. */
static const flag *find_flag(text_view name, unsigned set) {
    for (const flag *f = flags; f->name; f++)
        if ((f->commands & set) && (view_equals(name, view_of(f->name)) ||
                                    (f->alias && view_equals(name, view_of(f->alias)))))
            return f;
    return NULL;
}

static gloam_status fail_flag(text_view name, const command *c, gloam_error *error) {
    if (find_flag(name, ~0U))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s does not take %.*s", c->name, (int)name.length,
                    name.bytes);
    suggestion s = {.typed = name};
    for (const flag *f = flags; f->name; f++)
        if (f->commands & c->bit)
            suggestion_consider(&s, f->name);
    suggestion_consider(&s, "--help");
    for (const llama_flag *f = llama_flags; f->names && c->model != MODEL_NONE; f++)
        if (f->kind != LLAMA_REFUSED)
            suggestion_consider(&s, f->names);
    return suggestion_fail(&s, "flag", error);
}

typedef struct {
    options *options;
    const command *command;
    char **rest;
    bool is_given[MAX_FLAGS];
} parser;

static const flag *find_accepted(text_view name, const command *c) {
    const flag *f = find_flag(name, c->bit);
    return f || c->model == MODEL_NONE ? f : find_flag(name, SHARED);
}

static gloam_status take_flag(parser *p, const flag *f, const char *value, gloam_error *error) {
    p->is_given[f - flags] = true;
    if (f->commands & p->command->bit)
        return value_store(p->options, f, value, error);
    fprintf(stderr, "gloam: %s has no effect on %s\n", f->name, p->command->name);
    return value_store(&(options){0}, f, value, error);
}

/* `value` is what followed an equals sign, or NULL. */
static gloam_status parse_llama_flag(parser *p, text_view name, const char *value,
                                     gloam_error *error) {
    const llama_flag *f = llama_flags;
    while (f->names && !value_is_among(name, f->names, false))
        f++;
    if (!f->names || p->command->model == MODEL_NONE)
        return fail_flag(name, p->command, error);
    const int length = (int)name.length;
    const bool is_toggled = f->kind == LLAMA_TOGGLE && *p->rest &&
                            value_is_among(view_of(*p->rest), "on|off|auto|1|0", false);
    if (!value && (f->kind == LLAMA_VALUE || is_toggled) && *p->rest)
        value = *p->rest++;
    if (!value && f->kind == LLAMA_VALUE)
        return FAIL(error, GLOAM_ERROR_INPUT, "%.*s needs a value", length, name.bytes);
    if (f->kind == LLAMA_REFUSED ||
        (value && f->harmless && !value_is_among(view_of(value), f->harmless, false)))
        return FAIL(error, GLOAM_ERROR_INPUT, "%.*s is llama.cpp's: here, %s", length, name.bytes,
                    f->advice);
    if (value && f->equivalent && (!f->if_value || strcmp(value, f->if_value) == 0))
        return take_flag(p, find_accepted(view_of(f->equivalent), p->command),
                         f->equivalent_value ? f->equivalent_value : value, error);
    fprintf(stderr, "gloam: %.*s has no effect: %s\n", length, name.bytes, f->advice);
    return GLOAM_OK;
}

/* "--name", "--name VALUE" or "--name=VALUE". */
static gloam_status parse_flag(parser *p, const char *argument, gloam_error *error) {
    const text_view name = {argument, strcspn(argument, "=")};
    const char *value = argument[name.length] ? argument + name.length + 1 : NULL;
    const flag *f = find_accepted(name, p->command);
    if (!f)
        return parse_llama_flag(p, name, value, error);
    if (f->kind == FLAG_SWITCH && value)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s takes no value", f->name);
    if (f->kind != FLAG_SWITCH && !value && !*p->rest)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s needs a value: %s", argument, f->value);
    if (!value)
        value = f->kind == FLAG_SWITCH ? "" : *p->rest++;
    return take_flag(p, f, value, error);
}

static gloam_status apply_rules(parser *p, const flag *f, gloam_error *error) {
    const flag *excluded = f->excludes ? find_flag(view_of(f->excludes), p->command->bit) : NULL;
    if (p->is_given[f - flags] && excluded && p->is_given[excluded - flags])
        return FAIL(error, GLOAM_ERROR_INPUT, "%s cannot go with %s", f->name, excluded->name);
    if (p->is_given[f - flags])
        return GLOAM_OK;
    if (f->required)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s needs %s %s", p->command->name, f->name,
                    f->value);
    return f->fallback ? value_store(p->options, f, f->fallback, error) : GLOAM_OK;
}

static size_t count_operands(const command *c) {
    size_t n = 0;
    for (const char *letter = c->operands; letter && *letter; letter++)
        n += *letter == ' ';
    return n;
}

gloam_status parse_options(options *parsed, bool *wants_help, const command *c, char **arguments,
                           gloam_error *error) {
    *parsed = (options){.how = {.temperature = -1, .top_p = -1, .min_p = -1, .top_k = -1}};
    parser p = {.options = parsed, .command = c, .rest = arguments};
    while (*p.rest) {
        const char *argument = *p.rest++;
        *wants_help = strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0;
        if (*wants_help)
            return GLOAM_OK;
        if (c->bit == IN_LAUNCH && strcmp(argument, "--") == 0) {
            parsed->passed_on = p.rest;
            break;
        }
        if (argument[0] == '-')
            TRY(parse_flag(&p, argument, error));
        else if (c->model != MODEL_NONE && !parsed->model)
            parsed->model = argument;
        else if (parsed->operands.count < count_operands(c))
            parsed->operands.items[parsed->operands.count++] = argument;
        else
            return FAIL(error, GLOAM_ERROR_INPUT, "unexpected argument '%s'%s", argument,
                        c->bit & (IN_RUN | IN_TOKENIZE) ? "; a prompt follows -p, in quotes" : "");
    }
    if (c->model == MODEL_REQUIRED && !parsed->model)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "%s needs a model: a GGUF file, a folder, hf:OWNER/REPO or demo", c->name);
    if (parsed->operands.count < count_operands(c))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s needs%s", c->name, c->operands);
    p.is_given[find_flag(view_of("--model"), SHARED) - flags] = parsed->model != NULL;
    for (const flag *f = flags; f->name; f++)
        if (f->commands & c->bit)
            TRY(apply_rules(&p, f, error));
    parsed->engine.n_threads = MAX(parsed->engine.n_threads, 0); /* llama.cpp's default is -1. */
    if (parsed->raw && !parsed->prompt && !parsed->file)
        return FAIL(error, GLOAM_ERROR_INPUT, "--raw needs a text to continue: give -p or -f");
    return GLOAM_OK;
}
