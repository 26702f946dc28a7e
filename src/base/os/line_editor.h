/* Line editing at a terminal. */
#ifndef GLOAM_BASE_OS_LINE_EDITOR_H
#define GLOAM_BASE_OS_LINE_EDITOR_H

#include "base/buffer.h"

typedef struct line_editor line_editor;

/* It reads standard input, and draws on standard error. */
gloam_status editor_open(line_editor **, gloam_error *);
void editor_close(line_editor *); /* Accepts NULL. */

/* Appends what is entered up to Enter, which includes all lines of a paste. If `text` is not
 * empty, the prompt shows that it goes on. Returns false at the end of the input. */
bool editor_read(buffer *text, line_editor *);

#endif
