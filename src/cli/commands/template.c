#include "cli/commands/commands.h"
#include "cli/terminal/input.h"
#include "cli/terminal/output.h"
#include "server/images.h"
#include "server/protocol.h"
#include "server/translation.h"

static const protocol *protocol_named(const char *name) {
    return strcmp(name, messages_protocol.name) == 0    ? &messages_protocol
           : strcmp(name, responses_protocol.name) == 0 ? &responses_protocol
                                                        : &chat_protocol;
}

/* Without rules, the object is read as it is. */
static gloam_status read_request(json_t **request, const request_rules *rules, gloam_error *error) {
    buffer text = {0};
    gloam_status status = input_read_file(&text, "-", error);
    if (status == GLOAM_OK)
        status = rules ? request_translate(request, rules, view_of_buffer(&text), error)
                       : body_parse(request, &(json_counts){0}, view_of_buffer(&text), error);
    buffer_free(&text);
    return status;
}

gloam_status command_render(const options *args, gloam_error *error) {
    const chat_format format = chat_format_named(args->format);
    const protocol *api = protocol_named(args->api);
    json_t *request = NULL;
    /* Only a chat completion's body has the form that the model's template reads. */
    conversation chat = {.follows_template = api == &chat_protocol};
    const image_list unread = {0};
    chat.images = chat_format_rules(format)->shows_images ? &unread : NULL;
    chat_prompt prompt = {0};
    gloam_status status = read_request(&request, api->rules, error);
    if (status == GLOAM_OK && !chat.images)
        status = images_leave_out(request, error);
    if (status == GLOAM_OK)
        status = parameters_read_conversation(&chat, request, error);
    if (status == GLOAM_OK)
        status = chat_render(&prompt, format, &chat, error);
    if (status == GLOAM_OK)
        fwrite(prompt.text.data, 1, prompt.text.length, stdout);
    if (status == GLOAM_OK && json_object_get(request, "left_out"))
        fprintf(stderr, "gloam: left out: %s\n",
                json_string_value(json_object_get(request, "left_out")));
    chat_prompt_free(&prompt);
    conversation_free(&chat);
    json_decref(request);
    return status;
}

static json_t *json_of_transcript(const transcript *parsed, bool turn_ended) {
    json_t *calls = json_array();
    for (size_t i = 0; i < parsed->n_blocks; i++) {
        const block *call = &parsed->blocks[i];
        if (call->kind == BLOCK_CALL && !call->is_void)
            json_array_append_new(calls, json_pack("{so so}", "name",
                                                   json_of_view(view_of_buffer(&call->name)),
                                                   "arguments", block_arguments(call)));
    }
    const char *finish = !turn_ended ? "length" : parsed->n_calls > 0 ? "tool_calls" : "stop";
    return json_pack("{so so so ss}", "reasoning", transcript_join(parsed, BLOCK_REASONING),
                     "content", transcript_join(parsed, BLOCK_TEXT), "tool_calls", calls,
                     "finish_reason", finish);
}

static gloam_status parse_output(transcript *parsed, const json_t *input, chat_format format,
                                 gloam_error *error) {
    const json_t *output = json_object_get(input, "output"),
                 *prompt = member_of(input, "prompt_ends_with");
    if (!json_is_string(output))
        return FAIL(error, GLOAM_ERROR_INPUT, "the input needs the model's text as \"output\"");
    const bool turn_ended = !member_is(input, "stopped_by", "max_tokens");
    parsed->tools = json_object_get(input, "tools");
    const char *thinking = chat_format_rules(format)->open_thinking;
    const char *opening = thinking && *thinking ? thinking : "<|assistant|>";
    transcript_start(parsed, NULL, format, prompt ? view_of_json(prompt) : view_of(opening));
    TRY(transcript_add(parsed, view_of_json(output), error));
    TRY(transcript_finish(parsed, turn_ended, error));
    return output_json(json_of_transcript(parsed, turn_ended), error);
}

gloam_status command_parse(const options *args, gloam_error *error) {
    const chat_format format = chat_format_named(args->format);
    json_t *input = NULL;
    transcript parsed = {0};
    gloam_status status = read_request(&input, NULL, error);
    if (status == GLOAM_OK)
        status = parse_output(&parsed, input, format, error);
    transcript_free(&parsed);
    json_decref(input);
    return status;
}
