#include "text/grammar/schema_scalars.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "text/grammar/derivative.h"
#include "text/grammar/regex.h"
#include "text/json.h"

enum { MAX_WHOLE_DIGITS = 20, MAX_EXACT_DIGITS = 15, MAX_DIVISOR = 1 << 16, DECIMAL_BYTES = 64 };

static term digits(grammar *g, int32_t least, int32_t most) {
    return grammar_repeat(g, grammar_range(g, '0', '9'), least, most);
}

static term naturals(grammar *g, int32_t most_digits) {
    return grammar_either(g, CHAIN(g, grammar_range(g, '1', '9'), digits(g, 0, most_digits - 1)),
                          grammar_word(g, "0"));
}

/* Any digits and points. The terms below are only ever intersected with real numbers. */
static term any_magnitude(grammar *g) {
    return grammar_repeat(g, grammar_range(g, '.', '9'), 0, UNBOUNDED);
}

static term signed_or_not(grammar *g, term magnitude) {
    return CHAIN(g, grammar_optional(g, grammar_word(g, "-")), magnitude);
}

term schema_numbers(grammar *g, number_form form) {
    const term point = grammar_word(g, ".");
    term magnitude = naturals(g, MAX_WHOLE_DIGITS);
    if (form == NUMBERS_ANY) {
        const term exponent = CHAIN(g, grammar_one_of(g, "eE"),
                                    grammar_optional(g, grammar_one_of(g, "+-")), digits(g, 1, 2));
        const term fraction = CHAIN(g, point, digits(g, 1, MAX_WHOLE_DIGITS));
        return signed_or_not(
            g, CHAIN(g, magnitude, grammar_optional(g, fraction), grammar_optional(g, exponent)));
    }
    const term last = grammar_range(g, form == NUMBERS_SHORTEST ? '1' : '0', '9');
    for (int32_t n = 1; n < MAX_EXACT_DIGITS && form != NUMBERS_WHOLE; n++) {
        const term whole =
            CHAIN(g, grammar_range(g, n > 1 ? '1' : '0', '9'), digits(g, n - 1, n - 1));
        const term fraction = CHAIN(g, point, digits(g, 0, MAX_EXACT_DIGITS - n - 1), last);
        magnitude = grammar_either(g, CHAIN(g, whole, fraction), magnitude);
    }
    const term zeros = grammar_repeat(g, grammar_one_of(g, "0."), 1, UNBOUNDED);
    const term negative = CHAIN(g, grammar_word(g, "-"), grammar_without(g, magnitude, zeros));
    return grammar_either(g, negative, magnitude);
}

/* The number without an exponent or zeros after its last decimal. One that is larger or smaller
 * than any that the terms have is replaced by another such. */
static void write_decimal(char text[DECIMAL_BYTES], const json_t *number) {
    const double value = python_json_number(number);
    if (json_is_integer(number)) {
        snprintf(text, DECIMAL_BYTES, "%lld", (long long)json_integer_value(number));
        return;
    }
    if (!json_is_real(number) && fabs(value) < 1e21) { /* An integer past 64 bits. */
        buffer exact = {0};
        python_json_write(&exact, (json_t *)number);
        snprintf(text, DECIMAL_BYTES, "%s", buffer_text(&exact));
        buffer_free(&exact);
        return;
    }
    const double near = value == 0 ? 0 : copysign(fmin(fmax(fabs(value), 1e-16), 1e21), value);
    for (int n_decimals = 0; n_decimals < 34; n_decimals++) {
        snprintf(text, DECIMAL_BYTES, "%.*f", n_decimals, near);
        if (strtod(text, NULL) == near)
            break;
    }
    char *point = text + strspn(text, "-0123456789");
    *point = *point ? '.' : 0; /* The locale may have written a comma. */
}

