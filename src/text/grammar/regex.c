#include "text/grammar/regex.h"

#include <ctype.h>

#include "base/sizes.h"
#include "text/grammar/derivative.h"
#include "text/grammar/scanner.h"

enum { MAX_TREE_NODES = 512, MAX_UNROLLED = 16 };

typedef enum {
    PART_PLAIN,
    PART_THEN,
    PART_EITHER,
    PART_START,
    PART_END,
    PART_AHEAD,
    PART_NOT_AHEAD
} part_kind;

/* A part without assertions is a term at once. The others depend on what stands around them, so
 * they stay a tree until the whole pattern is read. */
typedef struct {
    part_kind kind;
    int32_t first, second; /* A plain part's term, or indices in the tree. */
} part;

typedef struct {
    scanner in;
    regex_options options;
    buffer tree;
} parser;

static part plain(term t) {
    return (part){PART_PLAIN, t, 0};
}

static part part_at(const parser *p, int32_t index) {
    return ((const part *)(const void *)p->tree.data)[index];
}

static part tree_part(parser *p, part_kind kind, part first, part second) {
    const int32_t index = (int32_t)(p->tree.length / sizeof(part));
    if (p->options.is_terminal)
        return plain(scanner_fail(&p->in, "an anchor or a lookahead cannot be enforced here"));
    buffer_append(&p->tree, (part[]){first, second}, 2 * sizeof(part));
    if (index >= MAX_TREE_NODES || p->tree.failed)
        return plain(scanner_fail(&p->in, "it has too many anchors and lookaheads"));
    return (part){kind, index, index + 1};
}

static part join(parser *p, part_kind kind, part first, part second) {
    if (first.kind == PART_PLAIN && second.kind == PART_PLAIN)
        return plain(kind == PART_THEN ? grammar_then(p->in.grammar, first.first, second.first)
                                       : grammar_either(p->in.grammar, second.first, first.first));
    if (first.kind == kind && second.kind == PART_PLAIN &&
        part_at(p, first.second).kind == PART_PLAIN) {
        const part last = join(p, kind, part_at(p, first.second), second);
        ((part *)(void *)p->tree.data)[first.second] = last;
        return first;
    }
    return tree_part(p, kind, first, second);
}

/* What the dialects disagree on, such as whether \w has accented letters, matches neither the class
 * nor its opposite. So the text satisfies the pattern whichever of them checks it. */
