/* What the POSIX implementations of files and mappings share. */
#ifndef GLOAM_BASE_OS_POSIX_DESCRIPTOR_H
#define GLOAM_BASE_OS_POSIX_DESCRIPTOR_H

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "base/os/file.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* return FAIL_ERRNO(error, "open", path); */
#define FAIL_ERRNO(error, verb, path)                                                              \
    FAIL(error, GLOAM_ERROR_IO, "cannot %s %s: %s", verb, path, strerror(errno))

static inline int64_t nanoseconds_of(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

static inline os_file_info file_info_of(const struct stat *facts) {
    return (os_file_info){.kind = S_ISREG(facts->st_mode)   ? OS_REGULAR
                                  : S_ISDIR(facts->st_mode) ? OS_FOLDER
                                                            : OS_SPECIAL,
                          .size = (uint64_t)facts->st_size,
                          .modified_ns = nanoseconds_of(facts->st_mtim),
                          .changed_ns = nanoseconds_of(facts->st_ctim),
                          .device = (uint64_t)facts->st_dev,
                          .inode = facts->st_ino,
                          .n_names = (uint32_t)facts->st_nlink};
}

#endif
