#include "cli/commands/answer.h"

#include <signal.h>

#include "cli/terminal/display.h"
#include "cli/terminal/output.h"
#include "text/file.h"

static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = true;
}

gloam_status speaker_add_message(speaker *s, const char *role, text_view text, gloam_error *error) {
    TRY(text_check_utf8(text, strcmp(role, "user") ? "the system prompt" : "the message", error));
    json_t *message = json_pack("{ssss%}", "role", role, "content", text.bytes, text.length);
    return json_array_append_new(s->talk.messages, message) == 0 ? GLOAM_OK : FAIL_MEMORY(error);
}

gloam_status answer_prompt_chat(answer *a, const speaker *s, gloam_error *error) {
    chat_prompt prompt = {0};
    gloam_status status = chat_render(&prompt, s->format, &s->talk, error);
    if (status == GLOAM_OK)
        status = chat_encode(&a->prompt, s->model->tokenizer, &prompt, error);
    reply_start(&a->reply, s->model->tokenizer,
                prompt.in_reasoning ? REPLY_REASONING : REPLY_OPENING);
    chat_prompt_free(&prompt);
    return status;
}

static gloam_status take_tokens(answer *a, const generation *g, gloam_error *error) {
    TRY(token_list_append(&a->tokens, g->tokens, (size_t)g->n_tokens, error));
    for (int32_t i = 0; i < g->n_tokens - (g->stop == STOP_TOKEN); i++)
        TRY(reply_add_token(&a->reply, g->tokens[i], error));
    a->stats = g->stats;
    a->stop = g->stop;
    return GLOAM_OK;
}

static gloam_status generate(answer *a, const speaker *s, display *d, progress_bar *bar,
                             gloam_error *error) {
    const token_list *stops = tokenizer_stops(s->model->tokenizer);
    const generation_request request = {.prompt = a->prompt.ids,
                                        .n_prompt = (int32_t)a->prompt.count,
                                        .how = s->how,
                                        .max_tokens = s->given->max_tokens,
                                        .stop_tokens = stops->ids,
                                        .n_stop_tokens = s->given->ignore_eos ? 0 : stops->count};
    generation g;
    TRY(generation_start(&g, s->sequence, &request, error));
    a->stop = g.stop;
    while (a->stop == STOP_NONE && !interrupted) {
        TRY(generation_advance(s->engine, (generation *[]){&g}, 1, error));
        if (generation_in_prompt(&g))
            progress_show(bar, (size_t)sequence_length(s->sequence), a->prompt.count);
        else
            progress_end(bar);
        TRY(take_tokens(a, &g, error));
        if (!s->given->json)
            TRY(display_reply(d, &a->reply, error));
    }
    TRY(reply_finish(&a->reply, a->stop == STOP_TOKEN, error));
    return s->given->json ? GLOAM_OK : display_reply(d, &a->reply, error);
}

static double per_second(double count, double seconds) {
    return count > 0 && seconds > 0 ? count / seconds : 0;
}

static double prefill_rate(const answer *a) {
    const double n_read = a->tokens.count > 0 ? (double)a->prompt.count - a->stats.n_reused : 0;
    return per_second(n_read, a->stats.prefill_seconds);
}

static double decode_rate(const answer *a) {
    return per_second(a->stats.n_generated - 1, a->stats.decode_seconds);
}

static json_t *json_of_buffer(const buffer *text) {
    return json_stringn(buffer_text(text), text->length);
}

static json_t *json_of_answer(const answer *a, const speaker *s) {
    static const char *const stops[] = {[STOP_NONE] = "interrupted",
                                        [STOP_TOKEN] = "eos",
                                        [STOP_LIMIT] = "length",
                                        [STOP_CONTEXT] = "context"};
    // clang-format off
    return json_pack("{so so so so so ss sI si s{si si si} sf sf}",
        "prompt_tokens", json_of_tokens(&a->prompt),
        "tokens", json_of_tokens(&a->tokens),
        "text", json_of_buffer(&a->reply.text),
        "reasoning", json_of_buffer(&a->reply.reasoning),
        "answer", json_of_buffer(&a->reply.answer),
        "stop", stops[a->stop],
        "seed", (json_int_t)s->how.seed,
        "reused_tokens", a->stats.n_reused,
        "draft", "proposed", a->stats.n_proposed, "accepted", a->stats.n_accepted,
                 "rounds", a->stats.n_rounds,
        "prefill_tokens_per_s", prefill_rate(a),
        "decode_tokens_per_s", decode_rate(a));
    // clang-format on
}

static void show_figures(const answer *a) {
    const generation_stats *stats = &a->stats;
    buffer line = {0};
    buffer_format(&line, "[prompt %zu tokens", a->prompt.count);
    if (stats->n_reused > 0)
        buffer_format(&line, ", %d reused", stats->n_reused);
    buffer_format(&line, ", %.0f/s | answer %zu tokens, %.1f/s", prefill_rate(a), a->tokens.count,
                  decode_rate(a));
    if (stats->n_proposed > 0)
        buffer_format(&line, " | %d of %d drafts accepted, %.2f tokens a round", stats->n_accepted,
                      stats->n_proposed, (double)(stats->n_generated - 1) / stats->n_rounds);
    buffer_append_text(&line, a->stop == STOP_CONTEXT ? " | the context is full" : "");
    buffer_append_text(&line, a->stop == STOP_NONE ? " | stopped]\n" : "]\n");
    display_aside(&line);
    buffer_free(&line);
}

gloam_status answer_generate(answer *a, const speaker *s, gloam_error *error) {
    /* A second Ctrl-C ends the program. */
    struct sigaction stop = {.sa_handler = note_interrupt, .sa_flags = SA_RESTART | SA_RESETHAND};
    struct sigaction before;
    interrupted = false;
    sigaction(SIGINT, &stop, &before);
    display d = display_begin();
    progress_bar bar = progress_begin("Reading the prompt");
    const gloam_status status = generate(a, s, &d, &bar, error);
    progress_end(&bar);
    sigaction(SIGINT, &before, NULL);
    if (status == OUTPUT_CLOSED)
        return status;
    display_end(&d);
    TRY(status);

    if (s->given->json)
        TRY(output_json(json_of_answer(a, s), error));
    TRY(output_flush(error));
    if (!s->given->json)
        show_figures(a);
    return GLOAM_OK;
}

void answer_free(answer *a) {
    token_list_free(&a->prompt);
    token_list_free(&a->tokens);
    reply_free(&a->reply);
}
