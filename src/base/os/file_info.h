/* What the system records about a file. */
#ifndef GLOAM_BASE_OS_FILE_INFO_H
#define GLOAM_BASE_OS_FILE_INFO_H

#include <stdint.h>

typedef enum {
    OS_MISSING,
    OS_INACCESSIBLE, /* The system would not say, as for a path in a folder that is closed to us. */
    OS_REGULAR,
    OS_FOLDER,
    OS_SPECIAL /* A pipe or a device. */
} os_file_kind;

/* Times are in nanoseconds since 1970. */
typedef struct {
    os_file_kind kind;
    uint64_t size;
    int64_t modified_ns;    /* The time of the last write, which any program can set. */
    int64_t changed_ns;     /* The time of the last change of any kind, which no program can set. */
    uint64_t device, inode; /* Together they identify the file, whatever its name. */
    uint32_t n_names;       /* How many hard links lead to it. */
} os_file_info;

#endif
