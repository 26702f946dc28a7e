#include <stdio.h>

#include "base/sizes.h"
#include "support/test.h"
#include "text/grammar/derivative.h"
#include "text/grammar/schema.h"

/* The tables write ' for ". */
static buffer with_quotes(const char *text) {
    buffer quoted = {0};
    for (; *text; text++)
        buffer_append(&quoted, *text == '\'' ? "\"" : text, 1);
    return quoted;
}

static gloam_status compile(term *value, grammar *g, const char *schema, gloam_error *error) {
    buffer text = with_quotes(schema);
    json_t *parsed;
    assert_ok(python_json_read(&parsed, view_of_buffer(&text), error), error);
    const gloam_status status = schema_compile(value, g, parsed, error);
    json_decref(parsed);
    buffer_free(&text);
    return status;
}

static bool matches(const char *schema, const char *sentence) {
    grammar g = {0};
    gloam_error error;
    term value;
    assert_ok(compile(&value, &g, schema, &error), &error);
    buffer text = with_quotes(sentence);
    const bool is_whole = grammar_matches(&g, value, view_of_buffer(&text));
    assert_false(g.failed);
    buffer_free(&text);
    grammar_free(&g);
    return is_whole;
}

static void only_what_satisfies_the_schema_matches(void **state) {
    (void)state;
    static const struct {
        const char *schema, *good[5], *bad[7];
    } cases[] = {
        {"{}",
         {"{'a': [1, -2.5e3, null, {}], 'b':'\\u00e9\\n'}", "[\n  true\n]", "'\xE7\x8E\x8B'"},
         {"{'a': 1,}", "01", "'\n'", "'\xE7'", "'\\ud800'", "[1"}},
        {"{'type': 'object', 'properties': {'a': {'type': 'integer'}, 'b': {'enum': ['x', 1]}, "
         "'c': {'const': null}}, 'required': ['b']}",
         {"{'b': 'x'}", "{'a': 3, 'b': 1, 'c': null}"},
         {"{}", "{'a': 3}", "{, 'b': 1}", "{'b': 2}", "{'a': 1.5, 'b': 1}", "{'b': 1, 'd': 1}"}},
        {"{'type': 'object', 'additionalProperties': {'type': 'boolean'}}",
         {"{}", "{'k': true}"},
         {"{'k': 1}"}},
        {"{'type': 'array', 'items': {'type': 'string', 'minLength': 1, 'maxLength': 2}, "
         "'minItems': 1, 'maxItems': 2}",
         {"['a']", "['ab', '\xE7\x8E\x8B\\t']"},
         {"[]", "['']", "['abc']", "['a', 'b', 'c']"}},
        {"{'type': 'array', 'prefixItems': [{'type': 'null'}], 'items': false}",
         {"[null]"},
         {"[1]", "[null, null]"}},
        {"{'type': 'array', 'maxItems': 0}", {"[]"}, {"[1]"}},
        {"{'enum': [1, 5, 'a', 'abc', null], 'exclusiveMinimum': 1, 'maxLength': 2}",
         {"5", "'a'", "null"},
         {"1", "'abc'"}},
        {"{'enum': [1, 2], 'const': 2}", {"2"}, {"1"}},
        {"{'type': 'integer', 'minimum': 0, 'exclusiveMinimum': true}", {"1"}, {"0"}},
        {"{'minLength': 0.5, 'maxItems': -1, 'maximum': -99999999999999999999}",
         {"'a'"},
         {"''", "[]", "0"}},
        {"{'type': 'number', 'exclusiveMinimum': 0, 'maximum': 1}",
         {"0.05", "1"},
         {"0", "0.0", "1.5", "-0.5", "1e3"}},
        {"{'anyOf': [{'type': 'null'}, {'type': 'array', 'items': {'$ref': '#'}}]}",
         {"[[], [[null]]]", "null"},
         {"[[1]]"}},
        {"{'$defs': {'a': {'anyOf': [{'$ref': '#/$defs/b'}, {'items': {'$ref': '#/$defs/b'}, "
         "'type': 'array'}]}, 'b': {'$ref': '#/$defs/a'}}, '$ref': '#/$defs/a'}",
         {"[]"},
         {"1"}},
        {"{'type': 'string', 'pattern': '^a+$', 'maxLength': 3}",
         {"'a'", "'aaa'"},
         {"''", "'aaaa'", "'ab'"}},
        {"{'pattern': 'b\\\\d'}", {"'ab1\\n'", "7"}, {"'b'"}},
        {"{'pattern': '^[^a]$'}", {"'\\''", "'\\u0001'"}, {"'''", "'\\u0061'"}},
        {"{'$ref': '#/$defs/s', 'maxLength': 2, '$defs': {'s': {'type': 'string', 'minLength': "
         "1}}}",
         {"'ab'"},
         {"''", "'abc'", "1"}},
        {"{'anyOf': [{'type': 'string'}, {'type': 'null'}], 'maxLength': 1}",
         {"'a'", "null"},
         {"'ab'"}},
        {"{'anyOf': [{}], 'type': 'null'}", {"null"}, {"1"}},
        {"{'allOf': [{'properties': {'a': {'minimum': 2}}, 'required': ['a']}, {'properties': "
         "{'a': {'type': 'integer', 'maximum': 3}, 'b': {}}}]}",
         {"{'a': 2}", "{'a': 3, 'b': 1}"},
         {"{}", "{'a': 1}", "{'a': 4}", "{'a': 2.5}"}},
        {"{'format': 'date'}",
         {"'2024-02-29'", "'2000-02-29'", "'2023-12-31'"},
         {"'2023-02-29'", "'1900-02-29'", "'2023-04-31'", "'2023-1-1'"}},
        {"{'format': 'date-time'}", {"'2024-01-01T23:59:00.5+01:00'"}, {"'2024-01-01T24:00:00Z'"}},
        {"{'format': 'email', 'maxLength': 8}", {"'a.b@c.de'"}, {"'a..b@c.d'", "'ab.c@d.ef'"}},
        {"{'format': 'ipv6'}",
         {"'::1'", "'fe80::1:2'", "'1:2:3:4:5:6:7:8'"},
         {"'1::2::3'", "'1:2'"}},
        {"{'format': 'ipv4network'}",
         {"'10.0.0.0/8'", "'172.16.0.0/12'"},
         {"'172.17.0.0/12'", "'10.0.0.1/8'"}},
        {"{'format': 'ipvanynetwork'}",
         {"'2001:db8::/29'", "'fe80::/10'", "'::/0'"},
         {"'2001:db8::/28'", "'fe81::/10'"}},
        {"{'format': 'regex'}", {"'^(a|[bc]x)+$'", "'[a-z]{1,3}'"}, {"'(a'", "'*a'"}},
        {"{'format': 'uri'}", {"'https://a.example:80/b?c=%20#d'", "'urn:a:b'"}, {"'a b'", "'/a'"}},
        {"{'type': 'integer', 'format': 'uint8'}", {"0", "255"}, {"-1", "256"}},
        {"{'type': 'integer', 'maximum': 9007199254740993}",
         {"9007199254740993"},
         {"9007199254740994"}},
        {"{'multipleOf': 1200}", {"0", "-3600", "1200.0"}, {"600", "120", "1200.5"}},
        {"{'enum': [2, 3, 4.0, 'ab', 'b'], 'multipleOf': 2, 'pattern': 'a'}",
         {"2", "4", "'ab'"},
         {"3", "'b'"}},
        {"{'oneOf': [{'type': 'integer'}, {'type': 'number', 'minimum': 2}]}",
         {"1", "2.5"},
         {"3", "3.0", "1.5"}},
        {"{'type': 'string', 'not': {'enum': ['a']}}", {"'b'", "'ab'"}, {"'a'", "'\\u0061'"}},
        {"{'anyOf': [{'not': {}}, {'type': 'null'}]}", {"null"}, {"1", "[]", "{}"}},
        {"{'type': 'object', 'properties': {'a': {}, 'b': {}}, 'oneOf': [{'required': ['a']}, "
         "{'required': ['b']}]}",
         {"{'a': 1}", "{'b': 1}"},
         {"{}", "{'a': 1, 'b': 1}"}},
        {"{'type': 'object', 'oneOf': [{'properties': {'k': {'const': 1}}}, {'properties': {'k': "
         "{'const': 2}}}]}",
         {"{'k': 1}", "{'k': 2}"},
         {"{}"}},
        {"{'type': 'object', 'properties': {'k': {'enum': [1, 2]}, 'v': {}}, 'required': ['k'], "
         "'if': {'properties': {'k': {'const': 1}}}, 'then': {'required': ['v']}}",
         {"{'k': 2}", "{'k': 1, 'v': 0}"},
         {"{'k': 1}"}},
        {"{'properties': {'a': {}, 'b': {}}, 'dependentRequired': {'a': ['b']}}",
         {"{'b': 1}", "{'a': 1, 'b': 1}"},
         {"{'a': 1}"}},
        {"{'patternProperties': {'^n': {'type': 'integer'}}, 'additionalProperties': false, "
         "'propertyNames': {'maxLength': 2}, 'minProperties': 1, 'maxProperties': 2}",
         {"{'n': 1}", "{'n': 1, 'no': 2}"},
         {"{}", "{'n': ''}", "{'m': 1}", "{'not': 1}", "{'n': 1, 'n1': 1, 'n2': 1}"}},
        {"{'properties': {'a': {'type': 'null'}}, 'additionalProperties': true}",
         {"{'a': null, 'b': 1}", "{'b': 1}"},
         {"{'a': 1}", "{'b': 1, 'a': 1}"}},
        {"{'items': {'enum': [1, 12, 'a']}, 'uniqueItems': true, 'minItems': 2}",
         {"[12, 1]", "['a', 1, 12]"},
         {"[1]", "[1, 1]", "[1, 12, 1]"}},
        {"{'uniqueItems': true, 'maxItems': 4}",
         {"[]", "['a', 'ab', 1, 1.5]"},
         {"['a', 'b', 'a']", "['a', '\\u0061']", "[1, 1.0]", "[1, 2, 3, 4, 5]"}},
        {"{'type': 'array', 'not': {'prefixItems': [false]}}", {"[1]"}, {"[]"}},
        {"{'items': [{'type': 'null'}], 'additionalItems': {'type': 'integer'}}",
         {"[null, 1]"},
         {"[1]", "[null, null]"}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        for (const char *const *text = cases[i].good; *text; text++)
            if (!matches(cases[i].schema, *text))
                fail_msg("%s refuses %s", cases[i].schema, *text);
        for (const char *const *text = cases[i].bad; *text; text++)
            if (matches(cases[i].schema, *text))
                fail_msg("%s lets %s through", cases[i].schema, *text);
    }
}

static void bounds_of_integers_are_exact(void **state) {
    (void)state;
    static const int bounds[][2] = {{0, 0}, {-13, 107}, {-120, -9}, {19, 101}, {7, 10}};
    for (size_t i = 0; i < COUNT_OF(bounds); i++)
        for (int n = -130; n <= 130; n++) {
            char schema[100], text[16];
            snprintf(schema, sizeof schema,
                     "{'type': 'integer', 'minimum': %d, 'exclusiveMaximum': %d}", bounds[i][0],
                     bounds[i][1] + 1);
            snprintf(text, sizeof text, "%d", n);
            assert_int_equal(matches(schema, text), n >= bounds[i][0] && n <= bounds[i][1]);
        }
}

static void fractional_bounds_are_exact(void **state) {
    (void)state;
    static const int hundredths[][2] = {{0, 99}, {10, 90}, {50, 150}, {-125, 7}, {-29, -7}};
    for (size_t i = 0; i < COUNT_OF(hundredths); i++)
        for (int n = -199; n <= 199; n++) {
            const int low = hundredths[i][0], high = hundredths[i][1];
            char schema[100], text[16];
            snprintf(schema, sizeof schema,
                     "{'type': 'number', 'minimum': %g, 'exclusiveMaximum': %g}", low / 100.0,
                     high / 100.0);
            snprintf(text, sizeof text, "%g", n / 100.0);
            assert_int_equal(matches(schema, text), n >= low && n < high);
        }
}

static void multiples_are_exact(void **state) {
    (void)state;
    static const int hundredths[] = {1, 4, 10, 25, 35, 100, 150, 300};
    for (size_t i = 0; i < COUNT_OF(hundredths); i++)
        for (int n = -40; n <= 320; n += n < 110 ? 1 : 5) {
            char schema[100], text[16];
            snprintf(schema, sizeof schema, "{'type': 'number', 'multipleOf': %g}",
                     hundredths[i] / 100.0);
            snprintf(text, sizeof text, i % 2 ? "%g" : "%.3f", n / 100.0);
            assert_int_equal(matches(schema, text), n % hundredths[i] == 0);
        }
}

static void what_cannot_be_enforced_is_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'properties': {'a': {'pattern': '(x)\\\\1'}}}", "pattern: \\1 cannot be enforced"},
        {"{'format': 'isbn'}", "format isbn cannot be enforced"},
        {"{'contains': {}}", "contains cannot be enforced"},
        {"{'items': {'type': 'object'}, 'uniqueItems': true}", "uniqueItems cannot be"},
        {"{'type': 'array', 'items': {'type': 'boolean'}, 'uniqueItems': true, 'minItems': 3}",
         "nothing matches"},
        {"{'multipleOf': 0}", "multipleOf must be"},
        {"{'maxLength': '3'}", "maxLength has a value of the wrong type"},
        {"{'type': 'object', 'oneOf': [{'properties': {'a': {}}}, {'properties': {'b': {}}}]}",
         "oneOf cannot be enforced"},
        {"{'type': 'string', 'pattern': '^a{3}$', 'maxLength': 2}", "nothing matches"},
        {"{'type': 'object', 'properties': {'a': {'$ref': '#'}}, 'required': ['a']}",
         "nothing matches"},
        {"{'$ref': '#'}", "leads to itself"},
        {"{'$ref': 'other.json'}", "must lead to a member"},
        {"{'type': 'integer', 'minimum': 2, 'maximum': 1}", "nothing matches"},
        {"{'type': 'array', 'const': 1}", "nothing matches"},
        {"{'const': [], 'minItems': 1}", "beside other constraints"},
        {"{'required': [99999999999999999999]}", "must list names"},
        {"{'required': ['a\\u0000b']}", "must list names"},
        {"{'type': 'text'}", "names no JSON type"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        grammar g = {0};
        gloam_error error;
        assert_fails_with(compile(&(term){0}, &g, cases[i][0], &error), &error, cases[i][1]);
        grammar_free(&g);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_what_satisfies_the_schema_matches),
        cmocka_unit_test(bounds_of_integers_are_exact),
        cmocka_unit_test(fractional_bounds_are_exact),
        cmocka_unit_test(multiples_are_exact),
        cmocka_unit_test(what_cannot_be_enforced_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
