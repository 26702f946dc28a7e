/* Line editing over libedit. */
#include "base/os/line_editor.h"

#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "base/os/signals.h"
#include "base/os/terminal.h"

/* In the mode of bracketed paste, a terminal sends pasted text between two marks. */
#define PASTE_MODE_ON "\033[?2004h"
#define PASTE_MODE_OFF "\033[?2004l"
#define PASTE_START "\033[200~"
#define PASTE_END "\033[201~"

enum { HISTORY_LENGTH = 1000 };

/* Without those marks, a paste shows by input that follows Enter sooner than a person types. */
static const double PASTE_GAP_SECONDS = 0.01;

struct line_editor {
    EditLine *line;
    History *history;
    const char *prompt;
};

static bool ends_with(const buffer *text, const char *ending) {
    const size_t length = strlen(ending);
    return text->length >= length && strcmp(text->data + text->length - length, ending) == 0;
}

static const char *prompt_of(EditLine *line) {
    void *self = NULL;
    el_get(line, EL_CLIENTDATA, &self);
    return ((const line_editor *)self)->prompt;
}

/* A line may end in CR, LF or both. The terminal's driver swaps the two, so either comes first. */
static void append_pasted(buffer *text, wchar_t *open_ending, wchar_t next) {
    const bool is_ending = next == L'\r' || next == L'\n';
    const bool closes_ending = is_ending && *open_ending && *open_ending != next;
    *open_ending = is_ending && !closes_ending ? next : 0;
    if (next && !closes_ending)
        buffer_format(text, "%lc", (wint_t)(is_ending ? L'\n' : next));
}

static unsigned char insert_paste(EditLine *line, wint_t key) {
    (void)key;
    buffer text = {0};
    wchar_t open_ending = 0, next;
    bool has_ended = false;
    while (!has_ended && !text.failed && el_wgetc(line, &next) == 1) {
        append_pasted(&text, &open_ending, next);
        has_ended = ends_with(&text, PASTE_END);
    }
    buffer_truncate(&text, has_ended ? text.length - strlen(PASTE_END) : 0);
    const bool is_inserted = el_insertstr(line, buffer_text(&text)) == 0;
    buffer_free(&text);
    return is_inserted ? CC_REFRESH : CC_ERROR;
}

static void configure(line_editor *self) {
    history(self->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LENGTH);
    el_set(self->line, EL_CLIENTDATA, self);
    el_set(self->line, EL_PROMPT, prompt_of);
    el_set(self->line, EL_HIST, history, self->history);
    el_set(self->line, EL_SIGNAL, 1);
    el_set(self->line, EL_EDITOR, "emacs");
    el_set(self->line, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(self->line, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(self->line, EL_BIND, "\033[3~", "ed-delete-next-char", NULL);
    el_set(self->line, EL_BIND, "\033[1;5C", "em-next-word", NULL);
    el_set(self->line, EL_BIND, "\033[1;5D", "ed-prev-word", NULL);
    el_source(self->line, NULL);
    /* el_set would leak its wide copies of these two texts. */
    el_wset(self->line, EL_ADDFN, L"insert-paste", L"Insert pasted text", insert_paste);
    el_set(self->line, EL_BIND, PASTE_START, "insert-paste", NULL);
    el_set(self->line, EL_BIND, "^I", "ed-insert", NULL);
}

gloam_status editor_open(line_editor **opened, gloam_error *error) {
    /* libedit drops what the locale cannot decode, and messages are UTF-8 in any locale. */
    if (!setlocale(LC_CTYPE, "") || MB_CUR_MAX == 1)
        setlocale(LC_CTYPE, "C.UTF-8");
    line_editor *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (line_editor){el_init("gloam", stdin, stderr, stderr), history_init(), ""};
    if (!self->line || !self->history) {
        editor_close(self);
        return FAIL_MEMORY(error);
    }
    configure(self);
    *opened = self;
    return GLOAM_OK;
}

void editor_close(line_editor *self) {
    if (self && self->line)
        el_end(self->line);
    if (self && self->history)
        history_end(self->history);
    free(self);
}

/* Appends one line with its ending. A signal ends the program only once the mode is off again. */
static bool edit_line(buffer *text, line_editor *self) {
    self->prompt = text->length > 0 ? ". " : "> ";
    os_catch_signals(OS_INTERRUPT | OS_TERMINATE | OS_UNLESS_IGNORED);
    fputs(text->length > 0 ? PASTE_MODE_ON : PASTE_MODE_ON "\n", stderr);
    const char *line = el_gets(self->line, &(int){0});
    fputs(line ? PASTE_MODE_OFF : PASTE_MODE_OFF "\n", stderr);
    os_release_signals();
    os_resend_signal();
    buffer_append_text(text, line ? line : "");
    return line != NULL;
}

bool editor_read(buffer *text, line_editor *self) {
    const size_t start = text->length;
    bool goes_on = edit_line(text, self);
    if (!goes_on)
        return false;
    while (goes_on && os_await_input(stdin, PASTE_GAP_SECONDS))
        goes_on = edit_line(text, self);
    buffer_truncate(text, text->length - ends_with(text, "\n"));
    if (text->length > start)
        history(self->history, &(HistEvent){0}, H_ENTER, text->data + start);
    return true;
}
