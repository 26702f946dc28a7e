#include "cli/commands.h"
#include "cli/input.h"
#include "cli/output.h"
#include "text/request.h"

static gloam_status read_conversation(conversation *talk, gloam_error *error) {
    buffer text = {0};
    json_t *body = NULL;
    gloam_status status = input_read_file(&text, "-", error);
    if (status == GLOAM_OK)
        status = python_json_read(&body, view_of_buffer(&text), error);
    if (status == GLOAM_OK)
        status = request_read_chat(talk, body, error);
    json_decref(body);
    buffer_free(&text);
    return status;
}

gloam_status command_render(const options *given, gloam_error *error) {
    chat_format format;
    TRY(chat_format_named(&format, given->format, error));
    conversation talk = {0};
    chat_prompt prompt = {0};
    gloam_status status = read_conversation(&talk, error);
    if (status == GLOAM_OK)
        status = chat_render(&prompt, format, &talk, error);
    if (status == GLOAM_OK)
        fwrite(prompt.text.data, 1, prompt.text.length, stdout);
    chat_prompt_free(&prompt);
    conversation_free(&talk);
    return status;
}