static void add_named_class(character_set *set, int letter, bool is_negated) {
    const bool is_opposite = isupper(letter);
    character_set named = {0};
    if (tolower(letter) == 's') {
        characters_add(&named, '\t', '\r');
        characters_add(&named, ' ', ' ');
    } else {
        characters_add(&named, '0', '9');
    }
    if (tolower(letter) == 'w') {
        characters_add(&named, 'a', 'z');
        characters_add(&named, '_', '_');
        characters_fold_case(&named);
    }
    static const uint32_t spaces[][2] = {
        {0x1C, 0x1F},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
        {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    if (is_opposite != is_negated && tolower(letter) == 's')
        for (size_t i = 0; i < COUNT_OF(spaces); i++)
            characters_add(&named, spaces[i][0], spaces[i][1]);
    else if (is_opposite != is_negated && tolower(letter) == 'w')
        characters_add(&named, 0x80, LAST_CHARACTER);
    if (is_opposite)
        characters_invert(&named);
    characters_join(set, &named);
}

static void add_property(character_set *set, parser *p, bool is_opposite) {
    scanner *s = &p->in;
    const bool has_braces = scanner_takes(s, "{");
    const size_t start = s->at;
    if (has_braces)
        scanner_word(s, "_=& ");
    else
        scanner_character(s);
    const text_view name = {s->text.bytes + start, s->at - start};
    character_set named = {0};
    if (!characters_add_property(&named, s->grammar, name))
        scanner_fail(s, "a Unicode property is unknown");
    if (has_braces)
        scanner_expect(s, "}");
    if (is_opposite)
        characters_invert(&named);
    characters_join(set, &named);
}

/* Takes an escape that stands for many characters, if one comes next. */
static bool read_class_escape(character_set *set, parser *p, bool is_negated) {
    scanner *s = &p->in;
    const int letter =
        scanner_sees(s, "\\") && s->at + 1 < s->text.length ? (uint8_t)s->text.bytes[s->at + 1] : 0;
    if (!letter || !strchr("dswpDSWP", letter))
        return false;
    s->at += 2;
    if (tolower(letter) == 'p')
        add_property(set, p, letter == 'P');
    else
        add_named_class(set, letter, is_negated);
    return true;
}

static uint32_t read_character(parser *p) {
    return scanner_takes(&p->in, "\\") ? scanner_escape(&p->in) : scanner_character(&p->in);
}

static void read_class(character_set *set, parser *p, bool is_negated) {
    scanner *s = &p->in;
    if (!p->options.searches && scanner_takes(s, "]")) /* Only JavaScript has empty classes. */
        characters_add(set, ']', ']');
    while (scanner_peek(s) >= 0 && !scanner_sees(s, "]") && grammar_spend(s->grammar, 16)) {
        if (scanner_sees(s, "[:") || scanner_sees(s, "&&["))
            scanner_fail(s, "a class within a class cannot be enforced");
        if (read_class_escape(set, p, is_negated))
            continue;
        const uint32_t first = scanner_takes(s, "\\b") ? '\b' : read_character(p);
        uint32_t last = first;
        if (!scanner_sees(s, "-]") && scanner_takes(s, "-")) {
            if (read_class_escape(set, p, is_negated))
                characters_add(set, '-', '-');
            else
                last = read_character(p);
        }
        if (first > last)
            scanner_fail(s, "a range is out of order");
        if (is_negated && p->options.ignores_case && last > 0x7F)
            scanner_fail(s, "the flag i cannot be enforced on a negated class beyond ASCII");
        characters_add(set, first, last);
    }
    scanner_expect(s, "]");
}

static term read_set(parser *p) {
    scanner *s = &p->in;
    character_set set = {0};
    bool is_negated = false;
    if (scanner_takes(s, ".")) {
        is_negated = true;
        if (!p->options.dot_takes_all)
            characters_add(&set, '\n', '\n');
        if (!p->options.dot_takes_all && p->options.searches) { /* JavaScript has more line ends. */
            characters_add(&set, '\r', '\r');
            characters_add(&set, 0x2028, 0x2029);
        }
    } else if (scanner_takes(s, "[")) {
        is_negated = scanner_takes(s, "^");
        read_class(&set, p, is_negated);
    } else if (!read_class_escape(&set, p, false)) {
        const uint32_t c = read_character(p);
        characters_add(&set, c, c);
    }
    if (p->options.ignores_case)
        characters_fold_case(&set);
    if (is_negated)
        characters_invert(&set);
    return grammar_characters(s->grammar, &set, p->options.spelling);
}

static part read_alternatives(parser *);

static void read_flags(parser *p) {
    for (bool is_on = true; scanner_peek(&p->in) >= 0;) {
        if (scanner_takes(&p->in, "i"))
            p->options.ignores_case = is_on;
        else if (scanner_takes(&p->in, "s"))
            p->options.dot_takes_all = is_on;
        else if (scanner_takes(&p->in, "-"))
            is_on = false;
        else if (!scanner_takes(&p->in, "u"))
            return;
    }
}

static part read_group(parser *p) {
    scanner *s = &p->in;
    const regex_options outside = p->options;
    const part_kind kind = scanner_takes(s, "?=")   ? PART_AHEAD
                           : scanner_takes(s, "?!") ? PART_NOT_AHEAD
                                                    : PART_PLAIN;
    if (scanner_sees(s, "?<=") || scanner_sees(s, "?<!"))
        scanner_fail(s, "a lookbehind cannot be enforced");
    if (kind == PART_PLAIN && (scanner_takes(s, "?<") || scanner_takes(s, "?P<"))) {
        scanner_word(s, "_");
        scanner_expect(s, ">");
    } else if (kind == PART_PLAIN && scanner_takes(s, "?")) {
        read_flags(p);
        if (scanner_takes(s, ")"))
            return plain(TERM_EMPTY); /* The flags hold to the end of the group around it. */
        if (!scanner_takes(s, ":"))
            scanner_fail(s, "this flag or kind of group cannot be enforced");
    }
    scanner_descend(s);
    const part inside = read_alternatives(p);
    s->depth--;
    p->options = outside;
    scanner_expect(s, ")");
    return kind == PART_PLAIN ? inside : tree_part(p, kind, inside, inside);
}

static part read_atom(parser *p) {
    scanner *s = &p->in;
    const part none = plain(TERM_EMPTY);
    if (scanner_takes(s, "("))
        return read_group(p);
    if (scanner_takes(s, "^") || scanner_takes(s, "\\A"))
        return tree_part(p, PART_START, none, none);
    if (scanner_takes(s, "$") || scanner_takes(s, "\\z") || scanner_takes(s, "\\Z"))
        return tree_part(p, PART_END, none, none);
    if (scanner_quantifier(&(count_range){0}, s))
        return plain(scanner_fail(s, "a repetition has nothing to repeat, or is possessive"));
    return plain(read_set(p));
}

static part repeat(parser *p, part item, count_range counts) {
    if (item.kind == PART_PLAIN)
        return plain(grammar_repeat(p->in.grammar, item.first, counts.least, counts.most));
    if (counts.most > MAX_UNROLLED)
        return plain(scanner_fail(&p->in, "a repeated anchor or lookahead cannot be enforced"));
    part all = plain(TERM_EMPTY);
    for (int32_t i = counts.most; i-- > 0;) {
        all = tree_part(p, PART_THEN, item, all);
        all = i < counts.least ? all : tree_part(p, PART_EITHER, all, plain(TERM_EMPTY));
    }
    return all;
}

static part read_sequence(parser *p) {
    scanner *s = &p->in;
    part all = plain(TERM_EMPTY);
    while (scanner_peek(s) >= 0 && !scanner_sees(s, "|") && !scanner_sees(s, ")")) {
        part item = read_atom(p);
        count_range counts;
        if (scanner_quantifier(&counts, s)) {
            item = repeat(p, item, counts);
            if (scanner_takes(s, "?") && p->options.is_terminal)
                scanner_fail(s, "a lazy repetition cannot be enforced here");
        }
        all = join(p, PART_THEN, all, item);
    }
    return all;
}

static part read_alternatives(parser *p) {
    part any = read_sequence(p);
    while (scanner_takes(&p->in, "|"))
        any = join(p, PART_EITHER, any, read_sequence(p));
    return any;
}

/* All that is left of the text from some place in the pattern: if that place is at the start of the
 * text, and if it is further on. */
typedef struct {
    term at_start, later;
} text_rest;

static text_rest before_plain(grammar *g, term t, text_rest after) {
    const term later = grammar_then(g, t, after.later);
    if (after.at_start == after.later || !grammar_node(g, t)->is_nullable)
        return (text_rest){later, later};
    const term moved_on = grammar_then(g, grammar_without(g, t, TERM_EMPTY), after.later);
    return (text_rest){grammar_either(g, moved_on, after.at_start), later};
}

/* Works backwards, since an assertion constrains all that follows it. */
static text_rest before(const parser *p, part item, text_rest after, term any_text) {
    grammar *g = p->in.grammar;
    if (!grammar_spend(g, 1))
        return after;
    switch (item.kind) {
    case PART_PLAIN: return before_plain(g, item.first, after);
    case PART_START: return (text_rest){after.at_start, TERM_NEVER};
    case PART_END:
        return (text_rest){grammar_both(g, after.at_start, TERM_EMPTY),
                           grammar_both(g, after.later, TERM_EMPTY)};
    case PART_THEN:
        after = before(p, part_at(p, item.second), after, any_text);
        return before(p, part_at(p, item.first), after, any_text);
    default: break;
    }
    const bool is_union = item.kind == PART_EITHER;
    term (*combine)(grammar *, term, term) = is_union                  ? grammar_either
                                             : item.kind == PART_AHEAD ? grammar_both
                                                                       : grammar_without;
    const text_rest a = is_union ? before(p, part_at(p, item.second), after, any_text) : after;
    const text_rest b = before(p, part_at(p, item.first),
                               is_union ? after : (text_rest){any_text, any_text}, any_text);
    return (text_rest){combine(g, a.at_start, b.at_start), combine(g, a.later, b.later)};
}

gloam_status regex_compile(term *compiled, grammar *g, text_view pattern, regex_options options,
                           gloam_error *error) {
    parser p = {.in = {g, pattern, .error = error}, .options = options};
    const part whole = read_alternatives(&p);
    if (scanner_peek(&p.in) >= 0)
        scanner_fail(&p.in, "a ) closes nothing");
    *compiled = whole.first;
    if (whole.kind != PART_PLAIN || options.searches) {
        const term any_text = grammar_any_text(g, options.spelling);
        const term tail = options.searches ? any_text : TERM_EMPTY;
        const text_rest all = before(&p, whole, (text_rest){tail, tail}, any_text);
        const term skipped = grammar_character_range(g, 0, LAST_CHARACTER, options.spelling);
        *compiled = options.searches
                        ? grammar_either(g, all.at_start, CHAIN(g, skipped, any_text, all.later))
                        : all.at_start;
    }
    buffer_free(&p.tree);
    return scanner_status(&p.in);
}
