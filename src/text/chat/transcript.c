#include "text/chat/transcript.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "text/json.h"

typedef enum { NO, NOT_YET, YES } verdict;

enum { MAX_HELD_BYTES = 256 }; /* This much of a call's arguments is a second or two of output. */

static block *last_block(const transcript *t) {
    return &t->blocks[t->n_blocks - 1];
}

static bool open_block(transcript *t, block_kind kind) {
    if (t->n_blocks == t->capacity) {
        block *grown = realloc(t->blocks, (2 * t->capacity + 4) * sizeof *grown);
        t->failed |= !grown;
        if (!grown)
            return false;
        t->blocks = grown;
        t->capacity = 2 * t->capacity + 4;
    }
    t->blocks[t->n_blocks++] = (block){.kind = kind, .is_void = kind == BLOCK_CALL};
    return true;
}

/* Adds the bytes start..end-1 of a tagged text to the reasoning or the text. */
static void put(transcript *t, block_kind kind, text_view tagged, size_t start, size_t end) {
    if (start == end)
        return;
    if ((t->n_blocks > 0 && last_block(t)->kind == kind) || open_block(t, kind))
        tagged_spell(&last_block(t)->text, (text_view){tagged.bytes + start, end - start});
    t->run_start = SIZE_MAX;
}

static void put_text(transcript *t, text_view answer, size_t end) {
    put(t, BLOCK_TEXT, answer, t->n_read, end);
    t->n_read = end;
}

/* A stop string matches a tag by its spelling. */
static verdict starts_with_stop(text_view tagged, text_view stop, output_state output) {
    for (size_t i = 0; i < tagged.length && stop.length > 0; i++) {
        const tag which = tag_of_byte(tagged.bytes[i]);
        text_view next = which ? view_of(tag_spelling(which)) : (text_view){tagged.bytes + i, 1};
        next.length = MIN(next.length, stop.length);
        if (!view_starts_with(stop, next))
            return NO;
        stop = view_from(stop, next.length);
    }
    if (stop.length == 0)
        return YES;
    return output == OUTPUT_GOES_ON ? NOT_YET : NO;
}

static verdict find_stop(transcript *t, text_view rest, output_state output) {
    const bool is_early = t->min_tokens > 0 && t->n_tokens <= t->min_tokens;
    for (size_t i = 0; i < json_array_size(t->stops) && !is_early; i++) {
        const json_t *stop = json_array_get(t->stops, i);
        const verdict found = starts_with_stop(rest, view_of_json(stop), output);
        t->ended = found == YES;
        t->stop = t->ended ? stop : NULL;
        if (found != NO)
            return found;
    }
    return NO;
}

/* Up to two newlines before the tag belong to the call. */
static verdict find_call(transcript *t, text_view answer, size_t at, output_state output) {
    for (const size_t limit = MIN(at + 2, answer.length); at < limit && answer.bytes[at] == '\n';)
        at++;
    if (at == answer.length)
        return output == OUTPUT_GOES_ON && t->reply.keeps_call_tags ? NOT_YET : NO;
    if (tag_of_byte(answer.bytes[at]) != TAG_CALL)
        return NO;
    t->call_start = at + 1;
    t->call.tools = t->tools;
    t->state = IN_CALL;
    return YES;
}

static void read_text(transcript *t, text_view answer, output_state output) {
    size_t at = t->n_read;
    while (at < answer.length && find_stop(t, view_from(answer, at), output) == NO &&
           find_call(t, answer, at, output) == NO)
        at++;
    put_text(t, answer, at);
}

/* A stream cannot take a call back, so a call gets its block only once it is whole or long. */
static void put_arguments(transcript *t, bool is_whole) {
    const text_view arguments = view_of_buffer(&t->call.arguments);
    t->failed |= t->call.arguments.failed || t->call.name.failed;
    if ((is_whole || arguments.length > MAX_HELD_BYTES) && !t->call_has_block &&
        open_block(t, BLOCK_CALL)) {
        buffer_append(&last_block(t)->name, buffer_text(&t->call.name), t->call.name.length);
        t->call_has_block = true;
    }
    if (t->call_has_block) {
        const text_view added = view_from(arguments, last_block(t)->text.length);
        buffer_append(&last_block(t)->text, added.bytes, added.length);
    }
}

