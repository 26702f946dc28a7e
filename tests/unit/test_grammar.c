#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/sizes.h"
#include "model/model.h"
#include "support/test.h"
#include "text/grammar/derivative.h"
#include "text/grammar/matcher.h"
#include "text/grammar/regex.h"
#include "text/grammar/rules.h"
#include "text/grammar/schema.h"

typedef enum { REGEX, GBNF, LARK, SCHEMA } syntax;

static gloam_status compile(term *t, grammar *g, syntax kind, const char *source,
                            gloam_error *error) {
    json_t *schema = kind == SCHEMA ? json_loads(source, 0, NULL) : NULL;
    const gloam_status status =
        kind == REGEX  ? regex_compile(t, g, view_of(source), (regex_options){0}, error)
        : kind == GBNF ? gbnf_compile(t, g, view_of(source), error)
        : kind == LARK ? lark_compile(t, g, view_of(source), AS_UTF8, error)
                       : schema_compile(t, g, schema, error);
    json_decref(schema);
    return status == GLOAM_OK ? grammar_check(g, *t, error) : status;
}

#define PATCH                                                                                      \
    "start: begin hunk+ end\n"                                                                     \
    "begin: \"*** Begin\" LF\n"                                                                    \
    "end: \"*** End\" LF?\n"                                                                       \
    "hunk: \"*** Add: \" name LF added+\n"                                                         \
    "    | \"*** Update: \" name LF (context | line)+ // Either comes first.\n"                    \
    "name: /(.+)/\n"                                                                               \
    "added: \"+\" /(.*)/ LF -> line\n"                                                             \
    "context: (\"@@\" | \"@@ \" /(.+)/) LF\n"                                                      \
    "line: (\"+\" | \"-\" | \" \") /(.*)/ LF\n\n"                                                  \
    "%import common.LF\n"

