#include "cli/commands/answer.h"

#include "base/os/file.h"
#include "base/os/signals.h"
#include "cli/terminal/display.h"
#include "cli/terminal/output.h"
#include "model/vision.h"
#include "text/file.h"
#include "text/json.h"

enum { MAX_IMAGE_FILE_BYTES = 256 << 20 };

gloam_status session_add_message(run_session *s, const char *role, text_view text,
                                 gloam_error *error) {
    TRY(text_check_utf8(text, strcmp(role, "user") ? "the system prompt" : "the message", error));
    json_t *message = json_pack("{ssss%}", "role", role, "content", text.bytes, text.length);
    TRY(append_item(s->chat.messages, message, error));
    for (; strcmp(role, "user") == 0 && s->n_sent_images < s->images.count; s->n_sent_images++)
        TRY(message_add_image(message, 0, s->n_sent_images, error));
    return GLOAM_OK;
}

gloam_status session_attach_image(run_session *s, const char *path, gloam_error *error) {
    TRY(vision_require(s->model, error));
    FILE *stream;
    TRY(os_open_stream(&stream, path, error));
    buffer file = {0};
    image *opened = NULL;
    gloam_status status = text_read_stream(&file, stream, path, MAX_IMAGE_FILE_BYTES, error);
    fclose(stream);
    if (status == GLOAM_OK) {
        status = image_open(&opened, &s->model->config.vision.processor, buffer_text(&file),
                            file.length, error);
        if (status != GLOAM_OK)
            error_prefix(error, "%s", path);
    }
    buffer_free(&file);
    if (status == GLOAM_OK)
        status = image_list_add(&s->images, opened, error);
    image_release(opened);
    return status;
}

void session_keep_messages(run_session *s, size_t count) {
    while (json_array_size(s->chat.messages) > count)
        json_array_remove(s->chat.messages, json_array_size(s->chat.messages) - 1);
}

gloam_status answer_prompt_chat(runtime_request *answer, const run_session *s, gloam_error *error) {
    chat_prompt prompt = {0};
    gloam_status status = chat_render(&prompt, s->format, &s->chat, error);
    if (status == GLOAM_OK)
        status = chat_encode(&answer->tokens, s->model->tokenizer, &prompt, error);
    chat_prompt_free(&prompt);
    TRY(status);
    return image_list_place(&answer->images, &s->images, answer->tokens.ids, answer->tokens.count,
                            error);
}

gloam_status answer_set_up(runtime_request *answer, const run_session *s, gloam_error *error) {
    const options *args = s->args;
    const bool is_chat = !args->raw || !(args->prompt || args->file);
    const request_options rules = {args->stops.items, args->stops.count, args->json_schema,
                                   args->grammar, .is_raw = !is_chat};
    answer->max_tokens = args->max_tokens;
    answer->ignores_stop_tokens = args->ignore_eos;
    answer->constraints.how = s->how;
    return request_set_up(answer, s->model->tokenizer, s->format, &rules, error);
}

static gloam_status show_events(runtime_request *answer, display *screen, gloam_error *error) {
    for (request_event event; request_next_event(&event, answer);)
        if (event.kind == EVENT_TEXT)
            display_add(screen, answer->transcript.blocks[event.block].kind == BLOCK_REASONING,
                        event.text);
    return output_flush(error);
}

static gloam_status show_until_done(runtime_request *answer, const run_session *s, display *screen,
                                    gloam_error *error) {
    const atomic_bool *is_interrupted = os_catch_signals(OS_INTERRUPT);
    progress_bar bar = progress_begin("Reading the prompt");
    gloam_status status = runtime_submit(s->runtime, answer, error);
    while (status == GLOAM_OK && !answer->is_done && !*is_interrupted) {
        runtime_step(s->runtime);
        if (answer->n_generated == 0 && !answer->is_done)
            progress_show(&bar, (size_t)answer->n_read, (size_t)answer->n_prompt);
        else
            progress_end(&bar);
        if (!s->args->json)
            status = show_events(answer, screen, error);
    }
    progress_end(&bar);
    runtime_cancel(s->runtime, answer);
    os_release_signals();
    TRY(status);
    if (answer->status == GLOAM_ERROR_CANCELLED)
        TRY(transcript_finish(&answer->transcript, false, error));
    else if (answer->status != GLOAM_OK)
        return FAIL(error, answer->status, "%s", answer->error.message);
    return s->args->json ? GLOAM_OK : show_events(answer, screen, error);
}

