#include "text/reply.h"

#define OPEN_TAG "<think>"
#define CLOSE_TAG "</think>"

static text_view unsplit(const reply *r) {
    return view_from(view_of_buffer(&r->text), r->n_split);
}

static void pass_tag(reply *r, const char *tag, reply_part next) {
    r->n_split += strlen(tag);
    r->part = next;
    r->after_tag = true;
}

static void skip_newlines(reply *r) {
    r->n_split += strspn(unsplit(r).bytes, "\n");
}

static void give(reply *r, buffer *part, size_t length) {
    const size_t end = r->n_split + length;
    if (r->after_tag)
        skip_newlines(r);
    r->after_tag &= r->n_split == end;
    buffer_append(part, unsplit(r).bytes, end - r->n_split);
    r->n_split = end;
}

/* The length of the longest end of the text that could grow into the closing tag. */
static size_t tag_start_length(text_view text) {
    size_t length = strlen(CLOSE_TAG) - 1;
    while (!view_ends_with(text, (text_view){CLOSE_TAG, length}))
        length--;
    return length;
}

static gloam_status split(reply *r, bool is_last, gloam_error *error) {
    if (r->part == REPLY_OPENING) {
        skip_newlines(r);
        if (view_starts_with(unsplit(r), view_of(OPEN_TAG)))
            pass_tag(r, OPEN_TAG, REPLY_REASONING);
        else if (is_last || !view_starts_with(view_of(OPEN_TAG), unsplit(r)))
            r->part = REPLY_ANSWER;
    }
    if (r->part == REPLY_REASONING) {
        const text_view rest = unsplit(r);
        const size_t end = view_find(rest, CLOSE_TAG);
        const bool closes = end < rest.length;
        give(r, &r->reasoning, closes || is_last ? end : end - tag_start_length(rest));
        if (closes)
            pass_tag(r, CLOSE_TAG, REPLY_ANSWER);
    }
    if (r->part == REPLY_ANSWER)
        give(r, &r->answer, unsplit(r).length);
    TRY(buffer_status(&r->text, error));
    TRY(buffer_status(&r->reasoning, error));
    return buffer_status(&r->answer, error);
}

gloam_status reply_add(reply *r, text_view bytes, gloam_error *error) {
    utf8_stream_add(&r->text, &r->decoder, bytes);
    return split(r, false, error);
}

gloam_status reply_finish(reply *r, bool turn_ended, gloam_error *error) {
    utf8_stream_finish(&r->text, &r->decoder);
    TRY(split(r, true, error));
    if (turn_ended && r->part == REPLY_REASONING)
        buffer_append(&r->answer, buffer_text(&r->reasoning), r->reasoning.length);
    return buffer_status(&r->answer, error);
}

void reply_free(reply *r) {
    buffer_free(&r->text);
    buffer_free(&r->reasoning);
    buffer_free(&r->answer);
}