static void read_call(transcript *t, text_view answer, output_state output) {
    const text_view text = view_from(answer, t->call_start);
    const call_status status = transcript_has_json_calls(t)
                                   ? call_read_json(&t->call, text, output)
                                   : call_read_tags(&t->call, text, output);
    put_arguments(t, status == CALL_WHOLE);
    if (status == CALL_PENDING || t->failed)
        return;
    if (status == CALL_WHOLE) {
        last_block(t)->is_void = false;
        t->n_calls++;
        t->ended = t->one_call;
        t->run_start = MIN(t->run_start, t->n_read);
        t->n_read = t->call_start + t->call.n_read;
        t->state = AFTER_CALL;
    } else {
        put_text(t, answer, t->call_start + (status == CALL_ABSENT ? t->call.n_read : 0));
        t->depth = 1;
        t->state = status == CALL_ABSENT ? IN_TEXT : IN_GARBLED_CALL;
    }
    t->call_has_block = false;
    call_reader_reset(&t->call);
}

/* A garbled call is text up to its own closing tag, so that a call that it quotes is text too. */
static void read_garbled_call(transcript *t, text_view answer) {
    size_t at = t->n_read;
    for (; at < answer.length && t->depth > 0; at++) {
        const tag which = tag_of_byte(answer.bytes[at]);
        t->depth += (which == TAG_CALL) - (which == TAG_CALL_END);
    }
    put_text(t, answer, at);
    t->state = t->depth > 0 ? IN_GARBLED_CALL : IN_TEXT;
}

/* Skips the layout after a call, and a closing tag that was doubled. */
static void read_after_call(transcript *t, text_view answer) {
    for (; t->n_read < answer.length; t->n_read++) {
        const char byte = answer.bytes[t->n_read];
        if (tag_of_byte(byte) != TAG_CALL_END && !(byte && strchr(CALL_LAYOUT, byte))) {
            t->state = IN_TEXT;
            return;
        }
    }
}

static void read_answer(transcript *t, text_view answer, output_state output) {
    transcript_state before;
    do {
        before = t->state;
        if (t->ended || t->failed)
            return;
        switch (t->state) {
        case IN_TEXT: read_text(t, answer, output); break;
        case IN_CALL: read_call(t, answer, output); break;
        case IN_GARBLED_CALL: read_garbled_call(t, answer); break;
        case AFTER_CALL: read_after_call(t, answer); break;
        }
    } while (t->state != before);
}

static void put_reasoning(transcript *t, size_t end) {
    put(t, BLOCK_REASONING, view_of_buffer(&t->reply.reasoning), t->n_reasoning_read, end);
    t->n_reasoning_read = end;
}

/* Reasoning is held back from its first call on, until it is clear whether an answer follows. */
static void put_reasoning_before_calls(transcript *t) {
    const text_view reasoning = view_of_buffer(&t->reply.reasoning);
    size_t end = t->n_reasoning_read;
    while (end < reasoning.length && tag_of_byte(reasoning.bytes[end]) != TAG_CALL)
        end++;
    put_reasoning(t, end);
}

static text_view held_reasoning(const transcript *t) {
    return view_from(view_of_buffer(&t->reply.reasoning), t->n_reasoning_read);
}

static bool has_answer(const transcript *t) {
    const text_view answer = view_of_buffer(&t->reply.answer);
    return t->reply.part == REPLY_ANSWER && strspn(answer.bytes, CALL_LAYOUT) < answer.length;
}

bool transcript_holds_call(const transcript *t) {
    text_view held = held_reasoning(t);
    while (held.length > 0 && strchr(CALL_LAYOUT, held.bytes[held.length - 1]))
        held.length--;
    return held.length > 0 && tag_of_byte(held.bytes[held.length - 1]) == TAG_CALL_END &&
           !has_answer(t);
}

/* The turn has ended. Takes the calls with which the reasoning ends, and says if there were any. */
static bool take_held_calls(transcript *t) {
    if (!transcript_holds_call(t))
        return false;
    const text_view held = held_reasoning(t);
    transcript trial = {.tools = t->tools, .format = t->format, .run_start = SIZE_MAX};
    read_answer(&trial, held, OUTPUT_TURN_ENDED);
    const size_t start = trial.run_start;
    t->failed |= trial.failed;
    transcript_free(&trial);
    if (start == SIZE_MAX)
        return false;
    put_reasoning(t, t->n_reasoning_read + start);
    read_answer(t, view_from(held, start), OUTPUT_TURN_ENDED);
    return true;
}