static void each_syntax_matches_its_texts(void **state) {
    (void)state;
    static const struct {
        syntax kind;
        const char *source, *good[5], *bad[6];
    } cases[] = {
        {REGEX, "(?i)yes|no", {"YES", "No"}, {"", "yesno"}},
        {REGEX,
         "(?P<n>\\d{2,3})-[]\\w-]\\x41\\u00e9",
         {"12-]A\xC3\xA9", "123--A\xC3\xA9"},
         {"1--A\xC3\xA9"}},
        {REGEX, "\\p{Han}+\\p{L}{0}\\P{L}", {"\xE7\x8E\x8B!"}, {"a!", "\xE7\x8E\x8B\xC3\xA9"}},
        {REGEX,
         "[^a]\\ud83d\\ude00a{,1}b{",
         {"\xF4\x8F\xBF\xBF\xF0\x9F\x98\x80"
          "b{"},
         {"\xED\xA0\x80\xF0\x9F\x98\x80"
          "b{"}},
        {REGEX, "^(?=.*\\d)(?!.*\\.\\.).{3,4}$", {"a.1", "1bcd"}, {"abc", "1..", "1"}},
        {GBNF,
         "# A list.\nroot ::=\n  \"[\" (\n item (\",\" item){0,2}\n)? \"]\" |\n \"\\x21\"\n"
         "item ::= [0-9\\]]+ | root | [^\\x00-\\x7F] .",
         {"[]", "[1,[2]],!]", "[\xC3\xA9\n]"},
         {"[1,2,3,4]", "[", "[a]"}},
        {GBNF,
         "root ::= a \"x\" | \"y\"\na ::= b? root \"z\" | \"\"\nb ::= \"b\"",
         {"y", "x", "yzxzx", "byzx"},
         {"yz", "by", "yx"}},
        {LARK,
         PATCH,
         {"*** Begin\n*** Add: a b\n+x\n+\n*** Update: c\n@@ f\n-y\n*** End\n"},
         {"*** Begin\n*** End", "*** Begin\n*** Add: a\n-x\n*** End"}},
        {LARK,
         "?start: sum\nsum: sum \"+\" product | product\nproduct.2: product \"*\"i atom | atom\n"
         "atom: NUMBER | NAME | \"(\" sum \")\" [\"!\"]\nNAME: (\"a\"..\"c\")~2..3\n"
         "%import common (NUMBER, WS_INLINE)\n%ignore WS_INLINE",
         {"1", " (1.5 + ab)! * 2 +3 "},
         {"1 +", "a b", "abca", "1 2"}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        grammar g = {0};
        gloam_error error;
        term t;
        assert_ok(compile(&t, &g, cases[i].kind, cases[i].source, &error), &error);
        for (const char *const *text = cases[i].good; *text; text++)
            if (!grammar_matches(&g, t, view_of(*text)))
                fail_msg("%s refuses %s", cases[i].source, *text);
        for (const char *const *text = cases[i].bad; *text; text++)
            if (grammar_matches(&g, t, view_of(*text)))
                fail_msg("%s lets %s through", cases[i].source, *text);
        grammar_free(&g);
    }
}

static void check_refused(syntax kind, const char *source, const char *words) {
    grammar g = {0};
    gloam_error error;
    assert_fails_with(compile(&(term){0}, &g, kind, source, &error), &error, words);
    grammar_free(&g);
}

static void what_cannot_be_enforced_is_named(void **state) {
    (void)state;
    check_refused(REGEX, "a\\b", "\\b cannot be enforced");
    check_refused(REGEX, "(?<=a)b", "lookbehind");
    check_refused(REGEX, "a++", "possessive");
    check_refused(REGEX, "(?x)a", "flag");
    check_refused(REGEX, "(a", ") is missing");
    check_refused(REGEX, "a)", "closes nothing");
    check_refused(REGEX, "\\p{Nope}", "property is unknown");
    check_refused(REGEX, "a^b", "nothing matches");
    check_refused(GBNF, "root ::= a", "the rule a is not defined");
    check_refused(GBNF, "root ::= root \"a\"", "nothing matches");
    check_refused(GBNF, "root ::= <think>", "reference to a token");
    check_refused(LARK, "start: /a.*?b/", "lazy repetition");
    check_refused(LARK, "start: \"a\"\n%declare B", "only %ignore and %import");
}

static void hostile_sources_meet_a_limit(void **state) {
    (void)state;
    buffer deep = {0}, choices = {0};
    for (int i = 0; i < 100000; i++)
        buffer_append_text(&deep, "(");
    check_refused(REGEX, deep.data, "nested more than");
    check_refused(REGEX, "(?=[ab]*a[ab]{40}$)[ab]*b[ab]{40}", "too large or too ambiguous");
    buffer_append_text(&choices, "{\"allOf\": [{}");
    for (int i = 0; i < 10; i++)
        buffer_append_text(&choices, ", {\"anyOf\": [{}, {}, {}, {}, {}, {}, {}, {}]}");
    buffer_append_text(&choices, "]}");
    check_refused(SCHEMA, choices.data, "too large or too ambiguous");
    buffer_free(&deep);
    buffer_free(&choices);

    grammar g = {0};
    term t;
    assert_ok(compile(&t, &g, REGEX, "((a{1000000}){1000000}){1000000}|(a*)*b", NULL), NULL);
    assert_true(grammar_matches(&g, t, view_of("aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaab")));
    assert_true(grammar_size(&g) < 1000);
    grammar_free(&g);
}

static void write_regex(buffer *out, uint64_t *random, int depth, bool may_assert) {
    static const char *const atoms[] = {"a", "b", "[ab]", "[^a]", ".", "^", "$"};
    static const char *const counts[] = {"*", "+", "?", "{2}", "{0,2}", "+?"};
    static const char *const groups[] = {"(", "(?:", "(?=", "(?!"};
    for (uint64_t n = 1 + random_next(random) % 3; n > 0; n--) {
        const bool repeats = random_next(random) % 3 == 0, asserts = may_assert && !repeats;
        if (depth > 0 && random_next(random) % 3 == 0) {
            buffer_append_text(out, groups[random_next(random) % (asserts ? 4 : 2)]);
            write_regex(out, random, depth - 1, asserts);
            if (random_next(random) % 2) {
                buffer_append_text(out, "|");
                write_regex(out, random, depth - 1, asserts);
            }
            buffer_append_text(out, ")");
        } else {
            buffer_append_text(out, atoms[random_next(random) % (asserts ? 7 : 5)]);
        }
        buffer_append_text(out, repeats ? counts[random_next(random) % COUNT_OF(counts)] : "");
    }
}

static void random_patterns_agree_with_pcre2(void **state) {
    (void)state;
    uint64_t random = 3;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    for (int trial = 0; trial < 400; trial++) {
        buffer pattern = {0};
        write_regex(&pattern, &random, 2, true);
        const bool searches = trial % 2;
        pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern.data, pattern.length,
                                         PCRE2_NO_START_OPTIMIZE | PCRE2_NO_AUTO_POSSESS |
                                             (searches ? 0 : PCRE2_ANCHORED | PCRE2_ENDANCHORED),
                                         &(int){0}, &(PCRE2_SIZE){0}, NULL);
        grammar g = {0};
        term t;
        assert_ok(regex_compile(&t, &g, view_of_buffer(&pattern),
                                (regex_options){.searches = searches}, NULL),
                  NULL);
        for (int i = 0; i < 60; i++) {
            char text[8] = {0};
            for (uint64_t n = random_next(&random) % 7; n > 0; n--)
                text[n - 1] = "aabbc"[random_next(&random) % 5];
            const bool expected =
                pcre2_match(code, (PCRE2_SPTR)text, strlen(text), 0, 0, match, NULL) >= 0;
            if (grammar_matches(&g, t, view_of(text)) != expected)
                fail_msg("%s on \"%s\" should give %d", pattern.data, text, expected);
        }
        grammar_free(&g);
        pcre2_code_free(code);
        buffer_free(&pattern);
    }
    pcre2_match_data_free(match);
}

