#include "cli/terminal/input.h"

#include "base/os/terminal.h"
#include "text/file.h"
#include "text/tokenizer/tokenizer.h"

static const double SILENCE_SECONDS = 1;

gloam_status input_read_file(buffer *text, const char *path, gloam_error *error) {
    return text_read_file(text, path, MAX_TEXT_BYTES, error);
}

gloam_status input_read(buffer *text, const options *args, gloam_error *error) {
    if (args->file)
        return input_read_file(text, args->file, error);
    if (!args->prompt)
        return text_read_stream(text, stdin, "standard input", MAX_TEXT_BYTES, error);
    buffer_append_text(text, args->prompt);
    return buffer_status(text, error);
}

gloam_status input_read_piped(buffer *text, const options *args, gloam_error *error) {
    if (!args->prompt || !os_is_redirected(stdin))
        return GLOAM_OK;
    if (!os_await_input(stdin, SILENCE_SECONDS)) {
        if (args->has_forwarded_input) {
            fputs("gloam: standard input is silent, so -p is the whole prompt\n", stderr);
            return GLOAM_OK;
        }
        fputs("gloam: waiting for standard input, to go before -p; </dev/null skips it\n", stderr);
    }
    return input_read_file(text, "-", error);
}