/* The magnitudes above this one, or equal to it, compared digit by digit. */
static term magnitudes_from(grammar *g, const char *limit, bool is_exclusive) {
    const int32_t n_whole = (int32_t)strcspn(limit, "."), length = (int32_t)strlen(limit);
    const term any = any_magnitude(g), point = grammar_word(g, ".");
    const term any_fraction = grammar_optional(g, CHAIN(g, point, any));
    term rest = is_exclusive ? CHAIN(g, any, grammar_range(g, '1', '9'), any) : any;
    if (n_whole == length)
        rest = is_exclusive ? CHAIN(g, point, rest) : any_fraction;
    for (int32_t i = length - 1; i >= 0; i--) {
        const int32_t n_left = n_whole - i - 1;
        const term after_greater =
            i > n_whole ? any : CHAIN(g, digits(g, n_left, n_left), any_fraction);
        rest = CHAIN(g, grammar_range(g, limit[i], limit[i]), rest);
        if (i != n_whole)
            rest = grammar_either(g, CHAIN(g, grammar_range(g, limit[i] + 1, '9'), after_greater),
                                  rest);
    }
    return grammar_either(g, CHAIN(g, digits(g, n_whole + 1, n_whole + 1), any), rest);
}

static term numbers_from(grammar *g, const char *limit, bool is_exclusive) {
    if (limit[0] != '-')
        return magnitudes_from(g, limit, is_exclusive);
    const term nearer =
        grammar_without(g, any_magnitude(g), magnitudes_from(g, limit + 1, !is_exclusive));
    return grammar_either(g, CHAIN(g, grammar_word(g, "-"), nearer), any_magnitude(g));
}

static term within_bound(grammar *g, term numbers, const json_t *bound, bool is_lower,
                         bool is_exclusive) {
    if (isnan(python_json_number(bound)))
        return numbers;
    char limit[DECIMAL_BYTES];
    write_decimal(limit, bound);
    return is_lower ? grammar_both(g, numbers, numbers_from(g, limit, is_exclusive))
                    : grammar_without(g, numbers, numbers_from(g, limit, !is_exclusive));
}

/* The step is divisor * 10^exponent. A number with n decimals is a multiple of it if its digits,
 * times 10^(-exponent - n), are a multiple of the divisor. */
static term multiples(grammar *g, int32_t divisor, int32_t exponent) {
    const term any = any_magnitude(g), zero = grammar_word(g, "0"), point = grammar_word(g, ".");
    const term zeros = grammar_repeat(g, zero, 0, UNBOUNDED);
    const term no_fraction = grammar_optional(g, CHAIN(g, point, zeros));
    const term whole = digits(g, 1, UNBOUNDED);
    if (exponent >= 0) {
        const term scaled = CHAIN(g, grammar_both(g, whole, grammar_multiple(g, divisor)),
                                  grammar_repeat(g, zero, exponent, exponent));
        return CHAIN(g, grammar_either(g, scaled, zero), no_fraction);
    }
    term all = TERM_NEVER;
    for (int32_t n = -exponent; n >= 0; n--) {
        const term shape = n ? CHAIN(g, whole, point, digits(g, n, n)) : whole;
        const term fitting =
            grammar_both(g, shape, divisor > 1 ? grammar_multiple(g, divisor) : any);
        all = grammar_either(g, CHAIN(g, fitting, n ? zeros : no_fraction), all);
        divisor /= divisor % 2 == 0 ? 2 : divisor % 5 == 0 ? 5 : 1; /* It is no multiple of 10. */
    }
    return all;
}

static gloam_status narrow_to_multiples(term *numbers, grammar *g, const json_t *step,
                                        gloam_error *error) {
    char text[DECIMAL_BYTES];
    write_decimal(text, step);
    const char *point = strchr(text, '.');
    size_t end = strlen(text);
    int32_t exponent = point ? -(int32_t)strlen(point + 1) : 0;
    for (; end > 0 && text[end - 1] == '0'; end--)
        exponent++;
    double divisor = 0;
    for (size_t i = 0; i < end; i++)
        divisor = isdigit((uint8_t)text[i]) ? 10 * divisor + text[i] - '0' : divisor;
    if (!(python_json_number(step) > 0) || divisor > MAX_DIVISOR ||
        abs(exponent) > MAX_EXACT_DIGITS)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "multipleOf must be a whole number from 1 to %d, times a power of ten",
                    MAX_DIVISOR);
    *numbers =
        grammar_both(g, *numbers, signed_or_not(g, multiples(g, (int32_t)divisor, exponent)));
    return GLOAM_OK;
}

