#include "text/grammar/characters.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "text/json.h"
#include "text/utf8.h"

enum { FIRST_SURROGATE = 0xD800, LAST_SURROGATE = 0xDFFF, STEPS_PER_PROPERTY = 1 << 17 };

typedef struct {
    uint32_t first, last;
} range;

static size_t count_ranges(const character_set *set) {
    return set->ranges.length / sizeof(range);
}

static range *range_at(const character_set *set, size_t index) {
    return (range *)(void *)set->ranges.data + index;
}

void characters_add(character_set *set, uint32_t first, uint32_t last) {
    if (first <= last)
        buffer_append(&set->ranges, &(range){first, last}, sizeof(range));
}

void characters_join(character_set *set, character_set *added) {
    buffer_append(&set->ranges, buffer_text(&added->ranges), added->ranges.length);
    set->ranges.failed |= added->ranges.failed;
    buffer_free(&added->ranges);
}

static int compare_ranges(const void *a, const void *b) {
    return (int)((const range *)a)->first - (int)((const range *)b)->first;
}

void characters_invert(character_set *set) {
    character_set others = {.ranges.failed = set->ranges.failed};
    uint32_t next = 0;
    if (count_ranges(set) > 1)
        qsort(set->ranges.data, count_ranges(set), sizeof(range), compare_ranges);
    for (size_t i = 0; i < count_ranges(set); i++) {
        if (range_at(set, i)->first > next)
            characters_add(&others, next, range_at(set, i)->first - 1);
        next = MAX(next, range_at(set, i)->last + 1);
    }
    characters_add(&others, next, LAST_CHARACTER);
    buffer_free(&set->ranges);
    *set = others;
}

void characters_fold_case(character_set *set) {
    for (size_t i = count_ranges(set); i-- > 0;) {
        const range r = *range_at(set, i);
        if (r.first <= 'z' && r.last >= 'a')
            characters_add(set, MAX(r.first, 'a') - 'a' + 'A', MIN(r.last, 'z') - 'a' + 'A');
        if (r.first <= 'Z' && r.last >= 'A')
            characters_add(set, MAX(r.first, 'A') - 'A' + 'a', MIN(r.last, 'Z') - 'A' + 'a');
    }
}

static int encode(uint8_t bytes[4], uint32_t character) {
    static const uint8_t leads[] = {0, 0, 0xC0, 0xE0, 0xF0};
    const int length = 1 + (character > 0x7F) + (character > 0x7FF) + (character > 0xFFFF);
    for (int i = length - 1; i > 0; i--, character >>= 6)
        bytes[i] = 0x80 | (character & 0x3F);
    bytes[0] = (uint8_t)(leads[length] | character);
    return length;
}

/* PCRE2 has the tables, so it is asked for the runs in a text of all characters. */
static bool look_up_property(character_set *set, const char *name) {
    buffer pattern = {0}, all = {0};
    buffer_format(&pattern, "\\p{%s}++", name);
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)buffer_text(&pattern), pattern.length, PCRE2_UTF,
                                     &(int){0}, &(PCRE2_SIZE){0}, NULL);
    pcre2_match_data *match = code ? pcre2_match_data_create(1, NULL) : NULL;
    uint8_t *text = match ? buffer_extend(&all, 4 * ((size_t)LAST_CHARACTER + 1)) : NULL;
    size_t length = 0;
    for (uint32_t c = 0; text && c <= LAST_CHARACTER; c++)
        length += c < FIRST_SURROGATE || c > LAST_SURROGATE ? encode(text + length, c) : 0;
    if (text)
        pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    for (size_t at = 0;
         text && pcre2_match(code, text, length, at, PCRE2_NO_UTF_CHECK, match, NULL) > 0;) {
        const PCRE2_SIZE *run = pcre2_get_ovector_pointer(match);
        at = run[1];
        characters_add(set, utf8_read(all.data + run[0], at - run[0]).code_point,
                       at < length ? utf8_read(all.data + at, length - at).code_point - 1
                                   : LAST_CHARACTER);
    }
    const bool is_known = text != NULL;
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    buffer_free(&pattern);
    buffer_free(&all);
    return is_known;
}

