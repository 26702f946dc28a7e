/* GBNF and Lark differ in their atoms, in where a rule ends, and in Lark's directives. */
#include "text/grammar/rules.h"

#include <ctype.h>
#include <jansson.h>

#include "base/sizes.h"
#include "text/grammar/regex.h"
#include "text/grammar/scanner.h"

enum { RULE_STEPS = 16, MAX_NAME_BYTES = 64 /* An error quotes this much of a name. */ };

typedef struct {
    scanner in;
    bool is_lark;
    spelling spelling;
    json_t *rules;   /* The term of each name that has been used or defined. */
    json_t *defined; /* A set of names. */
    term padding;    /* What may stand before each terminal of the present Lark rule. */
    term ignored;    /* The alternatives of all %ignore directives. */
} parser;

static term rule_named(parser *p, text_view name) {
    const json_t *known = json_object_getn(p->rules, name.bytes, name.length);
    if (known)
        return (term)json_integer_value(known);
    const term rule = grammar_declare(p->in.grammar);
    grammar_spend(p->in.grammar, RULE_STEPS);
    p->in.grammar->failed |=
        json_object_setn_new(p->rules, name.bytes, name.length, json_integer(rule)) != 0;
    return rule;
}

static void define(parser *p, text_view name, term meaning) {
    if (json_object_getn(p->defined, name.bytes, name.length))
        scanner_fail(&p->in, "%.*s is defined twice", (int)MIN(name.length, MAX_NAME_BYTES),
                     name.bytes);
    grammar_define(p->in.grammar, rule_named(p, name), meaning);
    json_object_setn_new(p->defined, name.bytes, name.length, json_true());
}

/* Skips blanks and comments; newlines too if `over_lines`, or within brackets. */
static void skip_layout(parser *p, bool over_lines) {
    scanner *s = &p->in;
    for (int byte; (byte = scanner_peek(s)) >= 0;) {
        if (byte == '#' || (p->is_lark && scanner_sees(s, "//")))
            s->at += view_find(view_from(s->text, s->at), "\n");
        else if (isspace(byte) && (byte != '\n' || over_lines || s->depth > 0))
            s->at++;
        else if (!p->is_lark || !scanner_takes(s, "\\\n"))
            return;
    }
}

static bool takes(parser *p, const char *word) {
    skip_layout(p, false);
    return scanner_takes(&p->in, word);
}

static text_view read_name(parser *p) {
    skip_layout(p, false);
    return scanner_word(&p->in, p->is_lark ? "_" : "_-");
}

static bool is_terminal(text_view name) {
    while (view_starts_with(name, view_of("_")))
        name = view_from(name, 1);
    return name.length > 0 && isupper((uint8_t)name.bytes[0]);
}

static uint32_t read_character(scanner *s) {
    return scanner_takes(s, "\\") ? scanner_escape(s) : scanner_character(s);
}

/* The length of the text up to the next `closing` that no backslash escapes. */
static size_t delimited_length(const scanner *s, char closing) {
    size_t end = s->at;
    while (end < s->text.length && s->text.bytes[end] != closing)
        end += s->text.bytes[end] == '\\' ? 2 : 1;
    return MIN(end, s->text.length) - s->at;
}

/* After the opening quote. In Lark, "a".."z" is a range, and "a"i ignores case. */
static term read_string(parser *p) {
    scanner *s = &p->in;
    const text_view after = view_from(s->text, s->at + delimited_length(s, '"'));
    const bool ignores_case = p->is_lark && view_starts_with(after, view_of("\"i"));
    term all = TERM_EMPTY;
    size_t length = 0;
    uint32_t c = 0;
    for (; scanner_peek(s) >= 0 && !scanner_sees(s, "\""); length++) {
        character_set set = {0};
        c = read_character(s);
        characters_add(&set, c, c);
        if (ignores_case)
            characters_fold_case(&set);
        all = grammar_then(s->grammar, all, grammar_characters(s->grammar, &set, p->spelling));
    }
    scanner_expect(s, ignores_case ? "\"i" : "\"");
    if (p->is_lark && length == 1 && takes(p, "..") && takes(p, "\"")) {
        all = grammar_character_range(s->grammar, c, read_character(s), p->spelling);
        scanner_expect(s, "\"");
    }
    return all;
}

/* A class of GBNF, after its bracket. */
static term read_class(scanner *s) {
    character_set set = {0};
    const bool is_negated = scanner_takes(s, "^");
    while (scanner_peek(s) >= 0 && !scanner_sees(s, "]")) {
        const uint32_t first = read_character(s);
        const bool is_range = !scanner_sees(s, "-]") && scanner_takes(s, "-");
        characters_add(&set, first, is_range ? read_character(s) : first);
    }
    scanner_expect(s, "]");
    if (is_negated)
        characters_invert(&set);
    return grammar_characters(s->grammar, &set, AS_UTF8);
}