/* The width of a format such as "int32" or "uint8", or 0. */
static int integer_bits(bool *is_unsigned, const json_t *schema) {
    const char *format = view_of_json(json_object_get(schema, "format")).bytes;
    *is_unsigned = format[0] == 'u';
    const long n_bits = strncmp(format + *is_unsigned, "int", 3) == 0
                            ? strtol(format + *is_unsigned + 3, NULL, 10)
                            : 0;
    return n_bits >= 8 && n_bits <= 64 ? (int)n_bits : 0;
}

static const char *const bounds[2][2] = {{"maximum", "exclusiveMaximum"},
                                         {"minimum", "exclusiveMinimum"}};

bool schema_constrains_numbers(const json_t *schema) {
    bool constrains = member_of(schema, "multipleOf") || integer_bits(&(bool){false}, schema);
    for (int is_lower = 0; is_lower < 2; is_lower++)
        constrains |=
            member_of(schema, bounds[is_lower][0]) || member_of(schema, bounds[is_lower][1]);
    return constrains;
}

gloam_status schema_narrow_numbers(term *numbers, grammar *g, const json_t *schema,
                                   gloam_error *error) {
    for (int is_lower = 0; is_lower < 2; is_lower++) {
        /* Draft 4 and OpenAPI 3.0 make a bound exclusive with a flag. */
        const json_t *exclusive = json_object_get(schema, bounds[is_lower][1]);
        *numbers = within_bound(g, *numbers, json_object_get(schema, bounds[is_lower][0]), is_lower,
                                json_is_true(exclusive));
        *numbers = within_bound(g, *numbers, exclusive, is_lower, true);
    }
    bool is_unsigned;
    const int n_bits = integer_bits(&is_unsigned, schema);
    if (n_bits) {
        char end[DECIMAL_BYTES];
        snprintf(end, sizeof end, "%.0f", -ldexp(1, n_bits - !is_unsigned));
        *numbers = grammar_both(g, *numbers, numbers_from(g, is_unsigned ? "0" : end, false));
        *numbers = grammar_without(g, *numbers, numbers_from(g, end + 1, false));
    }
    const json_t *step = member_of(schema, "multipleOf");
    return step ? narrow_to_multiples(numbers, g, step, error) : GLOAM_OK;
}

// clang-format off
#define LEAP_YEAR "([1-9]\\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
#define DATE "([1-9]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|" \
    "(0[13578]|1[02])-31)|" LEAP_YEAR "-02-29)"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" MINUTE ")"
#define HOURS "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define HOST "(?=.{1,253}$)" LABEL "(\\." LABEL ")*"
#define WORD "[\\w!#$%&'*+/=?^`{|}~-]+"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define HEX "[0-9a-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(before, after) "|(" GROUP ":){" before "}(:" GROUP "){1," after "}"
#define IPV6 "((" GROUP ":){7}" GROUP "|(" GROUP ":){1,7}:|::|:(:" GROUP "){1,7}|::ffff:" IPV4 \
    GROUPS("1", "6") GROUPS("2", "5") GROUPS("3", "4") GROUPS("4", "3") GROUPS("5", "2") \
    GROUPS("6", "1") ")"
