#include "text/chat/reply.h"

void reply_start(reply *r, const tokenizer *vocab, reply_part part) {
    *r = (reply){
        .part = part, .max_layout = SIZE_MAX, .tokenizer = vocab, .tags = tag_tokens_of(vocab)};
}

/* Whether the tag has a meaning at this point of the reply. Elsewhere it is text. */
static bool is_markup(const reply *r, tag which) {
    switch (which) {
    case NO_TAG: return false;
    case TAG_THINK: return r->part == REPLY_OPENING;
    case TAG_THINK_END: return r->part == REPLY_REASONING;
    default: return r->keeps_call_tags;
    }
}

static bool is_layout(const reply *r, char byte) {
    return byte == '\n' && (r->part == REPLY_OPENING || r->after_tag) &&
           (r->part != REPLY_ANSWER || r->n_layout < r->max_layout);
}

/* Gives one byte of tagged text to the present part. */
static void give(reply *r, char byte) {
    const tag which = tag_of_byte(byte);
    if (which == TAG_THINK || which == TAG_THINK_END) {
        r->part = which == TAG_THINK ? REPLY_REASONING : REPLY_ANSWER;
        r->after_tag = true;
        r->n_layout = 0;
    } else if (is_layout(r, byte)) {
        r->n_layout++;
    } else {
        r->part = r->part == REPLY_OPENING ? REPLY_ANSWER : r->part;
        r->after_tag = false;
        buffer_append(r->part == REPLY_ANSWER ? &r->answer : &r->reasoning, &byte, 1);
    }
}

/* The tag without a token that the text spells at its start, or may yet spell. */
static tag spelled_tag(const reply *r, text_view text) {
    for (int i = 0; i < N_TAGS && text.bytes[0] == '<'; i++) {
        const tag which = FIRST_TAG + i;
        const text_view spelling = view_of(tag_spelling(which));
        if (is_markup(r, which) && tag_token(&r->tags, which) == NO_TOKEN &&
            (view_starts_with(text, spelling) || view_starts_with(spelling, text)))
            return which;
    }
    return NO_TAG;
}

/* Gives the new text to the parts. The start of a tag is held back while more text may follow. */
static void split(reply *r, bool more_may_follow) {
    while (r->n_split < r->text.length) {
        const text_view rest = view_from(view_of_buffer(&r->text), r->n_split);
        const tag which = spelled_tag(r, rest);
        const bool is_whole = which && rest.length >= strlen(tag_spelling(which));
        if (which && !is_whole && more_may_follow)
            return;
        give(r, (char)(is_whole ? (int)which : rest.bytes[0]));
        r->n_split += is_whole ? strlen(tag_spelling(which)) : 1;
    }
}

static void flush(reply *r) {
    utf8_stream_finish(&r->text, &r->decoder);
    split(r, false);
}

static gloam_status status_of(const reply *r, gloam_error *error) {
    TRY(buffer_status(&r->text, error));
    TRY(buffer_status(&r->reasoning, error));
    return buffer_status(&r->answer, error);
}

gloam_status reply_add(reply *r, text_view bytes, gloam_error *error) {
    utf8_stream_add(&r->text, &r->decoder, bytes);
    split(r, true);
    return status_of(r, error);
}

gloam_status reply_add_token(reply *r, int32_t token, gloam_error *error) {
    const tag which = tag_of_token(&r->tags, token);
    if (which)
        flush(r);
    if (!is_markup(r, which))
        return reply_add(r, tokenizer_text(r->tokenizer, token), error);
    buffer_append_text(&r->text, tag_spelling(which));
    r->n_split = r->text.length;
    give(r, (char)which);
    return status_of(r, error);
}

gloam_status reply_finish(reply *r, bool turn_ended, gloam_error *error) {
    flush(r);
    if (turn_ended && r->part == REPLY_REASONING)
        buffer_append(&r->answer, buffer_text(&r->reasoning), r->reasoning.length);
    return status_of(r, error);
}

void reply_free(reply *r) {
    buffer_free(&r->text);
    buffer_free(&r->reasoning);
    buffer_free(&r->answer);
}
