#include "cli/terminal/display.h"

#include "base/os/terminal.h"
#include "cli/terminal/output.h"

static channel channel_on(FILE *stream, bool dim) {
    return (channel){stream, os_is_terminal(stream), .dimmed = dim && os_shows_colour(stream)};
}

/* Shows what is new. A model's text must not drive a terminal, so there it loses its controls. */
static void channel_show(channel *c, const buffer *part) {
    text_view fresh = view_from(view_of_buffer(part), c->n_shown);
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
    c->n_shown = part->length;
}

static void channel_end_line(channel *c) {
    if (c->line_open)
        fputc('\n', c->stream);
    c->line_open = false;
}

display display_begin(void) {
    return (display){channel_on(stderr, true), channel_on(stdout, false)};
}

gloam_status display_reply(display *d, const reply *r, gloam_error *error) {
    channel_show(&d->reasoning, &r->reasoning);
    if (r->answer.length > 0 && d->answer.n_shown == 0 && r->reasoning.length > 0) {
        channel_end_line(&d->reasoning);
        fputc('\n', stderr);
    }
    channel_show(&d->answer, &r->answer);
    return output_flush(error);
}

void display_end(display *d) {
    channel_end_line(&d->reasoning);
    channel_end_line(&d->answer);
}

void display_aside(const buffer *text) {
    channel aside = channel_on(stderr, true);
    channel_show(&aside, text);
}