/* Reasoning that was never closed is the answer. An answer follows each call in it, so it has none.
 */
static void read_reasoning_as_answer(transcript *t) {
    buffer spelled = {0};
    if (t->n_blocks > 0)
        last_block(t)->is_void = true;
    tagged_spell(&spelled, view_of_buffer(&t->reply.answer));
    read_answer(t, view_of_buffer(&spelled), OUTPUT_TURN_ENDED);
    t->failed |= spelled.failed;
    buffer_free(&spelled);
}

static gloam_status status_of(const transcript *t, gloam_error *error) {
    const bool failed = t->failed || (t->n_blocks > 0 && last_block(t)->text.failed);
    return failed ? FAIL_MEMORY(error) : GLOAM_OK;
}

static gloam_status read_new_output(transcript *t, gloam_error *error) {
    put_reasoning_before_calls(t);
    if (held_reasoning(t).length == 0 || has_answer(t)) {
        put_reasoning(t, t->reply.reasoning.length);
        read_answer(t, view_of_buffer(&t->reply.answer), OUTPUT_GOES_ON);
    }
    return status_of(t, error);
}

bool transcript_has_json_calls(const transcript *t) {
    return t->format >= CHAT_CHATML;
}

void transcript_start(transcript *t, const tokenizer *vocab, chat_format format, text_view prompt) {
    reply_part part = REPLY_ANSWER;
    if (view_ends_with(prompt, view_of(tag_spelling(TAG_THINK))))
        part = REPLY_REASONING;
    else if (view_ends_with(prompt, view_of("<|assistant|>")) ||
             view_ends_with(prompt, view_of("<|im_start|>assistant\n")))
        part = REPLY_OPENING;
    reply_start(&t->reply, vocab, part);
    t->reply.after_tag = view_ends_with(prompt, view_of("think>"));
    t->format = format;
    t->run_start = SIZE_MAX;
}

gloam_status transcript_add_token(transcript *t, int32_t token, gloam_error *error) {
    t->n_tokens++;
    t->reply.keeps_call_tags = json_array_size(t->tools) > 0;
    TRY(reply_add_token(&t->reply, token, error));
    return read_new_output(t, error);
}

gloam_status transcript_add(transcript *t, text_view bytes, gloam_error *error) {
    t->reply.keeps_call_tags = json_array_size(t->tools) > 0;
    TRY(reply_add(&t->reply, bytes, error));
    return read_new_output(t, error);
}

gloam_status transcript_finish(transcript *t, bool turn_ended, gloam_error *error) {
    TRY(reply_finish(&t->reply, turn_ended, error));
    put_reasoning_before_calls(t);
    if (turn_ended && take_held_calls(t))
        return status_of(t, error);
    if (turn_ended && t->reply.part == REPLY_REASONING) {
        read_reasoning_as_answer(t);
    } else {
        put_reasoning(t, t->reply.reasoning.length);
        read_answer(t, view_of_buffer(&t->reply.answer),
                    turn_ended ? OUTPUT_TURN_ENDED : OUTPUT_CUT_OFF);
    }
    return status_of(t, error);
}

json_t *transcript_join(const transcript *t, block_kind kind) {
    buffer joined = {0};
    for (size_t i = 0; i < t->n_blocks; i++)
        if (t->blocks[i].kind == kind && !t->blocks[i].is_void)
            buffer_append(&joined, buffer_text(&t->blocks[i].text), t->blocks[i].text.length);
    json_t *text = joined.failed ? NULL : json_of_view(view_of_buffer(&joined));
    buffer_free(&joined);
    return text;
}

json_t *block_arguments(const block *call) {
    json_t *arguments;
    python_json_read(&arguments, view_of_buffer(&call->text), NULL);
    return arguments;
}

void transcript_free(transcript *t) {
    for (size_t i = 0; i < t->n_blocks; i++) {
        buffer_free(&t->blocks[i].name);
        buffer_free(&t->blocks[i].text);
    }
    free(t->blocks);
    call_reader_reset(&t->call);
    reply_free(&t->reply);
}
