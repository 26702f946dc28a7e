/* Files mapped into memory, and the check that nobody has changed them since.
 *
 * A mapping shows what another process writes to its file. Reading it never ends the process, even
 * if the file is truncated or its disk fails: lost bytes read as zeros. So whoever reads a mapping
 * calls os_check_mapping afterwards, and discards the result if that fails. */
#ifndef GLOAM_BASE_OS_MAPPING_H
#define GLOAM_BASE_OS_MAPPING_H

#include "base/error.h"
#include "base/os/file_info.h"

typedef struct {
    const uint8_t *bytes; /* NULL for an empty file. */
    size_t size;
    os_file_info info; /* As it was when the file was mapped. */
    struct mapping_watch *watch;
} mapped_file;

/* Maps a regular file for reading. The struct may be copied, and one copy is unmapped. */
gloam_status os_map_file(mapped_file *, const char *path, gloam_error *);
void os_unmap_file(mapped_file *);

/* Succeeds if every byte read so far was the file's own at the time of mapping. Otherwise it fails,
 * now and ever after, with GLOAM_ERROR_IO and the file's path. Renaming, replacing by rename and
 * deleting leave the bytes intact, and pass. Any thread may call it. */
gloam_status os_check_mapping(const mapped_file *, gloam_error *);

/* A copy of the file's first bytes that no other process can change, and that lasts as long as the
 * mapping. Call it once at most. Returns NULL if memory has run out. */
const uint8_t *os_copy_header(const mapped_file *, size_t size);

static inline bool os_mapping_contains(const mapped_file *file, const void *address) {
    return (uintptr_t)address - (uintptr_t)file->bytes < file->size;
}

/* Whether `path` leads to the mapped file, by any link. */
bool os_mapping_is_of(const mapped_file *, const char *path);

/* For a range of a mapping that starts at a page boundary. The first starts to read it from the
 * disk, and the second drops it from this process's memory until it is next read. */
void os_prefetch(const void *bytes, size_t size);
void os_evict(const void *bytes, size_t size);

#endif