static double per_second(double count, double seconds) {
    return count > 0 && seconds > 0 ? count / seconds : 0;
}

static double prefill_rate(const runtime_request *answer) {
    return per_second(answer->n_generated > 0 ? answer->n_prompt - answer->n_cached : 0,
                      answer->first_token_at - answer->started_at);
}

static double decode_rate(const runtime_request *answer) {
    return per_second(answer->n_generated - 1, answer->last_token_at - answer->first_token_at);
}

static json_t *json_of_answer(const runtime_request *answer, const run_session *s) {
    static const char *const stops[] = {[FINISH_STOP] = "eos",
                                        [FINISH_STOP_STRING] = "string",
                                        [FINISH_CALLS] = "eos",
                                        [FINISH_LENGTH] = "length",
                                        [FINISH_CONTEXT] = "context"};
    int32_t *ids = answer->tokens.ids;
    for (int32_t i = 0; i < answer->n_prompt; i++)
        ids[i] = is_image_token(ids[i]) ? s->model->config.vision.placeholder : ids[i];
    const token_list prompt = {.ids = ids, .count = (size_t)answer->n_prompt},
                     generated = {.ids = ids + prompt.count, .count = (size_t)answer->n_generated};
    const reply *whole = &answer->transcript.reply;
    // clang-format off
    return json_pack("{so so so so so ss sI si s{si si si} sf sf}",
        "prompt_tokens", json_of_tokens(&prompt),
        "tokens", json_of_tokens(&generated),
        "text", json_of_view(view_of_buffer(&whole->text)),
        "reasoning", json_of_view(view_of_buffer(&whole->reasoning)),
        "answer", transcript_join(&answer->transcript, BLOCK_TEXT),
        "stop", answer->status == GLOAM_OK ? stops[answer->finish] : "interrupted",
        "seed", (json_int_t)s->how.seed,
        "reused_tokens", answer->n_cached,
        "draft", "proposed", answer->n_proposed, "accepted", answer->n_accepted,
                 "rounds", answer->n_rounds,
        "prefill_tokens_per_s", prefill_rate(answer),
        "decode_tokens_per_s", decode_rate(answer));
    // clang-format on
}

static void show_figures(const runtime_request *answer) {
    buffer line = {0};
    buffer_format(&line, "[prompt %d tokens", answer->n_prompt);
    if (answer->n_cached > 0)
        buffer_format(&line, ", %d reused", answer->n_cached);
    buffer_format(&line, ", %.0f/s | answer %d tokens, %.1f/s", prefill_rate(answer),
                  answer->n_generated, decode_rate(answer));
    if (answer->n_proposed > 0)
        buffer_format(&line, " | %d of %d drafts accepted, %.2f tokens a round", answer->n_accepted,
                      answer->n_proposed, (double)(answer->n_generated - 1) / answer->n_rounds);
    buffer_append_text(&line, answer->finish == FINISH_CONTEXT ? " | the context is full" : "");
    buffer_append_text(&line, answer->status == GLOAM_OK ? "]\n" : " | stopped]\n");
    display_aside(&line);
    buffer_free(&line);
}

gloam_status answer_generate(runtime_request *answer, const run_session *s, gloam_error *error) {
    display screen = display_begin();
    const gloam_status status = show_until_done(answer, s, &screen, error);
    if (status == OUTPUT_CLOSED)
        return status;
    display_end(&screen);
    TRY(status);

    if (s->args->json)
        TRY(output_json(json_of_answer(answer, s), error));
    TRY(output_flush(error));
    if (!s->args->json)
        show_figures(answer);
    return GLOAM_OK;
}
