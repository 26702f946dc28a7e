/* The console edits lines and keeps their history by itself. */
#include "base/os/line_editor.h"

#include <stdlib.h>
#include <wchar.h>

#include "base/os/terminal.h"
#include "base/os/windows/system.h"

enum { MAX_LINE_LENGTH = 1 << 20, CTRL_D = 4, CTRL_Z = 26 };

/* A paste shows by input that follows Enter sooner than a person types. */
static const double PASTE_GAP_SECONDS = 0.01;

struct line_editor {
    wchar_t line[MAX_LINE_LENGTH + 1];
};

gloam_status editor_open(line_editor **opened, gloam_error *error) {
    *opened = malloc(sizeof **opened);
    return *opened ? GLOAM_OK : FAIL_MEMORY(error);
}

void editor_close(line_editor *self) {
    free(self);
}

/* Appends one line without its ending. */
static bool edit_line(buffer *text, line_editor *self) {
    fputs(text->length > 0 ? ". " : "\n> ", stderr);
    DWORD length = 0;
    if (!ReadConsoleW(GetStdHandle(STD_INPUT_HANDLE), self->line, MAX_LINE_LENGTH, &length, NULL) ||
        length == 0 || self->line[0] == CTRL_Z || self->line[0] == CTRL_D)
        return false;
    self->line[length] = L'\0';
    self->line[wcscspn(self->line, L"\r\n")] = L'\0';
    char *line = utf8_of(self->line);
    text->failed |= !line;
    buffer_append_text(text, line ? line : "");
    free(line);
    return true;
}

bool editor_read(buffer *text, line_editor *self) {
    bool goes_on = edit_line(text, self);
    if (!goes_on)
        return false;
    while (goes_on && os_await_input(stdin, PASTE_GAP_SECONDS)) {
        buffer_append_text(text, "\n");
        goes_on = edit_line(text, self);
    }
    return true;
}
