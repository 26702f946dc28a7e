#include "cli/commands/commands.h"
#include "cli/commands/repl.h"
#include "cli/models/load.h"
#include "cli/terminal/input.h"

/* Everything but the engine, so that bad input is refused before a long load. */
static gloam_status prepare(run_session *s, gloam_error *error) {
    const options *args = s->args;
    TRY(load_whole_model(&s->model, args->model, args, error));
    s->how = sampling_of(args, s->model);
    s->format = args->format ? chat_format_named(args->format) : s->model->chat_format;
    conversation_set_effort(&s->chat, view_of(args->reasoning_effort));
    s->chat.thinking = strcmp(args->reasoning, "off") == 0 ? CHOICE_OFF : CHOICE_ON;
    s->chat.messages = json_array();
    s->chat.images = &s->images;
    for (size_t i = 0; i < args->images.count; i++)
        TRY(session_attach_image(s, args->images.items[i], error));
    if (args->system_prompt)
        TRY(session_add_message(s, "system", view_of(args->system_prompt), error));
    return GLOAM_OK;
}

static gloam_status start_engine(run_session *s, gloam_error *error) {
    TRY(load_engine(&s->engine, s->model, engine_options_of(s->args), error));
    load_print_notes(s->args, s->model);
    return runtime_open(&s->runtime, s->model, s->engine, &(runtime_options){0}, error);
}

/* What editors leave after a file's last line is no part of the message. */
static gloam_status drop_last_blank_lines(text_view *text, gloam_error *error) {
    const text_view words = utf8_strip(*text);
    if (words.length == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "the prompt's file is empty");
    const size_t end = (size_t)(words.bytes - text->bytes) + words.length;
    text->length = end + view_find(view_from(*text, end), "\n");
    return GLOAM_OK;
}

/* Piped text comes first, as in Ollama. In a message, a blank line parts it from -p. */
static gloam_status read_text(buffer *text, const options *args, gloam_error *error) {
    TRY(input_read_piped(text, args, error));
    text_view piped = view_of_buffer(text);
    if (args->prompt && !args->raw) {
        const bool has_words = drop_last_blank_lines(&piped, NULL) == GLOAM_OK;
        buffer_truncate(text, has_words ? piped.length : 0);
        buffer_append_text(text, has_words && args->prompt[0] ? "\n\n" : "");
    }
    return input_read(text, args, error);
}

static gloam_status read_prompt(runtime_request *a, run_session *s, buffer *text,
                                gloam_error *error) {
    TRY(read_text(text, s->args, error));
    text_view prompt = view_of_buffer(text);
    if (s->args->raw) {
        if (prompt.length == 0)
            return FAIL(error, GLOAM_ERROR_INPUT, "the prompt is empty: --raw needs a text");
        TRY(tokenizer_encode(&a->tokens, s->model->tokenizer, prompt, error));
        return tokenizer_add_bos(&a->tokens, s->model->tokenizer, error);
    }
    if (s->args->file)
        TRY(drop_last_blank_lines(&prompt, error));
    TRY(session_add_message(s, "user", prompt, error));
    return answer_prompt_chat(a, s, error);
}

static gloam_status answer_once(run_session *s, gloam_error *error) {
    runtime_request a;
    request_init(&a);
    buffer text = {0};
    gloam_status status = read_prompt(&a, s, &text, error);
    buffer_free(&text);
    if (status == GLOAM_OK)
        status = answer_set_up(&a, s, error);
    if (status == GLOAM_OK)
        status = start_engine(s, error);
    if (status == GLOAM_OK)
        status = answer_generate(&a, s, error);
    if (status == GLOAM_OK && a.status == GLOAM_ERROR_CANCELLED)
        status = FAIL(error, GLOAM_ERROR_IO, "interrupted");
    request_free(&a);
    return status;
}

static gloam_status run(run_session *s, gloam_error *error) {
    TRY(prepare(s, error));
    if (s->args->prompt || s->args->file)
        return answer_once(s, error);
    TRY(start_engine(s, error));
    return repl_run(s, error);
}

gloam_status command_run(const options *args, gloam_error *error) {
    run_session s = {.args = args};
    const gloam_status status = run(&s, error);
    conversation_free(&s.chat);
    image_list_free(&s.images);
    runtime_close(s.runtime);
    engine_close(s.engine);
    model_close(s.model);
    return status;
}