static term compile_regex(parser *p, text_view pattern, regex_options options) {
    term compiled;
    options.spelling = p->spelling;
    options.is_terminal = true;
    if (p->in.status != GLOAM_OK)
        return TERM_NEVER;
    p->in.status = regex_compile(&compiled, p->in.grammar, pattern, options, p->in.error);
    if (p->in.status != GLOAM_OK)
        error_prefix(p->in.error, "the regular expression before byte %zu", p->in.at);
    return compiled;
}

/* A regular expression of Lark, after its first slash. */
static term read_regex(parser *p) {
    scanner *s = &p->in;
    const text_view pattern = {s->text.bytes + s->at, delimited_length(s, '/')};
    s->at += pattern.length;
    scanner_expect(s, "/");
    regex_options options = {0};
    for (; isalpha(scanner_peek(s)); s->at++) {
        options.ignores_case |= scanner_sees(s, "i");
        options.dot_takes_all |= scanner_sees(s, "s");
        if (!strchr("isum", scanner_peek(s)))
            return scanner_fail(s, "this flag cannot be enforced");
    }
    return compile_regex(p, pattern, options);
}

static term read_alternatives(parser *);

static term read_group(parser *p, const char *closing) {
    scanner_descend(&p->in);
    const term inside = read_alternatives(p);
    p->in.depth--;
    scanner_expect(&p->in, closing);
    return inside;
}

static term read_atom(parser *p) {
    scanner *s = &p->in;
    grammar *g = s->grammar;
    if (scanner_takes(s, "("))
        return read_group(p, ")");
    if (scanner_takes(s, "["))
        return p->is_lark ? grammar_optional(g, read_group(p, "]")) : read_class(s);
    if (scanner_takes(s, "\""))
        return grammar_then(g, p->padding, read_string(p));
    if (p->is_lark && scanner_takes(s, "/"))
        return grammar_then(g, p->padding, read_regex(p));
    if (!p->is_lark && scanner_takes(s, "."))
        return grammar_character_range(g, 0, LAST_CHARACTER, AS_UTF8);
    if (scanner_sees(s, "<") || scanner_sees(s, "!<"))
        return scanner_fail(s, "a reference to a token cannot be enforced");
    const text_view name = read_name(p);
    if (name.length == 0)
        return scanner_fail(s, "this is not part of a rule");
    return grammar_then(g, is_terminal(name) ? p->padding : TERM_EMPTY, rule_named(p, name));
}

/* Lark also has ~n and ~n..m. */
static bool read_quantifier(count_range *counts, parser *p) {
    if (!p->is_lark || !takes(p, "~")) {
        skip_layout(p, false);
        return scanner_quantifier(counts, &p->in);
    }
    skip_layout(p, false);
    counts->least = counts->most = scanner_count(&p->in);
    if (takes(p, "..")) {
        skip_layout(p, false);
        counts->most = scanner_count(&p->in);
    }
    if (counts->least < 0 || counts->least > counts->most)
        scanner_fail(&p->in, "~ needs a count or a range of counts");
    return p->in.status == GLOAM_OK;
}

static term read_sequence(parser *p) {
    scanner *s = &p->in;
    term all = TERM_EMPTY;
    for (skip_layout(p, !p->is_lark); scanner_peek(s) >= 0 && !strchr("|)]\n", scanner_peek(s));
         skip_layout(p, false)) {
        if (p->is_lark && scanner_takes(s, "->")) {
            read_name(p); /* An alias only names a node of Lark's tree. */
            continue;
        }
        term item = read_atom(p);
        for (count_range counts; read_quantifier(&counts, p);)
            item = grammar_repeat(s->grammar, item, counts.least, counts.most);
        all = grammar_then(s->grammar, all, item);
    }
    return all;
}

/* A line that starts with a bar goes on with the rule. */
static bool takes_bar(parser *p) {
    const size_t start = p->in.at;
    skip_layout(p, true);
    if (scanner_takes(&p->in, "|"))
        return true;
    p->in.at = start;
    return false;
}

static term read_alternatives(parser *p) {
    const size_t mark = grammar_mark(p->in.grammar);
    do
        grammar_push(p->in.grammar, read_sequence(p));
    while (takes_bar(p));
    return grammar_pop_either(p->in.grammar, mark);
}

#define FLOAT "(\\d+[eE][+-]?\\d+|(\\d+\\.\\d*|\\.\\d+)([eE][+-]?\\d+)?)"