#define IPV4_INTERFACE IPV4 "/([12]?\\d|3[0-2])"
#define IPV6_INTERFACE IPV6 "/([1-9]?\\d|1[01]\\d|12[0-8])"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define URI_PART(signs) "([\\w.~!$&'()*+,;=" signs "-]|%" HEX "{2})"
#define PATH "(/" URI_PART(":@") "*)*"
#define QUERY "(\\?" URI_PART(":@/?") "*)?(#" URI_PART(":@/?") "*)?"
#define AUTHORITY "//(" URI_PART(":") "+@)?(" LABEL "(\\." LABEL ")*|\\[" IPV6 "\\])(:\\d{1,4}|:[1-5]\\d{4})?"
#define URI "[a-zA-Z][a-zA-Z0-9+.-]*:(" AUTHORITY "|(/|///)?" URI_PART(":@") "+)" PATH QUERY
#define POINTER "(/([^~/]|~[01])*)*"
#define REGEX_CLASS "\\[\\^?(a-z|A-Z|0-9|a-f|A-F|[\\w .,:;@+/]|\\\\[dws.-])+\\]"
#define REGEX_ATOM "[^\\\\^$*+?()\\[\\]{}|]|\\\\[dDwWsSnt.\\\\^$*+?()\\[\\]{}|/]|" REGEX_CLASS
#define REGEX_OF(atom) "((" atom ")([*+?]\\??|\\{\\d\\d?,?\\}|\\{[01],[1-9]\\d?\\})?|[|^$])*"
#define REGEX_WITH_GROUPS(inner) REGEX_OF(REGEX_ATOM "|\\((\\?:)?" inner "\\)")

/* Each line has names, and an expression that matches only what they allow. */
static const char *const formats[][2] = {
    {" date ", DATE},
    {" time ", TIME},
    {" date-time ", DATE "T" TIME},
    {" duration ", "P(\\d+W|(\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)(" HOURS ")?|" HOURS ")"},
    {" email idn-email name-email ", "(?=[^@]{1,64}@)" WORD "(\\." WORD ")*@(" LABEL "\\.)+[a-zA-Z]{2,63}"},
    {" hostname idn-hostname ", HOST},
    {" ipv4 ", IPV4},
    {" ipv6 ", IPV6},
    {" ipvanyaddress ", IPV4 "|" IPV6},
    {" ipv4interface ", IPV4_INTERFACE},
    {" ipv6interface ", IPV6_INTERFACE},
    {" ipvanyinterface ", IPV4_INTERFACE "|" IPV6_INTERFACE},
    {" uuid guid ", UUID(HEX, HEX)},
    {" uuid1 ", UUID("1", "[89abAB]")}, {" uuid3 ", UUID("3", "[89abAB]")},
    {" uuid4 ", UUID("4", "[89abAB]")}, {" uuid5 ", UUID("5", "[89abAB]")},
    {" uuid6 ", UUID("6", "[89abAB]")}, {" uuid7 ", UUID("7", "[89abAB]")},
    {" uuid8 ", UUID("8", "[89abAB]")},
    {" fraction ", "-?(0|[1-9]\\d*)(/[1-9]\\d*)?"},
    {" uri url iri multi-host-uri ", URI},
    {" uri-reference iri-reference uri-template ", URI "|(" AUTHORITY "|/?" URI_PART("@") "+|/?$)" PATH QUERY},
    {" regex ", REGEX_WITH_GROUPS(REGEX_WITH_GROUPS(REGEX_OF(REGEX_ATOM)))},
    {" json-pointer ", POINTER},
    {" relative-json-pointer ", "(0|[1-9]\\d*)(#|" POINTER ")"},
    {" byte base64 ", "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"},
    {" base64url ", "([\\w-]{4})*([\\w-]{2}(==)?|[\\w-]{3}=?)?"},
    {" int32 ", "0|-?[1-9]\\d{0,8}"}, {" int64 ", "0|-?[1-9]\\d{0,17}"},
    /* These say what a string is for, and any text will do. */
    {" binary password path file-path directory-path text textarea markdown html enum ", NULL}};
// clang-format on

