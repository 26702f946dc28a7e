/* The text that a command is given. */
#ifndef GLOAM_CLI_TERMINAL_INPUT_H
#define GLOAM_CLI_TERMINAL_INPUT_H

#include "base/buffer.h"
#include "cli/arguments/options.h"

/* A UTF-8 file, or "-" for standard input, without a byte-order mark and with CRLF as LF. */
gloam_status input_read_file(buffer *text, const char *path, gloam_error *);

/* The bytes of -p, or the file of -f, or else the bytes of standard input. */
gloam_status input_read(buffer *text, const options *, gloam_error *);

/* What is piped in beside -p, as input_read_file reads it. Without a pipe it appends nothing. */
gloam_status input_read_piped(buffer *text, const options *, gloam_error *);

#endif
