/* Tokens are counted on a prompt's start first, and on twice as much each time that this fits. So a
 * prompt that is far too long costs about as much as one that fills the context.
 *
 * A turn with calls is remembered under a hash of the scope, of the conversation before it and of
 * what it means. Only a caller who already has all of that gets its tokens. */
#include "server/prompt.h"

#include <math.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "text/json.h"
#include "text/utf8.h"

enum {
    /* More than prose or code has, so that one pass is nearly always enough. */
    BYTES_PER_TOKEN = 8,
    EXTRA_BYTES = 256 << 10, /* So that a small context, too, reports most prompts' exact length. */
    CUT_TOKENS = 256         /* Far more than cutting a text can add to its start's tokens. */
};

static size_t max_tokens_of(const prompt_encoder *self) {
    return (size_t)self->context + self->n_extra_tokens + CUT_TOKENS;
}

static size_t first_pass_bytes(const prompt_encoder *self) {
    return (size_t)self->context * BYTES_PER_TOKEN + self->n_extra_tokens + EXTRA_BYTES;
}

static gloam_status check_start(const prompt_encoder *self, const token_list *start,
                                gloam_error *error) {
    if (start->count <= max_tokens_of(self))
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_CONTEXT,
                "prompt is too long: %zu tokens > %d maximum, counting only its start",
                start->count, self->context);
}

gloam_status prompt_encode_text(token_list *tokens, const prompt_encoder *self, text_view text,
                                gloam_error *error) {
    for (size_t n_bytes = first_pass_bytes(self); n_bytes < text.length; n_bytes *= 2) {
        TRY(tokenizer_encode(tokens, self->tokenizer, (text_view){text.bytes, n_bytes}, error));
        TRY(check_start(self, tokens, error));
        tokens->count = 0;
    }
    return tokenizer_encode(tokens, self->tokenizer, text, error);
}

static digest extend_by_text(digest before, text_view text) {
    return digest_extend(before, text.bytes, text.length);
}

/* Equal JSON values get the same hash, whatever the order of members and the form of numbers. */
static digest hash_value(json_t *value) {
    const json_type type = json_is_real(value) ? JSON_INTEGER : json_typeof(value);
    digest hash = digest_extend((digest){0}, &type, sizeof type), members = {0};
    if (json_is_number(value)) {
        const double real = json_number_value(value);
        const bool is_whole = real == floor(real) && fabs(real) < 0x1p63;
        const json_int_t whole = json_is_integer(value) ? json_integer_value(value)
                                 : is_whole             ? (json_int_t)real
                                                        : 0;
        const double rest = json_is_integer(value) || is_whole ? 0 : real;
        return digest_extend(digest_extend(hash, &whole, sizeof whole), &rest, sizeof rest);
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        hash = digest_extend(hash, hash_value(json_array_get(value, i)).bytes, sizeof hash);
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member) {
        const digest entry = digest_extend_text(hash_value(member), key);
        for (size_t i = 0; i < sizeof entry; i++)
            members.bytes[i] ^= entry.bytes[i];
    }
    return extend_by_text(digest_extend(hash, members.bytes, sizeof members), view_of_json(value));
}

static digest extend_by_words(digest history, text_view reasoning, text_view text) {
    return extend_by_text(extend_by_text(history, utf8_strip(reasoning)), utf8_strip(text));
}

static digest extend_by_call(digest before, text_view name, json_t *arguments) {
    return digest_extend(extend_by_text(before, name), hash_value(arguments).bytes, sizeof before);
}

static digest key_of_turn(digest history, const chat_turn *turn) {
    digest key = extend_by_words(history, turn->reasoning, turn->text);
    for (size_t i = 0; i < json_array_size(turn->calls); i++) {
        const json_t *call = json_array_get(turn->calls, i);
        key = extend_by_call(key, view_of_json(json_object_get(call, "name")),
                             json_object_get(call, "arguments"));
    }
    return key;
}

void prompt_remember_turn(const prompt_encoder *self, const token_list *tokens,
                          const transcript *output) {
    /* After a stop string, the tokens hold text that the client never saw. */
    if (!self->turns || !self->has_next_turn || output->n_calls == 0 || output->stop)
        return;
    json_t *reasoning = transcript_join(output, BLOCK_REASONING);
    json_t *text = transcript_join(output, BLOCK_TEXT);
    bool is_sound = reasoning && text;
    digest key = extend_by_words(self->history, view_of_json(reasoning), view_of_json(text));
    json_decref(reasoning);
    json_decref(text);
    for (const block *call = output->blocks; call < output->blocks + output->n_blocks; call++) {
        if (call->kind != BLOCK_CALL)
            continue;
        json_t *arguments = call->is_void ? NULL : block_arguments(call);
        is_sound &= arguments != NULL;
        if (arguments)
            key = extend_by_call(key, view_of_buffer(&call->name), arguments);
        json_decref(arguments);
    }
    size_t end = tokens->count;
    end -= tokenizer_is_stop(self->tokenizer, tokens->ids[end - 1]);
    if (is_sound)
        turn_cache_put(self->turns, key, tokens->ids + self->next_turn_start,
                       end - self->next_turn_start);
}

/* Encodes the text and the images up to a turn, and adds them to the history. */
static gloam_status encode_between(token_list *tokens, prompt_encoder *self,
                                   const chat_prompt *prompt, text_span span, gloam_error *error) {
    const size_t n_before = tokens->count;
    TRY(chat_encode_span(tokens, self->tokenizer, prompt, span, error));
    if (tokens->count > n_before)
        self->history = digest_extend(self->history, tokens->ids + n_before,
                                      (tokens->count - n_before) * sizeof *tokens->ids);
    return GLOAM_OK;
}

static gloam_status encode_turns(token_list *tokens, prompt_encoder *self,
                                 const chat_prompt *prompt, gloam_error *error) {
    const chat_turn *turns = (const chat_turn *)(const void *)prompt->turns.data;
    size_t n_done = 0;
    self->history = digest_extend_text(self->scope, "turns");
    for (size_t i = 0; i < prompt->turns.length / sizeof *turns; i++) {
        TRY(encode_between(tokens, self, prompt, (text_span){n_done, turns[i].span.start}, error));
        self->history = key_of_turn(self->history, &turns[i]);
        const size_t n_before = tokens->count;
        if (self->turns)
            TRY(turn_cache_get(tokens, self->turns, self->history, error));
        if (tokens->count == n_before)
            TRY(chat_encode_span(tokens, self->tokenizer, prompt, turns[i].span, error));
        n_done = turns[i].span.end;
    }
    self->has_next_turn = prompt->next_turn_start > 0;
    const size_t start = self->has_next_turn ? prompt->next_turn_start : prompt->text.length;
    TRY(encode_between(tokens, self, prompt, (text_span){n_done, start}, error));
    self->next_turn_start = tokens->count;
    return chat_encode_span(tokens, self->tokenizer, prompt,
                            (text_span){start, prompt->text.length}, error);
}

gloam_status prompt_encode_chat(token_list *tokens, chat_prompt *prompt, prompt_encoder *self,
                                chat_format format, const conversation *chat, gloam_error *error) {
    for (size_t n_bytes = first_pass_bytes(self);; n_bytes *= 2) {
        prompt->max_bytes = n_bytes;
        TRY(chat_render(prompt, format, chat, error));
        if (!prompt->is_cut)
            return encode_turns(tokens, self, prompt, error);
        TRY(chat_encode(tokens, self->tokenizer, prompt, error));
        TRY(check_start(self, tokens, error));
        tokens->count = 0;
        chat_prompt_free(prompt);
    }
}