/* A look-up is slow, so the grammar keeps each result: this header, and then the ranges. */
typedef struct {
    char name[64];
    size_t n_bytes;
} known_property;

bool characters_add_property(character_set *set, grammar *g, text_view name) {
    known_property sought = {.n_bytes = 0};
    memcpy(sought.name, name.bytes, MIN(name.length, sizeof sought.name - 1));
    for (size_t at = 0; at < g->properties.length && !g->properties.failed;) {
        const known_property *known = (const known_property *)(void *)(g->properties.data + at);
        if (strcmp(known->name, sought.name) == 0) {
            buffer_append(&set->ranges, known + 1, known->n_bytes);
            return grammar_spend(g, (int64_t)known->n_bytes);
        }
        at += sizeof *known + known->n_bytes;
    }
    character_set found = {0};
    if (!grammar_spend(g, STEPS_PER_PROPERTY) || !look_up_property(&found, sought.name))
        return false;
    sought.n_bytes = found.ranges.length;
    buffer_append(&g->properties, &sought, sizeof sought);
    buffer_append(&g->properties, buffer_text(&found.ranges), sought.n_bytes);
    characters_join(set, &found);
    return true;
}

/* Splits the range until each byte of its characters varies on its own. */
static void push_utf8(grammar *g, uint32_t first, uint32_t last) {
    if (first > last)
        return;
    uint8_t low[4], high[4];
    const int length = encode(low, first);
    uint32_t cut = 0; /* The first character of the second half. */
    if (encode(high, last) > length)
        cut = length == 1 ? 0x80 : length == 2 ? 0x800 : 0x10000;
    for (int n_tail = 1; n_tail < length && !cut; n_tail++) {
        const uint32_t tail = (1U << 6 * n_tail) - 1;
        if ((first & ~tail) != (last & ~tail))
            cut = first & tail ? (first | tail) + 1 : (last & tail) != tail ? last & ~tail : 0;
    }
    if (cut) {
        push_utf8(g, first, cut - 1);
        push_utf8(g, cut, last);
        return;
    }
    term rest = TERM_EMPTY;
    for (int i = length - 1; i >= 0; i--)
        rest = grammar_then(g, grammar_range(g, low[i], high[i]), rest);
    grammar_push(g, rest);
}

static void push_range(grammar *g, uint32_t first, uint32_t last, spelling how) {
    for (uint32_t c = first; how == AS_JSON && c <= MIN(last, '\\'); c++) {
        if (c >= ' ' && c != '"' && c != '\\')
            continue;
        if (c > first)
            push_utf8(g, first, c - 1);
        grammar_push(g, grammar_spelled_text(g, (text_view){&(char){(char)c}, 1}, how));
        first = c + 1;
    }
    push_utf8(g, first, MIN(last, FIRST_SURROGATE - 1));
    push_utf8(g, MAX(first, LAST_SURROGATE + 1), last);
}

term grammar_characters(grammar *g, character_set *set, spelling how) {
    characters_invert(set); /* Twice, which sorts and merges the ranges. */
    characters_invert(set);
    const size_t mark = grammar_mark(g);
    for (size_t i = 0; i < count_ranges(set) && !g->failed; i++)
        push_range(g, range_at(set, i)->first, range_at(set, i)->last, how);
    g->failed |= set->ranges.failed;
    buffer_free(&set->ranges);
    return grammar_pop_either(g, mark);
}

term grammar_character_range(grammar *g, uint32_t first, uint32_t last, spelling how) {
    const size_t mark = grammar_mark(g);
    push_range(g, first, last, how);
    return grammar_pop_either(g, mark);
}

term grammar_any_text(grammar *g, spelling how) {
    return grammar_repeat(g, grammar_character_range(g, 0, LAST_CHARACTER, how), 0, UNBOUNDED);
}

term grammar_spelled_text(grammar *g, text_view text, spelling how) {
    if (how == AS_UTF8)
        return grammar_text(g, text);
    buffer escaped = {0};
    python_json_escape(&escaped, text);
    g->failed |= escaped.failed;
    const term spelled = grammar_text(g, view_of_buffer(&escaped));
    buffer_free(&escaped);
    return spelled;
}
