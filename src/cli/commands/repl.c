#include "cli/commands/repl.h"

#include "base/os/line_editor.h"
#include "base/os/terminal.h"
#include "cli/commands/chat_commands.h"

/* Appends a line without its ending. False at the end of the input. */
static bool read_piped_line(buffer *text) {
    buffer line = {0};
    for (int byte = 0; byte != '\n' && (byte = getchar()) != EOF;)
        buffer_append(&line, &(char){(char)byte}, 1);
    text_view read = view_of_buffer(&line);
    const bool has_line = read.length > 0;
    if (view_starts_with(read, view_of(UTF8_BYTE_ORDER_MARK)))
        read = view_from(read, strlen(UTF8_BYTE_ORDER_MARK));
    read.length -= view_ends_with(read, view_of("\n"));
    read.length -= view_ends_with(read, view_of("\r"));
    buffer_append(text, read.bytes, read.length);
    text->failed |= line.failed;
    buffer_free(&line);
    return has_line;
}

/* A line that ends in a backslash goes on in the next. A pipe has no editor. */
static bool read_entry(buffer *text, line_editor *editor) {
    buffer_truncate(text, 0);
    while (editor ? editor_read(text, editor) : read_piped_line(text)) {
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
    return json_array_append_new(s->chat.messages, message) == 0 ? GLOAM_OK : FAIL_MEMORY(error);
}

static gloam_status take_turn(run_session *s, text_view message, gloam_error *error) {
    TRY(session_add_message(s, "user", message, error));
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

static gloam_status take_entry(chat_state *chat, const buffer *entry, gloam_error *error) {
    TRY(buffer_status(entry, error));
    const text_view text = view_of_buffer(entry);
    if (chat_is_command(text))
        return chat_run_command(chat, text, error);
    return utf8_strip(text).length > 0 ? take_turn(chat->session, text, error) : GLOAM_OK;
}

/* At a terminal, an entry that is refused is dropped, and the chat goes on. */
static gloam_status take_typed_entry(chat_state *chat, const buffer *entry, gloam_error *error) {
    const size_t n_before = json_array_size(chat->session->chat.messages);
    const gloam_status status = take_entry(chat, entry, error);
    if (status == GLOAM_ERROR_CONTEXT)
        fprintf(stderr, "gloam: %s; /clear starts again\n", error->message);
    else if (status == GLOAM_ERROR_INPUT)
        fprintf(stderr, "gloam: %s\n", error->message);
    else
        TRY(status);
    if (status != GLOAM_OK)
        session_keep_messages(chat->session, n_before);
    return GLOAM_OK;
}

gloam_status repl_run(run_session *s, gloam_error *error) {
    line_editor *editor = NULL;
    if (os_is_terminal(stdin)) {
        TRY(editor_open(&editor, error));
        fputs("Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the commands.\n", stderr);
    }
    chat_state chat = {.session = s};
    buffer entry = {0};
    gloam_status status = GLOAM_OK;
    while (status == GLOAM_OK && !chat.has_ended && read_entry(&entry, editor))
        status = (editor ? take_typed_entry : take_entry)(&chat, &entry, error);
    buffer_free(&entry);
    buffer_free(&chat.saved_path);
    editor_close(editor);
    return status;
}
