/* docs/reference/fields.md shows the tables that the server reads requests by. When a table
 * changes, this test prints the section to put there. */
#include "base/sizes.h"
#include "server/content.h"
#include "support/test.h"
#include "text/file.h"

static const char *const treatments[] = {
    [HONOURED] = "Honoured", [REFUSED] = "Refused", [LEFT_OUT] = "Left out", [IGNORED] = "Ignored"};

static void add_names(buffer *cell, const char *names) {
    const char *joint = cell->length > 0 ? ", " : "";
    for (text_view name; names_next(&name, &names); joint = ", ")
        buffer_format(cell, "%s`%.*s`", joint, (int)name.length, name.bytes);
}

/* Frees the cells. */
static void add_rows(buffer *out, const char *what, buffer cells[]) {
    for (size_t i = 0; i < COUNT_OF(treatments); i++) {
        if (cells[i].length > 0)
            buffer_format(out, "| %s %s | %s |\n", treatments[i], what, buffer_text(&cells[i]));
        buffer_free(&cells[i]);
    }
}

static void add_fields(buffer *out, const field_rule *table) {
    buffer cells[COUNT_OF(treatments)] = {0};
    for (; table && table->names; table++) {
        buffer *cell = &cells[table->handling];
        if (table->handling == REFUSED && cell->length > 0)
            buffer_append_text(cell, "<br>");
        buffer names = {0};
        add_names(table->handling == REFUSED ? &names : cell, table->names);
        buffer_append_text(cell, buffer_text(&names));
        if (table->handling == REFUSED && table->neutral)
            buffer_format(cell, " unless `%s`", table->neutral);
        buffer_free(&names);
    }
    add_rows(out, "fields", cells);
}

static void add_types(buffer *out, const char *what, const type_rule *table) {
    buffer cells[COUNT_OF(treatments)] = {0};
    for (; table && table->names; table++)
        add_names(&cells[table->handling], table->names);
    add_rows(out, what, cells);
}

static void the_doc_shows_every_table(void **state) {
    (void)state;
    const struct {
        const char *title;
        const field_rule *fields;
        const char *items_are;
        const type_rule *items, *tools;
    } sections[] = {
        {"Every API", .fields = sampling_fields},
        {"Every API with messages", conversation_fields, "parts", .items = content_parts},
        {"Any API that does not honour them", .fields = foreign_fields},
        {"`/v1/chat/completions`", chat_rules.fields[0], .tools = chat_rules.tools},
        {"`/v1/completions`", .fields = completion_rules.fields[0]},
        {"`/v1/messages`", messages_rules.fields[0], "blocks", messages_rules.items,
         messages_rules.tools},
        {"`/v1/responses`", responses_rules.fields[0], "items", responses_rules.items,
         responses_rules.tools},
        {"`/tokenize`", .fields = tokenize_rules.fields[0]},
        {"`/detokenize`", .fields = detokenize_rules.fields[0]},
    };
    buffer doc = {0}, tables = {0};
    gloam_error error;
    assert_ok(text_read_file(&doc, "docs/reference/fields.md", 1 << 20, &error), &error);
    for (size_t i = 0; i < COUNT_OF(sections); i++) {
        buffer_format(&tables, "\n## %s\n\n| | |\n|---|---|\n", sections[i].title);
        add_fields(&tables, sections[i].fields);
        add_types(&tables, sections[i].items_are, sections[i].items);
        add_types(&tables, "tools", sections[i].tools);
    }
    const bool is_shown = view_ends_with(view_of_buffer(&doc), view_of_buffer(&tables));
    if (!is_shown)
        printf("docs/reference/fields.md must end with:\n%s", buffer_text(&tables));
    buffer_free(&doc);
    buffer_free(&tables);
    assert_true(is_shown);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_doc_shows_every_table)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
