/* An input is a byte that chooses a syntax, and a regular expression, GBNF or Lark. No start of a
 * text that its grammar allows is a dead end, and every whole text is UTF-8. */
#include "fuzz/support.h"
#include "text/grammar/derivative.h"
#include "text/grammar/regex.h"
#include "text/grammar/rules.h"
#include "text/utf8.h"

enum { MAX_TEXT_LENGTH = 64 };

static gloam_status compile(term *start, grammar *g, uint8_t syntax, text_view source) {
    switch (syntax % 4) {
    case 0: return gbnf_compile(start, g, source, NULL);
    case 1: return lark_compile(start, g, source, AS_UTF8, NULL);
    default: return regex_compile(start, g, source, (regex_options){.searches = syntax % 2}, NULL);
    }
}

static void check_a_text(grammar *g, term rest, uint64_t random) {
    buffer text = {0};
    for (bool goes_on = true; goes_on && text.length < MAX_TEXT_LENGTH;) {
        const bool is_whole = grammar_node(g, rest)->is_nullable;
        REQUIRE(!is_whole || utf8_is_valid(view_of_buffer(&text)));
        const uint64_t first = random_next(&random);
        goes_on = false;
        for (uint64_t i = 0; i <= UINT8_MAX && !goes_on; i++) {
            const uint8_t byte = (uint8_t)(first + i);
            const term next = grammar_derive(g, rest, byte);
            goes_on = next != TERM_NEVER;
            rest = goes_on ? next : rest;
            buffer_append(&text, &byte, goes_on);
        }
        REQUIRE(goes_on || is_whole || g->failed);
    }
    buffer_free(&text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const text_view source = {(const char *)data + (size > 0), size - (size > 0)};
    if (size == 0 || !utf8_is_valid(source))
        return 0;
    grammar g = {0};
    term start;
    if (compile(&start, &g, data[0], source) == GLOAM_OK &&
        grammar_check(&g, start, NULL) == GLOAM_OK)
        check_a_text(&g, start, size);
    grammar_free(&g);
    return 0;
}
