/* The functions beyond ISO C that the rest of gloam may use, and that Windows' C library lacks. The
 * build puts this header before every source file. */
#ifndef GLOAM_BASE_OS_WINDOWS_EXTENSIONS_H
#define GLOAM_BASE_OS_WINDOWS_EXTENSIONS_H

#include <stdarg.h>
#include <stddef.h>

/* nvcc compiles with MSVC. The attributes that it meets only check formats and ask for inlining. */
#ifdef __CUDACC__
#define __attribute__(attributes)
#endif

void *memmem(const void *text, size_t text_length, const void *sought, size_t sought_length);
char *strcasestr(const char *text, const char *sought);
char *stpcpy(char *to, const char *from);
int vasprintf(char **text, const char *format, va_list arguments);

#endif