/* A terminal of Lark's common.lark, under its own name or after -> another. */
static void import_terminal(parser *p) {
    // clang-format off
    static const char *const common[][2] = {
        {"DIGIT", "\\d"}, {"HEXDIGIT", "[0-9a-fA-F]"}, {"INT", "\\d+"}, {"SIGNED_INT", "[+-]?\\d+"},
        {"DECIMAL", "\\d+\\.\\d*|\\.\\d+"}, {"FLOAT", FLOAT}, {"SIGNED_FLOAT", "[+-]?" FLOAT},
        {"NUMBER", FLOAT "|\\d+"}, {"SIGNED_NUMBER", "[+-]?(" FLOAT "|\\d+)"},
        {"ESCAPED_STRING", "\"([^\"\\\\\\n]|\\\\.)*\""}, {"LCASE_LETTER", "[a-z]"},
        {"UCASE_LETTER", "[A-Z]"}, {"LETTER", "[a-zA-Z]"}, {"WORD", "[a-zA-Z]+"},
        {"CNAME", "[a-zA-Z_]\\w*"}, {"WS_INLINE", "[ \\t]+"}, {"WS", "[ \\t\\f\\r\\n]+"},
        {"CR", "\\r"}, {"LF", "\\n"}, {"NEWLINE", "(\\r?\\n)+"}, {"SH_COMMENT", "#.*"},
        {"CPP_COMMENT", "//.*"}, {"SQL_COMMENT", "--.*"},
        {"C_COMMENT", "/\\*([^*]|\\*+[^*/])*\\*+/"}};
    // clang-format on
    const text_view name = read_name(p), alias = takes(p, "->") ? read_name(p) : name;
    size_t i = 0;
    while (i < COUNT_OF(common) && !view_equals(name, view_of(common[i][0])))
        i++;
    if (i == COUNT_OF(common))
        scanner_fail(&p->in, "common has no %.*s", (int)MIN(name.length, MAX_NAME_BYTES),
                     name.bytes);
    else
        define(p, alias, compile_regex(p, view_of(common[i][1]), (regex_options){0}));
}

static void read_directive(parser *p) {
    if (scanner_takes(&p->in, "%ignore")) {
        p->padding = TERM_EMPTY;
        p->ignored = grammar_either(p->in.grammar, read_alternatives(p), p->ignored);
    } else if (!scanner_takes(&p->in, "%import") || !takes(p, "common")) {
        scanner_fail(&p->in, "of the directives, only %%ignore and %%import common are enforced");
    } else if (takes(p, "(")) {
        p->in.depth++;
        do
            import_terminal(p);
        while (takes(p, ","));
        p->in.depth--;
        scanner_expect(&p->in, ")");
    } else {
        scanner_expect(&p->in, ".");
        import_terminal(p);
    }
}

/* Lark's marks before a name and its priority after one only shape the tree. */
static void read_rule(parser *p, term padding) {
    while (p->is_lark && (takes(p, "?") || takes(p, "!")))
        continue;
    const text_view name = read_name(p);
    if (p->is_lark && takes(p, "."))
        scanner_word(&p->in, "+-");
    if (name.length == 0 || !takes(p, p->is_lark ? ":" : "::="))
        scanner_fail(&p->in, "a rule must start with its name and %s", p->is_lark ? ":" : "::=");
    p->padding = is_terminal(name) ? TERM_EMPTY : padding;
    define(p, name, read_alternatives(p));
}

static gloam_status check_names(const parser *p) {
    const char *name;
    const json_t *rule;
    json_object_foreach(p->rules, name, rule) {
        if (!json_object_get(p->defined, name))
            return FAIL(p->in.error, GLOAM_ERROR_INPUT, "the rule %.64s is not defined", name);
    }
    return GLOAM_OK;
}

static gloam_status compile_rules(term *start, parser *p) {
    grammar *g = p->in.grammar;
    p->rules = json_object();
    p->defined = json_object();
    p->ignored = TERM_NEVER;
    const bool ignores = p->is_lark && view_contains(p->in.text, "%ignore");
    const term padding = ignores ? grammar_declare(g) : TERM_EMPTY;
    *start = grammar_then(g, rule_named(p, view_of(p->is_lark ? "start" : "root")), padding);
    for (skip_layout(p, true); scanner_peek(&p->in) >= 0; skip_layout(p, true)) {
        if (p->is_lark && scanner_sees(&p->in, "%"))
            read_directive(p);
        else
            read_rule(p, padding);
    }
    if (ignores)
        grammar_define(g, padding, grammar_repeat(g, p->ignored, 0, UNBOUNDED));
    gloam_status status = scanner_status(&p->in);
    if (status == GLOAM_OK)
        status = check_names(p);
    json_decref(p->rules);
    json_decref(p->defined);
    return status;
}

gloam_status gbnf_compile(term *start, grammar *g, text_view source, gloam_error *error) {
    return compile_rules(start, &(parser){.in = {g, source, .error = error}, .spelling = AS_UTF8});
}

gloam_status lark_compile(term *start, grammar *g, text_view source, spelling how,
                          gloam_error *error) {
    return compile_rules(
        start, &(parser){.in = {g, source, .error = error}, .is_lark = true, .spelling = how});
}
