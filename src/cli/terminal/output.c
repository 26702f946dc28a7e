#include "cli/terminal/output.h"

#include <errno.h>
#include <math.h>

#include "base/os/clock.h"
#include "base/os/terminal.h"

gloam_status output_flush(gloam_error *error) {
    if (fflush(stdout) == 0 && !ferror(stdout))
        return GLOAM_OK;
    const int cause = errno;
    return FAIL(error, os_pipe_was_closed() ? OUTPUT_CLOSED : GLOAM_ERROR_IO,
                "cannot write the output: %s", strerror(cause));
}

gloam_status output_json(json_t *value, gloam_error *error) {
    if (!value)
        return FAIL_MEMORY(error);
    buffer text = {0};
    python_json_write(&text, value);
    json_decref(value);
    const gloam_status status = buffer_status(&text, error);
    if (status == GLOAM_OK)
        puts(buffer_text(&text));
    buffer_free(&text);
    return status;
}

json_t *json_of_tokens(const token_list *tokens) {
    json_t *array = json_array();
    for (size_t i = 0; i < tokens->count; i++)
        if (json_array_append_new(array, json_integer(tokens->ids[i])) != 0) {
            json_decref(array);
            return NULL;
        }
    return array;
}

progress_bar progress_begin(const char *label) {
    const double now = clock_seconds();
    return (progress_bar){label, now, os_is_terminal(stderr) ? now + 0.5 : INFINITY, false};
}

void progress_show(progress_bar *bar, size_t done, size_t total) {
    static const char full[] = "##############################";
    const int width = sizeof full - 1;
    const double now = clock_seconds();
    if (now < bar->next_drawing || total == 0)
        return;
    const double share = (double)done / (double)total;
    fprintf(stderr, "\r%s [%-*.*s] %3.0f%%", bar->label, width, (int)(share * width), full,
            100 * share);
    if (done > 0) {
        const long left = lround((now - bar->start) * (1 - share) / share);
        fprintf(stderr, ", %ld:%02ld left\033[K", left / 60, left % 60);
    }
    bar->next_drawing = now + 0.1;
    bar->drawn = true;
}

void progress_end(progress_bar *bar) {
    if (bar->drawn)
        fputs("\r\033[K", stderr);
    bar->drawn = false;
}
