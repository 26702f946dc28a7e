/* What each system's code gives open.c, which has the parts of opening and mapping files that are
 * the same everywhere. Only base/os/ includes this. */
#ifndef GLOAM_BASE_OS_NATIVE_H
#define GLOAM_BASE_OS_NATIVE_H

#include "base/os/file.h"
#include "base/os/mapping.h"

typedef struct native_view native_view;

struct os_file {
    union {
        int descriptor;
        void *handle;
    };
    int flags;
    buffer partial_path; /* Empty unless this is a replacement that awaits its commit. */
    char path[];
};

/* These open the file's path, or create its partial file. After a failure, nothing is open. */
gloam_status native_open(os_file *, gloam_error *);
gloam_status native_create_partial(os_file *, gloam_error *);

/* Maps the file, and sets its bytes, size and info. The view is to be closed even on failure. */
gloam_status native_map(native_view **, mapped_file *, const char *path, gloam_error *);
void native_unmap(native_view *, const mapped_file *);

/* Returns what has happened to the mapped file, such as "was truncated", or NULL if nothing has. */
const char *native_find_fault(native_view *, const mapped_file *);

#endif
