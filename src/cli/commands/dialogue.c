#include "cli/commands/dialogue.h"

#include <editline/readline.h>
#include <locale.h>
#include <stdlib.h>

#include "base/os/terminal.h"

/* These two give a line with any ending that it has. False at the end of the input. */

static bool read_piped_line(buffer *line) {
    int byte = 0;
    while (byte != '\n' && (byte = getchar()) != EOF)
        buffer_append(line, &(char){(char)byte}, 1);
    return line->length > 0;
}

static bool read_typed_line(buffer *line, const char *prompt) {
    char *typed = readline(prompt);
    if (!typed) {
        fputc('\n', stderr);
        return false;
    }
    if (*typed)
        add_history(typed);
    buffer_append_text(line, typed);
    free(typed);
    return true;
}

/* Appends a line without its ending. False at the end of the input. */
static bool read_line(buffer *text, bool interactive) {
    buffer line = {0};
    const bool has_line =
        interactive ? read_typed_line(&line, text->length ? ". " : "> ") : read_piped_line(&line);
    text_view read = view_of_buffer(&line);
    if (view_starts_with(read, view_of(UTF8_BYTE_ORDER_MARK)))
        read = view_from(read, strlen(UTF8_BYTE_ORDER_MARK));
    read.length -= view_ends_with(read, view_of("\n"));
    read.length -= view_ends_with(read, view_of("\r"));
    buffer_append(text, read.bytes, read.length);
    text->failed |= line.failed;
    buffer_free(&line);
    return has_line;
}

/* A line that ends in a backslash goes on in the next. */
static bool read_message(buffer *text, bool interactive) {
    buffer_truncate(text, 0);
    while (read_line(text, interactive)) {
        if (!view_ends_with(view_of_buffer(text), view_of("\\")))
            return true;
        text->data[text->length - 1] = '\n';
    }
    return text->length > 0;
}

static gloam_status remember_reply(run_session *s, const transcript *said, gloam_error *error) {
    json_t *message =
        json_pack("{ss so so}", "role", "assistant", "content", transcript_join(said, BLOCK_TEXT),
                  "reasoning_content", transcript_join(said, BLOCK_REASONING));
    return json_array_append_new(s->talk.messages, message) == 0 ? GLOAM_OK : FAIL_MEMORY(error);
}

static gloam_status take_turn(run_session *s, const buffer *message, gloam_error *error) {
    TRY(buffer_status(message, error));
    TRY(session_add_message(s, "user", view_of_buffer(message), error));
    runtime_request a;
    request_init(&a);
    gloam_status status = answer_prompt_chat(&a, s, error);
    if (status == GLOAM_OK)
        status = answer_set_up(&a, s, error);
    if (status == GLOAM_OK)
        status = answer_generate(&a, s, error);
    if (status == GLOAM_OK)
        status = remember_reply(s, &a.transcript, error);
    request_free(&a);
    return status;
}

static void keep_messages(run_session *s, size_t count) {
    while (json_array_size(s->talk.messages) > count)
        json_array_remove(s->talk.messages, json_array_size(s->talk.messages) - 1);
}

/* At a terminal, a message that cannot be answered is dropped, and the chat goes on. */
static gloam_status take_typed_turn(run_session *s, const buffer *message, gloam_error *error) {
    const size_t n_before = json_array_size(s->talk.messages);
    const gloam_status status = take_turn(s, message, error);
    if (status == GLOAM_ERROR_CONTEXT)
        fprintf(stderr, "gloam: %s; /clear starts again\n", error->message);
    else if (status == GLOAM_ERROR_INPUT)
        fprintf(stderr, "gloam: %s\n", error->message);
    else
        TRY(status);
    if (status != GLOAM_OK)
        keep_messages(s, n_before);
    fputc('\n', stderr);
    return GLOAM_OK;
}

gloam_status dialogue_hold(run_session *s, gloam_error *error) {
    const bool interactive = os_is_terminal(stdin);
    if (interactive) {
        setlocale(LC_CTYPE, "");
        rl_outstream = stderr;
        rl_inhibit_completion = true;
        fputs("Ctrl-C stops an answer, /clear forgets the chat, and Ctrl-D or /exit leaves.\n"
              "End a line with \\ to go on in the next.\n\n",
              stderr);
    }
    const size_t n_standing = json_array_size(s->talk.messages);
    buffer message = {0};
    gloam_status status = GLOAM_OK;
    while (status == GLOAM_OK && read_message(&message, interactive)) {
        const text_view typed = utf8_strip(view_of_buffer(&message));
        if (view_equals(typed, view_of("/exit")))
            break;
        if (view_equals(typed, view_of("/clear")))
            keep_messages(s, n_standing);
        else if (typed.length > 0)
            status = (interactive ? take_typed_turn : take_turn)(s, &message, error);
    }
    buffer_free(&message);
    return status;
}
