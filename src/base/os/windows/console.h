/* The standard streams of a program. */
#ifndef GLOAM_BASE_OS_WINDOWS_CONSOLE_H
#define GLOAM_BASE_OS_WINDOWS_CONSOLE_H

/* Makes the streams pass bytes unchanged, and makes the console understand UTF-8 and escape
 * sequences until the program ends. */
void console_prepare(void);

#endif