/* A network's address has no bit set past its prefix, so each length of prefix is a branch. */
static void write_ipv4_networks(buffer *pattern) {
    buffer_append_text(pattern, IPV4 "/32");
    for (int prefix = 0; prefix < 32; prefix++) {
        buffer_format(pattern, "|(%s\\.){%d}(0", OCTET, prefix / 8);
        for (int step = 256 >> prefix % 8, octet = step; octet < 256; octet += step)
            buffer_format(pattern, "|%d", octet);
        buffer_format(pattern, ")(\\.0){%d}/%d", 3 - prefix / 8, prefix);
    }
}

static void write_ipv6_networks(buffer *pattern) {
    static const char *const last_digits[] = {"[08]", "[048c]", "[02468ace]", HEX};
    buffer_append_text(pattern, IPV6 "/128");
    for (int prefix = 0; prefix < 128; prefix++) {
        const int n_groups = prefix / 16, last_bit = prefix % 16 - 1;
        buffer_format(pattern, "|(:|(%s:){1,%d}", n_groups > 0 ? GROUP : "0", MAX(n_groups, 1));
        if (last_bit >= 0 && n_groups < 7)
            buffer_format(pattern, "|(%s:){%d}%s{0,%d}%s0{%d}:", GROUP, n_groups, HEX, last_bit / 4,
                          last_digits[last_bit % 4], 3 - last_bit / 4);
        buffer_format(pattern, "):/%d", prefix);
    }
}

static gloam_status narrow_to_networks(term *texts, grammar *g, const char *name, spelling how,
                                       gloam_error *error) {
    const bool has_ipv4 = !strchr(name, '6'), has_ipv6 = !strchr(name, '4');
    buffer pattern = {0};
    if (has_ipv4)
        write_ipv4_networks(&pattern);
    buffer_append_text(&pattern, has_ipv4 && has_ipv6 ? "|" : "");
    if (has_ipv6)
        write_ipv6_networks(&pattern);
    term matching = TERM_NEVER;
    const gloam_status status = pattern.failed
                                    ? FAIL_MEMORY(error)
                                    : regex_compile(&matching, g, view_of_buffer(&pattern),
                                                    (regex_options){.spelling = how}, error);
    buffer_free(&pattern);
    *texts = grammar_both(g, *texts, matching);
    return status;
}

static gloam_status narrow_to_format(term *texts, grammar *g, const json_t *schema, spelling how,
                                     gloam_error *error) {
    char name[DECIMAL_BYTES];
    snprintf(name, sizeof name, " %.40s ", view_of_json(json_object_get(schema, "format")).bytes);
    if (strstr(" ipv4network ipv6network ipvanynetwork ", name))
        return narrow_to_networks(texts, g, name, how, error);
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (!strstr(formats[i][0], name))
            continue;
        term matching = *texts;
        if (formats[i][1])
            TRY(regex_compile(&matching, g, view_of(formats[i][1]),
                              (regex_options){.spelling = how}, error));
        *texts = grammar_both(g, *texts, matching);
        return GLOAM_OK;
    }
    /* zod gives a pattern with each format of its own. Without a type, it may be a number's. */
    if (member_of(schema, "pattern") || strcmp(name, " float ") == 0 ||
        strcmp(name, " double ") == 0)
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_INPUT, "format%scannot be enforced", name);
}

gloam_status schema_narrow_texts(term *texts, grammar *g, const json_t *schema, spelling how,
                                 gloam_error *error) {
    const json_t *pattern = member_of(schema, "pattern");
    if (pattern) {
        term matching;
        const gloam_status status = regex_compile(&matching, g, view_of_json(pattern),
                                                  (regex_options){how, .searches = true}, error);
        if (status != GLOAM_OK) {
            error_prefix(error, "pattern");
            return status;
        }
        *texts = *texts == grammar_any_text(g, how) ? matching : grammar_both(g, *texts, matching);
    }
    return member_of(schema, "format") ? narrow_to_format(texts, g, schema, how, error) : GLOAM_OK;
}
