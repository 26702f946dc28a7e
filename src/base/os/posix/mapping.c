#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/os/native.h"
#include "base/os/posix/bus_errors.h"
#include "base/os/posix/descriptor.h"
#include "base/os/process.h"
#include "base/random.h"

struct native_view {
    int descriptor; /* It stays open, since the path may come to name another file. */
    guarded_range *range;
    struct stat accepted; /* The file's state at the last check that passed. */
    uint64_t name_hash;   /* A hash of its name at that time. */
};

/* A hash of the name that an open file has now. */
static uint64_t current_name_hash(int descriptor) {
    char name[OS_MAX_PATH] = "";
#ifdef __APPLE__
    const bool is_known = fcntl(descriptor, F_GETPATH, name) == 0;
#else
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    const bool is_known = readlink(link, name, sizeof name - 1) > 0;
#endif
    return is_known ? random_hash(0, name) : 0;
}

gloam_status native_map(native_view **made, mapped_file *file, const char *path,
                        gloam_error *error) {
    native_view *view = *made = calloc(1, sizeof *view);
    if (!view)
        return FAIL_MEMORY(error);
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    view->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (view->descriptor < 0 || fstat(view->descriptor, &view->accepted) != 0)
        return FAIL_ERRNO(error, "open", path);
    /* A checkpoint can have hundreds of shards, each of which keeps a descriptor. */
    os_allow_open_files((size_t)view->descriptor + 64);
    view->name_hash = current_name_hash(view->descriptor);
    file->info = file_info_of(&view->accepted);
    if (file->info.kind != OS_REGULAR)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is %s, not a regular file", path,
                    file->info.kind == OS_FOLDER ? "a directory" : "a pipe or a device");
    if (file->info.size == 0)
        return GLOAM_OK;
    const void *bytes = mmap(NULL, file->info.size, PROT_READ, MAP_SHARED, view->descriptor, 0);
    if (bytes == MAP_FAILED)
        return FAIL_ERRNO(error, "map", path);
    file->bytes = bytes;
    file->size = file->info.size;
    view->range = bus_errors_guard(file->bytes, file->size);
    return view->range ? GLOAM_OK : FAIL_MEMORY(error);
}

void native_unmap(native_view *view, const mapped_file *file) {
    bus_errors_release(view->range);
    if (file->bytes)
        munmap((void *)file->bytes, file->size);
    if (view->descriptor >= 0)
        close(view->descriptor);
    free(view);
}

/* A writer can put the time of modification back, as `cp -p` does, but not the time of change. That
 * one also moves when the file gets another name, link, mode or owner, which does no harm. */
static bool accept_change(native_view *view, const struct stat *now) {
    const struct stat *before = &view->accepted;
    if (nanoseconds_of(now->st_mtim) != nanoseconds_of(before->st_mtim) ||
        now->st_size != before->st_size)
        return false;
    if (nanoseconds_of(now->st_ctim) == nanoseconds_of(before->st_ctim))
        return true;
    const uint64_t name_hash = current_name_hash(view->descriptor);
    if (name_hash == view->name_hash && now->st_nlink == before->st_nlink &&
        now->st_mode == before->st_mode && now->st_uid == before->st_uid &&
        now->st_gid == before->st_gid)
        return false;
    view->accepted = *now;
    view->name_hash = name_hash;
    return true;
}

/* The system updates a file's times and size before its pages, so a change that a reader has seen
 * shows here. */
const char *native_find_fault(native_view *view, const mapped_file *file) {
    bus_errors_rearm();
    struct stat now;
    if (fstat(view->descriptor, &now) != 0)
        return "became unreadable";
    if ((size_t)now.st_size < file->size)
        return "was truncated";
    if (!accept_change(view, &now))
        return "was changed or touched";
    return bus_errors_occurred(view->range) ? "became unreadable" : NULL;
}

void os_prefetch(const void *bytes, size_t size) {
    /* Linux cuts a request down to the disk's read-ahead window, which may be as small as this. The
     * later requests find their pages already on the way if it is larger. */
    enum { WINDOW_BYTES = 128 << 10 };
    madvise((void *)bytes, size, MADV_WILLNEED);
    for (size_t at = WINDOW_BYTES; at < size; at += WINDOW_BYTES)
        madvise((char *)bytes + at, size - at < WINDOW_BYTES ? size - at : WINDOW_BYTES,
                MADV_WILLNEED);
}

void os_evict(const void *bytes, size_t size) {
#ifdef MADV_COLD
    /* Otherwise they would outlast, in the page cache, pages that are still wanted. */
    madvise((void *)bytes, size, MADV_COLD);
#endif
    madvise((void *)bytes, size, MADV_DONTNEED);
}
