#include "cli/terminal/input.h"

#include "text/file.h"
#include "text/tokenizer/tokenizer.h"

gloam_status input_read_file(buffer *text, const char *path, gloam_error *error) {
    return text_read_file(text, path, MAX_TEXT_BYTES, error);
}

gloam_status input_read(buffer *text, const options *given, gloam_error *error) {
    if (given->file)
        return input_read_file(text, given->file, error);
    if (!given->prompt)
        return text_read_stream(text, stdin, "standard input", MAX_TEXT_BYTES, error);
    buffer_append_text(text, given->prompt);
    return buffer_status(text, error);
}
