#include "cli/commands/dialogue.h"

#include <editline/readline.h>
#include <locale.h>
#include <stdlib.h>
#include <unistd.h>

/* Appends a line without its ending. False at the end of the input. */
static bool read_line(buffer *text, bool interactive) {
    char *line = NULL;
    size_t capacity = 0;
    const ssize_t n_piped = interactive ? 0 : getline(&line, &capacity, stdin);
    const bool has_line =
        interactive ? (line = readline(text->length ? ". " : "> ")) != NULL : n_piped >= 0;
    if (interactive && !has_line)
        fputc('\n', stderr);
    if (interactive && has_line && *line)
        add_history(line);
    if (has_line) {
        text_view read = interactive ? view_of(line) : (text_view){line, (size_t)n_piped};
        if (view_starts_with(read, view_of(UTF8_BYTE_ORDER_MARK)))
            read = view_from(read, strlen(UTF8_BYTE_ORDER_MARK));
        read.length -= view_ends_with(read, view_of("\n"));
        read.length -= view_ends_with(read, view_of("\r"));
        buffer_append(text, read.bytes, read.length);
    }
    free(line);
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

static gloam_status remember_reply(speaker *s, const reply *r, gloam_error *error) {
    json_t *message = json_pack("{ss ss% ss%}", "role", "assistant", "content",
                                buffer_text(&r->answer), r->answer.length, "reasoning_content",
                                buffer_text(&r->reasoning), r->reasoning.length);
    return json_array_append_new(s->talk.messages, message) == 0 ? GLOAM_OK : FAIL_MEMORY(error);
}

static gloam_status take_turn(speaker *s, const buffer *message, gloam_error *error) {
    TRY(buffer_status(message, error));
    TRY(speaker_add_message(s, "user", view_of_buffer(message), error));
    answer a = {0};
    gloam_status status = answer_prompt_chat(&a, s, error);
    if (status == GLOAM_OK)
        status = answer_generate(&a, s, error);
    if (status == GLOAM_OK)
        status = remember_reply(s, &a.reply, error);
    answer_free(&a);
    return status;
}

static void keep_messages(speaker *s, size_t count) {
    while (json_array_size(s->talk.messages) > count)
        json_array_remove(s->talk.messages, json_array_size(s->talk.messages) - 1);
}

/* At a terminal, a message that cannot be answered is dropped, and the chat goes on. */
static gloam_status take_typed_turn(speaker *s, const buffer *message, gloam_error *error) {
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

gloam_status dialogue_hold(speaker *s, gloam_error *error) {
    const bool interactive = isatty(STDIN_FILENO);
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
