/* Dynamic loading. */
#ifndef GLOAM_BASE_OS_LIBRARY_H
#define GLOAM_BASE_OS_LIBRARY_H

#include "base/error.h"

typedef struct os_library os_library;

gloam_status os_library_open(os_library **, const char *name, gloam_error *);
void os_library_close(os_library *); /* Accepts NULL. */

/* The address of a symbol, or NULL. Without a library, all that the process has loaded is searched.
 */
void *os_library_symbol(os_library *, const char *name);

#endif
