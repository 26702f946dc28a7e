/* Microsoft's headers have these two under other names. */
#ifndef GLOAM_BASE_OS_WINDOWS_STRINGS_H
#define GLOAM_BASE_OS_WINDOWS_STRINGS_H

#include <string.h>

#undef strcasecmp
#undef strncasecmp
#define strcasecmp _stricmp
#define strncasecmp _strnicmp

#endif