/* Checks the mask against each token on its own, and gives a random one of those allowed. */
static int32_t check_mask(matcher *m, bool is_exact, uint64_t *random) {
    const int32_t n_tokens = tokenizer_n_candidates(m->tokenizer);
    float *logits = calloc((size_t)n_tokens, sizeof *logits);
    matcher_mask_logits(logits, m);
    int32_t chosen = NO_TOKEN;
    for (int32_t token = 0, n_allowed = 0; token < n_tokens; token++) {
        const bool is_allowed = matcher_allows(m, token);
        if (is_exact || is_allowed)
            assert_int_equal(logits[token] == 0, is_allowed);
        if (is_allowed && random_next(random) % (uint64_t)++n_allowed == 0)
            chosen = token;
    }
    free(logits);
    assert_int_not_equal(chosen, NO_TOKEN); /* There is no dead end. */
    return chosen;
}

static void a_mask_has_the_tokens_that_fit(void **state) {
    (void)state;
    static const struct {
        syntax kind;
        const char *source;
        bool may_have_more;
    } cases[] = {
        {SCHEMA,
         "{\"type\": \"array\", \"minItems\": 9, \"items\": {\"type\": \"string\", \"maxLength\": "
         "40}}",
         false},
        {SCHEMA,
         "{\"type\": \"string\", \"format\": \"email\", \"minLength\": 30, \"maxLength\": 31}",
         true},
        {SCHEMA, "{\"type\": \"string\", \"pattern\": \"king\", \"maxLength\": 50}", true},
        {SCHEMA,
         "{\"type\": \"array\", \"uniqueItems\": true, \"minItems\": 9, \"items\": {\"type\": "
         "\"string\", \"maxLength\": 2}}",
         true},
        {SCHEMA, "{\"type\": \"string\", \"format\": \"uuid\"}", false},
        {REGEX, "(.{3}[a-z ]{0,9}[^,]{1,7}\\n){9}", false},
        {REGEX, "[a-z ]{60,90}", false},
        {LARK, PATCH, false}};
    gloam_model *model;
    assert_ok(model_open(&model, TINY_FLASH, NULL, NULL), NULL);
    uint64_t random = 5;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        matcher m = {0};
        assert_ok(compile(&m.rest, &m.grammar, cases[i].kind, cases[i].source, NULL), NULL);
        assert_ok(matcher_start(&m, model->tokenizer, NULL), NULL);
        const term start = m.rest;
        buffer text = {0};
        for (int step = 0; step < 50 && !matcher_is_spent(&m); step++) {
            if (step % 2)
                matcher_prepare_mask(&m);
            const int32_t token = check_mask(&m, !cases[i].may_have_more, &random);
            const text_view bytes = tokenizer_text(model->tokenizer, token);
            buffer_append(&text, bytes.bytes,
                          tokenizer_is_stop(model->tokenizer, token) ? 0 : bytes.length);
            if (step % 10 == 9) /* A table this large is dropped, and the terms are collected. */
                buffer_extend(&m.states, 16 << 20);
            assert_ok(matcher_take(&m, token, NULL), NULL);
        }
        assert_int_equal(matcher_is_spent(&m),
                         grammar_derive_text(&m.grammar, start, view_of_buffer(&text)) ==
                             TERM_EMPTY);
        assert_int_not_equal(grammar_derive_text(&m.grammar, start, view_of_buffer(&text)),
                             TERM_NEVER);
        buffer_free(&text);
        matcher_free(&m);
    }
    gloam_model_close(model);
}

static void a_mask_that_is_too_costly_to_prepare_leaves_the_grammar_as_it_was(void **state) {
    (void)state;
    gloam_model *model;
    assert_ok(model_open(&model, TINY_FLASH, NULL, NULL), NULL);
    matcher all[2] = {0};
    for (matcher *m = all; m < all + 2; m++) {
        assert_ok(compile(&m->rest, &m->grammar, REGEX, "(?=[^x]*$)(.*[aeiot].{30})+!", NULL),
                  NULL);
        assert_ok(matcher_start(m, model->tokenizer, NULL), NULL);
        m->rest = grammar_derive_text(&m->grammar, m->rest, view_of("a king sat on the throne"));
    }
    const int64_t n_steps = all[0].grammar.n_steps;
    matcher_prepare_mask(&all[0]);
    assert_true(all[0].has_costly_masks && all[0].grammar.n_steps == n_steps);
    assert_memory_equal(matcher_mask(&all[0]), matcher_mask(&all[1]),
                        all[0].trie->n_words * sizeof(uint64_t));
    for (matcher *m = all; m < all + 2; m++) {
        assert_false(m->grammar.failed);
        matcher_free(m);
    }
    gloam_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_syntax_matches_its_texts),
        cmocka_unit_test(what_cannot_be_enforced_is_named),
        cmocka_unit_test(hostile_sources_meet_a_limit),
        cmocka_unit_test(random_patterns_agree_with_pcre2),
        cmocka_unit_test(a_mask_has_the_tokens_that_fit),
        cmocka_unit_test(a_mask_that_is_too_costly_to_prepare_leaves_the_grammar_as_it_was),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
