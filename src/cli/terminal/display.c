#include "cli/terminal/display.h"

#include "base/os/terminal.h"

static channel channel_on(FILE *stream, bool dim) {
    return (channel){stream, os_is_terminal(stream), .dimmed = dim && os_shows_colour(stream)};
}

/* A model's text must not drive a terminal, so there it loses its controls. */
static void channel_show(channel *c, text_view fresh) {
    if (fresh.length == 0)
        return;
    fputs(c->dimmed ? "\033[2m" : "", c->stream);
    while (fresh.length > 0) {
        const utf8_character next = utf8_read(fresh.bytes, fresh.length);
        const uint32_t code = next.code_point;
        const bool is_control =
            (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7F && code < 0xA0);
        if (!is_control || !c->is_terminal)
            fwrite(fresh.bytes, 1, next.length, c->stream);
        c->line_open = code != '\n';
        fresh = view_from(fresh, next.length);
    }
    fputs(c->dimmed ? "\033[0m" : "", c->stream);
    c->has_shown = true;
}

static void channel_end_line(channel *c) {
    if (c->line_open)
        fputc('\n', c->stream);
    c->line_open = false;
}

display display_begin(void) {
    return (display){channel_on(stderr, true), channel_on(stdout, false)};
}

void display_add(display *d, bool is_reasoning, text_view text) {
    if (!is_reasoning && !d->answer.has_shown && d->reasoning.has_shown) {
        channel_end_line(&d->reasoning);
        fputc('\n', stderr);
    }
    channel_show(is_reasoning ? &d->reasoning : &d->answer, text);
}

void display_end(display *d) {
    channel_end_line(&d->reasoning);
    channel_end_line(&d->answer);
}

void display_aside(const buffer *text) {
    channel aside = channel_on(stderr, true);
    channel_show(&aside, view_of_buffer(text));
}
